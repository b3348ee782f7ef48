"""NumPyro's supports, as our constraints or as maps from unconstrained numbers."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from numpyro.distributions import biject_to
lazy from numpyro.distributions import constraints as theirs

from jaxmcmc import constraints
from jaxmcmc.constraints import Constraint
from jaxmcmc.core.arrays import is_traced


def translate(name: str, support: Any) -> Constraint | None:
    """Our constraint for a support, if there is one that holds whatever the other sites are."""
    support = _base(support)
    if bounds := bounds_of(support):
        if support.is_discrete:
            return constraints.integer(*(None if is_traced(end) else end for end in bounds))
        if support is theirs.positive or support is theirs.nonnegative:
            return constraints.positive
        if is_traced(bounds) or any(np.isinf(b).any() != np.isinf(b).all() for b in bounds):
            return None
        return constraints.interval(*bounds)
    if support.is_discrete:
        raise ValueError(
            f"The latent site {name!r} has the discrete support {support}, whose elements cannot "
            "be moved one at a time. Write it with Categorical or Binomial sites."
        )
    if support is theirs.simplex:
        return constraints.simplex
    if support is theirs.real:
        return constraints.real
    try:
        biject_to(support)
    except NotImplementedError:
        raise ValueError(
            f"The latent site {name!r} has the support {support}, which NumPyro cannot map to "
            "real numbers. Reparameterise it with a handler from numpyro.infer.reparam."
        ) from None
    return None


def bounds_of(support: Any) -> tuple[Any, Any] | None:
    """The ends of a support that bounds each element on its own."""
    match support := _base(support):
        case theirs.interval() | theirs.integer_interval():
            return support.lower_bound, support.upper_bound
        case theirs.greater_than() | theirs.integer_greater_than():
            return support.lower_bound, math.inf
        case theirs.less_than():
            return -math.inf, support.upper_bound
    return (0, 1) if support is theirs.boolean else None


def event_axes(support: Any) -> int:
    """How many axes the support ties together: 1 for a simplex, 2 for a correlation matrix."""
    return _base(support).event_dim


def free_shape(support: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if bounds_of(support) else biject_to(support).inverse_shape(shape)


def constrain(support: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """NumPyro's map and its log Jacobian, extended to bounds that are infinite in any element."""
    if not (bounds := bounds_of(support)):
        transform = biject_to(support)
        value = transform(x)
        return value, jnp.sum(transform.log_abs_det_jacobian(x, value))
    low, high, has_low, has_high = _finite(*bounds)
    closed = has_low & has_high
    width = jnp.where(closed, high - low, 1)
    log_gap = jnp.where(has_low ^ has_high, x, 0)
    value = jnp.where(has_low, low + jnp.exp(log_gap), high - jnp.exp(log_gap))
    value = jnp.where(has_low | has_high, value, x)
    value = jnp.where(closed, low + width * jax.nn.sigmoid(x), value)
    log_slope = jnp.log(abs(width)) + x - 2 * jax.nn.softplus(x)
    return value, jnp.sum(jnp.where(closed, log_slope, log_gap))


def unconstrain(support: Any, value: jax.Array) -> jax.Array:
    if not (bounds := bounds_of(support)):
        return biject_to(support).inv(value)
    low, high, has_low, has_high = _finite(*bounds)
    above, below = jnp.log(value - low), jnp.log(high - value)
    return jnp.select([has_low & has_high, has_low, has_high], [above - below, above, below], value)


def _finite(low: Any, high: Any) -> tuple[Any, Any, Any, Any]:
    """The bounds with 0 for infinity, which would make a gradient NaN; and which are finite."""
    has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
    return jnp.where(has_low, low, 0), jnp.where(has_high, high, 0), has_low, has_high


def _base(support: Any) -> Any:
    return support.base_constraint if isinstance(support, theirs.independent) else support
