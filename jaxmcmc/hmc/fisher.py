"""The metric that brings draws and their scores closest to a standard normal's.

It solves S Cov(score) S = Cov(x) (Seyboldt, Carlson and Carpenter), which is exact for a Gaussian
from any few points, mixed or not. Everything is computed from square roots, for float32's sake.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import branch, matmul
from jaxmcmc.hmc.metric import Metric


def fisher_scales(x_variance: jax.Array, score_variance: jax.Array, most: Any) -> jax.Array:
    """The diagonal solution, but with a variance at most `most` times the draws'.

    The limit matters where walls, not slopes, confine a coordinate.
    """
    x_sd = jnp.sqrt(x_variance)
    return jnp.sqrt(x_sd * jnp.minimum(jax.lax.rsqrt(score_variance), most * x_sd))


def fit_metric(
    x: jax.Array, score: jax.Array, count: jax.Array, most: Any, old: Metric, doubt: Any = 0
) -> Metric:
    """From centred rows, scaled so that `x.T @ x` is a covariance, and worth `count` draws.

    `doubt` is added to the diagonals of both correlation matrices, roughly.
    """
    scale = fisher_scales(jnp.sum(x**2, axis=0), jnp.sum(score**2, axis=0), most)
    scale = jnp.where(jnp.isfinite(scale) & (scale > 0), scale, old.scale)
    z, force = x / scale, score * scale
    rank, size = old.basis.shape
    subspace = None if rank == size else _subspace(z, force, rank)
    inside = [rows if subspace is None else matmul(rows, subspace) for rows in (z, force)]

    # With too few rows the covariances are singular, so lean on the diagonal.
    ridge = jnp.where(
        count > 2 * rank + 4, jnp.finfo(z.dtype).eps ** 0.75, jnp.sqrt(0.1 * rank / count)
    )
    ridge = jnp.sqrt(ridge**2 + doubt / 4)
    padding = jnp.broadcast_to(ridge * jnp.eye(rank, dtype=z.dtype), (2, rank, rank))
    z_root, force_root = jnp.linalg.qr(
        jnp.concatenate([jnp.stack(inside), padding], axis=1), mode="r"
    )
    _, coupling, turn = jnp.linalg.svd(matmul(force_root, z_root.T))
    root = matmul(turn, z_root) * jax.lax.rsqrt(jnp.maximum(coupling, 1 / most))[:, None]
    _, stretch, basis = jnp.linalg.svd(root)

    # Sampling noise stretches directions too, unless the score is linear in x. Drop those.
    matched = jnp.sum(coupling) + jnp.sum(z**2) - jnp.sum(inside[0] ** 2)
    nonlinear = jnp.clip(2 + 2 * jnp.sum(z * force) / matched, 0, 1)
    noise = jnp.minimum(jnp.sqrt(nonlinear * size / count), math.log(2))
    stretch = jnp.where(jnp.abs(jnp.log(stretch)) > noise, stretch, 1)
    metric = Metric.of(scale, basis if subspace is None else matmul(basis, subspace.T), stretch)
    sound = jnp.all(jnp.isfinite(metric.basis)) & jnp.all((stretch > 0) & (stretch < jnp.inf))
    return branch(sound, metric, Metric.identity(size, z.dtype).replace(scale=scale))


def _subspace(z: jax.Array, force: jax.Array, rank: int) -> jax.Array:
    """Orthonormal columns near the widest directions of the draws and of the forces."""
    rows = jnp.stack([z, force])
    count = len(z)
    # Cosine waves start the power iteration with no key, and mix every row in.
    waves = jnp.cos(jnp.outer(jnp.arange(count) ** 2 % 1009, jnp.arange(1, rank // 2 + 1))).astype(
        z.dtype
    )

    def iterate(_: int, directions: jax.Array) -> jax.Array:
        return matmul(rows.mT, jnp.linalg.qr(matmul(rows, directions))[0])

    directions = jax.lax.fori_loop(0, 2, iterate, matmul(rows.mT, waves))
    return jnp.linalg.qr(jnp.concatenate(directions, axis=1))[0]
