"""The one warm-up of the gradient kernels.

Chains first approach the mass on their own. Then each round refits a pooled metric and the moves,
until the draws are worth enough. A last round under the final metric confirms the step size.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, branch
from jaxmcmc.core.backend import on_cpu
from jaxmcmc.core.random import Stream
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Tuner, WarmupSchedule, Window
from jaxmcmc.hmc import moves
from jaxmcmc.hmc.burn_in import Descent, approach
from jaxmcmc.hmc.fisher import fit_metric
from jaxmcmc.hmc.history import History
from jaxmcmc.hmc.integrator import finite_gradient
from jaxmcmc.hmc.mix import Controls, choose_durations, choose_mix, steer
from jaxmcmc.hmc.moves import Report, Style, transition
from jaxmcmc.hmc.stragglers import standing
from jaxmcmc.hmc.tuning import RETRIES, Tuning

MANY_CHAINS = 200
"""From this many on, chains keep in step where they can, and start in groups for nested R-hat."""

_SUPERCHAINS = 32
_ROUND = 10
_APPROACH_ROUNDS = 5


class Shared(Struct):
    tuning: Tuning
    history: History
    controls: Controls
    schedule: WarmupSchedule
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

    def start(self, target: Target, tuning: Tuning, schedule: WarmupSchedule) -> Shared:
        superchains = tuning.superchains
        if schedule.chains >= MANY_CHAINS and target.context is None:
            apart = jnp.where(superchains > 0, superchains, schedule.chains)
            superchains = jnp.where(schedule.scatter, _SUPERCHAINS, apart)
        rejection = 1 - jnp.asarray(self.acceptance, target.dtype)
        if self.style.mixed and schedule.chains >= MANY_CHAINS:
            rejection /= 3  # so that retries become needless
        return Shared(
            tuning.replace(retries=jnp.int32(RETRIES), superchains=superchains),
            History.empty(target, schedule.chains, schedule.round_length),
            Controls.initial(rejection),
            schedule,
            age=tuning.learnt.astype(target.dtype),
            closing=jnp.int32(0),
            heights=jnp.full(schedule.chains, -jnp.inf, target.dtype),
            sources=jnp.arange(schedule.chains, dtype=jnp.int32),
        )

    def scratch(self, target: Target, shared: Shared) -> Scratch:
        return Scratch(Descent.initial(target), shared.age == 0)

    def noise(self, target: Target, stream: Stream, shared: Shared) -> PyTree:
        return moves.noise(stream)

    def explore(
        self, target: Target, noise: PyTree, point: Point, shared: Shared, scratch: Scratch
    ) -> tuple[Point, Info, Scratch, PyTree]:
        # One of the two loops takes no turns. Under vmap, a branch would always run both.
        scatter = shared.schedule.scatter & (target.context is None)
        point, descent = approach(
            target, noise[0], point, scratch.descent, scatter, scratch.approaching
        )
        style = self.style._replace(warming=True)
        point, info, report = transition(
            target, noise, point, shared.tuning, style, idle=scratch.approaching
        )
        seen = (point.x, finite_gradient(point), point.logdensity, report)
        return point, Info(info.accepted, {}, {}), scratch.replace(descent=descent), seen

    def pool(
        self, target: Target, shared: Shared, scratch: Scratch, window: Window
    ) -> tuple[Shared, Scratch]:
        x, score, logdensity, reports = window.seen
        length, repeats = x.shape[1], shared.tuning.repeats.astype(target.dtype)
        places = standing(x, score, logdensity, shared.heights)
        rounds, early = lax.div(window.done, jnp.int32(length)), window.done < window.total >> 1
        overdue = (rounds >= _APPROACH_ROUNDS) | (window.done > window.total >> 2)
        # Among many chains, a few always seem to climb, or to lag, by chance.
        climbing = early & (jnp.mean(jnp.where(places.behind, 0, places.climbing)) > 0.1)
        together = jnp.mean(places.behind) < 0.02
        age = jnp.where(climbing, ((shared.age > 0) | overdue).astype(target.dtype), shared.age + 1)

        # A chain that is behind goes on alone, and joins the leader only once it has stalled.
        patient = early & (shared.closing == 0)
        rescued = jnp.where(patient, places.lost & (age > 0) & (rounds >= 3), places.behind)
        rescued &= target.context is None
        sources = jnp.where(rescued, places.leader.astype(jnp.int32), _ancestors(shared, rounds))
        approaching = (age == 0) | (places.behind[sources] & patient)

        moving = ~scratch.approaching & ~places.behind
        totals = Report(*jnp.sum(jnp.where(moving[:, None, None], reports, 0), axis=(0, 1)))
        count = jnp.sum(moving, dtype=target.dtype) * length * repeats
        # Kernels that do not retry would have diverged where warm-up had to.
        routine = 2 + count * (0.01 + 2 * (1 - self.acceptance) ** 2)
        diverged = totals.diverging > 0 if self.style.mixed else totals.level > routine
        before = (shared.controls, shared.tuning.step_size)
        controls, step_size = branch(
            count > 0, steer(*before, totals, count, age, diverged), before
        )

        kept = length * jnp.maximum(1, jnp.floor(0.75 * age))
        history = shared.history.extend(jnp.stack([x, score]), ~places.behind, repeats, kept)
        final = (shared.closing > 0) | (window.total - window.done < (window.total >> 3) + length)
        tuning = shared.tuning.replace(step_size=step_size)
        # A large fit costs more than a round, so it waits until the history has grown by 40%.
        grown = jnp.floor(2 * jnp.log2(age + 0.01)) > 2 * jnp.log2(age - 0.99)
        tuning, informed = lax.cond(
            (age > 0) & (grown | (target.size <= 16)),
            lambda: self._refit(target, tuning, history, controls, age, final, len(x)),
            lambda: (tuning, jnp.asarray(False)),
        )
        ready = final | (shared.schedule.flexible & informed & controls.steady)
        closing = jnp.where((age > 1) & together, shared.closing + ready.astype(jnp.int32), 0)
        heights = places.height[sources]
        shared = Shared(tuning, history, controls, shared.schedule, age, closing, heights, sources)
        return shared, scratch.replace(approaching=approaching)

    def _refit(
        self,
        target: Target,
        tuning: Tuning,
        history: History,
        controls: Controls,
        age: jax.Array,
        final: jax.Array,
        chains: int,
    ) -> tuple[Tuning, jax.Array]:
        """Fit the metric and the moves to the history, and say whether it was long enough."""
        seen = history.digest()

        def fit() -> PyTree:
            # Near walls only the draws' own covariance says anything, and it needs many of them.
            doubt = (1 - controls.passing) * target.size / seen.effective
            most = jnp.where(age < 3, 100, jnp.full_like(age, 4))
            return fit_metric(seen.x, seen.score, seen.rows, most, tuning.metric, doubt)

        metric = lax.cond(final & (age > 1), lambda: tuning.metric, fit)
        spread = jnp.sqrt(seen.variance / metric.variances)
        spread = jnp.where(jnp.isfinite(spread) & (spread > 0), spread, 1)
        # The largest of many noisy estimates is too high by about this much.
        luck = jnp.exp(jnp.sqrt(math.log(2 * target.size) / seen.rows))
        width = jnp.clip(jnp.max(spread) / luck, 1, 100)
        tuning = tuning.replace(metric=metric, centre=seen.centre, spread=spread)
        tuning = choose_durations(tuning, controls, width, age)
        if self.style.mixed:
            tuning = choose_mix(target, tuning, controls, seen.rate, width, age, chains)
        # A nearly Gaussian density is known from few draws. Others have tails to find.
        needed = (60 + 2 * target.size) * jnp.clip(controls.cost, 1, 2.5)
        enough = seen.effective > jnp.minimum(needed, 0.35 * history.weight.size)
        burnt_in = age * _ROUND * seen.effective > 10 * seen.rows
        # Many chains have shown all that the history can hold long before the step limit.
        saturated = (age >= 20) & (chains >= MANY_CHAINS)
        return tuning, (enough | saturated) & burnt_in & (age >= 3)

    def sources(self, shared: Shared) -> jax.Array:
        return shared.sources

    def settled(self, shared: Shared) -> jax.Array:
        return shared.schedule.flexible & (shared.closing > 1)

    def finish(self, target: Target, shared: Shared) -> Tuning:
        # Many chains do without retries if they can. On an accelerator, one holds up all the rest.
        rare = shared.controls.retried < (0.0005 if on_cpu() else 0.005)
        in_step = rare & (shared.schedule.chains >= MANY_CHAINS)
        retries = jnp.where(in_step, 0, shared.tuning.retries)
        return shared.tuning.replace(retries=retries, learnt=jnp.asarray(True))


def _ancestors(shared: Shared, rounds: jax.Array) -> jax.Array:
    """Each chain itself, except that the first round gathers each superchain at one point."""
    chains = jnp.arange(shared.schedule.chains, dtype=jnp.int32)
    gathers = (rounds == 1) & shared.schedule.scatter & (shared.tuning.superchains > 0)
    return jnp.where(gathers, chains % _SUPERCHAINS, chains)
