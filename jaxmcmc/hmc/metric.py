"""Linear maps from a whitened space, where the target is roughly standard normal."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import matmul
from jaxmcmc.core.backend import on_cpu
from jaxmcmc.core.struct import Struct

DENSE_LIMIT = 64
"""Up to this many dimensions every direction can be stretched."""

RANK = 32
"""How many directions can be stretched above the limit."""


class Metric(Struct):
    """x = scale * (S z), where the symmetric S multiplies each row of `basis` by its `stretch`."""

    scale: jax.Array
    basis: jax.Array
    stretch: jax.Array
    matrix: jax.Array | None
    """S itself, if the basis is complete."""
    rank: jax.Array
    """How many rows, from the first, have a stretch other than 1."""

    @classmethod
    def of(cls, scale: jax.Array, basis: jax.Array, stretch: jax.Array) -> Metric:
        rank = jnp.sum(stretch != 1, dtype=jnp.int32)
        if len(basis) == len(scale):
            return cls(scale, basis, stretch, matmul(basis.T * stretch, basis), rank)
        order = jnp.argsort(stretch == 1)
        return cls(scale, basis[order], stretch[order], None, rank)

    @classmethod
    def identity(cls, size: int, dtype: Any) -> Metric:
        basis = jnp.eye(size if size <= DENSE_LIMIT else RANK, size, dtype=dtype)
        matrix = basis if size <= DENSE_LIMIT else None
        return cls(jnp.ones(size, dtype), basis, jnp.ones(len(basis), dtype), matrix, jnp.int32(0))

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
        if not on_cpu():
            return z + matmul((self.stretch - 1) * matmul(self.basis, z), self.basis)

        # Row by row skips the unused rows, and avoids XLA's slow code for thin products.
        def add(row: jax.Array, mixed: jax.Array) -> jax.Array:
            direction = self.basis[row]
            return mixed + (self.stretch[row] - 1) * matmul(direction, z) * direction

        return jax.lax.fori_loop(0, self.rank, add, z)


class DiagonalMetric(Struct):
    """A metric that is only ever diagonal."""

    scale: jax.Array

    def unwhiten(self, z: jax.Array) -> jax.Array:
        return self.scale * z

    whiten_gradient = unwhiten
