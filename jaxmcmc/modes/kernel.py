"""The default sampler for several known modes: it jumps between them, and moves within one.

The move draws a mode k with its share r(k | x) of the mixture's density at x, and keeps
p(x) r(k | x) invariant, in coordinates that whiten that mode. So one tuning serves them all.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, take
from jaxmcmc.core.random import Stream, stream_in_loop
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.target import MappedPoint, Point, Target
from jaxmcmc.core.transition import Info, Transition, Tuner
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.hmc.auto_tuning import AutoTuner, AutoTuning
from jaxmcmc.hmc.base import GradientReporter
from jaxmcmc.hmc.tuning import Feedback
from jaxmcmc.modes.mixture import Mixture

_TRIES = 3
_MATTERS = 1e-3
"""If even the lightest slot holds this weight, modes that matter were left out."""


class JumpTuning(AutoTuning):
    mixture: Mixture

    def describe(self) -> str:
        return f"{super().describe()}; jumps between {self.mixture.describe()}"


class _InMode(Target):
    mixture: Any = None
    mode: Any = None

    def evaluate(self, x: jax.Array, gradient: bool = False) -> Point:
        place = self.mode.place(x)
        point = super().evaluate(place, gradient=True)
        # Between modes r is nearly 0 or 1, so its gradient is not worth having.
        share = self.mode.log_mass + self.mode.log_prob(place) - self.mixture.log_density(place)
        log_jacobian = self.mode.log_volume + jnp.nan_to_num(share, nan=-np.inf)
        log_jacobian += 0 if point.log_jacobian is None else point.log_jacobian
        force = self.mode.metric.whiten_gradient(point.gradient)
        return MappedPoint(x, point.lp, log_jacobian, force, place)


class Jumping(Auto):
    """`Auto`, once it knows of several modes."""

    mixture: Any = None
    """None if it will come with an earlier run's tuning."""

    def __init__(self, auto: Auto, mixture: Mixture | None) -> None:
        vars(self).update(vars(auto), mixture=mixture)

    def as_sampler(self, target: Target) -> tuple[Transition, Target]:
        return self, target

    def init(self, target: Target) -> JumpTuning:
        untuned = AutoTuning.untuned(target, "Auto").replace(learnt=np.True_)  # so no burn-in
        return JumpTuning(**vars(untuned), mixture=self.mixture or Mixture.empty(target))  # type: ignore[arg-type]

    def tuner(self, target: Target) -> Tuner:
        return _JumpTuner(self)

    def reporter(self, target: Target) -> Reporter:
        return _JumpReporter()

    def locate(self, target: Target, value: PyTree, lp: Any = None) -> Point:
        """Each step finds its own coordinates, so only the place and its density count."""
        x, zero = target.unconstrain(value), jnp.zeros((), target.dtype)
        return MappedPoint(x, target.lp(value), zero, jnp.zeros_like(x), x)

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> Any:
        return super().noise(target, stream, tuning), stream.fork()

    def transition(
        self, target: Target, noise: Any, point: Point, tuning: Any
    ) -> tuple[Point, Info]:
        mixture, stream = tuning.mixture, stream_in_loop(noise[1], 0, target.dtype)
        x = mixture.jump_from(target, stream, point.unmapped, _TRIES).value
        index = mixture.draw_mode(x, stream.uniform())
        mode = take(mixture.modes, index)
        local = _InMode(**vars(target), mixture=mixture, mode=mode)
        point, info = super().transition(local, noise[0], local.evaluate(mode.whiten(x)), tuning)
        stats = info.stats | {"mode": index, "n_steps": info.stats["n_steps"] + _TRIES + 2}
        return point, info.replace(stats=stats)


class _JumpTuner(AutoTuner):
    def burn_in(
        self, target: Target, noise: PyTree, point: Point, shared: Any, scratch: Any
    ) -> tuple[Point, Info, Any, PyTree]:
        """The chains start in the modes, so this is only traced."""
        idle = Info(None, {}, {}, feedback=Feedback().pack(target.dtype))
        return point, idle.replace(feedback=None), scratch, self.observe(point, idle)


class _JumpReporter(GradientReporter):
    def modes(self, tuning: Any) -> tuple[Any, bool] | None:
        weights = tuning.mixture.weights
        return weights, bool(weights.min() > _MATTERS)
