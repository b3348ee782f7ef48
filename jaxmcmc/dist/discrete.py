"""Distributions over integers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, default_int
from jaxmcmc.core.noise import Shape, Stream
from jaxmcmc.core.struct import Requirements
from jaxmcmc.dist.base import Distribution, exactly_one
from jaxmcmc.dist.variates import poisson, poisson_log_prob, poisson_noise


class _Choice(Distribution):
    """A family that is given by probabilities or by logits, and drawn from one uniform."""

    probs: Any = None
    logits: Any = None
    discrete = True

    def __post_init__(self) -> None:
        exactly_one(type(self).__name__, probs=self.probs, logits=self.logits)
        super().__post_init__()

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        return stream.uniform(shape)


class Bernoulli(_Choice):
    def requirements(self) -> Requirements:
        if self.probs is None:
            yield self.logits == self.logits, "logits must not be NaN"
        else:
            yield (self.probs >= 0) & (self.probs <= 1), "probs must lie between 0 and 1"

    def draw(self, noise: PyTree) -> jax.Array:
        probs = jax.nn.sigmoid(self.logits) if self.probs is None else self.probs
        return (noise < probs).astype(default_int())

    def log_prob(self, x: Any) -> jax.Array:
        if self.probs is None:
            log_prob = jax.nn.log_sigmoid(jnp.where(x == 1, self.logits, -self.logits))
        else:
            log_prob = jnp.where(x == 1, jnp.log(self.probs), jnp.log1p(-self.probs))
        return jnp.where((x == 0) | (x == 1), log_prob, -jnp.inf)


class Categorical(_Choice):
    """An index into the last axis of `probs` or `logits`, which need not be normalised."""

    @property
    def shape(self) -> Shape:
        return super().shape[:-1]

    @property
    def _logits(self) -> jax.Array:
        return jnp.log(self.probs) if self.logits is None else jnp.asarray(self.logits)

    def requirements(self) -> Requirements:
        weights, nothing = (self.probs, 0) if self.logits is None else (self.logits, -np.inf)
        yield np.ndim(weights) > 0, "needs a vector, with one entry for each category"
        yield (weights >= nothing) & (weights < np.inf), "weights must be finite and not negative"
        yield (weights > nothing).any(axis=-1), "some category must be possible"

    def draw(self, noise: PyTree) -> jax.Array:
        logits = self._logits
        weights = jnp.exp(logits - jnp.max(logits, axis=-1, keepdims=True))
        # A parallel running sum can rise by rounding alone, at a category that has no weight.
        running = jnp.where(weights > 0, jnp.cumsum(weights, axis=-1), 0)
        reached = running >= noise[..., None] * jnp.max(running, axis=-1, keepdims=True)
        index = jax.lax.broadcasted_iota(default_int(), reached.shape, reached.ndim - 1)
        return jnp.min(jnp.where(reached, index, reached.shape[-1] - 1), axis=-1)

    def log_prob(self, x: Any) -> jax.Array:
        log_probs = jax.nn.log_softmax(self._logits)
        chosen = jnp.arange(log_probs.shape[-1]) == jnp.asarray(x)[..., None]
        return jnp.max(jnp.where(chosen, log_probs, -jnp.inf), axis=-1)


class Poisson(Distribution):
    rate: Any
    discrete = True

    def requirements(self) -> Requirements:
        limit = float(np.iinfo(default_int()).max // 2)
        yield (self.rate >= 0) & (self.rate < limit), f"rate must lie between 0 and {limit:.0e}"

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        return poisson_noise(stream, shape)

    def draw(self, noise: PyTree) -> jax.Array:
        return poisson(noise, self.rate).astype(default_int())

    def log_prob(self, x: Any) -> jax.Array:
        k = jnp.asarray(x, float)
        return jnp.where((k >= 0) & (k % 1 == 0), poisson_log_prob(k, self.rate), -jnp.inf)
