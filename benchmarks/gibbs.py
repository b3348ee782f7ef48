"""Gibbs against JAGS and NumPyro, in lowest ESS per second: `python gibbs.py [model ...]`.

Everyone gets every core. Warm-up is timed, and compiling is not. Labels are not stored or scored.
It needs `jags` on the path.
"""

import functools
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from gibbs_models import MODELS, written_kernel
from numpyro.contrib.funsor import config_enumerate
from numpyro.infer import NUTS, CustomGibbs, DiscreteGibbs, Gibbs, init_to_value
from timing import best_seconds, on_every_core, timed

import jaxmcmc as mc
from jaxmcmc.core.backend import cores

jax.config.update("jax_enable_x64", True)

WARMUP = 1000
SUMMED = [("defaults", "by hand", 0.5), ("defaults", "NUTS", 3)]
TARGETS = {
    "normal": [("written", "JAGS", 500), ("plan", "JAGS", 3)],
    "groups": [("written", "JAGS", 5), ("plan", "JAGS", 2)],
    "mixture": [("written", "JAGS", 10), ("plan", "NumPyro", 1), *SUMMED],
    "change": [("defaults", "NumPyro", 5), SUMMED[1]],
    "capture": SUMMED,
}


def scored(position):
    return {name: x for name, x in position.items() if name != "z"}


def lowest_ess(draws):
    return min(np.min(mc.diagnostics.ess(np.asarray(x, float))) for x in jax.tree.leaves(draws))


def ours(model, logdensity, kernel, data, draws, warmup=WARMUP):
    def call():
        return mc.sample(
            jax.random.key(0),
            logdensity,
            model.init,
            kernel,
            data=data,
            constraints=model.constraints,
            draws=draws,
            warmup=warmup,
            keep=scored,
            progress=False,
            diagnose=False,
        ).draws

    return call(), best_seconds(call, repeats=3)[0]


