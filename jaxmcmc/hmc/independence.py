"""An independence proposal from a heavy-tailed fit to the target."""

import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import matmul
from jaxmcmc.core.struct import Struct
from jaxmcmc.dist.student import log_student
from jaxmcmc.hmc.metric import Metric

_CAUCHY_SHARE = 0.15

SPARE_NORMALS = 5
"""One picks the component, and four make a chi-square."""


class StudentProposal(Struct):
    """A Student-t with 4 degrees of freedom, mixed with a Cauchy to cover any heavier tail."""

    centre: Any
    spread: Any
    """Its scale in each coordinate, relative to the metric's."""

    def propose(self, metric: Metric, x: jax.Array, normals: jax.Array) -> tuple[jax.Array, Any]:
        """A draw and its Hastings term, from len(x) + `SPARE_NORMALS` normals."""
        size = len(x)
        toss, *others = normals[size:]
        cauchy = toss < statistics.NormalDist().inv_cdf(_CAUCHY_SHARE)
        variance = jnp.where(cauchy, others[0] ** 2, sum(z**2 for z in others) / len(others))
        there = normals[:size] * jax.lax.rsqrt(variance)
        here = metric.whitened_square((x - self.centre) / self.spread)
        squares = jnp.stack([here, matmul(there, there)])
        heavy, light = (log_student(squares, df, size) for df in (1, len(others)))
        log_odds = math.log(_CAUCHY_SHARE / (1 - _CAUCHY_SHARE))
        back, forth = jnp.logaddexp(heavy + log_odds, light)
        return self.centre + self.spread * metric.unwhiten(there), back - forth
