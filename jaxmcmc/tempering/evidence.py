"""The evidence that the stages of `smc` gather, and its error."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.struct import Struct


class PathEvidence(Struct):
    """A family is the descendants of one draw of the proposal. Families are nearly independent."""

    log_ratio: jax.Array
    ideal_variance: jax.Array
    """If every stage's particles were independent."""
    families: jax.Array
    """Each particle's."""
    influences: jax.Array
    """How much each family has added to the estimate, beyond its share."""

    @classmethod
    def empty(cls, particles: int, dtype: Any) -> "PathEvidence":
        zeros = jnp.zeros(particles, dtype)
        return cls(zeros[0], zeros[0], jnp.arange(particles, dtype=jnp.int32), zeros)

    def after(self, weights: jax.Array, log_total: jax.Array, picks: jax.Array) -> "PathEvidence":
        """With one more stage, which weighed the particles and kept the `picks`."""
        excess = weights / jnp.sum(weights) - 1 / len(weights)
        return PathEvidence(
            self.log_ratio + log_total - math.log(len(weights)),
            self.ideal_variance + jnp.sum(excess**2),
            self.families[picks],
            self.influences.at[self.families].add(excess),
        )

    @property
    def variance(self) -> jax.Array:
        """The families' spread allows for poor mixing, but is too low once few are left."""
        return jnp.maximum(self.ideal_variance, jnp.sum(self.influences**2))
