"""Distributions over integers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, default_int
from jaxmcmc.core.random import Shape, Stream
from jaxmcmc.core.struct import Requirements
from jaxmcmc.dist.base import Distribution, exactly_one
from jaxmcmc.dist.variates import choose, poisson, poisson_noise, stirling_poisson_log_prob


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
        return choose(jnp.moveaxis(self._logits, -1, 0), noise)[0]

    def log_prob(self, x: Any) -> jax.Array:
        if self.logits is None:
            log_probs = jnp.log(self.probs) - jnp.log(jnp.sum(self.probs, axis=-1, keepdims=True))
        else:
            log_probs = jax.nn.log_softmax(self.logits)
        chosen = jnp.arange(log_probs.shape[-1]) == jnp.asarray(x)[..., None]
        log_prob = jnp.sum(jnp.where(chosen, log_probs, 0), axis=-1)
        return jnp.where(chosen.any(axis=-1), log_prob, -jnp.inf)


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
        k, rate = jnp.broadcast_arrays(jnp.asarray(x, float), jnp.asarray(self.rate, float))
        return jnp.where((k >= 0) & (k % 1 == 0), stirling_poisson_log_prob(k, rate), -jnp.inf)
