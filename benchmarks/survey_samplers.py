"""The survey's samplers that are not chains, at the top level and under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from modes import blackjax_smc
from survey_models import Race, blur, blur_likelihood, sweep

import jaxmcmc as mc

MODEL, KEY = blur(2), jax.random.key(0)
PRIOR = mc.dist.Normal(np.zeros(2), 1.0)
LOG_BOUND = np.log(2 * np.pi)  # since the likelihood is at most 1
SIZES = (10_000, 100_000, 1_000_000)
WAYS = ("host", "jit")


def weigh(key, proposals):
    x = jax.random.normal(key, (proposals, 2))
    return x, jax.vmap(MODEL.given(MODEL.data))(x) - norm.logpdf(x).sum(axis=1)


def race(ours, plain, draws):
    jitted, plain = jax.jit(ours), jax.jit(plain)
    ways = {"host": lambda: ours(KEY), "jit": lambda: jitted(KEY)}
    return Race(ways, lambda: plain(KEY), lambda _: draws)


def rejection(draws):
    """The baseline is told the acceptance rate, and takes one batch with a tenth to spare."""
    x = np.random.default_rng(0).normal(size=(10_000, 2))
    rate = np.exp(jax.vmap(blur_likelihood, (0, None))(x, MODEL.data)).mean()

    def plain(key):
        first, second = jax.random.split(key)
        x, log_weights = weigh(first, int(1.1 * draws / rate))
        taken = jnp.log(jax.random.uniform(second, log_weights.shape)) < log_weights - LOG_BOUND
        return x[jnp.nonzero(taken, size=draws)]

    def ours(key):
        options = {"log_bound": LOG_BOUND, "draws": draws, "data": MODEL.data}
        return mc.rejection(key, MODEL.logdensity, PRIOR, **options).draws

    return race(ours, plain, draws)


def sir(draws):
    def plain(key):
        first, second = jax.random.split(key)
        x, log_weights = weigh(first, 5 * draws)
        return jax.random.choice(second, x, (draws,), p=jax.nn.softmax(log_weights))

    def ours(key):
        options = {"proposals": 5 * draws, "draws": draws, "data": MODEL.data}
        return mc.sir(key, MODEL.logdensity, PRIOR, **options).draws

    return race(ours, plain, draws)


def smc(size, particles=1000, runs=6):
    """The work is the precision of the log evidence, which so few runs give only roughly."""
    model, keys = blur(size), list(jax.random.split(KEY, runs))
    logdensity, wide = model.given(model.data), mc.dist.Normal(np.zeros(size), 5.0)
    peer = blackjax_smc(logdensity, size, particles, step_size=0.3, moves=1)

    def ours(key):
        return mc.smc(key, logdensity, wide, particles=particles).log_evidence

    return Race(
        {"host": lambda: list(map(ours, keys))},
        lambda: list(map(peer, keys)),
        lambda estimates: runs / np.var(estimates, ddof=1),
    )


CASES = [
    *sweep("rejection draws", "plain JAX", "draw", rejection, SIZES, WAYS),
    *sweep("sir draws", "plain JAX", "draw", sir, SIZES, WAYS),
    *sweep("smc dims", "BlackJAX", "1/var", smc, [10], ["host"]),
]
