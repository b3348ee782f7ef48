"""Warm-up and sampling as pure functions of a group of chains."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, repeat
from jaxmcmc.core.inputs import count
from jaxmcmc.core.kernel import WARMUP, Info, Window
from jaxmcmc.core.noise import MAX_STEPS, Seed
from jaxmcmc.core.target import Point
from jaxmcmc.drivers.job import Job
from jaxmcmc.drivers.loop import Walk, advance, block_length
from jaxmcmc.drivers.starts import Footing, begin

_WINDOW_NUMBERS = 2**20


class Schedule(NamedTuple):
    chains: int
    draws: int
    thin: int
    warmup: int
    round_length: int
    """Warm-up runs in rounds of this length, after a first one that takes the remainder."""

    @property
    def steps(self) -> int:
        return self.draws * self.thin


def make_schedule(job: Job, chains: int, draws: Any, thin: Any, warmup: Any, resumed: bool) -> Schedule:
    draws, thin, tuner = count(draws, "draws"), count(thin, "thin"), job.tuner
    length = tuner.round_length(job.target) if tuner else 1
    length = min(length, max(4, _WINDOW_NUMBERS // (chains * job.target.size)))
    if warmup is not None:
        warmup = count(warmup, "warmup", least=0)
        length = min(length, max(1, warmup // 4))
    elif resumed:
        warmup = 0
    else:
        warmup = -(-tuner.steps(job.target, chains) // length) * length if tuner else WARMUP
    if max(draws * thin, warmup) > MAX_STEPS:
        raise ValueError(
            f"A chain can take at most {MAX_STEPS:,} steps in one call (draws times thin, or "
            "warmup). Use more chains, or continue from result.state; thin and keep save memory."
        )
    return Schedule(chains, draws, thin, warmup, length)


def map_chains(job: Job, function: Callable[[PyTree], PyTree], stacked: PyTree) -> PyTree:
    """Evaluate once for each chain: all at once, unless that would take much memory."""
    chains = len(jax.tree.leaves(stacked)[0])
    batched = chains * job.work < 2**24 and (chains >= 16 or jax.default_backend() != "cpu")
    return jax.vmap(function)(stacked) if batched else jax.lax.map(function, stacked)


def begin_chains(job: Job, positions: PyTree) -> tuple[Point, Footing]:
    return map_chains(job, functools.partial(begin, job), positions)


def sampling(job: Job, tuning: PyTree) -> Walk:
    """The walk whose carry is a point, and which stores a draw and its stats."""
    kernel, target = job.kernel, job.target

    def step(noise: PyTree, point: Point) -> tuple[Point, Info, PyTree]:
        point, info = kernel.move(target, noise, point, tuning)
        return point, info, (point.x, info.stats | ({} if point.lp is None else {"lp": point.lp}))

    return Walk(
        lambda stream: kernel.noise(target, stream, tuning),
        step,
        lambda row: (job.kept(row[0]), row[1]),
        target.dtype,
    )


def start_tuner(job: Job, tuning: PyTree, total: Any, chains: int) -> tuple[PyTree, PyTree]:
    """The tuner's shared state, and each chain's scratch."""
    assert job.tuner
    shared = job.tuner.start(job.target, tuning, jnp.asarray(total, jnp.int32))
    return shared, repeat(job.tuner.scratch(job.target, shared), chains)


def explore(
    job: Job,
    shared: PyTree,
    seeds: Seed,
    carry: tuple[Point, PyTree],
    done: Any,
    steps: Any,
    *,
    length: int,
    keep: bool,
) -> tuple[tuple[Point, PyTree], PyTree, PyTree]:
    """One round of warm-up: the points and scratch, what the chains saw, and their draws."""
    tuner, target = job.tuner, job.target
    assert tuner

    def step(noise: PyTree, carry: PyTree) -> tuple[PyTree, Info, PyTree]:
        point, info, scratch, seen = tuner.explore(target, noise, carry[0], shared, carry[1])
        return (point, scratch), info, ((seen, info.accepted), point.x if keep else None)

    walk = Walk(
        lambda stream: tuner.noise(target, stream, shared),
        step,
        lambda row: (row[0], job.kept(row[1]) if keep else None),
        target.dtype,
    )
    blocks = -(-length // block_length(walk, carry, length))
    block = -(-length // blocks)
    carry, _, rows = advance(walk, seeds, carry, 0, steps, block=block, capacity=length, origin=done)
    return carry, *rows


def pool(
    job: Job, shared: PyTree, scratch: PyTree, seen: PyTree, done: Any, total: Any
) -> tuple[PyTree, PyTree]:
    assert job.tuner
    window = Window(*seen, jnp.asarray(done, jnp.int32), jnp.asarray(total, jnp.int32))
    return job.tuner.pool(job.target, shared, scratch, window)


def warm_up(
    job: Job, schedule: Schedule, seeds: Seed, points: Point, tuning: PyTree
) -> tuple[Point, PyTree]:
    """A whole warm-up under one trace. `sample` runs the same rounds from the host."""
    total, length = schedule.warmup, schedule.round_length
    if not total:
        return points, tuning
    if not job.tuner:
        walk = sampling(job, tuning)
        block = block_length(walk, points, total)
        return advance(walk, seeds, points, 0, total, block=block, capacity=0)[0], tuning

    def one_round(state: PyTree) -> PyTree:
        done, shared, carry = state
        steps = next_round(done, total, length)
        (points, scratch), seen, _ = explore(
            job, shared, seeds, carry, done, steps, length=length, keep=False
        )
        shared, scratch = jax.lax.cond(
            steps == length,
            lambda: pool(job, shared, scratch, seen, done + steps, total),
            lambda: (shared, scratch),
        )
        return done + steps, shared, (points, scratch)

    shared, scratch = start_tuner(job, tuning, total, schedule.chains)
    first = (jnp.int32(0), shared, (points, scratch))
    _, shared, (points, _) = jax.lax.while_loop(lambda state: state[0] < total, one_round, first)
    return points, job.tuner.finish(job.target, shared)


def next_round(done: Any, total: int, length: int) -> Any:
    """The steps in the next round. A short round is not pooled."""
    return (total - done - 1) % length + 1
