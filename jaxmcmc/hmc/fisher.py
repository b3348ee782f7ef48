"""The metric that brings draws and their scores closest to a standard normal's.

It solves S Cov(score) S = Cov(x) (Seyboldt, Carlson and Carpenter), which is exact for a Gaussian
from any few points, mixed or not. Everything is computed from square roots, for float32's sake.
"""

import math
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import branch, matmul, namespace
from jaxmcmc.hmc.metric import Metric


def fisher_scales(x_variance: Any, score_variance: Any, most: Any) -> Any:
    """The diagonal solution, but with a variance at most `most` times the draws'.

    The limit matters where walls, not slopes, confine a coordinate.
    """
    xp = namespace(x_variance)
    x_sd = xp.sqrt(x_variance)
    return xp.sqrt(x_sd * xp.minimum(1 / xp.sqrt(score_variance), most * x_sd))


def fit_metric(x: Any, score: Any, count: Any, most: Any, old: Metric, doubt: Any = 0) -> Metric:
    """From centred rows, scaled so that `x.T @ x` is a covariance, and worth `count` draws.

    `doubt` is added to the diagonals of both correlation matrices, roughly.
    """
    xp, (rank, size) = namespace(x), old.basis.shape
    scale = fisher_scales(_squares(x), _squares(score), most)
    scale = xp.where(xp.isfinite(scale) & (scale > 0), scale, old.scale)
    z, force = rows = xp.stack([x / scale, score * scale])
    diagonal = Metric.identity(size, x.dtype, xp).replace(scale=scale)
    if xp is np and not np.isfinite(np.vdot(rows, rows)):  # NumPy would raise where JAX gives NaN
        return diagonal
    subspace = None if rank == size else _subspace(rows, rank)
    inside = rows if subspace is None else matmul(rows, subspace)

    # With too few rows the covariances are singular, so lean on the diagonal.
    ridge = xp.where(count > 2 * rank + 4, np.finfo(z.dtype).eps ** 1.5, 0.1 * rank / count)
    ridge = xp.sqrt(ridge + doubt / 4).astype(z.dtype) * xp.eye(rank, dtype=z.dtype)
    padded = xp.concatenate([inside, xp.stack([ridge, ridge])], axis=1)
    z_root, force_root = xp.linalg.qr(padded, mode="r")
    _, coupling, turn = xp.linalg.svd(matmul(force_root, z_root.T))
    root = matmul(turn, z_root) / xp.sqrt(xp.maximum(coupling, 1 / most))[:, None]
    _, stretch, basis = xp.linalg.svd(root)

    # Sampling noise stretches directions too, unless the score is linear in x. Drop those.
    matched = coupling.sum() + (z**2).sum() - (inside[0] ** 2).sum()
    nonlinear = xp.clip(2 + 2 * (z * force).sum() / matched, 0, 1)
    noise = xp.minimum(xp.sqrt(nonlinear * size / count), math.log(2))
    stretch = xp.where(abs(xp.log(stretch)) > noise, stretch, 1)
    metric = Metric.of(scale, basis if subspace is None else matmul(basis, subspace.T), stretch)
    sound = xp.isfinite(metric.basis).all() & ((stretch > 0) & (stretch < np.inf)).all()
    return branch(sound, metric, diagonal)


def _squares(rows: Any) -> Any:
    return (rows**2).sum(axis=0)


def _subspace(rows: Any, rank: int) -> Any:
    """Orthonormal columns near the widest directions of the draws and of the forces.

    This is subspace iteration (Halko, Martinsson and Tropp 2011), from cosines in place of noise.
    """
    xp, count = namespace(rows), rows.shape[1]
    waves = np.cos(np.outer(np.arange(count) ** 2 % 1009, np.arange(1, rank // 2 + 1)))
    directions = matmul(rows.mT, waves.astype(rows.dtype))
    for _ in range(2):
        directions = matmul(rows.mT, xp.linalg.qr(matmul(rows, directions))[0])
    return xp.linalg.qr(xp.concatenate(directions, axis=1))[0]
