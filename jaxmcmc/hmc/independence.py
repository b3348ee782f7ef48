"""An independence proposal from a heavy-tailed fit to the target."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import matmul
from jaxmcmc.core.struct import Struct
from jaxmcmc.hmc.metric import Metric

_CAUCHY_SHARE = 0.15


class StudentProposal(Struct):
    """A Student-t with 4 degrees of freedom, mixed with a Cauchy to cover any heavier tail."""

    centre: Any
    spread: Any
    """Its scale in each coordinate, relative to the metric's."""

    def propose(
        self, metric: Metric, x: jax.Array, normals: jax.Array, uniforms: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """A draw and its Hastings term, from len(x) + 1 normals and 3 uniforms."""
        size, chi_square = len(x), -2 * jnp.log(uniforms[1] * uniforms[2])
        cauchy = uniforms[0] < _CAUCHY_SHARE
        there = normals[:-1] * jnp.where(cauchy, 1 / normals[-1], 2 * jax.lax.rsqrt(chi_square))
        here = metric.whitened_square((x - self.centre) / self.spread)
        squares = jnp.stack([here, matmul(there, there)])

        def log_student(df: int) -> jax.Array:
            constant = math.lgamma((df + size) / 2) - math.lgamma(df / 2) - size / 2 * math.log(df)
            return constant - (df + size) / 2 * jnp.log1p(squares / df)

        log_odds = math.log(_CAUCHY_SHARE / (1 - _CAUCHY_SHARE))
        back, forth = jnp.logaddexp(log_student(1) + log_odds, log_student(4))
        return self.centre + self.spread * metric.unwhiten(there), back - forth
