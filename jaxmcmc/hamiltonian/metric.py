"""Linear maps from a whitened space, where the target is roughly standard normal."""

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import matmul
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
    """S itself, where it is small enough that one product beats two."""

    @classmethod
    def of(cls, scale: jax.Array, basis: jax.Array, stretch: jax.Array) -> "Metric":
        dense = len(basis) == len(scale)
        return cls(scale, basis, stretch, matmul(basis.T * stretch, basis) if dense else None)

    @classmethod
    def diagonal(cls, scale: jax.Array) -> "Metric":
        size = len(scale)
        basis = jnp.eye(size if size <= DENSE_LIMIT else RANK, size, dtype=scale.dtype)
        return cls(scale, basis, jnp.ones_like(basis[:, 0]), basis if size <= DENSE_LIMIT else None)

    def colour(self, z: jax.Array) -> jax.Array:
        """From a whitened displacement to one in x."""
        return self.scale * self._mix(z)

    def pull(self, gradient: jax.Array) -> jax.Array:
        """From a gradient in x to one in z."""
        return self._mix(self.scale * gradient)

    def whiten(self, x: jax.Array) -> jax.Array:
        """The inverse of `colour`."""
        return self._along_basis(x / self.scale, 1 / self.stretch)

    @property
    def variances(self) -> jax.Array:
        """Of x, if z is standard normal."""
        if self.matrix is not None:
            return self.scale**2 * jnp.sum(self.matrix**2, axis=0)
        return self.scale**2 * (1 + matmul(self.stretch**2 - 1, self.basis**2))

    def _mix(self, z: jax.Array) -> jax.Array:
        return self._along_basis(z, self.stretch) if self.matrix is None else matmul(self.matrix, z)

    def _along_basis(self, z: jax.Array, factors: jax.Array) -> jax.Array:
        return z + matmul((factors - 1) * matmul(self.basis, z), self.basis)


class Scales(Struct):
    """A metric that is only ever diagonal."""

    scale: jax.Array

    def colour(self, z: jax.Array) -> jax.Array:
        return self.scale * z

    pull = colour
