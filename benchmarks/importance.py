"""Time rejection and SIR on the mixture, beside the plain JAX that a user would write."""

import time

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

import jaxmcmc as mc

jax.config.update("jax_enable_x64", True)
mixture, proposal, LOG_BOUND = mc.targets.mixture, mc.dist.Normal(7.0, 5.0), 2.365659


def weigh(key, proposals):
    x = 7 + 5 * jax.random.normal(key, (proposals,))
    return x, mixture(x) - norm.logpdf(x, 7, 5)


def plain_rejection(key, draws):
    """One oversized batch, with the acceptance rate known beforehand and nothing checked."""
    first, second = jax.random.split(key)
    x, log_weights = weigh(first, 3 * draws)
    accepted = jnp.log(jax.random.uniform(second, x.shape)) < log_weights - LOG_BOUND
    return x[jnp.nonzero(accepted, size=draws)]


def plain_sir(key, draws):
    first, second = jax.random.split(key)
    x, log_weights = weigh(first, 10 * draws)
    return jax.random.choice(second, x, (draws,), p=jax.nn.softmax(log_weights))


def rejection(key, draws):
    return mc.rejection(key, mixture, proposal, log_bound=LOG_BOUND, draws=draws)


def sir(key, draws):
    return mc.sir(key, mixture, proposal, proposals=10 * draws, draws=draws)


def seconds(function, draws):
    """The first call, and the best of three more."""
    times = []
    for seed in range(4):
        key, start = jax.random.key(seed), time.perf_counter()
        jax.block_until_ready(function(key, draws))
        times.append(time.perf_counter() - start)
    return f"{times[0]:8.3f}{min(times[1:]):8.4f}"


if __name__ == "__main__":
    print(f"{'first and later calls, in seconds':34}{'top level':>16}{'jit':>16}{'plain JAX':>16}")
    for ours, plain in (rejection, plain_rejection), (sir, plain_sir):
        ways = ours, jax.jit(ours, static_argnums=1), jax.jit(plain, static_argnums=1)
        for draws in 10_000, 1_000_000:
            row = "".join(seconds(way, draws) for way in ways)
            print(f"{ours.__name__:12}{draws:12,} draws    {row}")
