"""The one warm-up of the gradient kernels.

Chains first approach the mass on their own. Then each round refits a pooled metric and the moves,
until the draws are worth enough. A last round under the final metric confirms the step size.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.adaptation.approach import Descent, approach
from jaxmcmc.adaptation.fisher import fit_metric
from jaxmcmc.adaptation.history import History
from jaxmcmc.adaptation.mix import Controls, choose_durations, choose_mix, steer
from jaxmcmc.adaptation.stragglers import standing
from jaxmcmc.core.arrays import PyTree, select
from jaxmcmc.core.kernel import Info, Plan, Tuner, Window
from jaxmcmc.core.noise import Stream
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.core.target import Point, Target
from jaxmcmc.hamiltonian.dynamics import slope
from jaxmcmc.hamiltonian.moves import RETRIES, Report, Style, Tuning, transition

_ROUND = 10
_APPROACH_ROUNDS = 5


class Shared(Struct):
    tuning: Tuning
    history: History
    controls: Controls
    plan: Plan
    age: jax.Array
    """Rounds since the chains last climbed; 0 while they are approaching."""
    closing: jax.Array
    """Rounds since the metric became final."""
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
        return Shared(
            tuning,
            History.empty(target, plan.chains, plan.round_length),
            Controls.initial(jnp.asarray(self.acceptance, target.dtype)),
            plan,
            age=tuning.learnt.astype(target.dtype),
            closing=jnp.int32(0),
            heights=jnp.full(plan.chains, -jnp.inf, target.dtype),
            sources=jnp.arange(plan.chains, dtype=jnp.int32),
        )

    def scratch(self, target: Target, shared: Shared) -> Scratch:
        return Scratch(Descent.initial(target), shared.age == 0)

    def noise(self, target: Target, stream: Stream, shared: Shared) -> PyTree:
        return stream.seed()

    def explore(
        self, target: Target, noise: PyTree, point: Point, shared: Shared, scratch: Scratch
    ) -> tuple[Point, Info, Scratch, PyTree]:
        style = self.style._replace(retries=RETRIES, forgiving=True)

        def descend() -> PyTree:
            scatter = shared.plan.scatter & (target.context is None)
            return *approach(target, noise, point, scratch.descent, scatter), Report.empty(
                target
            ).pack()

        def move() -> PyTree:
            moved, _, report = transition(target, noise, point, shared.tuning, style)
            return moved, scratch.descent, report.pack()

        point, descent, report = lax.cond(scratch.approaching, descend, move)
        seen = (point.x, slope(point), point.logdensity, report)
        return (
            point,
            Info(Report.unpack(report).accepted, {}, {}),
            scratch.replace(descent=descent),
            seen,
        )

    def pool(
        self, target: Target, shared: Shared, scratch: Scratch, window: Window
    ) -> tuple[Shared, Scratch]:
        x, score, logdensity, reports = window.seen
        length, repeats = x.shape[1], shared.tuning.repeats.astype(target.dtype)
        places = standing(x, score, logdensity, shared.heights)
        rounds, early = window.done // length, 2 * window.done < window.total
        late = (rounds >= _APPROACH_ROUNDS) | (4 * window.done > window.total)
        climbing = early & jnp.any(places.climbing & ~places.behind)
        age = jnp.where(climbing, ((shared.age > 0) | late).astype(target.dtype), shared.age + 1)

        # A chain that is behind goes on alone, and joins the leader only once it has stalled.
        rescued = jnp.where(early, places.lost & (age > 0) & (rounds >= 3), places.behind)
        rescued &= target.context is None
        sources = jnp.where(
            rescued, places.leader.astype(jnp.int32), jnp.arange(len(x), dtype=jnp.int32)
        )
        approaching = (age == 0) | (places.behind & ~rescued & early)

        moving = ~scratch.approaching & ~places.behind
        totals = Report.unpack(jnp.sum(jnp.where(moving[:, None, None], reports, 0), axis=(0, 1)))
        count = jnp.sum(moving, dtype=target.dtype) * length * repeats
        # Kernels that do not retry would have diverged where warm-up had to.
        diverged = totals.diverging > 0 if self.style.retries else totals.level > 0.05 * count
        before = (shared.controls, shared.tuning.step_size)
        controls, step_size = select(
            count > 0, steer(*before, totals, count, age, diverged), before
        )

        kept = length * jnp.maximum(1, jnp.floor(0.75 * age))
        history = shared.history.extend(jnp.stack([x, score]), ~places.behind, repeats, kept)
        final = (shared.closing > 0) | (window.total - window.done < window.total // 10 + length)
        tuning, informed = self._refit(
            target, shared.tuning.replace(step_size=step_size), history, controls, age, final
        )
        ready = final | (shared.plan.flexible & informed & controls.steady)
        closing = jnp.where(
            (age > 1) & ~jnp.any(places.behind), shared.closing + ready.astype(jnp.int32), 0
        )
        tuning = select(age > 0, tuning, shared.tuning)
        shared = Shared(
            tuning, history, controls, shared.plan, age, closing, places.height[sources], sources
        )
        return shared, scratch.replace(approaching=approaching)

    def _refit(
        self,
        target: Target,
        tuning: Tuning,
        history: History,
        controls: Controls,
        age: jax.Array,
        final: jax.Array,
    ) -> tuple[Tuning, jax.Array]:
        """Fit the metric and the moves to the history, and say whether it was long enough."""
        seen = history.digest()

        def fit() -> PyTree:
            # Near walls only the draws' own covariance says anything, and it needs many of them.
            doubt = (1 - controls.passing) * target.size / seen.effective
            most = jnp.where(age < 3, 100, jnp.full_like(age, 4))
            return fit_metric(seen.x, seen.score, seen.count, most, tuning.metric, doubt)

        # A large fit costs more than a round, so it waits until the history has grown by 40%.
        due = (target.size <= 16) | (jnp.floor(2 * jnp.log2(age + 0.01)) > 2 * jnp.log2(age - 0.99))
        metric = lax.cond((age > 0) & due & ~(final & (age > 1)), fit, lambda: tuning.metric)
        spread = jnp.sqrt(seen.variance / metric.variances)
        spread = jnp.where(jnp.isfinite(spread) & (spread > 0), spread, 1)
        # The largest of many noisy estimates is too high by about this much.
        luck = jnp.exp(jnp.sqrt(math.log(2 * target.size) / seen.count))
        tuning = tuning.replace(metric=metric, centre=seen.centre, spread=spread)
        width = jnp.clip(jnp.max(spread) / luck, 1, 100)
        tuning = choose_durations(tuning, controls, width, age)
        if self.style.mixed:
            tuning = choose_mix(target, tuning, controls, seen.rate, width, age)
        # A nearly Gaussian density is known from few draws. Others have tails to find.
        needed = (60 + 2 * target.size) * jnp.clip(controls.cost, 1, 2.5)
        needed = jnp.minimum(needed, 0.35 * history.weight.size)
        return tuning, (seen.effective > needed) & (age >= 3) & due

    def sources(self, shared: Shared) -> jax.Array:
        return shared.sources

    def settled(self, shared: Shared) -> jax.Array:
        return shared.plan.flexible & (shared.closing > 1)

    def finish(self, target: Target, shared: Shared) -> Tuning:
        return shared.tuning.replace(learnt=jnp.asarray(True))
