"""The evidence that the stages of `smc` gather, and its error."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import namespace
from jaxmcmc.core.struct import Struct
from jaxmcmc.importance.weights import normalise


class PathEvidence(Struct):
    """A family is the descendants of one draw of the proposal. Families are nearly independent."""

    log_ratio: jax.Array
    ideal_variance: jax.Array
    """If every stage's particles were independent."""
    families: jax.Array
    """Each particle's."""
    influences: jax.Array
    """How much each family has added to the estimate, beyond its share."""
    behind: jax.Array
    """How far the particles are beyond the beta that `log_ratio` has reached."""

    @classmethod
    def empty(cls, particles: int, dtype: Any) -> PathEvidence:
        zeros = jnp.zeros(particles, dtype)
        return cls(zeros[0], zeros[0], jnp.arange(particles, dtype=jnp.int32), zeros, zeros[0])

    def after(self, log_ratios: jax.Array, gap: jax.Array, last: Any, picks: Any) -> PathEvidence:
        """With one more stage, which raises beta by `gap` and keeps the `picks`.

        Each population answers for half of the gap on either side, which is more precise than
        all of the gap ahead.
        """
        ahead = jnp.where(last, gap, gap / 2)
        backward = jnp.where(self.behind > 0, -self.behind * log_ratios, 0)
        weights, log_totals = jax.vmap(normalise)(jnp.stack([ahead * log_ratios, backward]))
        shares = weights / jnp.sum(weights, axis=1, keepdims=True)
        excess = shares[0] - shares[1]
        return PathEvidence(
            self.log_ratio + log_totals[0] - log_totals[1],
            self.ideal_variance + jnp.sum(excess**2),
            self.families[picks],
            self.influences.at[self.families].add(excess),
            gap - ahead,
        )

    @property
    def variance(self) -> jax.Array:
        """The families' spread allows for poor mixing, but is too low once few are left."""
        return namespace(self).maximum(self.ideal_variance, (self.influences**2).sum())
