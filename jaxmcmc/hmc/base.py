"""What the gradient kernels share."""

from dataclasses import field
from typing import Any

import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, as_array
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import Requirements, static
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Transition, Tuner
from jaxmcmc.dist.base import is_positive
from jaxmcmc.hierarchy.sites import initial_sites
from jaxmcmc.hierarchy.target import Hierarchical, mapped
from jaxmcmc.hmc.metric import DiagonalMetric
from jaxmcmc.hmc.tuning import Tuning
from jaxmcmc.hmc.warmup.tuner import GradientTuner
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.tracing.gradient import why_no_gradient

_MOST_NAMES = 12


class GradientKernel(Kernel):
    """A kernel with a metric and a step size. Subclasses must define `transition`.

    With a `step_size` nothing is tuned, and the metric is the identity. Without one, warm-up
    learns a metric and aims the step size at `target_acceptance`.
    """

    step_size: Any = None
    target_acceptance: Any = field(default=0.8, kw_only=True)
    recentre: bool | None = static(default=None, kw_only=True)
    """Whether to map non-centred effects too. With None, `sample` does if they prove slow."""

    uses_gradient = True
    ragged = True
    in_step = True

    def transition(
        self, target: Target, noise: PyTree, point: Point, tuning: Any
    ) -> tuple[Point, Info]:
        """`move`, always with a `tuning`: its `metric`, `step_size` and `duration(uniform)`."""
        raise NotImplementedError(f"{type(self).__name__} must define transition()")

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        if tuning is None:
            tuning = Tuning.initial(target, "").replace(
                metric=DiagonalMetric(jnp.ones(target.size, target.dtype)),
                step_size=jnp.asarray(self.step_size, target.dtype),
            )
        return self.transition(self.tuned(target, tuning), noise, point, tuning)

    def as_sampler(self, target: Target) -> tuple[Transition, Target]:
        fixed = self.step_size is not None or why_no_gradient(target)
        return self, target if fixed else mapped(target, bool(self.recentre))

    def tuned(self, target: Target, tuning: Any) -> Target:
        return target.replace(sites=tuning.sites) if isinstance(target, Hierarchical) else target

    def locate(self, target: Target, value: PyTree, lp: Any = None) -> Point:
        x = target.unconstrain(value)
        if not isinstance(target, Hierarchical):
            return target.evaluate(x, gradient=not why_no_gradient(target))
        return target.replace(sites=target.sites or initial_sites(target)).locate(x)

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
        return GradientTuner(self) if self.step_size is None else None

    def reporter(self, target: Target) -> Reporter:
        scales = target.hierarchy.scales if isinstance(target, Hierarchical) else ()
        return GradientReporter(scales) if self.step_size is None else Reporter()


class GradientReporter(Reporter):
    mapped: tuple[str, ...] = static(default=())

    def describe(self, tuning: Tuning) -> str:
        names = ", ".join(self.mapped[:_MOST_NAMES]) + ", ..." * (len(self.mapped) > _MOST_NAMES)
        return tuning.describe() + f"; reparameterised for the scales {names}" * bool(names)

    def scales(self) -> tuple[str, ...]:
        return self.mapped

    def superchains(self, tuning: Tuning) -> int:
        return int(tuning.superchains)
