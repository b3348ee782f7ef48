"""Exponential families, and how to read their parameters from a log density's gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import dist
from jaxmcmc.constraints import Constraint, HalfLine, Interval, Positive, Simplex
from jaxmcmc.core.arrays import is_traced
from jaxmcmc.core.linalg import cholesky, solve_triangular
from jaxmcmc.gibbs.proofs.forms import CROSS, LOG, LOG_COMPLEMENT, Term

Gradient = Callable[..., jax.Array]
"""`gradient(x, by=1)` is `by` times the gradient: a product that may be finite when it is not."""


class Family(NamedTuple):
    """One whose parameters follow from the gradient of the log density at two points."""

    distribution: type
    support: str
    terms: frozenset[Term]
    """What its log density is a linear combination of."""
    needs: frozenset[Term]
    """The terms without which it cannot be proper."""
    read: Callable[[Gradient, jax.Array, jax.Array], Any]
    """`read(gradient, low, high)` is the member with the same gradients at those points."""


def _normal(gradient: Gradient, low: jax.Array, high: jax.Array) -> dist.Normal:
    at_low = gradient(low)
    variance = (high - low) / (at_low - gradient(high))
    return dist.Normal(low + at_low * variance, jnp.sqrt(variance))


def _multivariate(gradient: Gradient, low: jax.Array, high: jax.Array) -> dist.MultivariateNormal:
    """For this family alone, `gradient` is the log density itself, and it is read at one point."""
    precision = -jax.hessian(gradient)(low)
    # Forward mode is not spoilt by NaNs in data that the density masks out.
    root, slope = cholesky(precision), jax.jacfwd(gradient)(low)
    shift = solve_triangular(root.T, solve_triangular(root, slope, lower=True), lower=False)
    return dist.MultivariateNormal(low + shift, precision=precision)


def _gamma(gradient: Gradient, low: jax.Array, high: jax.Array) -> dist.Gamma:
    # x gradient = (shape - 1) - rate x
    near, far = gradient(low, by=low), gradient(high, by=high)
    rate = (near - far) / (high - low)
    return dist.Gamma(1 + near + rate * low, rate)


def _inverse_gamma(gradient: Gradient, low: jax.Array, high: jax.Array) -> dist.InverseGamma:
    # x gradient = scale / x - (shape + 1)
    near, far = gradient(low, by=low), gradient(high, by=high)
    scale = (near - far) / (1 / low - 1 / high)
    return dist.InverseGamma(scale / high - far - 1, scale)


def _beta(gradient: Gradient, low: jax.Array, high: jax.Array) -> dist.Beta:
    # x (1 - x) gradient = (a - 1) (1 - x) - (b - 1) x
    near, far = (x * (1 - x) * gradient(x) / (high - low) for x in (low, high))
    return dist.Beta(1 + near * high - far * low, 1 + near * (1 - high) - far * (1 - low))


def _dirichlet(gradient: Gradient, low: jax.Array, high: jax.Array) -> dist.Dirichlet:
    # gradient = (concentration - 1) / x + c, where c depends on the density off the simplex.
    x = high / high.sum(axis=-1, keepdims=True)
    if low is high:  # c is known to be 0
        return dist.Dirichlet(1 + x * gradient(x))
    y = jax.nn.softmax(jnp.log(x) + jnp.linspace(-0.5, 0.5, x.shape[-1], dtype=x.dtype))
    at_y = y * gradient(y)
    gap, step = x * gradient(x) - at_y, x - y
    gap -= gap.sum(axis=-1, keepdims=True) * x
    c = jnp.sum(gap * step, axis=-1, keepdims=True) / jnp.sum(step**2, axis=-1, keepdims=True)
    return dist.Dirichlet(1 + at_y - c * y)


def _family(kind: type, support: str, terms: set[Term], needs: set[Term], read: Any) -> Family:
    return Family(kind, support, frozenset({0, *terms}), frozenset(needs), read)


FAMILIES = {
    family.distribution: family
    for family in (
        _family(dist.Normal, "real", {1, 2}, {2}, _normal),
        _family(dist.MultivariateNormal, "real", {1, 2, CROSS}, {2}, _multivariate),
        _family(dist.Gamma, "positive", {LOG, 1}, {1}, _gamma),
        _family(dist.InverseGamma, "positive", {LOG, -1}, {LOG, -1}, _inverse_gamma),
        _family(dist.Beta, "unit", {LOG, LOG_COMPLEMENT}, set(), _beta),
        _family(dist.Dirichlet, "simplex", {LOG}, set(), _dirichlet),
    )
}


def support_of(constraint: Constraint) -> str | None:
    """The name of a constraint that is exactly some family's support."""
    if is_traced(constraint):
        return None
    if isinstance(constraint, HalfLine):
        return "positive" if np.all(constraint.bound == 0) and constraint.side > 0 else None
    if isinstance(constraint, Interval):
        return "unit" if np.all(constraint.low == 0) and np.all(constraint.high == 1) else None
    return {Constraint: "real", Positive: "positive", Simplex: "simplex"}.get(type(constraint))


def far_points(support: str, dtype: Any) -> tuple[float, float]:
    """Points at which one parameter dominates the gradient, so that neither is lost to rounding."""
    info = np.finfo(dtype)
    huge, small = 2.0 ** (info.maxexp * 3 // 8), 2.0 ** -(info.nmant // 2)
    points = {"real": (0, huge), "positive": (1 / huge, huge), "unit": (small, 1 - small)}
    return points.get(support, (1, 1))
