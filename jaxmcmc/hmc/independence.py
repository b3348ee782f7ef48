"""Leaps: independence proposals from a heavy-tailed fit to the target."""

import math

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import matmul
from jaxmcmc.hmc.tuning import Tuning

_CAUCHY_SHARE = 0.15


def propose_leap(
    tuning: Tuning, x: jax.Array, normals: jax.Array, uniforms: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A draw from a Student-t, and its Hastings term. Takes len(x) + 1 normals and 3 uniforms.

    Most draws have 4 degrees of freedom. The rest are Cauchy, to cover any heavier tail.
    """
    size = len(x)
    chi_square = -2 * jnp.log(uniforms[1] * uniforms[2])
    radius = jnp.where(uniforms[0] < _CAUCHY_SHARE, 1 / normals[-1], 2 * jax.lax.rsqrt(chi_square))
    there = normals[:-1] * radius
    here = tuning.metric.whitened_square((x - tuning.centre) / tuning.spread)
    squares = jnp.stack([here, matmul(there, there)])

    def log_student(df: int) -> jax.Array:
        constant = math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df)
        return constant - (df + size) / 2 * jnp.log1p(squares / df)

    log_odds = math.log(_CAUCHY_SHARE / (1 - _CAUCHY_SHARE))
    back, forth = jnp.logaddexp(log_student(1) + log_odds, log_student(4))
    return tuning.centre + tuning.spread * tuning.metric.unwhiten(there), back - forth
