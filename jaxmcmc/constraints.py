"""Supports of parameters, each with its map from unconstrained space.

Vector and matrix constraints apply to the last axes of a leaf, and any earlier axes are a batch.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import as_array, matmul, namespace
from jaxmcmc.core.linalg import cholesky
from jaxmcmc.core.random import Shape
from jaxmcmc.core.struct import Requirements, Struct

__all__ = [
    "correlation_cholesky",
    "covariance",
    "integer",
    "interval",
    "ordered",
    "positive",
    "positive_ordered",
    "real",
    "simplex",
]


class Constraint(Struct):
    """A support. The base class is the whole real line."""

    meaning: ClassVar[str] = "finite"
    event_axes: ClassVar[int] = 0

    def fits(self, shape: Shape) -> bool:
        """Whether a leaf of this shape can carry the constraint."""
        event = shape[len(shape) - self.event_axes :]
        bounds = [np.shape(bound)[::-1] for bound in jax.tree.leaves(self)]
        return (
            len(shape) >= self.event_axes
            and len(set(event)) <= 1
            and all(len(b) <= len(shape) for b in bounds)
            and all(n in (1, m) for b in bounds for n, m in zip(b, shape[::-1]))
        )

    def free_shape(self, shape: Shape) -> Shape:
        return shape

    def constrain(self, x: jax.Array) -> tuple[jax.Array, Any]:
        """The natural value, and the log Jacobian determinant of the map to it."""
        return x, None

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return value

    def contains(self, value: jax.Array) -> jax.Array:
        return jnp.all(jnp.isfinite(value))

    def _unless_on_edge(self, value: jax.Array, log_jacobian: jax.Array) -> tuple[jax.Array, Any]:
        """Give no mass to a value that rounded onto the boundary: it has no way back."""
        return value, jnp.where(self.contains(value), log_jacobian, -jnp.inf)


class Positive(Constraint):
    meaning = "positive"

    def constrain(self, x: jax.Array) -> tuple[jax.Array, Any]:
        return self._unless_on_edge(jnp.exp(x), jnp.sum(x))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.log(value)

    def contains(self, value: jax.Array) -> jax.Array:
        return jnp.all((value > 0) & (value < jnp.inf))


class HalfLine(Constraint):
    """Above `bound` where `side` is 1, and below it where `side` is -1."""

    bound: Any
    side: Any
    meaning = "strictly inside its interval"

    def requirements(self) -> Requirements:
        yield abs(self.bound) < np.inf, "low must be less than high"

    def constrain(self, x: jax.Array) -> tuple[jax.Array, Any]:
        value = self.bound + self.side * jnp.exp(x)
        return self._unless_on_edge(value.astype(x.dtype), jnp.sum(x))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.log(self.side * (value - self.bound)).astype(value.dtype)

    def contains(self, value: jax.Array) -> jax.Array:
        return positive.contains(self.side * (value - self.bound))


class Interval(Constraint):
    low: Any
    high: Any
    meaning = "strictly inside its interval"

    def requirements(self) -> Requirements:
        yield self.low < self.high, "low must be less than high"
        yield self.high - self.low < np.inf, "a bound may be infinite for all elements or for none"

    def constrain(self, x: jax.Array) -> tuple[jax.Array, Any]:
        width = self.high - self.low
        # Measuring from the nearer end keeps values close to it apart.
        small = jnp.exp(jnp.where(x > 0, -x, x))
        gap = width * small / (1 + small)
        value = jnp.where(x > 0, self.high - gap, self.low + gap)
        log_derivative = jnp.log(width) + jnp.where(x > 0, -x, x) - 2 * jnp.log1p(small)
        return self._unless_on_edge(value.astype(x.dtype), jnp.sum(log_derivative).astype(x.dtype))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return (jnp.log(value - self.low) - jnp.log(self.high - value)).astype(value.dtype)

    def contains(self, value: jax.Array) -> jax.Array:
        return jnp.all((value > self.low) & (value < self.high))


class Simplex(Constraint):
    """Stick breaking, under which a Dirichlet's coordinates are independent."""

    meaning = "positive and sum to 1"
    event_axes = 1

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, x: jax.Array) -> tuple[jax.Array, Any]:
        logit = x - self._centre(x.shape[-1], x.dtype)
        log_share = jax.nn.log_sigmoid(logit)
        zero = jnp.zeros((*x.shape[:-1], 1), x.dtype)
        log_stick = jnp.concatenate([zero, jnp.cumsum(log_share - logit, axis=-1)], axis=-1)
        log_value = log_stick + jnp.concatenate([log_share, zero], axis=-1)
        return self._unless_on_edge(jnp.exp(log_value), jnp.sum(log_value))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        rest = jax.lax.cumsum(value[..., 1:], axis=value.ndim - 1, reverse=True)
        return jnp.log(value[..., :-1]) - jnp.log(rest) + self._centre(rest.shape[-1], rest.dtype)

    def contains(self, value: jax.Array) -> jax.Array:
        return jnp.all(value > 0) & _is_close(jnp.sum(value, axis=-1), 1)

    @staticmethod
    def _centre(size: int, dtype: Any) -> np.ndarray:
        return np.log(np.arange(size, 0, -1)).astype(dtype)


