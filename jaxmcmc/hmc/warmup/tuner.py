"""The one warm-up of the gradient kernels. It takes any transition, in three phases."""

import math
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, branch, cond, fetched, namespace, when, where_they_lie
from jaxmcmc.core.backend import chain_width
from jaxmcmc.core.random import Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import MappedPoint, Point, Target
from jaxmcmc.core.transition import Info, MoveTuner, WarmupSchedule, Window
from jaxmcmc.hierarchy.sites import fit_sites
from jaxmcmc.hierarchy.target import Hierarchical
from jaxmcmc.hmc.fisher import fit_metric
from jaxmcmc.hmc.integrator import finite_gradient
from jaxmcmc.hmc.trajectory import MAX_LEAPFROGS
from jaxmcmc.hmc.tuning import Feedback
from jaxmcmc.hmc.warmup.burn_in import BurnIn, burn_in
from jaxmcmc.hmc.warmup.history import History
from jaxmcmc.hmc.warmup.settings import SETTINGS
from jaxmcmc.hmc.warmup.step_size import StepSizeAdaptation
from jaxmcmc.hmc.warmup.stragglers import Standing, standing
from jaxmcmc.tracing.batching import in_batches


class Phase:
    BURN_IN = np.int32(0)
    """Each chain heads for the typical set on its own. Later phases move by the kernel itself."""
    METRIC = np.int32(1)
    """Each round refits the metric, the step size and the moves, until the draws suffice."""
    STEP_SIZE = np.int32(2)
    """The metric is final, and the step size settles under it."""
    DONE = np.int32(3)


class Fit(NamedTuple):
    """The draws as the metric sees them."""

    centre: Any
    spread: Any
    """Each coordinate's standard deviation, over the metric's."""
    width: Any
    """The largest spread, allowing for noise."""
    decay: Any
    sufficient: Any
    """Whether there were draws enough to fix the metric."""


class Shared(Struct):
    phase: Any
    rounds: Any
    """Since the chains last climbed."""
    tuning: Any
    history: History
    step: StepSizeAdaptation
    fit: Fit
    schedule: WarmupSchedule
    heights: Any
    sources: Any
    """The chain that each chain goes on from."""
    idle_until: Any
    remaps: Any
    """How often the sites of a hierarchy's map have been replaced."""
    remap_is_due: Any


