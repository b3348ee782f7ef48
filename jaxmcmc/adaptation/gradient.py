"""The one warm-up of the gradient kernels.

Chains first approach the mass on their own. Then each round refits a pooled metric, the step size
and the trajectories' length, until the draws are worth enough. A last round confirms the step size.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.adaptation.approach import Descent, approach
from jaxmcmc.adaptation.fisher import fit_metric
from jaxmcmc.adaptation.history import History
from jaxmcmc.adaptation.stragglers import Standing, standing
from jaxmcmc.core.arrays import PyTree, select, zeros_of
from jaxmcmc.core.kernel import Info, Plan, Tuner, Window
from jaxmcmc.core.noise import Stream
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.core.target import Point, Target
from jaxmcmc.hamiltonian.dynamics import slope
from jaxmcmc.hamiltonian.moves import MAX_STEPS, Report, Style, Tuning, transition
from jaxmcmc.hamiltonian.trajectory import REFINEMENT

_ROUND = 10
_APPROACH_ROUNDS = 5
_LARGEST_STEP = 1.9


class Shared(Struct):
    tuning: Tuning
    history: History
    plan: Plan
    age: jax.Array
    """Rounds since the chains last climbed; 0 while they are approaching."""
    closing: jax.Array
    """Rounds since the metric was frozen."""
    rejection: jax.Array
    """The share of trajectories that the step size aims to lose."""
    reach: jax.Array
    """How much walls and jumps shorten the trajectories."""
    leap_rate: jax.Array
    spent: jax.Array
    """Evaluations of the density so far, by all chains."""
    heights: jax.Array
    sources: jax.Array
    """The chain that each chain goes on from."""


class Scratch(Struct):
    descent: Descent
    approaching: jax.Array


class GradientTuner(Tuner):
    acceptance: Any
    style: Style = static()
    stops_early: ClassVar[bool] = True

    def round_length(self, target: Target) -> int:
        return _ROUND

    def start(self, target: Target, tuning: Tuning, plan: Plan) -> Shared:
        one, zero = jnp.ones((), target.dtype), jnp.int32(0)
        history = History.empty(target, plan.chains, plan.round_length)
        heights = jnp.full(plan.chains, -jnp.inf, target.dtype)
        age, rejection = (
            tuning.learnt.astype(jnp.int32),
            one - jnp.asarray(self.acceptance, target.dtype),
        )
        sources = jnp.arange(plan.chains, dtype=jnp.int32)
        return Shared(
            tuning, history, plan, age, zero, rejection, one, 0 * one, 0 * one, heights, sources
        )

    def scratch(self, target: Target, shared: Shared) -> Scratch:
        return Scratch(Descent.initial(target), shared.age == 0)

    def noise(self, target: Target, stream: Stream, shared: Shared) -> PyTree:
        return stream.seed()

    def explore(
        self, target: Target, noise: PyTree, point: Point, shared: Shared, scratch: Scratch
    ) -> tuple[Point, Info, Scratch, PyTree]:
        style = self.style._replace(retries=4, forgiving=True)

        def descend() -> PyTree:
            scatter = shared.plan.scatter & (target.context is None)
            return *approach(target, noise, point, scratch.descent, scatter), Report.empty(target)

        def move() -> PyTree:
            moved, _, report = transition(target, noise, point, shared.tuning, style)
            return moved, scratch.descent, report

        point, descent, report = lax.cond(scratch.approaching, descend, move)
        seen = (point.x, slope(point), point.logdensity, report.pack())
        return point, Info(report.accepted, {}, {}), Scratch(descent, scratch.approaching), seen

    def pool(
        self, target: Target, shared: Shared, scratch: Scratch, window: Window
    ) -> tuple[Shared, Scratch]:
        x, score, logdensity, reports = window.seen
        length, plan = x.shape[1], shared.plan
        places = standing(x, score, logdensity, shared.heights)
        rounds, progress = window.done // length, window.done / window.total
        late = (rounds >= _APPROACH_ROUNDS) | (progress > 0.3)
        climbing = jnp.any(places.climbing & ~places.behind)
        age = jnp.where(
            climbing & (progress < 0.5), jnp.minimum(shared.age, 1) | late, shared.age + 1
        )

        # A chain that is behind goes on alone, and joins the leader only once it has stalled.
        rescued = (places.lost & (age > 0) & (rounds >= 3) | places.behind & (progress > 0.5)) & (
            target.context is None
        )
        approaching = (age == 0) | places.behind & ~rescued & (progress <= 0.5)
        steps = length * jnp.maximum(1, (3 * age) // 4)
        history = shared.history.extend(x, score, ~places.behind, shared.tuning.repeats, steps)
        sources = jnp.where(rescued, places.leader, jnp.arange(plan.chains)).astype(jnp.int32)
        shared = shared.replace(
            history=history, age=age, heights=places.height[sources], sources=sources
        )

        moving = (~scratch.approaching & ~places.behind).astype(target.dtype)
        totals = Report.unpack(
            jnp.sum(jnp.where(moving[:, None, None] > 0, reports, 0), axis=(0, 1))
        )
        trajectories = jnp.sum(moving) * length * shared.tuning.repeats
        means = jax.tree.map(lambda total: total / jnp.maximum(trajectories, 1), totals)
        steered, steady = self._steer(shared, means, trajectories)
        shared = select(trajectories > 0, steered, shared).replace(
            spent=shared.spent + totals.evaluations
        )
        frozen = (shared.closing > 0) | (progress > 0.9)
        shared, informed = self._refit(target, shared, means, frozen | (age == 0))
        ready = plan.flexible & informed & steady & (trajectories > 0) & ~jnp.any(places.behind)
        closing = jnp.where(
            (age > 1) & ~jnp.any(places.behind), shared.closing + (frozen | ready), 0
        )
        return shared.replace(closing=closing), scratch.replace(approaching=approaching)

    def _steer(self, shared: Shared, means: Report, count: jax.Array) -> tuple[Shared, jax.Array]:
        """Correct the step size and the reach, and say whether they were nearly right."""
        tuning = shared.tuning
        diverged = (means.diverging > 0) if self.style.mixed else (means.level > 0.03)
        rejection = jnp.where(
            diverged & (shared.age > 2),
            jnp.maximum(0.8 * shared.rejection, jnp.minimum(shared.rejection, 0.04)),
            shared.rejection,
        )
        trust = count / (count + 4.0 * shared.age)
        # Small rejection rates grow with the square of the step.
        change = jnp.log((rejection + 0.01) / (1.01 - means.smooth_acceptance)) / 2
        change -= math.log(REFINEMENT) * jnp.maximum(means.level - 0.5, 0)
        step_size = jnp.minimum(tuning.step_size * jnp.exp(trust * change), _LARGEST_STEP)
        passing = (means.first_acceptance + 0.02) / (means.smooth_acceptance + 0.02)
        reach = jnp.minimum(shared.reach * (passing / 0.4) ** trust, 1)
        steady = (jnp.abs(jnp.log(step_size / tuning.step_size)) < 0.3) & (
            jnp.abs(jnp.log(reach / shared.reach)) < 0.3
        )
        leap_rate = jnp.where(tuning.leaps, (shared.leap_rate + means.leapt) / 2, shared.leap_rate)
        tuning = tuning.replace(step_size=step_size)
        return shared.replace(
            tuning=tuning, rejection=rejection, reach=reach, leap_rate=leap_rate
        ), steady

    def _refit(
        self, target: Target, shared: Shared, means: Report, frozen: jax.Array
    ) -> tuple[Shared, jax.Array]:
        """Fit the metric and the moves to the history, and say whether it was long enough."""
        tuning, history, size = shared.tuning, shared.history, target.size
        centre, variance = history.centre_and_variance()
        rate = history.mixing_rate(variance)
        effective = history.count * jnp.tanh(rate * tuning.repeats / 2)

        def fit() -> PyTree:
            most = jnp.where(shared.age < 3, 100, 4).astype(target.dtype)
            rows = history.centred(history.x), history.centred(history.score)
            return fit_metric(*rows, history.count, most, tuning.metric)

        metric = lax.cond(frozen, lambda: tuning.metric, fit)
        spread = jnp.sqrt(variance / metric.variances)
        spread = jnp.where(jnp.isfinite(spread) & (spread > 0), spread, 1)
        # A quarter turn forgets a whitened coordinate. Wider ones turn more slowly.
        luck = jnp.exp(math.sqrt(math.log(2 * size)) / jnp.sqrt(history.count))
        width = jnp.clip(jnp.max(spread) / luck, 1, 100)
        quarter = shared.reach * math.pi / 2
        longest = jnp.minimum(
            quarter * (1.6 * width - 0.4),
            tuning.step_size * jnp.minimum(16 * shared.age, MAX_STEPS),
        )
        shortest = jnp.minimum(0.8 * quarter, longest / 1.5)
        fitted = tuning.replace(
            metric=metric, shortest=shortest, longest=longest, centre=centre, spread=spread
        )
        if self.style.mixed:
            cost = jnp.maximum(means.evaluations, 1)
            repeats = jnp.where(shared.age > 2, _repeats(rate, cost, tuning.repeats), 1)
            worthwhile = (cost >= 6) | (shared.reach < 1)
            trying = (shared.age < 6) | (shared.leap_rate > 0.02)
            fitted = fitted.replace(
                repeats=repeats, leaps=worthwhile & trying & (target.context is None)
            )
        needed = jnp.minimum(60 + 2 * size, 0.3 * history.weight.size)
        return shared.replace(tuning=select(shared.age > 0, fitted, tuning)), (
            effective > needed
        ) & (shared.age >= 3)

    def sources(self, shared: Shared) -> jax.Array:
        return shared.sources

    def settled(self, shared: Shared) -> jax.Array:
        return shared.plan.flexible & (shared.closing > 1)

    def finish(self, target: Target, shared: Shared) -> Tuning:
        return shared.tuning.replace(learnt=jnp.asarray(True))


def _repeats(rate: jax.Array, cost: jax.Array, before: jax.Array) -> jax.Array:
    """Enough trajectories that successive draws are worth storing."""
    most = jnp.clip(MAX_STEPS / cost, 1, 2 * before)
    return jnp.clip(jnp.round(0.9 / rate), 1, most).astype(jnp.int32)