class Ordered(Constraint):
    meaning = "strictly increasing"
    event_axes = 1

    def constrain(self, x: jax.Array) -> tuple[jax.Array, Any]:
        gaps = jnp.concatenate([x[..., :1], jnp.exp(x[..., 1:])], axis=-1)
        return self._unless_on_edge(jnp.cumsum(gaps, axis=-1), jnp.sum(x[..., 1:]))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.concatenate([value[..., :1], jnp.log(jnp.diff(value))], axis=-1)

    def contains(self, value: jax.Array) -> jax.Array:
        return real.contains(value) & jnp.all(jnp.diff(value) > 0)


class PositiveOrdered(Constraint):
    meaning = "positive and strictly increasing"
    event_axes = 1

    def constrain(self, x: jax.Array) -> tuple[jax.Array, Any]:
        return self._unless_on_edge(jnp.cumsum(jnp.exp(x), axis=-1), jnp.sum(x))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        return jnp.log(jnp.diff(value, prepend=0))

    def contains(self, value: jax.Array) -> jax.Array:
        return positive.contains(jnp.diff(value, prepend=0))


class CorrelationCholesky(Constraint):
    """Partial correlations. Densities are over the entries below the diagonal."""

    meaning = "lower triangular, with a positive diagonal and rows of length 1"
    event_axes = 2

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], math.comb(shape[-1], 2))

    def constrain(self, x: jax.Array) -> tuple[jax.Array, Any]:
        lower = _fill_triangle(x, diagonal=False)
        log_sech = math.log(2) - jnp.logaddexp(lower, -lower)
        log_room = jnp.cumsum(log_sech, axis=-1) - log_sech
        value = (jnp.tanh(lower) + jnp.eye(lower.shape[-1], dtype=x.dtype)) * jnp.exp(log_room)
        return value, jnp.sum(jnp.tril(2 * log_sech + log_room, -1))

    def unconstrain(self, value: jax.Array) -> jax.Array:
        rows, columns = np.tril_indices(value.shape[-1], -1)
        room = jnp.sqrt(jax.lax.cumsum(value**2, axis=value.ndim - 1, reverse=True))
        return jnp.arcsinh(value[..., rows, columns] / room[..., rows, columns + 1])

    def contains(self, value: jax.Array) -> jax.Array:
        triangular = jnp.all(jnp.triu(value, 1) == 0) & jnp.all(_diagonal(value) > 0)
        return triangular & _is_close(jnp.sum(value**2, axis=-1), 1)


