"""Exact rejection samplers whose first trial uses noise drawn in bulk."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
lazy from jax.scipy.special import gammaln, xlogy

from jaxmcmc.core.arrays import PyTree, default_int, select
from jaxmcmc.core.random import Seed, Shape, Stream

FEW_CATEGORIES = 8

Trial = Callable[[PyTree], tuple[jax.Array, PyTree]]


def _first_accepted(
    trial: Trial, noise: PyTree, more_noise: Callable[[Stream, Shape], PyTree]
) -> PyTree:
    """Repeat an element-wise `trial` on fresh noise until no element is rejected."""
    first, seed = noise

    def any_waiting(carry: tuple[Seed, jax.Array, PyTree]) -> jax.Array:
        _, waiting, _ = carry
        return jnp.any(waiting)

    def retry(carry: tuple[Seed, jax.Array, PyTree]) -> tuple[Seed, jax.Array, PyTree]:
        # The seed changes at each attempt, or XLA would hoist its hashing into the common path.
        seed, waiting, value = carry
        stream = Stream(seed, 0, first[0].dtype)
        rejected, candidate = trial(more_noise(stream, first[0].shape))
        return stream.seed(), waiting & rejected, select(waiting, candidate, value)

    _, _, value = lax.while_loop(any_waiting, retry, (seed, *trial(first)))
    return value


def _gamma_trial_noise(stream: Stream, shape: Shape) -> PyTree:
    return stream.normal(shape), stream.log_uniform(shape)


def gamma_noise(stream: Stream, shape: Shape) -> PyTree:
    return _gamma_trial_noise(stream, shape), stream.seed()


def gamma(noise: PyTree, concentration: Any) -> tuple[jax.Array, jax.Array]:
    """A unit-rate gamma variate as `(base, log_shrink)`, whose value is base * exp(log_shrink).

    Marsaglia and Tsang (2000). A concentration under 1 is raised by 1 and the draw is shrunk by a
    power of a uniform, kept as a log because it underflows so easily.
    """
    (normal, _), _ = noise
    concentration = jnp.asarray(concentration, normal.dtype)
    small = concentration < 1
    d = jnp.where(small, concentration + 2 / 3, concentration - 1 / 3)
    c = lax.rsqrt(9 * d)

    def trial(noise: PyTree) -> tuple[jax.Array, PyTree]:
        normal, log_uniform = noise
        w = c * normal
        # The usual test with its large terms cancelled by hand, so that float32 suffices.
        log_accept = 3 * d * (jnp.log1p(w) - w * (1 - w * (1 / 2 - w / 3)))
        # Given acceptance, the unspent part of the uniform is a fresh uniform.
        spare = log_uniform - log_accept
        # Written so that NaN parameters are not rejected, and cannot loop for ever.
        return (w <= -1) | (spare >= 0), (d * (1 + w) ** 3, spare)

    base, spare = _first_accepted(trial, noise, _gamma_trial_noise)
    return base, jnp.where(small, spare / concentration, 0)


def log_gamma(noise: PyTree, concentration: Any) -> jax.Array:
    base, log_shrink = gamma(noise, concentration)
    return jnp.log(base) + log_shrink


def choose(logits: jax.Array, uniform: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An index into the first axis for each uniform, and the log of the total weight."""
    if len(logits) <= FEW_CATEGORIES:  # written out, the whole choice fuses into one loop
        # The barrier keeps XLA from finding the largest again for each category.
        top = lax.optimization_barrier(functools.reduce(jnp.maximum, list(logits)))
        *edges, total = itertools.accumulate(jnp.exp(row - top) for row in logits)
        index = jnp.zeros(uniform.shape, default_int())
        for edge in edges:
            index += (edge < uniform * total).astype(index.dtype)
    else:
        logits = jnp.moveaxis(logits, 0, -1)
        top = jnp.max(logits, axis=-1)
        weights = jnp.exp(logits - top[..., None])
        # A parallel running sum can rise by rounding alone, at a category that has no weight.
        running = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), 0)
        total = jnp.max(running, axis=-1)
        reached = running >= (uniform * total)[..., None]
        index = lax.broadcasted_iota(default_int(), reached.shape, reached.ndim - 1)
        index = jnp.min(jnp.where(reached, index, reached.shape[-1] - 1), axis=-1)
    return index, jnp.where(top > -jnp.inf, top + jnp.log(total), -jnp.inf)


def _poisson_trial_noise(stream: Stream, shape: Shape) -> PyTree:
    return stream.uniform(shape), stream.uniform(shape)


def poisson_noise(stream: Stream, shape: Shape) -> PyTree:
    return _poisson_trial_noise(stream, shape), stream.seed()


def poisson(noise: PyTree, rate: Any) -> jax.Array:
    """Whole floats: by inversion below a rate of 10, else by Hörmann's (1993) PTRS.

    `jax.random.poisson` computes in float32 whatever the precision, which distorts large rates.
    """
    (uniform, _), _ = noise
    rate = jnp.broadcast_to(jnp.asarray(rate, uniform.dtype), uniform.shape)
    large = (rate >= 10) & (rate < jnp.inf)
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    a = -0.059 + 0.02483 * b

    def trial(noise: PyTree) -> tuple[jax.Array, PyTree]:
        u, v = noise[0] - 0.5, noise[1]
        edge = 0.5 - jnp.abs(u)
        k = jnp.floor(rate) + jnp.floor((2 * a / edge + b) * u + rate % 1 + 0.43)
        envelope = (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b)
        return large & ((k < 0) | (jnp.log(v * envelope) > stirling_poisson_log_prob(k, rate))), k

    def any_counting(carry: PyTree) -> jax.Array:
        _, mass, _ = carry
        return jnp.any(mass > 0)

    def count_up(carry: PyTree) -> PyTree:
        k, mass, rest = carry  # P(k), or 0 once done; and the uniform less P(0) ... P(k - 1)
        going = (rest > mass) & (mass > 0)
        return select(going, (k + 1, mass * rate / (k + 1), rest - mass), (k, 0 * mass, rest))

    start = (jnp.zeros_like(rate), jnp.where(rate < 10, jnp.exp(-rate), 0), uniform)
    counted, _, _ = lax.while_loop(any_counting, count_up, start)
    drawn = _first_accepted(trial, noise, _poisson_trial_noise)
    return jnp.where(large, drawn, counted)


def textbook_poisson_log_prob(k: jax.Array, rate: Any) -> jax.Array:
    return xlogy(k, rate) - rate - gammaln(k + 1)


@jax.jit  # so that it is one operation in a trace, which Gibbs's proofs replace
def stirling_poisson_log_prob(k: jax.Array, rate: Any) -> jax.Array:
    """For large counts, Stirling's series with the large terms cancelled by hand."""
    n = jnp.maximum(k, 30)
    remainder = (1 / 12 - (1 / 360 - (1 / 1260 - 1 / (1680 * n**2)) / n**2) / n**2) / n
    log_ratio = jnp.where(
        2 * rate > n, jnp.log1p(jnp.maximum(rate - n, -n / 2) / n), jnp.log(rate / n)
    )
    large = n * log_ratio + (n - rate) - jnp.log(2 * math.pi * n) / 2 - remainder
    return jnp.where(k < 30, textbook_poisson_log_prob(k, rate), large)
