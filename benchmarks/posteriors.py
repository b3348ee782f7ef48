"""The default sampler against BlackJAX's NUTS on simulated posteriors, each in a fresh process.

    python benchmarks/posteriors.py [problem ...] [--samplers ...] [--draws N] [--runs N]

"ESS/s" is the lowest bulk or tail ESS of any parameter over the seconds of a compiled run, warm-up
included: the median of `--runs` runs. "z" is the largest gap between a sampler's means and the
first sampler's, in standard errors. Chance alone gives about 3 among 100 parameters, and 4.3 among
10,000. Every density is of unconstrained parameters, so all samplers see the same geometry, except
that in `groups_*` and `walk_300` the peers get the hierarchy non-centred by hand.
"""

import argparse
import functools
import multiprocessing
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.special import expit
from timing import geometric_mean, on_every_core, timed

import jaxmcmc as mc

CHAINS = 4


class Posterior(NamedTuple):
    logdensity: Callable
    shapes: dict
    data: dict
    twin: Callable | None = None
    """The same posterior, non-centred by hand, for the peers."""

    @property
    def init(self):
        return {name: np.zeros(shape) for name, shape in self.shapes.items()}


def normal(x, log_sd=0.0):
    return jnp.sum(-((x * jnp.exp(-log_sd)) ** 2) / 2 - log_sd)


def half_normal(log_x, sd=1.0):
    """The density of the logarithm, as is the next."""
    return jnp.sum(log_x - (jnp.exp(log_x) / sd) ** 2 / 2)


def half_cauchy(log_x, scale=1.0):
    return jnp.sum(log_x - jax.nn.softplus(2 * (log_x - np.log(scale))))


def centred(rng, groups=40, rows=800):
    """Group means, each pinned down by about 20 observations."""
    group = rng.integers(groups, size=rows)
    y = rng.normal(5, 2, groups)[group] + rng.normal(size=rows)

    def logdensity(p, data):
        prior = normal(p["mu"] / 10) + half_normal(p["log_tau"], 5) + half_normal(p["log_sd"], 5)
        means = normal(p["means"] - p["mu"], p["log_tau"])
        return prior + means + normal(data["y"] - p["means"][data["group"]], p["log_sd"])

    shapes = {"mu": (), "log_tau": (), "log_sd": (), "means": groups}
    return Posterior(logdensity, shapes, {"group": group, "y": y})


def slopes(rng, groups=50, rows=500):
    """Correlated intercepts and slopes by group, non-centred, with an LKJ(2) prior."""
    group, x = rng.integers(groups, size=rows), rng.normal(size=rows)
    a, b = rng.multivariate_normal([1, -0.5], [[0.5, 0.1], [0.1, 0.15]], groups).T
    y = a[group] + b[group] * x + rng.normal(size=rows)

    def logdensity(p, data):
        rho, (u, v), tau = jnp.tanh(p["atanh_rho"]), p["z"], jnp.exp(p["log_tau"])
        a = p["mu"][0] + tau[0] * u
        b = p["mu"][1] + tau[1] * (rho * u + jnp.sqrt(1 - rho**2) * v)
        prior = normal(p["mu"] / 5) + normal(p["z"]) + 2 * jnp.log1p(-(rho**2))
        prior += half_normal(p["log_tau"]) + half_normal(p["log_sd"], 2)
        fitted = a[data["group"]] + b[data["group"]] * data["x"]
        return prior + normal(data["y"] - fitted, p["log_sd"])

    shapes = {"mu": 2, "log_tau": 2, "atanh_rho": (), "log_sd": (), "z": (2, groups)}
    return Posterior(logdensity, shapes, {"group": group, "x": x, "y": y})


def robust(rng, size=8, rows=300):
    """Student-t errors with unknown degrees of freedom, and predictors in their raw units."""
    units = np.logspace(-1, 2, size - 1)
    x = np.column_stack([np.ones(rows), rng.normal(2, 1, (rows, size - 1)) * units])
    y = x @ (rng.normal(size=size) / np.append(1, units)) + 0.7 * rng.standard_t(3, rows)

    def logdensity(p, data):
        df, errors = jnp.exp(p["log_df"]), data["y"] - data["x"] @ p["beta"]
        prior = normal(p["beta"] / 50) + half_normal(p["log_sd"], 5) + 2 * p["log_df"] - df / 10
        return prior + jax.scipy.stats.t.logpdf(errors, df, scale=jnp.exp(p["log_sd"])).sum()

    return Posterior(logdensity, {"beta": size, "log_sd": (), "log_df": ()}, {"x": x, "y": y})


