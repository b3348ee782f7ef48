"""Linear maps from a whitened space, where the target is roughly standard normal."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import matmul, namespace
from jaxmcmc.core.backend import policy
from jaxmcmc.core.struct import Struct

DENSE_LIMIT = 64
"""Up to this many dimensions every direction can be stretched."""

RANK = 32
"""How many directions can be stretched above the limit."""


class Metric(Struct):
    """x = scale * (S z), where the symmetric S multiplies each row of `basis` by its `stretch`."""

    scale: Any
    basis: Any
    stretch: Any
    matrix: Any
    """S itself, if the basis is complete."""
    rank: Any
    """How many rows, from the first, have a stretch other than 1."""

    @classmethod
    def of(cls, scale: Any, basis: Any, stretch: Any) -> Metric:
        xp = namespace((scale, basis, stretch))
        rank = xp.sum(stretch != 1, dtype=np.int32)
        if len(basis) == len(scale):
            return cls(scale, basis, stretch, matmul(basis.T * stretch, basis), rank)
        order = xp.argsort(stretch == 1, stable=True)
        return cls(scale, basis[order], stretch[order], None, rank)

    @classmethod
    def identity(cls, size: int, dtype: Any, xp: Any = jnp) -> Metric:
        basis = xp.eye(size if size <= DENSE_LIMIT else RANK, size, dtype=dtype)
        matrix = basis if size <= DENSE_LIMIT else None
        return cls(xp.ones(size, dtype), basis, xp.ones(len(basis), dtype), matrix, np.int32(0))

    def unwhiten(self, z: jax.Array) -> jax.Array:
        """From a whitened displacement to one in x."""
        return self.scale * self._mix(z)

    def whiten_gradient(self, gradient: jax.Array) -> jax.Array:
        """From a gradient in x to one in z."""
        return self._mix(self.scale * gradient)

    def whitened_square(self, x: jax.Array) -> jax.Array:
        """The squared length of the z that `unwhiten` takes to x."""
        scaled = x / self.scale
        along = matmul(self.basis, scaled) ** 2
        across = matmul(scaled, scaled) - jnp.sum(along) if self.matrix is None else 0
        return across + matmul(along, self.stretch**-2)

    @property
    def variances(self) -> jax.Array:
        """Of x, if z is standard normal."""
        rest = 1 if self.matrix is None else 0
        return self.scale**2 * (rest + matmul(self.stretch**2 - rest, self.basis**2))

    def _mix(self, z: jax.Array) -> jax.Array:
        if self.matrix is not None:
            return matmul(self.matrix, z)
        if not policy().branches:
            return z + matmul((self.stretch - 1) * matmul(self.basis, z), self.basis)

        # Row by row skips the unused rows, and avoids XLA's slow code for thin products.
        def add(row: jax.Array, mixed: jax.Array) -> jax.Array:
            direction = self.basis[row]
            return mixed + (self.stretch[row] - 1) * matmul(direction, z) * direction

        return jax.lax.fori_loop(0, self.rank, add, z)


class DiagonalMetric(Struct):
    """A metric that is only ever diagonal."""

    scale: Any

    def unwhiten(self, z: jax.Array) -> jax.Array:
        return self.scale * z

    whiten_gradient = unwhiten
