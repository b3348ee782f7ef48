"""The two classic models, as JAX functions.

The mixture has one parameter. The normal model has the position `{"mu", "sigma2"}`:

    x_i ~ Normal(mu, sigma2),  mu ~ Normal(0, tau2),  sigma2 ~ InverseGamma(alpha, beta)
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import namespace
from jaxmcmc.dist import InverseGamma, Normal

__all__ = [
    "mean_conditional",
    "mixture",
    "normal_joint",
    "normal_statistics",
    "variance_conditional",
]

Values = dict[str, Any]


def mixture(x: Any) -> jax.Array:
    """log(0.3 exp(-(x - 3)² / 10) + 0.7 exp(-(x - 10)² / 3)); 0.3 and 0.7 are heights."""
    return jnp.logaddexp(jnp.log(0.3) - (x - 3) ** 2 / 10, jnp.log(0.7) - (x - 10) ** 2 / 3)


def normal_statistics(x: Any, tau2: float = 2.0, alpha: float = 1.0, beta: float = 1.0) -> Values:
    """The normal model's `data`: the sufficient statistics of the observations, and the prior."""
    xp = namespace(x)
    x = xp.asarray(x, float)
    if x.ndim != 1 or not x.size:
        raise ValueError(f"Expected a vector of one or more observations; got shape {x.shape}.")
    if xp is np and not np.all(np.isfinite(x)):
        raise ValueError(f"Observation {np.argmin(np.isfinite(x))} is NaN or infinite.")
    # Squares about the mean lose no digits when the mean is large.
    statistics = {"n": float(x.size), "mean": x.mean(), "squares": xp.sum((x - x.mean()) ** 2)}
    return statistics | {"tau2": tau2, "alpha": alpha, "beta": beta}


def normal_joint(position: Values, data: Values) -> jax.Array:
    """The unnormalised log posterior."""
    mu, sigma2 = position["mu"], position["sigma2"]
    shape, scale = _variance_parameters(mu, data)
    lp = -(shape + 1) * jnp.log(sigma2) - scale / sigma2 - mu**2 / (2 * data["tau2"])
    return jnp.where(sigma2 > 0, lp, -jnp.inf)


def mean_conditional(position: Values, data: Values) -> Normal:
    """mu given sigma2."""
    evidence = data["n"] / position["sigma2"]
    variance = 1 / (evidence + 1 / data["tau2"])
    return Normal(variance * evidence * data["mean"], jnp.sqrt(variance))


def variance_conditional(position: Values, data: Values) -> InverseGamma:
    """sigma2 given mu."""
    return InverseGamma(*_variance_parameters(position["mu"], data))


def _variance_parameters(mu: Any, data: Values) -> tuple[Any, Any]:
    squares = data["squares"] + data["n"] * (mu - data["mean"]) ** 2
    return data["alpha"] + data["n"] / 2, data["beta"] + squares / 2
