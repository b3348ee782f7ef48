"""MALA and HMC, and what all the gradient kernels share."""

from dataclasses import field
from typing import Any

import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, as_array
from jaxmcmc.core.inputs import count
from jaxmcmc.core.random import Stream
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import Requirements, static
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Tuner
from jaxmcmc.dist.base import is_positive
from jaxmcmc.hmc import moves
from jaxmcmc.hmc.metric import DiagonalMetric
from jaxmcmc.hmc.moves import Style, transition
from jaxmcmc.hmc.tuning import GradientReporter, Tuning
from jaxmcmc.hmc.warmup import GradientTuner
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.tracing.gradient import why_no_gradient


class GradientKernel(Kernel):
    """With a `step_size` nothing is tuned, and the metric is the identity. Without one, warm-up
    learns a metric and aims the step size at `target_acceptance`."""

    step_size: Any = None
    target_acceptance: Any = field(default=0.8, kw_only=True)
    uses_gradient = True
    ragged = True
    in_step = True

    @property
    def style(self) -> Style:
        return Style()

    def requirements(self) -> Requirements:
        if callable(self.step_size):
            raise TypeError("A kernel takes no density: mc.sample(key, logdensity, init, kernel).")
        if self.step_size is not None:
            size = as_array(self.step_size, float)
            yield size.ndim == 0 and is_positive(size), "step_size must be one positive number"
        acceptance = self.target_acceptance
        yield (acceptance > 0) & (acceptance < 1), "target_acceptance must lie between 0 and 1"

    def check(self, target: Target) -> None:
        super().check(target)
        if self.uses_gradient and (reason := why_no_gradient(target)):
            raise TypeError(
                f"{type(self).__name__} needs the gradient of logdensity, which JAX cannot take: "
                f"{reason}\nThe default kernel and mc.RandomWalk() need no gradient."
            )

    def init(self, target: Target) -> PyTree:
        return Tuning.initial(target, type(self).__name__) if self.step_size is None else None

    def tuner(self, target: Target) -> Tuner | None:
        return (
            GradientTuner(self, self.target_acceptance, self.style)
            if self.step_size is None
            else None
        )

    def reporter(self, target: Target) -> Reporter:
        return GradientReporter() if self.step_size is None else Reporter()

    def resolve(self, target: Target, tuning: Tuning | None) -> Tuning:
        if tuning is not None:
            return tuning
        size, ones = jnp.asarray(self.step_size, target.dtype), jnp.ones(target.size, target.dtype)
        return Tuning.initial(target, type(self).__name__).replace(
            step_size=size, metric=DiagonalMetric(ones)
        )

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        return moves.noise(stream)

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        return transition(target, noise, point, self.resolve(target, tuning), self.style)[:2]


class MALA(GradientKernel):
    """The Metropolis-adjusted Langevin algorithm: HMC with one leapfrog step."""

    target_acceptance: Any = field(default=0.574, kw_only=True)

    @property
    def style(self) -> Style:
        return Style(steps=1)


class HMC(GradientKernel):
    """Hamiltonian Monte Carlo, with `steps` leapfrog steps or else a random, tuned number."""

    steps: int | None = static(default=None)

    def __post_init__(self) -> None:
        if self.steps is not None:
            vars(self)["steps"] = count(self.steps, "steps")
        super().__post_init__()

    @property
    def style(self) -> Style:
        return Style(steps=self.steps)