def horseshoe(rng, size=40, rows=100, active=4):
    """Piironen and Vehtari's regularised horseshoe, non-centred."""
    x = rng.normal(size=(rows, size))
    y = x[:, :active] @ np.linspace(0.5, 2, active) + rng.normal(size=rows)

    def logdensity(p, data):
        log_variance = -jnp.logaddexp(-2 * (p["log_tau"] + p["log_local"]), -p["log_slab"])
        beta = p["z"] * jnp.exp(log_variance / 2)
        prior = normal(p["z"]) + half_cauchy(p["log_local"]) + half_normal(p["log_sd"], 2)
        prior += half_cauchy(p["log_tau"], active / (size - active) / rows**0.5)
        prior += -2 * p["log_slab"] - 8 * jnp.exp(-p["log_slab"])  # InverseGamma(2, 8)
        return prior + normal(data["y"] - data["x"] @ beta, p["log_sd"])

    shapes = {"z": size, "log_local": size, "log_tau": (), "log_slab": (), "log_sd": ()}
    return Posterior(logdensity, shapes, {"x": x, "y": y})


def process(rng, size=30, rows=400):
    """A Gaussian process by basis functions, non-centred, with counts that pin it down."""
    x, frequency = rng.uniform(-1, 1, rows), np.arange(1, size + 1) * np.pi / 3
    y = rng.poisson(np.exp(3 + np.sin(5 * x) + x**2))

    def logdensity(p, data):
        log_sds = (
            p["log_sd"] + p["log_length"] / 2 - jnp.exp(2 * p["log_length"]) * frequency**2 / 4
        )
        rate = p["mean"] + data["basis"] @ (jnp.exp(log_sds) * p["z"])
        prior = normal(p["mean"] / 5) + half_normal(p["log_sd"], 2) + normal(p["log_length"] + 1)
        return prior + normal(p["z"]) + jnp.sum(data["y"] * rate - jnp.exp(rate))

    shapes = {"mean": (), "log_sd": (), "log_length": (), "z": size}
    return Posterior(logdensity, shapes, {"basis": np.sin((x[:, None] + 1.5) * frequency), "y": y})


def correlated(rng, size=150, rows=500):
    """A linear regression whose neighbouring predictors have a correlation of 0.9."""
    covariance = 0.9 ** np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    x = rng.multivariate_normal(np.zeros(size), covariance, rows)
    y = x @ rng.normal(size=size) + rng.normal(size=rows)

    def logdensity(p, data):
        prior = normal(p["beta"] / 2) + half_normal(p["log_sd"], 2)
        return prior + normal(data["y"] - data["x"] @ p["beta"], p["log_sd"])

    return Posterior(logdensity, {"beta": size, "log_sd": ()}, {"x": x, "y": y})


def counts(rng, size):
    """Poisson counts whose log rates follow a hidden AR(1) series about an unknown level."""
    series = np.zeros(size - 1)
    for t in range(size - 1):
        series[t] = 0.8 * series[t - 1] + 0.5 * rng.normal()

    def logdensity(p, data):
        offsets = p["log_rate"] - p["level"]
        prior = normal(p["level"] / 5) + normal(offsets[0] * 0.6 / 0.5)
        prior += normal((offsets[1:] - 0.8 * offsets[:-1]) / 0.5)
        return prior + jnp.sum(data["y"] * p["log_rate"] - jnp.exp(p["log_rate"]))

    y = rng.poisson(np.exp(1 + series)).astype(float)
    return Posterior(logdensity, {"level": (), "log_rate": size - 1}, {"y": y})


