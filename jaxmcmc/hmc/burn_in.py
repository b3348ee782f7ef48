"""How a chain gets from any start, at any scale, to where the mass is.

It follows unadjusted dynamics that shed energy at the bottom of each fall, under a diagonal metric
of its own that it refits from secants every few steps. None of this is exact, nor needs to be.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, branch, matmul
from jaxmcmc.core.random import Seed, Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point, Target
from jaxmcmc.hmc.fisher import fisher_scales
from jaxmcmc.hmc.integrator import Coefficients, Leapfrog, finite_gradient
from jaxmcmc.hmc.metric import DiagonalMetric

_EVALUATIONS = 6
_SCATTER_RADII = (1.0, 0.3, 0.05, 3e-3, 1e-4, 1e-6)


class Descent(Struct):
    scale: jax.Array
    step_size: jax.Array
    momentum: jax.Array
    started: jax.Array

    @classmethod
    def initial(cls, target: Target) -> Descent:
        ones = jnp.ones(target.size, target.dtype)
        return cls(ones, ones[0] / 2, 0 * ones, jnp.asarray(False))


def approach(
    target: Target,
    seed: Seed,
    point: Point,
    descent: Descent,
    scatter: jax.Array,
    active: jax.Array,
) -> tuple[Point, Descent]:
    """A few steps, if `active`. The first call only steps off a shared start (`scatter`)."""
    size, dtype = target.size, target.dtype
    dynamics = Leapfrog(target, DiagonalMetric(descent.scale))
    hot = 2 * size + 10  # more kinetic energy than a chain ever has at equilibrium

    def step(index: jax.Array, state: PyTree) -> PyTree:
        here, momentum, step_size, refresh, moves, shifts, turns = state
        normal = Stream(seed, index, dtype).normal((size,))
        phase = dynamics.start(here, jnp.where(refresh, normal, momentum))
        radius = jnp.asarray(_SCATTER_RADII, dtype)[index]
        stride = Coefficients(
            jnp.where(descent.started, step_size, radius),
            jnp.where(descent.started, step_size / 2, 0),
        )
        ahead, _ = dynamics.step(phase, stride)
        gain = ahead.point.logdensity - here.logdensity
        error = jnp.abs(ahead.kinetic - phase.kinetic - gain) / (1 + jnp.maximum(gain, 0) / 2)
        # The widest scatter that costs no more than a few standard deviations in each coordinate.
        scatters = scatter & (moves == 0) & (gain > -10 * size)
        taken = jnp.isfinite(gain) & jnp.where(
            descent.started, (error < 2) | (gain > hot), scatters
        )
        past_peak = (ahead.kinetic > hot) & (matmul(ahead.momentum, ahead.force) < 0)
        factor = jnp.where(taken, jnp.where(error < 0.3, 1.4, jnp.where(error < 1, 1, 0.7)), 0.25)
        return (
            branch(taken, ahead.point, here),
            ahead.momentum,
            jnp.minimum(step_size * factor, 1),
            ~taken | past_peak | ~jnp.isfinite(ahead.kinetic),
            moves + taken.astype(dtype),
            shifts + jnp.where(taken, ((ahead.point.x - here.x) / descent.scale) ** 2, 0),
            turns + jnp.where(taken, (ahead.force - phase.force) ** 2, 0),
        )

    falling = matmul(descent.momentum, descent.momentum) / 2 > hot
    zeros = jnp.zeros(size, dtype)
    first = (point, descent.momentum, descent.step_size, ~falling, zeros[0], zeros, zeros)
    point, momentum, step_size, refresh, moves, shifts, turns = lax.fori_loop(
        0, jnp.where(active, _EVALUATIONS, 0), step, first
    )

    change = fisher_scales(shifts / moves, turns / moves, 100)
    change = jnp.where(jnp.isfinite(change) & (change > 0), change, jnp.minimum(10 * step_size, 1))
    scale = descent.scale * jnp.clip(change, 1e-3, 1e3) ** 0.75
    refitted = Descent(
        scale, jnp.maximum(step_size, 0.1), jnp.where(refresh, 0, momentum), descent.started
    )
    # Under this scale the first step moves each coordinate by about 1, however steep the density.
    begun = descent.replace(
        scale=lax.rsqrt(jnp.maximum(jnp.abs(finite_gradient(point)), 1)), started=jnp.asarray(True)
    )
    return point, branch(active, branch(descent.started, refitted, begun), descent)
