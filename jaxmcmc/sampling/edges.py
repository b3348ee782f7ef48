"""How near a constrained value is to the edge of its support, and how to move it nearer."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc import constraints
from jaxmcmc.core.arrays import is_traced, namespace


class Edges(NamedTuple):
    gap: Any
    """Distances to the edges, with a leading chain axis."""
    grain: Any
    """The rounding error of each gap."""
    move: Callable[[Any], Any]
    """The value that has these gaps instead."""
    power: Any = 1
    """The volume within a gap goes as this power of it."""


def edges_of(constraint: constraints.Constraint, x: Any) -> Edges | None:
    """For values with a leading chain axis; None if the support has no edge."""
    xp = namespace(x)

    def setting(value: Any) -> Any:
        return xp.asarray(value if is_traced(value) else np.asarray(value), x.dtype)

    match constraint:
        case constraints.Positive():
            return Edges(x, 0, lambda gap: gap)
        case constraints.HalfLine(bound=bound, side=side):
            return _from_bound(x, setting(bound), setting(side))
        case constraints.Interval(low=low, high=high):
            low, high = setting(low), setting(high)
            lower = x - low < high - x
            return _from_bound(
                x, xp.where(lower, low, high), xp.where(lower, high - low, low - high)
            )
        case constraints.Simplex():
            return Edges(x, 0, lambda gap: gap / gap.sum(axis=-1, keepdims=True))
        case constraints.PositiveOrdered():
            gap = xp.diff(x, prepend=0)
            return Edges(gap, _eps(x) * (x - gap), lambda gap: gap.cumsum(axis=-1))
        case constraints.Ordered():
            first, grain = x[..., :1], _eps(x) * abs(x[..., 1:])
            return Edges(xp.diff(x), grain, lambda gap: xp.concat([first, gap], axis=-1).cumsum(-1))
        case constraints.CorrelationCholesky():
            return _of_cholesky(x)
        case constraints.Covariance():
            return _of_covariance(x)
    return None


def _eps(x: Any) -> Any:
    return np.finfo(x.dtype).eps


def _from_bound(x: Any, bound: Any, unit: Any) -> Edges:
    """`unit` points into the support."""
    return Edges((x - bound) / unit, _eps(x) * abs(bound / unit), lambda gap: bound + unit * gap)


def _of_cholesky(x: Any) -> Edges:
    """A row's gap is its squared diagonal: 1 less the squared length of the rest."""
    xp = namespace(x)
    rest = xp.tril(x, -1)
    direction = xp.nan_to_num(rest / xp.linalg.norm(rest, axis=-1, keepdims=True))
    eye = np.eye(x.shape[-1], dtype=x.dtype)

    def move(gap: Any) -> Any:
        return direction * xp.sqrt(1 - gap)[..., None] + eye * xp.sqrt(gap)[..., None]

    return Edges(xp.diagonal(x, axis1=-2, axis2=-1) ** 2, _eps(x), move)


def _of_covariance(x: Any) -> Edges:
    """The gaps are the variances, and then the least eigenvalue of the correlation matrix."""
    xp, size = namespace(x), x.shape[-1]

    def outer(v: Any) -> Any:
        return v[..., :, None] * v[..., None, :]

    variances = xp.diagonal(x, axis1=-2, axis2=-1)
    correlation = xp.nan_to_num(x / outer(xp.sqrt(variances)))
    values, vectors = xp.linalg.eigh(correlation)
    least = values[..., :1]

    def move(gap: Any) -> Any:
        change = (gap[..., -1:] - least)[..., None] * outer(vectors[..., 0])
        return (correlation + change) * outer(xp.sqrt(gap[..., :-1]))

    # A variance scales the covariances in its row too, each by its square root.
    power = np.array([(size + 1) / 2] * size + [1], x.dtype)
    grain = np.array([0] * size + [size * _eps(x)], x.dtype)
    return Edges(xp.concat([variances, least], axis=-1), grain, move, power)