class GradientTuner(MoveTuner):
    kernel: Any

    stops_early: ClassVar[bool] = True

    def round_length(self, target: Target) -> int:
        return SETTINGS.round_length

    def start(self, target: Target, tuning: Any, schedule: WarmupSchedule) -> Shared:
        xp, chains, dtype = namespace((self, tuning, schedule)), schedule.chains, target.dtype
        if target.context is not None:
            schedule = schedule.replace(scatter=np.False_)
        elif chains >= SETTINGS.many_chains:
            apart = xp.where(tuning.superchains > 0, tuning.superchains, chains)
            tuning = tuning.replace(
                superchains=xp.where(schedule.scatter, np.int32(SETTINGS.superchains), apart)
            )
        ones = xp.ones(target.size, dtype)
        return Shared(
            xp.where(tuning.learnt, Phase.METRIC, Phase.BURN_IN),
            tuning.learnt.astype(dtype),
            tuning,
            History.empty(target, chains, schedule.round_length, xp),
            StepSizeAdaptation.initial(1 - xp.asarray(self.kernel.target_acceptance, dtype)),
            Fit(0 * ones, ones, ones[0], ones[0], np.False_),
            schedule,
            heights=xp.full(chains, -np.inf, dtype),
            sources=xp.arange(chains, dtype=np.int32),
            idle_until=np.int32(0),
            remaps=tuning.learnt.astype(dtype) * SETTINGS.young,
            remap_is_due=np.False_,
        )

    def inherited(self, target: Any, earlier: Shared) -> Any:
        """A first tuning for a target that recentres, from a warm-up that did not."""
        tuning, scale = fetched(self.kernel.init(target)), np.array(earlier.tuning.metric.scale)
        for block in target.hierarchy.blocks:
            scale[block.members] = 1
        metric, superchains = tuning.metric.replace(scale=scale), earlier.tuning.superchains
        return tuning.replace(metric=metric, superchains=superchains, learnt=np.True_)

    def scratch(self, target: Target, shared: Shared) -> BurnIn:
        return BurnIn.initial(target, namespace(shared))

    def noise(self, target: Target, stream: Stream, shared: Shared) -> PyTree:
        return self.kernel.noise(target, stream, shared.tuning), stream.fork()

    def burning_in(self, shared: Shared) -> Any:
        return shared.phase == Phase.BURN_IN

    def burn_in(
        self, target: Target, noise: PyTree, point: Point, shared: Shared, scratch: BurnIn
    ) -> tuple[Point, Info, BurnIn, PyTree]:
        target = self.kernel.tuned(target, shared.tuning)
        point, scratch = burn_in(target, noise[1], point, scratch, shared.schedule.scatter)
        return point, Info(None, {}, {}), scratch, _seen(point, Feedback().pack(target.dtype))

    def move(
        self, target: Target, noise: PyTree, point: Point, shared: Shared, scratch: BurnIn
    ) -> tuple[Point, Info, BurnIn, PyTree]:
        point, info = self.kernel.move(target, noise[0], point, shared.tuning)
        return point, Info(None, {}, {}), scratch, self.observe(point, info)

    def current(self, shared: Shared) -> Any:
        return shared.tuning

    def observe(self, point: Point, info: Info) -> tuple[Any, ...]:
        if info.feedback is not None:
            return _seen(point, info.feedback)
        diverging = info.faults.get("diverging", False)
        feedback = Feedback(
            trajectories=1,
            acceptance=info.accepted,
            smooth_acceptance=info.accepted,
            unstable=diverging,
            diverging=diverging,
            evaluations=info.stats.get("n_steps", 1),
            accepted=info.accepted,
        )
        return _seen(point, feedback.pack(point.x.dtype))

    def places(self, seen: tuple[Any, ...]) -> Any:
        return seen[-1] if len(seen) > 3 else seen[0]

    def remaps(self, target: Target) -> bool:
        return isinstance(target, Hierarchical) and target.hierarchy.has_sites

    def remap_is_due(self, shared: Shared) -> Any:
        return shared.remap_is_due

    def remap(self, target: Target, tuning: Any, seen: PyTree, points: Point) -> PyTree:
        recent = np.s_[: SETTINGS.remap_chains, seen[0].shape[1] // 4 :]
        target = self.kernel.tuned(target, tuning)
        sites, change = fit_sites(target, seen[-1][recent], seen[0][recent])
        relocate = target.replace(sites=sites).locate
        moved = in_batches(relocate, chain_width(len(points.x)))(points.unmapped)
        sound = jnp.isfinite(moved.logdensity).all() & jnp.isfinite(moved.x).all()
        return (sites, jnp.where(sound, change, 0)), moved

    def adopt(self, shared: Shared, proposal: PyTree) -> tuple[Shared, Any]:
        (sites, change), xp = proposal, namespace(shared)
        # The draws so far are in the old coordinates. After a great change, so is the metric,
        # unless it was learnt: those chains are in the typical set, and have no burn-in compiled.
        afresh = (change > SETTINGS.great_change) & ~shared.tuning.learnt
        renewed = shared.replace(
            tuning=shared.tuning.replace(sites=sites),
            phase=xp.where(afresh, Phase.BURN_IN, shared.phase),
            rounds=0 * shared.rounds,
            remaps=shared.remaps + 1,
            heights=xp.full_like(shared.heights, -np.inf),
        )
        adopted = change > SETTINGS.least_change * shared.remaps
        return branch(adopted, renewed, shared), adopted

    def idle_until(self, shared: Shared) -> Any:
        return shared.idle_until

    def explore(
        self, target: Target, noise: PyTree, point: Point, shared: Shared, scratch: BurnIn
    ) -> tuple[Point, Info, BurnIn, PyTree]:
        def burn(state: tuple[Point, BurnIn]) -> tuple[Point, BurnIn]:
            point, _, scratch, _ = self.burn_in(target, noise, state[0], shared, state[1])
            return point, scratch

        def move(state: tuple[Point, PyTree]) -> tuple[Point, PyTree]:
            moved, _, _, seen = self.move(target, noise, point, shared, scratch)
            return moved, seen

        point, scratch = when(self.burning_in(shared), burn, (point, scratch))
        unmoved = point, _seen(point, Feedback().pack(target.dtype))
        point, seen = when(~self.burning_in(shared), move, unmoved)
        return point, Info(Feedback(*seen[2][:-1]).accepted > 0, {}, {}), scratch, seen

    def pool(
        self, target: Target, shared: Shared, scratch: BurnIn, window: Window
    ) -> tuple[Shared, BurnIn]:
        idle = window.done < shared.idle_until
        shared = cond(idle, lambda: shared, lambda: self._update(target, shared, window))
        if self.remaps(target):
            whole = shared.rounds.astype(np.int32)
            due = (shared.phase <= Phase.METRIC) & ((whole & (whole - 1)) == 0) & ~idle
            shared = shared.replace(remap_is_due=due & (window.done <= window.total // 2))
        return shared, scratch

    def _update(self, target: Target, shared: Shared, window: Window) -> Shared:
        seen = fetched(where_they_lie(_digest)(*window.seen[:3]))
        xp, (chains, length) = namespace(seen), seen.logdensity.shape
        places = standing(window.seen[0], window.seen[1], seen.logdensity, shared.heights)
        if target.context is not None:  # a block's density changes with the other blocks
            nobody = np.zeros(chains, bool)
            places = places._replace(behind=nobody, stalled=nobody)

        # Many chains from one start gather in superchains, which then begin at one point each.
        sources = xp.arange(chains, dtype=np.int32)
        gather = (
            shared.schedule.scatter & (shared.tuning.superchains > 0) & (window.done < 2 * length)
        )
        sources = xp.where(gather, sources % SETTINGS.superchains, sources)
        lost = places.stalled & (window.done >= SETTINGS.young * length)
        sources = xp.where(lost, places.leader, sources)
        shared = shared.replace(sources=sources, heights=places.height[sources])

        climbing = (places.trend * ~places.behind).mean() > SETTINGS.climbing_share
        climbing &= window.done < window.total // 2
        straggling = places.behind.mean(dtype=target.dtype) > SETTINGS.straggling_share
        patience = xp.minimum(SETTINGS.burn_in_rounds * length, window.total // 4)
        burning = self.burning_in(shared) & (climbing | straggling) & (window.done < patience)

        def learn() -> Shared:
            rounds = xp.where(climbing, 1, shared.rounds + 1)
            read = window.replace(seen=seen)
            return self._learn(target, shared.replace(rounds=rounds), read, places, straggling)

        return cond(burning, lambda: shared, learn)

    def _learn(
        self, target: Target, shared: Shared, window: Window, places: Standing, straggling: Any
    ) -> Shared:
        """Update the step size, the metric and the moves from a round, and go on to a phase."""
        x, score, feedback, _ = window.seen
        xp, length, rounds, kept = namespace(x), x.shape[1], shared.rounds, ~places.behind
        by_chain = feedback * kept[:, None]
        totals = Feedback(*by_chain.sum(axis=0))
        before = shared.step, shared.tuning.step_size
        step, step_size = cond(
            totals.trajectories > 0,
            lambda: shared.step.update(before[1], by_chain, rounds),
            lambda: before,
        )
        repeats = xp.maximum(totals.trajectories / (length * kept.sum(dtype=x.dtype)), 1)
        steps = length * xp.maximum(1, xp.floor(SETTINGS.history_share * rounds))
        shared = shared.replace(
            step=step,
            tuning=shared.tuning.replace(step_size=step_size),
            history=shared.history.extend(x, score, kept, repeats, steps),
        )

        # The metric is fixed in time for the step size to settle, however the warm-up ends.
        ending = xp.minimum(window.total // 8, SETTINGS.step_size_rounds * length) + length
        late = window.total - window.done < ending
        final = (late | (shared.phase == Phase.STEP_SIZE)) & (rounds > 1)
        grown = xp.floor(2 * xp.log2(rounds + 0.01)) > 2 * xp.log2(rounds - 0.99)
        tuning, fit = cond(
            grown | (target.size <= SETTINGS.always_refit) | (shared.idle_until > 0),
            lambda: self._refit(target, shared, final),
            lambda: (shared.tuning, shared.fit._replace(sufficient=np.False_)),
        )
        shared = shared.replace(tuning=tuning, fit=fit)

        calm, flexible = (rounds > 1) & ~straggling, shared.schedule.flexible
        ready = calm & fit.sufficient & step.steady
        phase = xp.where(calm & (late | (ready & flexible)), Phase.STEP_SIZE, Phase.METRIC)
        phase = xp.where(calm & flexible & (shared.phase == Phase.STEP_SIZE), Phase.DONE, phase)
        # A warm-up of fixed length that could have ended updates only when its length has doubled.
        pause = xp.minimum(2 * window.done, window.total - ending)
        return shared.replace(
            phase=phase,
            tuning=self.choose_moves(target, shared),
            idle_until=branch(ready & ~flexible & ~places.stalled.any(), pause, np.int32(0)),
        )

    def _refit(self, target: Target, shared: Shared, final: Any) -> tuple[Any, Fit]:
        seen, old, rounds = (
            shared.history.estimate(shared.tuning.metric.scale),
            shared.tuning.metric,
            shared.rounds,
        )
        xp, size = namespace(seen.x), target.size
        # Near walls only the draws' own covariance says anything, and it needs many of them.
        doubt = (1 - shared.step.passing) * size / seen.effective
        most = xp.where(rounds < SETTINGS.young, *np.asarray(SETTINGS.inflation, target.dtype))
        metric = cond(
            final, lambda: old, lambda: fit_metric(seen.x, seen.score, seen.rows, most, old, doubt)
        )
        spread = xp.sqrt(seen.variance / metric.variances)
        spread = xp.where(xp.isfinite(spread) & (spread > 0), spread, 1)
        # The largest of many noisy estimates is too high by about this much.
        luck = xp.exp(xp.sqrt(math.log(2 * size) / seen.rows))
        width = xp.clip(spread.max() / luck, 1, SETTINGS.widest)

        base, each = SETTINGS.needed_draws
        needed = (base + each * size) * xp.clip(shared.step.cost, 1, SETTINGS.needed_factor)
        enough = seen.effective > xp.minimum(
            needed, SETTINGS.full_history * shared.history.weight.size
        )
        enough |= (rounds >= SETTINGS.saturated) & (shared.schedule.chains >= SETTINGS.many_chains)
        times = rounds * shared.schedule.round_length * seen.effective / seen.rows
        sufficient = enough & (times > SETTINGS.autocorrelation_times) & (rounds >= SETTINGS.young)
        fit = Fit(seen.centre, spread, width, seen.decay, sufficient)
        return shared.tuning.replace(metric=metric), fit

    def choose_moves(self, target: Target, shared: Shared) -> Any:
        """The integration times. A quarter turn forgets a whitened Gaussian coordinate."""
        tuning, step, xp = shared.tuning, shared.step, namespace(shared.step)
        quarter = step.shortening * math.pi / 2
        # Small steps mean a density far from Gaussian, whose tails turn more slowly than its bulk.
        tails = 0.7 * xp.clip(SETTINGS.largest_step - tuning.step_size, 0, 0.8)
        wanted = quarter * (1.6 * shared.fit.width - 0.4 + tails)
        steps = xp.minimum(SETTINGS.growth * shared.rounds, MAX_LEAPFROGS)
        affordable = xp.maximum(tuning.longest * SETTINGS.budget / step.dearest, tuning.step_size)
        longest = xp.minimum(xp.minimum(wanted, affordable), tuning.step_size * steps)
        return tuning.replace(shortest=xp.minimum(0.8 * quarter, longest / 1.5), longest=longest)

    def sources(self, shared: Shared) -> Any:
        return shared.sources

    def settled(self, shared: Shared) -> Any:
        return shared.phase == Phase.DONE

    def finish(self, target: Target, shared: Shared) -> Any:
        return shared.tuning.replace(learnt=np.True_)


class _Digest(NamedTuple):
    """What `pool` needs of most rounds, which is little to copy from a device."""

    x: Any
    score: Any
    """Of the chains that the history holds."""
    feedback: Any
    """Summed for each chain."""
    logdensity: Any


def _digest(x: Any, score: Any, figures: Any) -> _Digest:
    few = slice(SETTINGS.history_chains)
    return _Digest(x[few], score[few], figures[..., :-1].sum(axis=1), figures[..., -1])


def _seen(point: Point, feedback: Any) -> tuple[Any, ...]:
    """`x`, its score, the feedback followed by the log density, and `unmapped` if that differs."""
    seen = point.x, finite_gradient(point), jnp.append(feedback, point.logdensity)
    return (*seen, point.place) if isinstance(point, MappedPoint) else seen
