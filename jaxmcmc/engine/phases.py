"""Warm-up and sampling as pure functions of a group of chains."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, repeat, take, zeros_of
from jaxmcmc.core.inputs import count
from jaxmcmc.core.random import MAX_STEPS, Seed
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point
from jaxmcmc.core.transition import WARMUP, Info, WarmupSchedule, Window
from jaxmcmc.engine.batching import over_chains
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.loop import Routine, advance, block_length
from jaxmcmc.engine.starts import Footing, begin

_WINDOW_NUMBERS = 2**20

EXACT_STEPS = {np.dtype(np.float32): 2**12, np.dtype(np.float64): MAX_STEPS}
"""Shares of acceptance are rounded so that this many add up exactly, wherever a run is cut."""


class Schedule(NamedTuple):
    chains: int
    draws: int
    thin: int
    warmup: int
    round_length: int
    """Warm-up runs in rounds of this length, after a first one that takes the remainder."""
    flexible: bool
    """Whether the tuner may end the warm-up early."""

    @property
    def steps(self) -> int:
        return self.draws * self.thin


def make_schedule(
    job: Job, chains: int, draws: Any, thin: Any, warmup: Any, resumed: bool
) -> Schedule:
    draws, thin, tuner = count(draws, "draws"), count(thin, "thin"), job.tuner
    length = tuner.round_length(job.target) if tuner else 1
    length = min(length, max(4, _WINDOW_NUMBERS // (chains * job.target.size)))
    flexible = warmup is None and tuner is not None and tuner.stops_early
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
    return Schedule(chains, draws, thin, warmup, length, flexible)


def begin_chains(
    job: Job, positions: PyTree, earlier: Point | None = None
) -> tuple[Point, Footing]:
    return over_chains(job, functools.partial(begin, job))(positions, earlier)


def sampling(job: Job, tuning: PyTree) -> Routine:
    """The routine whose carry is a point, and which stores a draw and its stats."""
    kernel, target = job.kernel, job.target

    @jax.jit
    def step(noise: PyTree, point: Point) -> tuple[Point, Info, PyTree]:
        point, info = kernel.move(target, noise, point, tuning)
        info = _summable(info)
        return point, info, (point.x, info.stats | ({} if point.lp is None else {"lp": point.lp}))

    return Routine(
        lambda stream: kernel.noise(target, stream, tuning),
        step,
        lambda row: (job.kept(row[0]), row[1]),
        job,
    )


def _summable(info: Info) -> Info:
    def rounded(share: Any) -> Any:
        if (dtype := jnp.result_type(share)) not in EXACT_STEPS:
            return share
        grid = 2 ** (np.finfo(dtype).nmant + 1) / EXACT_STEPS[dtype]
        return jnp.round(share * grid) / grid

    blocks = info.blocks and {name: _summable(each) for name, each in info.blocks.items()}
    return info.replace(accepted=jax.tree.map(rounded, info.accepted), blocks=blocks)


class Warmup(Struct):
    """A warm-up between two rounds."""

    shared: PyTree
    chains: tuple[Point, PyTree]
    """Each chain's point and scratch."""
    done: jax.Array
    total: jax.Array
    """It falls to `done` if the tuner ends the warm-up early."""


def start_warmup(
    job: Job, tuning: PyTree, points: Point, total: Any, flexible: Any, length: int
) -> Warmup:
    assert job.tuner
    places = jax.tree.leaves(points.x)
    chains, total = len(places[0]), jnp.asarray(total, jnp.int32)
    together = jnp.stack([jnp.all(x == x[:1]) for x in places]).all() & (chains > 1)
    shared = job.tuner.start(
        job.target, tuning, WarmupSchedule(total, jnp.asarray(flexible), together, chains, length)
    )
    return Warmup(
        shared, (points, repeat(job.tuner.scratch(job.target, shared), chains)), 0 * total, total
    )


def round_steps(done: Any, total: Any, length: int) -> Any:
    """The steps in the next round. Only the first can be short."""
    return (total - done - 1) % length + 1


def explore(
    job: Job, seeds: Seed, warmup: Warmup, *, length: int, keep: bool
) -> tuple[tuple[Point, PyTree], PyTree, PyTree]:
    """The chains after one round, what they saw, and their draws if `keep`."""
    tuner, target, shared = job.tuner, job.target, warmup.shared
    assert tuner

    @jax.jit
    def step(noise: PyTree, chain: PyTree) -> tuple[PyTree, Info, PyTree]:
        point, info, scratch, seen = tuner.explore(target, noise, chain[0], shared, chain[1])
        return (point, scratch), info, ((seen, info.accepted), point.x if keep else None)

    routine = Routine(
        lambda stream: tuner.noise(target, stream, shared),
        step,
        lambda row: (row[0], job.kept(row[1]) if keep else None),
        job,
    )
    blocks = -(-length // block_length(routine, warmup.chains, length))
    steps = round_steps(warmup.done, warmup.total, length)
    chains, _, rows = advance(
        routine,
        seeds,
        warmup.chains,
        0,
        steps,
        block=-(-length // blocks),
        capacity=length,
        origin=warmup.done,
    )
    return chains, *rows


def pool(job: Job, warmup: Warmup, seen: PyTree, length: int) -> Warmup:
    """Close the round that `warmup.chains` have just explored."""
    tuner, (points, scratch) = job.tuner, warmup.chains
    assert tuner
    steps = round_steps(warmup.done, warmup.total, length)
    done = warmup.done + steps

    def learn() -> Warmup:
        shared, pooled = tuner.pool(
            job.target, warmup.shared, scratch, Window(seen[0], seen[1], done, warmup.total)
        )
        sources = tuner.sources(shared)
        chains = (points if sources is None else take(points, sources), pooled)
        return Warmup(shared, chains, done, jnp.where(tuner.settled(shared), done, warmup.total))

    return jax.lax.cond(steps == length, learn, lambda: warmup.replace(done=done))


def tune(
    job: Job, seeds: Seed, warmup: Warmup, until: Any, length: int, keep: bool = False
) -> tuple[Warmup, PyTree]:
    """Whole rounds, up to step `until` or the end, and the last one's draws if `keep`."""

    def one_round(state: tuple[Warmup, PyTree]) -> tuple[Warmup, PyTree]:
        chains, seen, draws = explore(job, seeds, state[0], length=length, keep=keep)
        return pool(job, state[0].replace(chains=chains), seen, length), draws

    def unfinished(state: tuple[Warmup, PyTree]) -> jax.Array:
        return state[0].done < jnp.minimum(state[0].total, until)

    draws = zeros_of(job.kept_template, len(seeds[0]), length) if keep else None
    return jax.lax.while_loop(unfinished, one_round, (warmup, draws))


def warm_up(
    job: Job, schedule: Schedule, seeds: Seed, points: Point, tuning: PyTree
) -> tuple[Point, PyTree]:
    """A whole warm-up under one trace. `sample` runs the same rounds from the host."""
    total, length = schedule.warmup, schedule.round_length
    if not total:
        return points, tuning
    if not job.tuner:
        routine = sampling(job, tuning)
        block = block_length(routine, points, total)
        return advance(routine, seeds, points, 0, total, block=block, capacity=0)[0], tuning
    warmup = start_warmup(job, tuning, points, total, schedule.flexible, length)
    warmup, _ = tune(job, seeds, warmup, total, length)
    return warmup.chains[0], job.tuner.finish(job.target, warmup.shared)