class Covariance(Constraint):
    """A Cholesky factor with a log diagonal. Densities are over the lower triangle."""

    meaning = "symmetric and positive definite"
    event_axes = 2

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], math.comb(shape[-1] + 1, 2))

    def constrain(self, x: jax.Array) -> tuple[jax.Array, Any]:
        lower = _fill_triangle(x, diagonal=True)
        size, log_diagonal = lower.shape[-1], _diagonal(lower)
        # Rows are relative to their diagonal, so that the other coordinates have no units.
        unit = jnp.tril(lower, -1) + jnp.eye(size, dtype=x.dtype)
        factor = unit * jnp.exp(log_diagonal)[..., None]
        value = matmul(factor, factor.mT)
        return (value + value.mT) / 2, jnp.sum(math.log(2) + (size + 1) * log_diagonal)

    def unconstrain(self, value: jax.Array) -> jax.Array:
        factor = cholesky(value)
        diagonal = _diagonal(factor)[..., None]
        lower = jnp.where(np.eye(value.shape[-1], dtype=bool), jnp.log(diagonal), factor / diagonal)
        return lower[(..., *np.tril_indices(value.shape[-1]))]

    def contains(self, value: jax.Array) -> jax.Array:
        sd = jnp.sqrt(_diagonal(value))
        symmetric = _is_close((value - value.mT) / sd[..., None] / sd[..., None, :], 0)
        return symmetric & positive.contains(_diagonal(cholesky(value)))


class Integer(Constraint):
    low: Any
    high: Any
    meaning = "a whole number within its bounds"

    def requirements(self) -> Requirements:
        for bound in jax.tree.leaves(self):
            yield namespace(bound).floor(bound) == bound, "bounds must be whole numbers"
        if self.low is not None and self.high is not None:
            yield self.low <= self.high, "low must not exceed high"

    def contains(self, value: jax.Array) -> jax.Array:
        above = True if self.low is None else value >= self.low
        below = True if self.high is None else value <= self.high
        return jnp.all(jnp.logical_and(above, below))


real = Constraint()
positive = Positive()
simplex = Simplex()
ordered = Ordered()
positive_ordered = PositiveOrdered()
correlation_cholesky = CorrelationCholesky()
covariance = Covariance()


def interval(low: Any, high: Any) -> Constraint:
    """Strictly between two bounds, which may be arrays. Either may be infinite or None."""
    low = as_array(-np.inf if low is None else low, float)
    high = as_array(np.inf if high is None else high, float)
    open_below = isinstance(low, np.ndarray) and np.all(low == -np.inf)
    open_above = isinstance(high, np.ndarray) and np.all(high == np.inf)
    if open_below and open_above:
        return real
    if open_below or open_above:
        return HalfLine(high, -1.0) if open_below else HalfLine(low, 1.0)
    return Interval(low, high)


def integer(low: Any = None, high: Any = None) -> Constraint:
    """Whole numbers from `low` to `high`, both included. Either may be omitted."""

    def bound(given: Any, open_end: float) -> Any:
        is_open = given is None or (isinstance(given, float) and given == open_end)
        return None if is_open else as_array(given)

    return Integer(bound(low, -np.inf), bound(high, np.inf))


def _is_close(value: jax.Array, expected: float) -> jax.Array:
    # Loose enough for a start that was made in float32.
    return jnp.all(jnp.abs(value - expected) < (1e-4 if value.dtype == np.float32 else 1e-6))


def _diagonal(matrix: jax.Array) -> jax.Array:
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def _fill_triangle(x: jax.Array, diagonal: bool) -> jax.Array:
    size = (math.isqrt(8 * x.shape[-1] + 1) + (-1 if diagonal else 1)) // 2
    rows, columns = np.tril_indices(size, 0 if diagonal else -1)
    return jnp.zeros((*x.shape[:-1], size, size), x.dtype).at[..., rows, columns].set(x)
