"""Learning where a block lies and how wide it is, for kernels that forgive a poor estimate."""

import jax
import jax.numpy as jnp

from jaxmcmc.adaptation.walk import DENSE_LIMIT
from jaxmcmc.core.arrays import matmul, select
from jaxmcmc.core.struct import Struct


class Axes(Struct):
    """Directions along which the target is nearly uncorrelated, one standard deviation long."""

    scales: jax.Array
    root: jax.Array | None
    """The Cholesky factor of the correlations, where there are few enough to learn."""

    @classmethod
    def initial(cls, size: int, dtype: jnp.dtype) -> "Axes":
        root = jnp.eye(size, dtype=dtype) if 1 < size <= DENSE_LIMIT else None
        return cls(jnp.ones(size, dtype), root)

    def direction(self, index: jax.Array) -> jax.Array:
        if self.root is None:
            return jnp.where(jnp.arange(len(self.scales)) == index, self.scales, 0)
        return self.scales * self.root[:, index]

    def learn(self, seen: jax.Array) -> "Axes":
        """From a round shaped (chain, step, element). Chains may be far apart in warm-up."""
        rows = (seen - seen.mean(axis=1, keepdims=True)).reshape(-1, len(self.scales))
        scales = jnp.sqrt(jnp.mean(rows**2, axis=0))
        usable = (scales > 0) & (scales < jnp.inf)
        axes = self.replace(scales=jnp.where(usable, scales, self.scales))
        if self.root is None:
            return axes
        count, white = len(rows), rows / scales
        share = min(0.7, count / (count + 8 * len(scales)))
        old, new = matmul(self.root, self.root.T), matmul(white.T, white) / count
        root = jnp.linalg.cholesky((1 - share) * old + share * new)
        return axes.replace(root=select(jnp.all(jnp.isfinite(root)), root, self.root))


class Bracket(Struct):
    """Two values for each element, with most of its mass between them."""

    low: jax.Array
    high: jax.Array

    def learn(self, seen: jax.Array) -> "Bracket":
        ordered = jnp.sort(seen.reshape(-1, *self.low.shape), axis=0)
        low, high = ordered[len(ordered) // 6], ordered[-1 - len(ordered) // 6]
        return select(low < high, Bracket(low, high), self)
