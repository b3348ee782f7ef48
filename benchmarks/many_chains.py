"""The default sampler against BlackJAX's ChEES and NumPyro's vectorised NUTS, on many chains.

The score is the lowest bulk or tail ESS of any parameter, for each second from the start of
warm-up until the draws are on the host. Compiling and diagnostics are not timed. Everything runs
on one GPU if there is one, and otherwise on every core. Each peer tries several set-ups, and only
its best counts. A call of under a second is repeated, on both sides, and the fastest counts.

    python benchmarks/many_chains.py --chains 4 64 1024 4096 65536
"""

import argparse
import functools
import itertools
import warnings

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from blackjax.adaptation.base import get_filter_adapt_info_fn
from numpyro.infer import MCMC, NUTS
from timing import cores, fastest, geometric_mean, on_every_core

import jaxmcmc as mc

PATIENCE = 1.0
RNG = np.random.default_rng(0)
EFFECTS = np.float32([28, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.float32([15, 10, 16, 11, 9, 11, 10, 18])
FEATURES = np.float32(RNG.normal(size=(100, 8)) + 0.5 * RNG.normal(size=(100, 1)))
SIGNS = np.float32(np.sign(FEATURES @ RNG.normal(size=8) / 2 + RNG.logistic(size=100)))
SCALES = np.float32(np.geomspace(0.3, 3, 20))


def schools(x):
    """Eight schools, non-centred."""
    mu, log_tau, z = x[0], x[1], x[2:]
    misfit = (EFFECTS - mu - jnp.exp(log_tau) * z) / ERRORS
    prior = log_tau - jnp.log1p(jnp.exp(2 * log_tau) / 25) - mu**2 / 50
    return prior - jnp.sum(z**2 + misfit**2) / 2


def logistic(beta):
    return jnp.sum(jax.nn.log_sigmoid(SIGNS * (FEATURES @ beta))) - jnp.sum(beta**2) / 8


def gaussian(x):
    """Neighbours have a correlation of 0.7, and scales differ tenfold."""
    z = x / SCALES
    return -(z[0] ** 2 + jnp.sum((z[1:] - 0.7 * z[:-1]) ** 2) / 0.51) / 2


MODELS = {"schools": (schools, 10), "logistic": (logistic, 8), "gaussian": (gaussian, 20)}


def chees(logdensity, draws, key, starts, *, warmup, metric):
    tune_key, key = jax.random.split(key)
    adaptation = blackjax.chees_adaptation(
        logdensity,
        len(starts),
        mass_matrix_estimation=metric,
        adaptation_info_fn=get_filter_adapt_info_fn(),
    )
    optimiser = optax.adam(0.1, b1=0, b2=0.95)
    (states, tuning), _ = adaptation.run(tune_key, starts, 0.1, optimiser, warmup)
    step = jax.vmap(blackjax.dhmc(logdensity, **tuning).step)

    def advance(states, key):
        states, _ = step(jax.random.split(key, len(starts)), states)
        return states, states.position

    return jax.lax.scan(advance, states, jax.random.split(key, draws))[1].swapaxes(0, 1)


def nuts(logdensity, draws, key, starts, *, warmup, depth):
    kernel = NUTS(potential_fn=lambda x: -logdensity(x), max_tree_depth=depth)
    sizes = {"num_warmup": warmup, "num_samples": draws, "num_chains": len(starts)}
    mcmc = MCMC(kernel, **sizes, chain_method="vectorized", progress_bar=False)
    mcmc.run(key, init_params=starts)
    return mcmc.get_samples(group_by_chain=True)


def set_ups(warmups):
    """By peer. A cap on the depth stops one long tree from holding up all the chains."""
    metrics = itertools.product(warmups, (None, "diagonal"))
    depths = itertools.product(warmups, (4, 6))
    return {
        chees: [{"warmup": warmup, "metric": metric} for warmup, metric in metrics],
        nuts: [{"warmup": warmup, "depth": depth} for warmup, depth in depths],
    }


def score(seconds, draws):
    checks = mc.diagnostics.convergence(draws)
    lowest = np.nan_to_num(np.minimum(checks.ess_bulk, checks.ess_tail)).min()
    return lowest / seconds, seconds, checks.rhat.max()


def score_peer(peer, size, chains):
    """On a CPU, each core takes a batch of the chains."""
    batches = min(cores(), chains // 2) if jax.default_backend() == "cpu" else 1
    starts = RNG.uniform(-1, 1, (batches, chains // batches, size))
    jobs = list(zip(jax.random.split(jax.random.key(1), batches), jnp.asarray(starts)))
    program = jax.jit(peer).lower(*jobs[0]).compile()
    seconds, parts = fastest(
        lambda: on_every_core(lambda job: np.asarray(program(*job)), jobs), PATIENCE
    )
    return score(seconds, np.concatenate(parts))


def score_default(logdensity, size, chains, draws, dtype):
    def call(seed, draws):
        options = {"chains": chains, "draws": draws, "dtype": dtype, "progress": False}
        key = jax.random.key(seed)
        return mc.sample(key, logdensity, np.zeros(size), **options, diagnose=False).draws

    call(0, 1)
    return score(*fastest(lambda: call(1, draws), PATIENCE))


def show(name, figures, note=""):
    rate, seconds, rhat = figures
    print(f"  {name:10}{rate:14,.0f} ESS/s{seconds:9.2f} s   R-hat {rhat:.3f}   {note}", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chains", type=int, nargs="+", default=[4, 64, 1024, 4096, 65536])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--peers", nargs="*", choices=["chees", "nuts"], default=["chees", "nuts"])
    parser.add_argument("--draws", type=int, help="by default 1000, or 200 from 200 chains on")
    parser.add_argument("--warmups", type=int, nargs="+", default=[100, 300], help="the peers'")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    options = parser.parse_args(arguments)
    if min(options.chains) < 2:
        parser.error("the peers need at least 2 chains")
    device = jax.local_devices()[0]
    jax.config.update("jax_default_device", device)
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    if device.platform != "cpu":
        jax.config.update("jax_default_matmul_precision", "highest")  # the same density for all
    warnings.simplefilter("ignore", mc.SamplingWarning)
    print(f"{device.device_kind}, {cores()} cores, JAX {jax.__version__}, {options.dtype}")

    for chains in options.chains:
        draws, ratios = options.draws or (1000 if chains < 200 else 200), {}
        for model in options.models:
            logdensity, size = MODELS[model]
            print(f"{model}, {chains:,} chains of {draws} draws")
            show("jaxmcmc", ours := score_default(logdensity, size, chains, draws, options.dtype))
            for peer, choices in set_ups(options.warmups).items():
                if peer.__name__ not in options.peers:
                    continue
                runs = (functools.partial(peer, logdensity, draws, **each) for each in choices)
                scores = [score_peer(run, size, chains) for run in runs]
                best = np.argmax([each[0] for each in scores])
                ratios.setdefault(peer.__name__, []).append(ratio := ours[0] / scores[best][0])
                show(peer.__name__, scores[best], f"jaxmcmc is {ratio:.1f}x   {choices[best]}")
        for name, each in ratios.items():
            print(f"{chains:,} chains: {geometric_mean(each):.1f}x {name}, by geometric mean")


if __name__ == "__main__":
    main()