def hierarchy(rng, groups, walk=False, rows=3):
    """Counts with weak group effects, or a slow random walk, in the centred form."""
    group, steps = np.repeat(np.arange(groups), rows), rng.normal(0, 0.05 if walk else 0.2, groups)
    y = rng.poisson(np.exp(0.5 + (np.cumsum(steps) if walk else steps))[group]).astype(float)

    def rest(p, data, effects):
        log_rates = p["level"] + effects[data["group"]]
        prior = normal(p["level"] / 5) + half_normal(p["log_tau"])
        return prior + jnp.sum(data["y"] * log_rates - jnp.exp(log_rates))

    def natural(p, data):
        steps = jnp.diff(p["x"], prepend=0) if walk else p["x"]
        return normal(steps, p["log_tau"]) + rest(p, data, p["x"])

    def by_hand(p, data):
        steps = jnp.exp(p["log_tau"]) * p["x"]
        return normal(p["x"]) + rest(p, data, jnp.cumsum(steps) if walk else steps)

    shapes = {"level": (), "log_tau": (), "x": groups}
    return Posterior(natural, shapes, {"group": group, "y": y}, by_hand)


def tall(rng, size=10, rows=10**5):
    """A logistic regression on many rows."""
    x = rng.normal(size=(rows, size)) + 0.7 * rng.normal(size=(rows, 1))
    x[:, 0] = 1
    y = rng.random(rows) < expit(x @ rng.normal(0, 0.5, size))

    def logdensity(p, data):
        logits = data["x"] @ p["beta"]
        return normal(p["beta"] / 2.5) + jnp.sum(data["y"] * logits - jax.nn.softplus(logits))

    return Posterior(logdensity, {"beta": size}, {"x": x, "y": y.astype(float)})


PROBLEMS = {f.__name__: f for f in (centred, slopes, robust, horseshoe, process, correlated)} | {
    "counts_1000": functools.partial(counts, size=1000),
    "counts_10000": functools.partial(counts, size=10_000),
    "tall": tall,
    "groups_100": functools.partial(hierarchy, groups=100),
    "groups_10000": functools.partial(hierarchy, groups=10_000),
    "walk_300": functools.partial(hierarchy, groups=300, walk=True),
}


def default(posterior, draws):
    """Each sampler gives a function from a key to (chain, draw, ...) arrays and a remark."""

    def run(key):
        logdensity, _, data, _ = posterior
        quiet = {"progress": False, "diagnose": False}  # no peer's time includes R-hat and ESS
        result = mc.sample(key, logdensity, posterior.init, data=data, draws=draws, **quiet)
        effort = f"{result.stats['n_steps'].mean():.1f} gradients a draw"
        return result.draws, "\n".join([f"{effort}; {result.method}", *result.problems])

    return run


def remark(steps, diverging):
    return f"{np.mean(steps):.1f} gradients a draw; {np.sum(diverging)} divergences"


def blackjax_nuts(posterior, draws, low_rank):
    """One compiled chain, warm-up included, on a thread for each core."""
    import blackjax
    from blackjax.adaptation import low_rank_adaptation

    start, unravel = ravel_pytree(posterior.init)
    data = jax.device_put(posterior.data)
    adaptation, warmup = blackjax.window_adaptation, 1000
    if low_rank:  # with the options that follow nutpie
        warmup = 800
        windows = np.asarray(low_rank_adaptation.build_growing_window_schedule(warmup))
        adaptation = functools.partial(
            low_rank_adaptation.window_adaptation_low_rank,
            schedule_fn=lambda steps: windows,
            buffer_policy="accumulating",
            recompute_every=20,
            gradient_based_init=True,
        )

    def chain(key, data):
        def logdensity(x):
            return posterior.logdensity(unravel(x), data)

        def draw(state, key):
            state, info = blackjax.nuts(logdensity, **settings).step(key, state)
            return state, (state.position, info.num_integration_steps, info.is_divergent)

        keys = jax.random.split(key, draws + 1)
        (state, settings), _ = adaptation(blackjax.nuts, logdensity).run(keys[0], start, warmup)
        return jax.lax.scan(draw, state, keys[1:])[1]

    @functools.cache
    def compiled():
        return jax.jit(chain).lower(jax.random.key(0), data).compile()

    def run(key):
        program = compiled()
        chains = on_every_core(lambda key: program(key, data), list(jax.random.split(key, CHAINS)))
        x, steps, diverging = map(np.stack, zip(*chains))
        return x, remark(steps, diverging)

    return run


