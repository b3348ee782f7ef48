"""Hamiltonian Monte Carlo, and MALA as its case of one step."""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.inputs import count
from jaxmcmc.core.random import Stream, rough_uniforms
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info
from jaxmcmc.hmc.base import GradientKernel
from jaxmcmc.hmc.integrator import Coefficients, Leapfrog
from jaxmcmc.hmc.trajectory import (
    MAX_LEAPFROGS,
    UNSTABLE,
    accept_end,
    info_of,
    integrate,
    unroll_for,
)
from jaxmcmc.hmc.tuning import Tuning


class HMC(GradientKernel):
    """Hamiltonian Monte Carlo, with `steps` leapfrog steps or else a random, tuned number."""

    steps: int | None = static(default=None)

    def __post_init__(self) -> None:
        if self.steps is not None:
            vars(self)["steps"] = count(self.steps, "steps")
        super().__post_init__()

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        [jitter] = rough_uniforms(stream.fork(common=True), 0, 1, target.dtype)
        return stream.normal((target.size,)), stream.log_uniform(), jitter

    def transition(
        self, target: Target, noise: PyTree, point: Point, tuning: Tuning
    ) -> tuple[Point, Info]:
        momentum, log_uniform, jitter = noise
        leapfrog = Leapfrog(target, tuning.metric)
        start, unroll = leapfrog.start(point, momentum), unroll_for(target)
        if self.steps:  # so that it is not rounded
            unroll = max(each for each in range(1, unroll + 1) if not self.steps % each)
        steps = self.steps or _steps(tuning, jitter)
        path = integrate(leapfrog, start, Coefficients.leapfrog(tuning.step_size), steps, unroll)
        errors = jnp.where(path.stopped, jnp.inf, path.errors)
        point, feedback = accept_end(
            log_uniform, point, path, start.kinetic - path.end.kinetic, errors
        )
        energy = jnp.where(feedback.accepted, path.end.energy, start.energy)
        feedback = feedback._replace(unstable=path.energy_range > UNSTABLE)
        return point, info_of(point, energy, feedback.pack(target.dtype))


class MALA(HMC):
    """The Metropolis-adjusted Langevin algorithm: HMC with one leapfrog step."""

    target_acceptance: Any = field(default=0.574, kw_only=True)  # Roberts and Rosenthal (1998)
    steps: int | None = static(default=1, init=False, repr=False)


def _steps(tuning: Tuning, jitter: jax.Array) -> jax.Array:
    steps = jnp.round(tuning.duration(jitter) / tuning.step_size)
    return jnp.clip(steps, 1, MAX_LEAPFROGS).astype(jnp.int32)
