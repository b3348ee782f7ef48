"""The survey's chains: each kernel through each interface, then the main ones at growing sizes.

Where both sides run one algorithm with the same settings, the unit is a step (or a gradient), with
no warm-up. Elsewhere it is an effective draw, by the lowest bulk or tail ESS, warm-up included.
"""

import emcee
import jax
import numpy as np
import survey_peers as peers
from many_chains import chees
from survey_models import (
    Case,
    Race,
    blur,
    blur_leaves,
    counts,
    failures,
    levels,
    outliers,
    smooth,
    sweep,
)
from timing import cores, nested_scan, on_every_core

import jaxmcmc as mc

WAYS = ("sample", "run", "step")


def in_batches(function, data, chains):
    """A call of `function(key, data, chains)` on each core, with an equal share of the chains."""
    parts = np.gcd(chains, cores())
    keys = list(jax.random.split(jax.random.key(1), parts))
    compiled, data = jax.jit(function, static_argnums=2), jax.device_put(data)
    return lambda: on_every_core(lambda key: compiled(key, data, int(chains // parts)), keys)


def each_chain(chain, data, chains, draws):
    """Few chains are fastest one by one, and many under `vmap`."""

    def batch(key, data, count):
        keys, one = jax.random.split(key, count), lambda key: chain(key, data, draws)
        return jax.vmap(one)(keys) if count >= 16 else jax.lax.map(one, keys)

    return in_batches(batch, data, chains)


def our_ways(model, kernel, chains, draws, warmup):
    """Each gives batches of draws and of gradient counts, as the peers' chains do."""
    job = model.logdensity, model.init, kernel
    options = {"constraints": model.constraints, "keep": model.keep}
    options |= {"draws": draws, "warmup": warmup}

    def rows(result):
        return result.draws, result.stats.get("n_steps")

    def sample():
        quiet = {"progress": False, "diagnose": False, "data": model.data, "chains": chains}
        return [rows(mc.sample(jax.random.key(0), *job, **options, **quiet))]

    def run(key, data, chains):
        return rows(mc.run(key, *job, data=data, chains=chains, **options))

    def chain(key, data, draws):
        sampler, keys = (
            kernel.bind(model.logdensity, data, model.constraints),
            jax.random.split(key, 3),
        )

        def step(key, state):
            state, info = sampler.step(key, state)
            kept = model.keep(state.position) if model.keep else state.position
            return state, (kept, info.stats.get("n_steps"))

        state = sampler.init(keys[0], model.init)
        state = state if warmup == 0 else sampler.warmup(keys[1], state, warmup)
        return nested_scan(step, keys[2], state, draws)

    return {
        "sample": sample,
        "run": in_batches(run, model.data, chains),
        "step": each_chain(chain, model.data, chains, draws),
    }


def steps(batches):
    return sum(np.prod(jax.tree.leaves(draws)[0].shape[:2]) for draws, _ in batches)


def gradients(batches):
    return sum(np.sum(counted) for _, counted in batches)


def effective_draws(batches):
    checks = mc.diagnostics.convergence(np.concatenate([draws for draws, _ in batches]))
    return min(checks.ess_bulk.min(), checks.ess_tail.min())


WORK = {"step": steps, "gradient": gradients, "ESS": effective_draws}


def race(pair, unit, model, draws, chains=4):
    kernel, chain = pair(model)
    ours = our_ways(model, kernel, chains, draws, None if unit == "ESS" else 0)
    return Race(ours, each_chain(chain, model.data, chains, draws), WORK[unit])


def small(name, peer, pair, draws, unit="step", model=lambda: blur(10)):
    return Case(name, peer, unit, lambda: race(pair, unit, model(), draws), WAYS)


def rivals(name, peer, pairs, draws, unit, model):
    """Several kernels against the first one's peer: that one by every way, the rest by `sample`."""
    first, *rest = pairs
    ways = [(first, way) for way in WAYS] + [(kernel, "sample") for kernel in rest]

    def build():
        races = {kernel: race(pair, unit, model, draws) for kernel, pair in pairs.items()}
        return races[first]._replace(ours={f"{k} {way}": races[k].ours[way] for k, way in ways})

    return Case(name, peer, unit, build, [f"{kernel} {way}" for kernel, way in ways])


def growing(name, peer, pair, model, draws, unit="step", ways=("sample",)):
    """`draws` has an entry for each size, to keep the calls about equally long."""
    return sweep(name, peer, unit, lambda n: race(pair, unit, model(n), draws[n]), draws, ways)


def more_chains(name, pair, draws):
    def build(chains):
        return race(pair, "step", blur(10), draws[chains], chains)

    return sweep(name, "BlackJAX", "step", build, draws, ["sample"])


def against_chees(chains, draws=100):
    model = blur(10)

    def batch(key, data, count):
        first, second = jax.random.split(key)
        starts = model.init + jax.random.uniform(first, (count, 10), minval=-1)
        return chees(model.given(data), draws, second, starts, warmup=100, metric=None), None

    ours = our_ways(model, mc.Auto(), chains, draws, None)
    return Race(ours, in_batches(batch, model.data, chains), effective_draws)


def against_emcee(walkers=32, draws=2000, burn=300):
    model = blur(10)

    def logdensity(x):
        misfit = model.data - x - np.roll(x, 1, axis=1) / 2
        return -np.sum(3 * np.log1p(misfit**2 / 5) + x**2 / 2, axis=1)

    def peer():
        moves = emcee.moves.DEMove()
        sampler = emcee.EnsembleSampler(walkers, 10, logdensity, vectorize=True, moves=moves)
        sampler.random_state = np.random.RandomState(0).get_state()
        sampler.run_mcmc(np.random.default_rng(0).normal(size=(walkers, 10)), burn + draws)
        return [(sampler.get_chain(discard=burn).swapaxes(0, 1), None)]

    return Race(our_ways(model, mc.Ensemble(), walkers, draws, None), peer, effective_draws)


def more_leaves(name, kernel, draws):
    def build(leaves):
        ours, peer = (
            our_ways(f(leaves), kernel, 4, draws // leaves, 0) for f in (blur_leaves, blur)
        )
        return Race(ours, peer["sample"], steps)

    return sweep(name, "ours on one vector", "step", build, (2, 20, 200), ["sample"])


def planning(name, model_of, sizes):
    """The baseline traces the density's gradient, as a gradient sampler must."""

    def build(size):
        model = model_of(size)
        options = {"data": model.data, "constraints": model.constraints}
        return Race(
            {"": lambda: repr(mc.plan(model.logdensity, model.init, **options))},
            lambda: jax.make_jaxpr(jax.grad(model.given(model.data)))(model.init),
        )

    return sweep(name, "tracing a gradient", "call", build, sizes)


BLACKJAX, PLAIN, NUTS = "BlackJAX", "plain JAX", "BlackJAX, tuned NUTS"
TUNED = {type(k).__name__: peers.tuned(k) for k in (mc.Auto(), mc.MALA(), mc.HMC(), mc.NUTS())}
EXACT = {"Conjugate": peers.conjugate, "Conditional": peers.conditionals, "Draw": peers.draws}

# fmt: off
CASES = [
    small("RandomWalk", BLACKJAX, peers.walk, 25_000),
    small("MetropolisHastings", BLACKJAX, peers.hastings, 25_000),
    small("Independence", BLACKJAX, peers.independence, 25_000),
    small("EllipticalSlice", BLACKJAX, peers.elliptical, 20_000),
    small("MALA", BLACKJAX, peers.mala, 25_000),
    small("HMC", BLACKJAX, peers.hmc, 10_000),
    small("NUTS", BLACKJAX, peers.nuts, 5000, "gradient"),
    small("BlackJAX", "BlackJAX alone", peers.borrowed, 25_000),
    rivals("Gibbs", PLAIN, EXACT, 3000, "step", outliers(50)),
    small("Gibbs Enumerate", PLAIN, peers.enumeration, 10_000, model=lambda: levels(50)),
    small("Gibbs IntegerWalk", PLAIN, peers.integer_walk, 20_000, model=lambda: levels(50)),
    small("Tempering", PLAIN, peers.tempering, 5000),
    small("Slice", BLACKJAX, peers.slice_sampler, 2000, "ESS"),
    small("tuned RandomWalk", BLACKJAX, peers.tuned_walk, 50_000, "ESS"),
    rivals("tuned", NUTS, TUNED, 2000, "ESS", blur(10)),
    Case("Ensemble", "emcee, vectorised", "ESS", against_emcee, WAYS),

    *growing("RandomWalk dims", BLACKJAX, peers.walk, blur,
             {1: 200_000, 10: 25_000, 100: 10_000, 1000: 1000, 10_000: 100}),
    *growing("EllipticalSlice dims", BLACKJAX, peers.elliptical, blur, {1000: 500, 10_000: 50}),
    *growing("EllipticalSlice dense dims", BLACKJAX, peers.dense_elliptical, smooth,
             {30: 3000, 300: 300}),
    *growing("Independence dense dims", BLACKJAX, peers.dense_independence, blur,
             {3: 50_000, 30: 10_000}),
    *growing("Slice dims", BLACKJAX, peers.slice_sampler, blur, {100: 500}, "ESS"),
    *growing("NUTS dims", BLACKJAX, peers.nuts, blur,
             {1000: 100, 10_000: 10}, "gradient", WAYS[:2]),
    *growing("Auto dims", NUTS, TUNED["Auto"], blur, {100: 1000, 1000: 500, 10_000: 200}, "ESS"),

    *more_chains("RandomWalk chains", peers.walk,
                 {1: 100_000, 16: 10_000, 160: 1000, 1600: 100, 16_384: 30}),
    *more_chains("HMC chains", peers.hmc, {160: 300, 1600: 30, 16_384: 10}),
    *sweep("Auto chains", "BlackJAX, ChEES", "ESS", against_chees, (1600, 16_384), ["sample"]),

    *growing("RandomWalk rows", BLACKJAX, peers.walk, counts,
             {100: 20_000, 1000: 5000, 10_000: 1000, 100_000: 100, 1_000_000: 30}),
    *growing("HMC rows", BLACKJAX, peers.hmc, counts, {100_000: 10, 1_000_000: 2}),
    *growing("Auto rows", NUTS, TUNED["Auto"], counts, {10_000: 1000}, "ESS"),
    *growing("Conjugate rows", PLAIN, peers.conjugate, outliers, {100_000: 4, 1_000_000: 1}),
    *growing("Conjugate summed rows", "plain JAX on sums", peers.conjugate_sums, failures,
             {10_000: 2000, 100_000: 1000}),
    *growing("Enumerate rows", PLAIN, peers.enumeration, levels, {100_000: 10, 1_000_000: 3}),

    *more_leaves("RandomWalk leaves", mc.RandomWalk(0.1), 1_000_000),
    *more_leaves("HMC leaves", mc.HMC(0.1, steps=8), 200_000),
    *planning("plan rows", outliers, (10_000, 100_000, 1_000_000)),
    *planning("plan leaves", blur_leaves, (2, 20, 200, 2000)),
]
# fmt: on
