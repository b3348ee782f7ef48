"""The warm-up of `CrankNicolson`: a tuned walk finds the bulk, and then the fit takes over."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, select, when
from jaxmcmc.core.random import Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Tuner, WarmupSchedule, Window
from jaxmcmc.kernels.ensemble_adaptation import RECENT, renewed
from jaxmcmc.kernels.student_mixture import StudentMixture
from jaxmcmc.kernels.walk_adaptation import WalkTuner, initial_tuning

_BATCHES = 32
"""Of the history, whose means say how many independent draws it is worth."""
_NEEDED = 300
"""Effective draws that fix the fit, besides one for each entry of a covariance matrix."""
_ACCEPTANCE = 0.3
_DRAWS_PER_TIME = 2
"""Draws to keep in each autocorrelation time. It is underestimated where tails are long."""
_MOST_REPEATS, _LEAST_STEPS = 100, 4000


class FitTuning(Struct):
    fit: StudentMixture
    step_size: jax.Array
    """The sine of a step's angle: 1 forgets the start."""
    independence_rate: jax.Array
    repeats: jax.Array
    """Proposals in each step."""
    walk: Any
    """A random walk's tuning. During warm-up, what its tuner shares."""

    @classmethod
    def initial(cls, target: Target) -> FitTuning:
        fit, walk = StudentMixture.standard(target.size, target.dtype), initial_tuning(target)
        size, rate = jnp.asarray([target.size**-0.5, 0.2], target.dtype)
        return cls(fit, size, rate, jnp.int32(1), walk)


class Shared(Struct):
    tuning: FitTuning
    history: jax.Array
    """Shaped (chain, draw, ...): recent draws, each followed by its log density."""
    repeats: jax.Array
    settled: jax.Array
    flexible: jax.Array


class FitTuner(Tuner):
    """Each step is one of the walk and one of the kernel."""

    walker: WalkTuner

    stops_early: ClassVar[bool] = True

    def steps(self, target: Target, chains: int) -> int:
        return max(self.walker.steps(target, chains), _LEAST_STEPS)

    def round_length(self, target: Target) -> int:
        return self.walker.round_length(target)

    def start(self, target: Target, tuning: FitTuning, schedule: WarmupSchedule) -> Shared:
        chains = min(schedule.chains, _BATCHES)
        batch = max(32, 2 * target.size)  # rows enough to be worth what is needed
        history = jnp.zeros((chains, _BATCHES // chains * batch, target.size + 1), target.dtype)
        walk = self.walker.start(target, tuning.walk, schedule)
        first = tuning.replace(repeats=jnp.int32(1), walk=walk)
        return Shared(first, history, tuning.repeats, schedule.flexible & False, schedule.flexible)

    def scratch(self, target: Target, shared: Shared) -> PyTree:
        return self.walker.scratch(target, shared.tuning.walk)

    def noise(self, target: Target, stream: Stream, shared: Shared) -> PyTree:
        walk = self.walker.noise(target, stream, shared.tuning.walk)
        return walk, self.kernel.noise(target, stream, shared.tuning)

    def explore(
        self, target: Target, noise: PyTree, point: Point, shared: Shared, scratch: PyTree
    ) -> tuple[Point, Info, PyTree, PyTree]:
        tuning = shared.tuning
        point, walked, scratch, _ = self.walker.explore(
            target, noise[0], point, tuning.walk, scratch
        )

        def move(state: tuple[Point, jax.Array]) -> tuple[Point, jax.Array]:
            point, info = self.kernel.move(target, noise[1], state[0], tuning)
            kinds = jnp.stack([1 - info.feedback, info.feedback])
            return point, jnp.stack([kinds, kinds * info.accepted])

        point, counts = when(
            tuning.walk.searching == 0, move, (point, jnp.zeros((2, 2), target.dtype))
        )
        return point, walked, scratch, (jnp.append(point.x, point.logdensity), counts)

    def pool(
        self, target: Target, shared: Shared, scratch: PyTree, window: Window
    ) -> tuple[Shared, PyTree]:
        (seen, counts), tuning, chains = window.seen, shared.tuning, len(shared.history)
        walk, scratch = self.walker.pool(
            target, tuning.walk, scratch, window.replace(seen=seen[..., :-1])
        )
        history = jax.vmap(renewed, (0, 0, None))(shared.history, seen[:chains, None], window.done)
        effective, root = _effective_size(history), walk.root.reshape(target.size, target.size)
        needed = min(_NEEDED + target.size**2 / 2, history[..., 0].size / 3)
        settled = shared.flexible & (effective > needed) & (tuning.walk.searching == 0)

        def refit(old: StudentMixture) -> StudentMixture:
            new = old.refitted(history[..., :-1].reshape(-1, target.size), effective, root)
            return select(jnp.isfinite(new.inverse_roots).all(), new, old)

        # A fit costs as much as a round's steps, so it waits until the history has changed.
        rounds = window.done // seen.shape[1]
        due = (rounds % (1 + rounds // 6) == 0) | (window.done >= window.total) | settled
        fit = when(due & (walk.searching == 0), refit, tuning.fit)

        tried, taken = counts.sum(axis=(0, 1))
        excess = (taken[0] - _ACCEPTANCE * tried[0]) / (tried[0] + 10)
        size = jnp.clip(tuning.step_size * jnp.exp(3 * excess), 1e-3, 1)
        # An accepted step forgets the share size^2 / 2 of what an accepted draw of the fit does.
        gains = (taken + 0.5) / (tried + 2) * jnp.stack([size**2 / 2, 1])
        rate = jnp.clip(gains[1] / gains.sum(), 0.1, 0.9)
        time = RECENT * chains * window.done.astype(target.dtype) / effective
        return shared.replace(
            tuning=FitTuning(fit, size, rate, tuning.repeats, walk),
            history=history,
            repeats=jnp.clip(jnp.ceil(time / _DRAWS_PER_TIME), 1, _MOST_REPEATS).astype(jnp.int32),
            settled=settled,
        ), scratch

    def settled(self, shared: Shared) -> Any:
        return shared.settled

    def finish(self, target: Target, shared: Shared) -> FitTuning:
        walk = self.walker.finish(target, shared.tuning.walk)
        return shared.tuning.replace(repeats=shared.repeats, walk=walk)


def _effective_size(history: jax.Array) -> jax.Array:
    """The lowest of any column or of its square, from batch means."""
    chains, _, columns = history.shape
    batches = (history - history[0, 0]).reshape(_BATCHES // chains * chains, -1, columns)
    batches = jnp.concatenate([batches, (batches - batches.mean(axis=(0, 1))) ** 2], axis=-1)
    ratios = batches.var(axis=(0, 1)) / batches.mean(axis=1).var(axis=0)
    return len(batches) * jnp.nan_to_num(jnp.nanmin(ratios), nan=1, posinf=1)
