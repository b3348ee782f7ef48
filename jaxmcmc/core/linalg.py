"""Factorisations for the stepping path.

On an accelerator a library call is a kernel of its own, or many. So small ones are written out in
arithmetic, which fuses with the rest of a step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from jax.scipy import linalg

from jaxmcmc.core.backend import policy


def cholesky(matrix: Any) -> jax.Array:
    """As `jnp.linalg.cholesky`: NaN unless the matrix is positive definite."""
    if (size := matrix.shape[-1]) > policy().fused_factor:
        return jnp.linalg.cholesky(matrix)
    rest, columns = jnp.asarray(matrix + matrix.mT) / 2, []
    for j in range(size):
        column = jnp.where(np.arange(size) >= j, rest[..., j] / jnp.sqrt(rest[..., j, j, None]), 0)
        rest = rest - column[..., None] * column[..., None, :]
        columns.append(column)
    root = jnp.stack(columns, axis=-1)
    return jnp.where(root[..., -1:, -1:] > 0, root, jnp.nan)  # a failure spreads to the last pivot


def solve_triangular(matrix: jax.Array, vector: jax.Array, lower: bool) -> jax.Array:
    """Leading axes broadcast."""
    if matrix.shape[-1] > policy().fused_factor:

        def one(matrix: jax.Array, vector: jax.Array) -> jax.Array:
            return linalg.solve_triangular(matrix, vector, lower=lower)

        return jnp.vectorize(one, signature="(n,n),(n)->(n)")(matrix, vector)
    return substitute(matrix, vector, lower)


def substitute(matrix: jax.Array, vector: jax.Array, lower: bool) -> jax.Array:
    """`solve_triangular`, written out."""
    found, size = {}, matrix.shape[-1]
    for j in range(size) if lower else reversed(range(size)):
        found[j] = vector[..., j] / matrix[..., j, j]
        vector = vector - matrix[..., j] * found[j][..., None]
    return jnp.stack([found[j] for j in range(size)], axis=-1)