def jags(model):
    """A process for each core, each of which reads the clock before and after its updates."""

    def dump(values):
        return "".join(f"{k} <- c({', '.join(map(str, np.ravel(x)))})\n" for k, x in values.items())

    start = {name: x + (name == "z") for name, x in model.init.items() if not name.endswith("2")}
    monitors = "".join(f"monitor {name}\n" for name in scored(model.init))
    clock = "system date +%s.%N >> clock\n"
    script = (
        "model in m.bug\ndata in d.R\ncompile\nparameters in start\ninitialize\n"
        f"{clock}update {WARMUP}\n{monitors}update {model.draws}\n{clock}coda *\nexit\n"
    )

    def chain(seed):
        seeded = f'.RNG.name <- "base::Mersenne-Twister"\n.RNG.seed <- {seed + 1}\n'
        files = {"m.bug": f"model {{ {model.jags} }}", "d.R": dump(model.data), "script": script}
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for file, text in (files | {"start": dump(start) + seeded}).items():
                (folder / file).write_text(text)
            subprocess.run(["jags", "script"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
            values = np.loadtxt(folder / "CODAchain1.txt", usecols=1)
            return values.reshape(-1, model.draws).T, np.ptp(np.loadtxt(folder / "clock"))

    with ThreadPoolExecutor(cores()) as pool:
        draws, seconds = zip(*pool.map(chain, range(cores())))
    return np.stack(draws), np.mean(seconds)


def numpyro(model):
    """`DiscreteGibbs` or written conditionals. Its `Gibbs` needs NUTS for at least one block."""
    whole = [name for name, x in model.init.items() if np.asarray(x).dtype.kind == "i"]
    start = jax.tree.map(jnp.asarray, model.init)

    def update(name, rng_key, gibbs_sites, hmc_sites):
        law = model.written[name](gibbs_sites | hmc_sites, statistics)
        return {name: law.sample(rng_key, start[name].shape)}

    if whole:
        blocks = [(DiscreteGibbs(model.numpyro), whole)]
    else:
        statistics = model.statistics(model.data)
        blocks = [(CustomGibbs(functools.partial(update, name)), [name]) for name in model.written]
        blocks = blocks[:-1]
    blocks.append((NUTS(model.numpyro, init_strategy=init_to_value(values=start)), None))
    # With labels, one sweep evaluates the density thousands of times.
    warmup, draws = (100, 400) if "z" in whole else (WARMUP, model.draws)
    kernel, arguments = Gibbs(blocks), (jax.tree.map(jnp.asarray, model.data),)
    first = {name: start[name] for name in whole} or None
    states = [kernel.init(jax.random.key(i), warmup, first, arguments, {}) for i in range(cores())]
    return timed_chains(kernel, states, arguments, warmup, draws)


def timed_chains(kernel, states, arguments, warmup, draws):
    natural = kernel.postprocess_fn(arguments, {})

    def step(state, _):
        state = kernel.sample(state, arguments, {})
        return state, scored(natural(state.z))

    run = jax.jit(lambda state: jax.lax.scan(step, state, length=warmup + draws)[1])
    compiled = run.lower(states[0]).compile()
    seconds, chains = timed(lambda: on_every_core(compiled, states))
    return jax.tree.map(lambda *x: np.stack(x)[:, warmup:], *chains), seconds


def enumerated_nuts(model):
    """NumPyro's NUTS, which sums out the integer sites with funsor."""
    reals = {name: x for name, x in model.init.items() if np.asarray(x).dtype.kind == "f"}
    start = init_to_value(values=jax.tree.map(jnp.asarray, reals))
    kernel = NUTS(config_enumerate(model.numpyro), init_strategy=start, dense_mass=True)
    arguments = (jax.tree.map(jnp.asarray, model.data),)
    states = [kernel.init(jax.random.key(i), WARMUP, None, arguments, {}) for i in range(cores())]
    return timed_chains(kernel, states, arguments, WARMUP, 2 * model.draws)


def race(name):
    model = MODELS[name]()
    runs = {"JAGS": jags(model)} if model.jags else {}
    if name != "capture":
        runs["NumPyro"] = numpyro(model)
    if any(np.asarray(x).dtype.kind == "i" for x in model.init.values()):
        runs["NUTS"] = enumerated_nuts(model)
        runs["defaults"] = ours(model, model.logdensity, None, model.data, model.draws, None)
    if model.summed:
        reals = model._replace(init=scored(model.init), constraints=scored(model.constraints))
        runs["by hand"] = ours(
            reals, model.summed, mc.Auto(search=False), model.data, model.draws, None
        )
    if model.written:
        given = {"data": model.data, "constraints": model.constraints}
        plan = mc.plan(model.logdensity, model.init, **given, sum_out=False)
        runs["plan"] = ours(model, model.logdensity, plan, model.data, model.draws)
        # A sweep on two statistics is so quick that a short run would time only the call itself.
        draws = model.draws * (40 if name == "normal" else 1)
        runs["written"] = ours(
            model, None, written_kernel(model), model.statistics(model.data), draws
        )
    rates = {}
    for sampler, (draws, seconds) in runs.items():
        ess, shape = lowest_ess(draws), jax.tree.leaves(draws)[0].shape
        rates[sampler], size = ess / seconds, f"{shape[0]} x {shape[1]:,}"
        print(f"{name:9}{sampler:9}{size:>13}{seconds:9.3f}{ess:10,.0f}{rates[sampler]:13,.0f}")
    ratios = [(a, b, rates[a] / rates[b], wanted) for a, b, wanted in TARGETS[name]]
    for a, b, ratio, wanted in ratios:
        print(f"  {a} over {b}: {ratio:,.1f}x (target {wanted}x)")
    return all(ratio >= wanted for *_, ratio, wanted in ratios)


if __name__ == "__main__":
    print(f"{'model':9}{'sampler':9}{'draws':>13}{'seconds':>9}{'ESS':>10}{'ESS a second':>13}")
    met = [race(name) for name in sys.argv[1:] or MODELS]
    sys.exit(not all(met))