def numpyro_nuts(posterior, draws):
    """With its defaults, for the time of a first call."""
    from numpyro import infer

    data = jax.device_put(posterior.data)
    starts = jax.tree.map(lambda x: np.stack([x] * CHAINS), posterior.init)
    mcmc = infer.MCMC(
        infer.NUTS(potential_fn=lambda p: -posterior.logdensity(p, data)),
        num_warmup=1000,
        num_samples=draws,
        num_chains=CHAINS,
        chain_method="sequential",
        progress_bar=False,
    )

    def run(key):
        mcmc.run(key, init_params=starts, extra_fields=["num_steps"])
        stats = mcmc.get_extra_fields()
        return mcmc.get_samples(group_by_chain=True), remark(stats["num_steps"], stats["diverging"])

    return run


SAMPLERS = {
    "jaxmcmc": default,
    "diagonal": functools.partial(blackjax_nuts, low_rank=False),
    "low_rank": functools.partial(blackjax_nuts, low_rank=True),
    "numpyro": numpyro_nuts,
}


class Score(NamedTuple):
    first_call: float
    seconds: float
    ess: float
    speed: float
    mean: np.ndarray
    error: np.ndarray
    remark: str


def measure(problem, sampler, draws, runs):
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", mc.SamplingWarning)  # the remark holds the same text
    posterior = PROBLEMS[problem](np.random.default_rng(0))
    if posterior.twin and sampler != "jaxmcmc":
        posterior = posterior._replace(logdensity=posterior.twin)
    run = SAMPLERS[sampler](posterior, draws)
    seconds, sizes, remarks = [], [], []
    for seed in range(runs + 1):
        elapsed, (x, said) = timed(functools.partial(run, jax.random.key(seed)))
        x = np.concatenate([np.reshape(a, (CHAINS, draws, -1)) for a in jax.tree.leaves(x)], -1)
        seconds.append(elapsed)
        rhat, *ess = mc.diagnostics.convergence(x)
        sizes.append(np.min(ess))
        remarks.append(f"R-hat {rhat.max():.3f}; {said}")
    later = np.array([seconds, sizes])[:, 1:] if runs else np.array([[np.nan], sizes])
    timing = (*np.median(later, axis=1), np.median(later[1] / later[0]))
    x = x[..., :2] if posterior.twin else x  # the parameters that both forms have
    return Score(seconds[0], *timing, x.mean((0, 1)), mc.diagnostics.mcse(x), max(remarks, key=len))


def compare(problem, options):
    """Print each sampler's row, and return the scores of those that finished."""
    scores = {}
    for sampler in options.samplers:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            job = process.apply_async(measure, (problem, sampler, options.draws, options.runs))
            try:
                scores[sampler] = score = job.get(options.limit)
            except multiprocessing.TimeoutError:
                print(f"{problem:13}{sampler:9} unfinished after {options.limit:g} s", flush=True)
                continue
        first = next(iter(scores.values()))
        z = np.max(np.abs(score.mean - first.mean) / np.hypot(score.error, first.error))
        print(
            f"{problem:13}{sampler:9}{score.first_call:9.2f}{score.seconds:9.3f}{score.ess:7.0f}"
            f"{score.speed:9.1f}{z:5.1f}  {score.remark}",
            flush=True,
        )
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", help=f"by default all: {', '.join(PROBLEMS)}")
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS)[:3])
    parser.add_argument("--draws", type=int, default=1000, help="in each of four chains")
    parser.add_argument("--runs", type=int, default=3, help="timed runs after the first call")
    parser.add_argument("--limit", type=float, default=600, help="seconds for each process")
    options = parser.parse_args()
    if unknown := set(options.problems) - set(PROBLEMS):
        parser.error(f"unknown problems: {', '.join(sorted(unknown))}")

    print(f"{'':22}{'first, s':>9}{'later, s':>9}{'ESS':>7}{'ESS/s':>9}{'z':>5}")
    gains = []
    for problem in options.problems or PROBLEMS:
        scores = compare(problem, options)
        if options.runs and (ours := scores.pop("jaxmcmc", None)) and scores:
            gains.append(ours.speed / max(score.speed for score in scores.values()))
            print(f"{problem:13}{gains[-1]:.2f} times the best peer's ESS/s\n", flush=True)
    if gains:
        print(f"Geometric mean over {len(gains)} problems: {geometric_mean(gains):.2f}")


if __name__ == "__main__":
    main()
