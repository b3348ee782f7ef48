"""The warm-up driver: rounds in which the chains explore apart, and then pool."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.core.arrays import (
    PyTree,
    branch,
    cond,
    fetched,
    namespace,
    repeat,
    take,
    when,
    where_they_lie,
    zeros_of,
)
from jaxmcmc.core.random import Seed
from jaxmcmc.core.target import Point
from jaxmcmc.core.transition import Info, MoveTuner, WarmupSchedule, Window
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.loop import advance, block_length
from jaxmcmc.engine.routine import Routine, moving
from jaxmcmc.engine.schedule import Schedule


class Warmup(NamedTuple):
    """A warm-up between two rounds."""

    shared: PyTree
    points: Point
    scratch: PyTree
    done: Any
    total: Any
    """It falls to `done` if the tuner ends the warm-up early."""

    def next_round(self, length: int) -> Any:
        """Its number of steps. Only the first can be short."""
        return (self.total - self.done - 1) % length + 1


class Round(NamedTuple):
    """Some chains after a round, and what they saw at each of its steps."""

    points: Point
    scratch: PyTree
    seen: PyTree
    accepted: Any
    x: PyTree
    """Only if the warm-up's draws are kept."""


def start_warmup(
    job: Job, tuning: PyTree, points: Point, total: Any, flexible: Any, length: int
) -> Warmup:
    assert job.tuner
    xp, places = namespace(points), jax.tree.leaves(points.x)
    chains, total = len(places[0]), xp.asarray(total, np.int32)
    together = xp.stack([(x == x[:1]).all() for x in places]).all() & (chains > 1)
    schedule = WarmupSchedule(total, xp.asarray(flexible, bool), together, chains, length)
    shared = job.tuner.start(job.target, tuning, schedule)
    scratch = repeat(job.tuner.scratch(job.target, shared), chains)
    return Warmup(shared, points, scratch, 0 * total, total)


def explore(
    job: Job,
    seeds: Seed,
    common: Seed,
    warmup: Warmup,
    length: int,
    keep: bool,
    method: Callable[..., PyTree] | None = None,
) -> Round:
    """One round of the tuner's `explore`, or of another such `method`."""
    tuner, target, shared = job.tuner, job.target, warmup.shared
    assert tuner

    @jax.jit
    def step(noise: PyTree, chain: tuple[Point, PyTree]) -> tuple[PyTree, Info, PyTree]:
        point, scratch = chain
        point, info, scratch, seen = (method or tuner.explore)(
            target, noise, point, shared, scratch
        )
        return (point, scratch), info, (seen, info.accepted, point.unmapped if keep else None)

    routine = Routine(
        lambda stream, _: tuner.noise(target, stream, shared), step, lambda row: row, job
    )
    chains, steps = (warmup.points, warmup.scratch), warmup.next_round(length)
    blocks = -(-length // block_length(routine, chains, length))
    sizes = {"block": -(-length // blocks), "capacity": length, "origin": warmup.done}
    chains, _, rows, _ = advance(routine, seeds, common, chains, 0, steps, **sizes)
    return Round(*chains, *rows)


def pool(job: Job, warmup: Warmup, explored: Round, steps: Any, length: int) -> Warmup:
    """Close a round of all the chains. Nothing is learnt from one of under `length` steps."""
    tuner, done = job.tuner, warmup.done + steps
    assert tuner

    def learn() -> Warmup:
        window = Window(explored.seen, explored.accepted, done, warmup.total)
        shared, scratch = tuner.pool(job.target, warmup.shared, explored.scratch, window)
        sources = tuner.sources(shared)
        points = explored.points
        if sources is not None:
            points = where_they_lie(take)(points, sources)
        total = namespace(done).where(tuner.settled(shared), done, warmup.total)
        return Warmup(shared, points, scratch, done, total)

    def skip() -> Warmup:
        return warmup._replace(points=explored.points, scratch=explored.scratch, done=done)

    return cond(steps >= length, learn, skip)


def remap(tuner: MoveTuner, refit: Callable[..., PyTree], seen: PyTree, warmup: Warmup) -> Warmup:
    """Change coordinates, if the tuner finds better ones. `refit` runs its `remap`."""
    proposal, points = refit(tuner.current(warmup.shared), seen, warmup.points)
    shared, adopted = tuner.adopt(warmup.shared, fetched(proposal))
    return warmup._replace(shared=shared, points=branch(adopted, points, warmup.points))


def tune(
    job: Job, seeds: Seed, warmup: Warmup, until: Any, length: int, keep: bool = False
) -> tuple[Warmup, PyTree]:
    """Whole rounds, up to step `until` or the end; and the last one's `Round.x`."""

    def one_round(state: tuple[Warmup, PyTree]) -> tuple[Warmup, PyTree]:
        warmup, _ = state
        explored = _round(job, seeds, warmup, length, keep)
        pooled = pool(job, warmup, explored, warmup.next_round(length), length)
        if isinstance(tuner := job.tuner, MoveTuner) and tuner.remaps(job.target):
            refit = functools.partial(tuner.remap, job.target)
            adopt = functools.partial(remap, tuner, refit, explored.seen)
            pooled = when(tuner.remap_is_due(pooled.shared), adopt, pooled)
        return pooled, explored.x

    def unfinished(state: tuple[Warmup, PyTree]) -> jax.Array:
        warmup, _ = state
        return (warmup.done < warmup.total) & (warmup.done < until)

    x = zeros_of(take(warmup.points.x, 0), len(seeds[0]), length) if keep else None
    return jax.lax.while_loop(unfinished, one_round, (warmup, x))


def _round(job: Job, seeds: Seed, warmup: Warmup, length: int, keep: bool) -> Round:
    tuner, common = job.tuner, take(seeds, 0)
    if not (job.flat and isinstance(tuner, MoveTuner)):
        return explore(job, seeds, common, warmup, length, keep)

    # The choice is made for the whole round, so that the kernel's own loop can be flattened.
    def by(method: Callable[..., PyTree], before: Round) -> Round:
        start = warmup._replace(points=before.points, scratch=before.scratch)
        return explore(job, seeds, common, start, length, keep, method)

    burn_in, move = functools.partial(by, tuner.burn_in), functools.partial(by, tuner.move)
    chains, burning = (warmup.points, warmup.scratch), tuner.burning_in(warmup.shared)
    _, _, *record = jax.eval_shape(burn_in, Round(*chains, None, None, None))
    first = Round(*chains, *zeros_of(record))
    return when(~burning, move, when(burning, burn_in, first))


def warm_up(
    job: Job, schedule: Schedule, seeds: Seed, points: Point, tuning: PyTree
) -> tuple[Point, PyTree]:
    """A whole warm-up under one trace. `sample` runs the same rounds from the host."""
    total, length = schedule.warmup, schedule.round_length
    if not total:
        return points, tuning
    if not job.tuner:
        routine = moving(job, tuning)
        sizes = {"block": block_length(routine, points, total), "capacity": 0}
        return advance(routine, seeds, take(seeds, 0), points, 0, total, **sizes).carry, tuning
    warmup = start_warmup(job, tuning, points, total, schedule.flexible, length)
    warmup, _ = tune(job, seeds, warmup, total, length)
    return warmup.points, job.tuner.finish(job.target, warmup.shared)
