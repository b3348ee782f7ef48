"""Running means and covariances."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import matmul
from jaxmcmc.core.struct import Struct


class Moments(Struct):
    """A weighted mean and covariance. `covariance` is a matrix, or its diagonal alone."""

    weight: jax.Array
    mean: jax.Array
    covariance: jax.Array

    @classmethod
    def of(cls, rows: jax.Array, weight: jax.Array, dense: bool) -> Moments:
        # Shifting first keeps the mean's rounding error small beside the spread.
        shifted = rows - rows[:1]
        offset = jnp.mean(shifted, axis=0)
        centred = shifted - offset[None]
        squares = matmul(centred.T, centred) if dense else jnp.sum(centred**2, axis=0)
        return cls(weight, rows[0] + offset, squares / len(rows))

    def merge(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        share = jnp.where(weight > 0, other.weight / weight, 1)
        gap = other.mean - self.mean
        between = jnp.outer(gap, gap) if self.covariance.ndim == 2 else gap**2
        within = (1 - share) * self.covariance + share * other.covariance
        return Moments(
            weight, other.mean - (1 - share) * gap, within + share * (1 - share) * between
        )


def shrunk(covariance: jax.Array, draws: Any, prior: jax.Array) -> jax.Array:
    """Toward a prior that is worth half a draw for each dimension, or 2 for a diagonal."""
    share = draws / (draws + (covariance.shape[-1] / 2 if covariance.ndim > 1 else 2))
    return share * covariance + (1 - share) * prior
