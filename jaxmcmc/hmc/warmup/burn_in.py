"""Burn-in: how a chain gets from any start, at any scale, to the typical set.

It follows unadjusted dynamics that shed their energy at the bottom of each fall, under a diagonal
metric of its own that it refits from secants at every step. None of this is exact, nor needs to be.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import matmul, select
from jaxmcmc.core.random import Seed, rough_uniforms
from jaxmcmc.core.target import Point, Target
from jaxmcmc.hmc.fisher import fisher_scales
from jaxmcmc.hmc.integrator import Coefficients, Leapfrog, finite_gradient
from jaxmcmc.hmc.metric import DiagonalMetric
from jaxmcmc.hmc.warmup.settings import SETTINGS


class BurnIn(NamedTuple):
    """One chain's own state."""

    scale: Any
    step_size: Any
    momentum: Any
    started: Any

    @classmethod
    def initial(cls, target: Target, xp: Any) -> BurnIn:
        ones = xp.ones(target.size, target.dtype)
        return cls(ones, target.dtype.type(0.5), 0 * ones, np.False_)


class _Path(NamedTuple):
    point: Point
    momentum: jax.Array
    step_size: jax.Array
    refresh: jax.Array
    """Whether the next step draws a new momentum."""
    moves: jax.Array
    secants: jax.Array
    """The moves' summed squared changes, in position and in force."""


def burn_in(
    target: Target, seed: Seed, point: Point, state: BurnIn, scatter: jax.Array
) -> tuple[Point, BurnIn]:
    """A few leapfrog steps. The first call only moves off a shared start, if told to `scatter`."""
    size, dtype, radii = target.size, target.dtype, SETTINGS.scatter_radii
    leapfrog = Leapfrog(target, DiagonalMetric(state.scale))
    hot = 2 * size + 10  # more kinetic energy than a chain ever has at equilibrium

    def step(index: jax.Array, path: _Path) -> _Path:
        uniform = rough_uniforms(seed, index, size, dtype)
        normal = jnp.log(uniform / (1 - uniform)) * (3**0.5 / math.pi)  # logistic is near enough
        here = leapfrog.start(path.point, jnp.where(path.refresh, normal, path.momentum))
        scattering = Coefficients(jnp.asarray(radii, dtype)[index], 0)
        coefficients = select(state.started, Coefficients.leapfrog(path.step_size), scattering)
        ahead = leapfrog.step(here, coefficients)
        gain = ahead.point.logdensity - here.point.logdensity
        # Far out, an energy error matters only beside the gain.
        error = jnp.abs(ahead.kinetic - here.kinetic - gain) / (1 + jnp.maximum(gain, 0) / 2)
        scatters = scatter & (path.moves == 0) & (gain > -SETTINGS.scatter_cost * size)
        taken = jnp.isfinite(gain) & jnp.where(state.started, (error < 2) | (gain > hot), scatters)
        past_peak = (ahead.kinetic > hot) & (matmul(ahead.momentum, ahead.force) < 0)
        # The step size seeks an energy error between 0.3 and 1, and backs off quickly.
        factor = jnp.where(taken, jnp.where(error < 0.3, 1.4, jnp.where(error < 1, 1, 0.7)), 0.25)
        secant = jnp.stack([(ahead.point.x - here.point.x) / state.scale, ahead.force - here.force])
        return _Path(
            select(taken, ahead.point, path.point),
            ahead.momentum,
            jnp.minimum(path.step_size * factor, 1),
            ~taken | past_peak | ~jnp.isfinite(ahead.kinetic),
            path.moves + taken.astype(dtype),
            path.secants + jnp.where(taken, secant**2, 0),
        )

    falling, zeros = matmul(state.momentum, state.momentum) / 2 > hot, jnp.zeros((2, size), dtype)
    first = _Path(point, state.momentum, state.step_size, ~falling, zeros[0, 0], zeros)
    path = lax.fori_loop(0, len(radii), step, first)
    shifts, turns = path.secants / path.moves
    change = fisher_scales(shifts, turns, SETTINGS.inflation[0])
    # With no move to learn from, the scale shrinks as the step size did.
    fallback = jnp.minimum(10 * path.step_size, 1)
    change = jnp.clip(jnp.where(jnp.isfinite(change) & (change > 0), change, fallback), 1e-3, 1e3)
    refitted = BurnIn(
        state.scale * change**SETTINGS.scale_gain,
        jnp.maximum(path.step_size, 0.1),
        jnp.where(path.refresh, 0, path.momentum),
        state.started,
    )
    # Under this scale the first step moves each coordinate by about 1, however steep the density.
    scale = lax.rsqrt(jnp.maximum(jnp.abs(finite_gradient(path.point)), 1))
    begun = state._replace(scale=scale, started=jnp.asarray(True))
    return path.point, select(state.started, refitted, begun)
