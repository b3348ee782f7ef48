"""Learning where a block lies and how wide it is, for kernels that forgive a poor estimate."""

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxmcmc.core.arrays import matmul, select
from jaxmcmc.core.struct import Struct
from jaxmcmc.kernels.walk_adaptation import DENSE_LIMIT


class Axes(Struct):
    """Directions along which the target is nearly uncorrelated, one standard deviation long."""

    scales: jax.Array
    root: jax.Array | None
    """A Cholesky factor of the covariance in units of `scales`, if it is small enough to learn."""

    @classmethod
    def initial(cls, size: int, dtype: jnp.dtype) -> Axes:
        root = jnp.eye(size, dtype=dtype) if 1 < size <= DENSE_LIMIT else None
        return cls(jnp.ones(size, dtype), root)

    def direction(self, index: jax.Array) -> jax.Array:
        if self.root is None:
            return jnp.where(jnp.arange(len(self.scales)) == index, self.scales, 0)
        return self.scales * self.root[:, index]

    def learn(self, seen: jax.Array) -> Axes:
        """From a round shaped (chain, step, element). Chains may be far apart in warm-up."""
        rows = (seen - seen.mean(axis=1, keepdims=True)).reshape(-1, len(self.scales))
        spread = jnp.sqrt(jnp.mean(rows**2, axis=0))
        usable = (spread > 0) & (spread < jnp.inf)
        if self.root is None:
            return self.replace(scales=jnp.where(usable, spread, self.scales))
        # Noise in the scales would turn the axes, so they take up only gross errors.
        spread /= jnp.linalg.norm(self.root, axis=1)
        gross = usable & (jnp.abs(jnp.log(spread / self.scales)) > 1.5)
        scales = jnp.where(gross, spread, self.scales)
        white = solve_triangular(self.root, (rows / scales).T, lower=True)
        identity = jnp.eye(len(scales), dtype=scales.dtype)
        halves = jnp.array_split(white, 2, axis=1)
        first, second = (matmul(x, x.T) / x.shape[1] - identity for x in halves)
        # What two halves of the round agree on is no noise, and only that much is taken.
        change = (first + second) / 2
        share = jnp.clip(jnp.sum(first * second) / jnp.sum(change**2), 0.05, 0.7)
        root = matmul(self.root, jnp.linalg.cholesky(identity + share * change))
        return Axes(scales, select(jnp.all(jnp.isfinite(root)), root, self.root))


class Bracket(Struct):
    """Two values for each element, with most of its mass between them."""

    low: jax.Array
    high: jax.Array

    def learn(self, seen: jax.Array) -> Bracket:
        ordered = jnp.sort(seen.reshape(-1, *self.low.shape), axis=0)
        low, high = ordered[len(ordered) // 6], ordered[-1 - len(ordered) // 6]
        return select(low < high, Bracket(low, high), self)
