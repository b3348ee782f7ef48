"""A mixture of Student-t laws, fitted to draws."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
lazy from jax.scipy.linalg import solve_triangular

from jaxmcmc.core.arrays import matmul
from jaxmcmc.core.moments import shrunk
from jaxmcmc.core.struct import Struct
from jaxmcmc.dist.student import log_student

_LOCAL, _FEW_DIMENSIONS = 6, 10
"""Components that follow a curve or a skew. In more dimensions the draws could not fix them."""
_WIDE_SHARE, _WIDE_FREEDOM = 0.25, 1
"""The first component spans all the draws, and is a Cauchy, so that no chain sticks in a tail."""
_EM_STEPS = 10


class StudentMixture(Struct):
    """Each field has a leading component axis."""

    log_weights: jax.Array
    centres: jax.Array
    roots: jax.Array
    """Lower triangular square roots of the scale matrices."""
    inverse_roots: jax.Array

    @classmethod
    def standard(cls, size: int, dtype: Any) -> StudentMixture:
        count = 1 + (_LOCAL if size <= _FEW_DIMENSIONS else 1)
        eyes = jnp.broadcast_to(jnp.eye(size, dtype=dtype), (count, size, size))
        return cls(jnp.full(count, -math.log(count), dtype), 0 * eyes[:, 0], eyes, eyes)

    @classmethod
    def of(cls, weights: jax.Array, centres: jax.Array, roots: jax.Array) -> StudentMixture:
        eyes = jnp.broadcast_to(jnp.eye(roots.shape[-1], dtype=roots.dtype), roots.shape)
        return cls(jnp.log(weights), centres, roots, solve_triangular(roots, eyes, lower=True))

    @property
    def most_freedom(self) -> int:
        """That of the local components. Heavy tails cost more acceptance in more dimensions."""
        return 2 + (self.centres.shape[1] + 1) // 2

    @property
    def freedom(self) -> list[int]:
        return [_WIDE_FREEDOM] + [self.most_freedom] * (len(self.centres) - 1)

    def whiten(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """By component, x in its coordinates, and its log term of the mixture's density."""
        z, size = jnp.sum(self.inverse_roots * (x - self.centres)[:, None], axis=2), len(x)
        volumes = jnp.log(jnp.diagonal(self.roots, axis1=1, axis2=2)).sum(axis=1)
        return z, self.log_weights - volumes + log_student((z**2).sum(axis=1), self.freedom, size)

    def refitted(self, rows: jax.Array, effective: jax.Array, guess: jax.Array) -> StudentMixture:
        """To rows that are worth `effective` draws. Few lean on `guess`, a covariance's root."""
        (count, size), local = rows.shape, len(self.centres) - 1
        centre = rows[0] + jnp.mean(rows - rows[0], axis=0)
        z = solve_triangular(guess, (rows - centre).T, lower=True).T
        turn = jnp.linalg.cholesky(
            shrunk(matmul(z.T, z) / count, effective, jnp.eye(size, dtype=z.dtype))
        )
        root, z = matmul(guess, turn), solve_triangular(turn, z.T, lower=True).T
        eye = jnp.eye(size, dtype=z.dtype)[None]
        weights, means, roots = (
            _clusters(z[::2], local, effective) if local > 1 else (eye[0, 0, :1], 0 * z[:1], eye)
        )
        return StudentMixture.of(
            jnp.insert((1 - _WIDE_SHARE) * weights, 0, _WIDE_SHARE),
            centre + matmul(jnp.insert(means, 0, 0, axis=0), root.T),
            matmul(root, jnp.concatenate([eye, roots])),
        )


def _clusters(z: jax.Array, count: int, effective: jax.Array) -> tuple[jax.Array, ...]:
    """The weights, means and roots of a normal mixture, by EM, for whitened rows."""
    eye = jnp.eye(z.shape[1], dtype=z.dtype)

    def maximise(shares: jax.Array) -> tuple[jax.Array, ...]:
        totals = shares.sum(axis=1) + 1e-3
        means, weights = matmul(shares, z) / totals[:, None], totals / totals.sum()
        centred = z - means[:, None]
        scatter = matmul(centred.mT * shares[:, None], centred) / totals[:, None, None]
        pooled = jnp.sum(weights[:, None, None] * scatter, axis=0) + 1e-5 * eye
        covariances = shrunk(scatter, (effective * weights)[:, None, None], pooled)
        return weights, means, jnp.linalg.cholesky(covariances)

    def step(_: int, fit: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        weights, means, roots = fit
        squares = jnp.sum(solve_triangular(roots, (z - means[:, None]).mT, lower=True) ** 2, axis=1)
        heights = jnp.log(weights) - jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)
        return maximise(jax.nn.softmax(heights[:, None] - squares / 2, axis=0))

    seeds = z[np.arange(count) * len(z) // count]
    first = jnp.ones(count, z.dtype), seeds, jnp.broadcast_to(eye / 2, (count, *eye.shape))
    return lax.fori_loop(0, _EM_STEPS, step, first)
