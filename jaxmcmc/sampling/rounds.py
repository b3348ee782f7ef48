"""A tuner's warm-up under `sample`: which parts of a round are compiled, and which run in NumPy."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, blank_of, fetched, stacked, take, template_of
from jaxmcmc.core.backend import STEP_WORK, is_light
from jaxmcmc.core.random import WARMING, Seed, chain_seeds
from jaxmcmc.core.target import Point
from jaxmcmc.core.transition import MoveTuner
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.prepare import Setup
from jaxmcmc.engine.warmup import Round, Warmup, explore, pool, remap, start_warmup, tune
from jaxmcmc.hmc.warmup.settings import SETTINGS
from jaxmcmc.sampling.compiling import Program
from jaxmcmc.sampling.programs import NUMBER, SEED, Programs
from jaxmcmc.sampling.threads import ThreadPool

_SMALL_ROUND = 2**21
"""In numbers computed. Sharing out a round that is smaller costs more than it takes."""


class Rounds:
    """Groups explore on the threads, and a compiled program pools them."""

    def __init__(
        self, setup: Setup, programs: Programs, leaves: list[jax.Array], keep: bool
    ) -> None:
        self.job, self.schedule, self._resumed = setup.job, setup.schedule, setup.starts.resumed
        self.length = setup.schedule.round_length
        self.programs, self.groups, self.leaves, self.keep = programs, programs.groups, leaves, keep
        self.seeds = chain_seeds(setup.seed, WARMING, self.groups.chains)
        self._parts = self.groups.split(self.seeds)
        if self.groups.resident:
            self._parts = jax.device_put(self._parts)
        self._compile()

    def start(self, tuning: PyTree, points: Point) -> Warmup:
        total, flexible = np.int32([self.schedule.warmup, self.schedule.flexible])
        return self._start(self.leaves, tuning, points, total, flexible)

    def advance(self, warmup: Warmup, threads: ThreadPool) -> tuple[Warmup, PyTree, PyTree]:
        """After a round or more: the warm-up, its tuning if it ended now, and any kept `x`."""
        explored = self._over_groups(functools.partial(self._explore, self.leaves), warmup, threads)
        return *self._pool(self.leaves, _shared(warmup), explored), explored.x

    def _compile(self) -> None:
        like = self._compile_start()
        self._explore = self._exploring(like, _explore, level=3)
        explored = stacked(template_of(self._explore.output, skip_axes=1), self.groups.chains)
        self._pool = self._program(_pool, _shared(like), explored, level=1)

    def _program(self, function: Callable[..., PyTree], *templates: PyTree, level: int) -> Program:
        bound = functools.partial(function, self.length, self.keep)
        return self.programs.compiled((function, *bound.args), bound, *templates, level=level)

    def _compile_start(self) -> Warmup:
        inputs = self.programs.tuning, self.programs.points, NUMBER, NUMBER
        self._start = self._program(_start, *inputs, level=0)
        return self._start.output

    def _exploring(self, like: Warmup, function: Callable[..., Round], level: int) -> Program:
        of_group = self.programs.of_group
        chains = of_group(template_of((like.points, like.scratch), skip_axes=1))
        inputs = of_group(SEED), SEED, _shared(like), chains
        return self._program(function, *inputs, level=level)

    def _over_groups(
        self,
        explore: Callable[..., Round],
        warmup: Warmup,
        threads: ThreadPool,
        alone: bool = False,
    ) -> Round:
        parts = self.groups.split((warmup.points, warmup.scratch))
        common, shared = take(self.seeds, 0), _shared(warmup)

        def task(group: int) -> Round:
            explored = explore(self._parts[group], common, shared, parts[group])
            return explored if alone else jax.block_until_ready(explored)

        return self.groups.join(threads.map(task, alone))


class FusedRounds(Rounds):
    """One program runs many rounds of all the chains, as under `run`."""

    def advance(self, warmup: Warmup, threads: ThreadPool) -> tuple[Warmup, PyTree, PyTree]:
        done, began = int(warmup.done), time.perf_counter()
        until = min(done + (1 if self.keep else self._tune.chunk_steps), self.schedule.warmup)
        warmup, tuning, x = self._tune(self.leaves, self.seeds, warmup, np.int32(until))
        self._tune.steps_per_second = (int(warmup.done) - done) / (time.perf_counter() - began)
        return warmup, tuning, x

    def _compile(self) -> None:
        seeds = stacked(SEED, self.groups.chains)
        self._tune = self._program(_tune, seeds, self._compile_start(), NUMBER, level=1)


class HostRounds(Rounds):
    """For a `MoveTuner`: the sampling program explores, and NumPy pools."""

    def start(self, tuning: PyTree, points: Point) -> Warmup:
        total, flexible = self.schedule.warmup, self.schedule.flexible
        tuning = jax.tree.map(np.asarray, tuning)
        return start_warmup(self.job, tuning, points, total, flexible, self.length)

    def advance(self, warmup: Warmup, threads: ThreadPool) -> tuple[Warmup, PyTree, PyTree]:
        tuner, length, done = self._tuner, self.length, int(warmup.done)
        steps, stepping = int(warmup.next_round(length)), self._stepping
        if burning := tuner.burning_in(warmup.shared):
            program = self._burn_in_program
            explore = functools.partial(program, self.leaves)
        else:
            if not self.keep:
                idle = min(tuner.idle_until(warmup.shared) - done - 1, stepping.chunk_steps)
                steps += max(0, idle) // length * length
            span = np.int32([done, done + steps, length])
            program, explore = stepping, functools.partial(self._move, span)
        began, alone = time.perf_counter(), steps < program.steps_per_second * _BRIEF
        explored = self._over_groups(explore, warmup, threads, alone)
        turns = self.groups.number if alone else threads.turns
        if self.programs.timed and (burning or not alone):
            program.steps_per_second = steps * turns / (time.perf_counter() - began)
        if explored.seen[0].shape[1] > length:
            explored = explored._replace(seen=take(explored.seen, np.s_[:, :length]))
        with np.errstate(all="ignore"):
            pooled = pool(self.job, warmup, explored, steps, length)
            if self._remap and tuner.remap_is_due(pooled.shared):
                refit = functools.partial(self._remap, self.leaves)
                pooled = remap(tuner, refit, explored.seen, pooled)
        pooled = pooled._replace(shared=jax.tree.map(_like, pooled.shared, warmup.shared))
        return pooled, tuner.finish(self.job.target, pooled.shared), tuner.places(explored.seen)

    def take_over(self, earlier: Warmup, x: Any, tuning: Any) -> Warmup | None:
        """From a warm-up with another map, and its last round. None if this map fails there."""
        assert self._remap
        seen = *blank_of(self._seen[:-1]), x
        points = self.blank.points.replace(place=earlier.points.unmapped)
        for _ in range(SETTINGS.first_fits):
            (sites, _), points = fetched(self._remap(self.leaves, tuning, seen, points))
            tuning = tuning.replace(sites=sites)
        if not np.isfinite(np.asarray(points.logdensity)).all():
            return None
        return self.start(tuning, points)._replace(done=earlier.done)

    def burn_in(self, seeds: Seed, chains: PyTree, done: int, steps: int) -> Round:
        """Part of a round for a group of other points and scratch, which first scatter."""
        shared = self.blank.shared
        shared = shared.replace(schedule=shared.schedule.replace(scatter=np.True_))
        warmup = Warmup(shared, None, None, np.int32(done), np.int32(done + steps))  # type: ignore[arg-type]
        return self._burn_in_program(self.leaves, seeds, take(seeds, 0), warmup, chains)

    @functools.cached_property
    def _burn_in_program(self) -> Program:
        level = 1 if is_light(self.job.cost, self.groups.chains) else 3
        return self._exploring(template_of(self.blank), _burn_in, level)

    def _move(self, span: Any, seeds: Seed, common: Seed, warmup: Warmup, chains: PyTree) -> Round:
        (points, scratch), tuning = chains, self._tuner.current(warmup.shared)
        chunk = self._stepping(self.leaves, tuning, seeds, common, points, span)
        return Round(chunk.points, scratch, chunk.seen, None, None)

    def _compile(self) -> None:
        tuner = self.job.tuner
        assert isinstance(tuner, MoveTuner)
        self._tuner, programs = tuner, self.programs
        self._stepping = programs.stepping(self.job, self.schedule.thin).program

        def blank() -> Warmup:
            return self.start(*blank_of((programs.tuning, programs.points)))

        self.blank = programs.once(("warm-up", self.length), blank)
        if not self._resumed:  # a tuning that was learnt needs no burn-in
            programs.begin.compile()
            _ = self._burn_in_program
        self._remap = None
        if tuner.remaps(self.job.target):
            step = template_of(self._stepping.output.seen, skip_axes=2)
            self._seen = stacked(step, self.groups.chains, self.length)
            inputs = programs.tuning, self._seen, programs.points
            self._remap = programs.compiled(("remap", self.length), _remap, *inputs, level=1)


_BRIEF = 1e-3
"""Seconds. Briefer calls are mostly Python, which threads cannot share out."""


def rounds_for(setup: Setup, programs: Programs, leaves: list[jax.Array], keep: bool) -> Rounds:
    if isinstance(setup.job.tuner, MoveTuner):
        return HostRounds(setup, programs, leaves, keep)
    job, schedule = setup.job, setup.schedule
    step = (job.cost.work + STEP_WORK) * job.evaluations
    small = schedule.chains * schedule.round_length * step < _SMALL_ROUND
    alone = programs.groups.number == 1 or small
    return (FusedRounds if alone and not programs.layout else Rounds)(setup, programs, leaves, keep)


def _shared(warmup: Warmup) -> Warmup:
    return warmup._replace(points=None, scratch=None)  # type: ignore[arg-type]


def _like(x: Any, old: Any) -> np.ndarray:
    """NumPy widens a float32 more readily than JAX does."""
    return np.asarray(x, old.dtype)


def _start(
    length: int, keep: bool, job: Job, tuning: PyTree, points: Point, total: Any, flexible: Any
) -> Warmup:
    return start_warmup(job, tuning, points, total, flexible, length)


def _explore(
    length: int,
    keep: bool,
    job: Job,
    seeds: Seed,
    common: Seed,
    warmup: Warmup,
    chains: PyTree,
    method: Any = None,
) -> Round:
    warmup = warmup._replace(points=chains[0], scratch=chains[1])
    return explore(job, seeds, common, warmup, length, keep, method)


def _burn_in(length: int, keep: bool, job: Job, *arguments: Any) -> Round:
    tuner = job.tuner
    assert isinstance(tuner, MoveTuner)
    return _explore(length, False, job, *arguments, method=tuner.burn_in)  # type: ignore[misc]


def _remap(job: Job, *arguments: PyTree) -> PyTree:
    tuner = job.tuner
    assert isinstance(tuner, MoveTuner)
    return tuner.remap(job.target, *arguments)


def _pool(length: int, keep: bool, job: Job, warmup: Warmup, explored: Round) -> PyTree:
    return _finished(job, pool(job, warmup, explored, warmup.next_round(length), length))


def _tune(length: int, keep: bool, job: Job, seeds: Seed, warmup: Warmup, until: Any) -> PyTree:
    warmup, x = tune(job, seeds, warmup, until, length, keep)
    return *_finished(job, warmup), x


def _finished(job: Job, warmup: Warmup) -> tuple[Warmup, PyTree]:
    assert job.tuner
    return warmup, job.tuner.finish(job.target, warmup.shared)
