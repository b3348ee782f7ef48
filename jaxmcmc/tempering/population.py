"""Moving a population of particles with a kernel, at one temperature."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, select, take
from jaxmcmc.core.backend import batch_width
from jaxmcmc.core.random import WARMING, Seed, Stream, chain_seeds, stream_in_loop
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point
from jaxmcmc.core.transition import Info
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.schedule import make_schedule
from jaxmcmc.engine.warmup import warm_up
from jaxmcmc.results.problems import Problem, step_problems
from jaxmcmc.tracing.batching import in_batches

MOST_MOVES = 512
_UNEVEN_MOVES = 64
"""Particles seep into a narrow neck too slowly for any mean to show it."""
_PILOTS, _PILOT_ROUNDS = 8, 4
_DRIFTING, _UNMIXED = 2, 3.5
"""Standard errors of change in the mean density: to go on moving, and to report poor mixing."""


class PopulationTuner(Struct):
    """The base class suits any kernel: it warms up on copies of a few particles."""

    def fit(self, job: Job, seed: Seed, points: Point, tuning: PyTree) -> PyTree:
        """The tuning for a new stage."""
        if not job.tuner:
            return tuning
        pilots = take(points, (2 * np.arange(_PILOTS) + 1) * len(points.lp) // (2 * _PILOTS))
        steps = _PILOT_ROUNDS * job.tuner.round_length(job.target)
        schedule = make_schedule(job, _PILOTS, 1, 1, steps, False)
        return warm_up(job, schedule, chain_seeds(seed, WARMING, _PILOTS), pilots, tuning)[1]

    def adapt(self, points: Point, tuning: PyTree, infos: Info) -> PyTree:
        """The tuning after every particle has moved once."""
        return tuning

    def uneven(self, tuning: PyTree) -> Any:
        """Whether the target is known to be far narrower at some particles than at others."""
        return False


class Mixing(Struct):
    """How one stage's moves went."""

    moves: Any
    """By each particle."""
    faults: dict[str, Any]
    mixed: Any

    @classmethod
    def empty(cls, job: Job) -> Mixing:
        def faults(job: Job, value: PyTree) -> PyTree:
            kernel, target, word = job.kernel, job.target, jnp.uint32(0)
            tuning = kernel.init(target)
            noise = kernel.noise(target, Stream((word, word), 0, target.dtype), tuning)
            return kernel.move(target, noise, kernel.locate(target, value), tuning)[1].faults

        zero, kinds = jnp.int32(0), jax.eval_shape(faults, job, job.target.template)
        return cls(zero, dict.fromkeys(kinds, zero), jnp.asarray(False))

    def problems(self, particles: int) -> Iterator[Problem]:
        """Its faults, in the words that they would have in one long chain."""
        return step_problems(self.faults, int(self.moves) * particles)


class _Progress(Struct):
    """How far one stage's particles are from where they began, in each column of `_table`."""

    moves: jax.Array
    needed: jax.Array
    """The moves that took them far enough; more than MOST_MOVES until then."""
    rise: jax.Array
    distance: jax.Array
    """When the moves last doubled: the mean gain in density, and each mean squared step."""
    drift: jax.Array
    """How many standard errors the last doubling changed the mean density by."""

    def after(self, steps: jax.Array, variance: jax.Array) -> _Progress:
        moves = self.moves + 1
        doubled = moves & (moves - 1) == 0
        rise, distance = jnp.mean(steps[:, -1]), jnp.mean(lax.optimization_barrier(steps**2), 0)
        # Independent draws are twice the variance apart. Separated modes stall sooner.
        far = (distance >= variance) | doubled & (distance < 1.25 * self.distance)
        far = jnp.all(far) & jnp.any(distance > 0)
        drift = jnp.abs(rise - self.rise) * lax.rsqrt(distance[-1] / len(steps))
        old = self.rise, self.distance, self.drift
        needed = jnp.where(far, jnp.minimum(self.needed, moves), self.needed)
        return _Progress(moves, needed, *select(doubled, (rise, distance, drift), old))


class _Moving(NamedTuple):
    progress: _Progress
    points: Point
    tuning: PyTree
    faults: dict[str, jax.Array]


def mix(
    job: Job,
    tuner: PopulationTuner,
    seed: Seed,
    values: PyTree,
    tuning: PyTree,
    mixing: Mixing,
    last: jax.Array,
    width: int,
) -> tuple[PyTree, PyTree, Mixing]:
    """Tune the kernel, and move the particles until they have half forgotten their start."""
    kernel, target = job.kernel, job.target
    width = batch_width(job.cost, width) if job.ragged else width
    starts = in_batches(lambda value: kernel.locate(target, value), width)(values)
    origin = _table(starts, target.dtype)
    numbers, variance = jnp.arange(len(origin), dtype=jnp.int32), jnp.var(origin, axis=0)

    def move_all(state: _Moving) -> _Moving:
        own = stream_in_loop(seed, state.progress.moves, target.dtype).seed()  # kernels fork it

        def move(number: jax.Array, point: Point) -> tuple[Point, Info]:
            noise = kernel.noise(target, stream_in_loop(own, number, target.dtype), state.tuning)
            return kernel.move(target, noise, point, state.tuning)

        points, infos = in_batches(move, width, job.ragged)(numbers, state.points)
        return _Moving(
            state.progress.after(_table(points, target.dtype) - origin, variance),
            points,
            tuner.adapt(points, state.tuning, infos),
            {
                kind: n + jnp.sum(infos.faults[kind], dtype=n.dtype)
                for kind, n in state.faults.items()
            },
        )

    def unfinished(state: _Moving) -> jax.Array:
        moves, needed = state.progress.moves, state.progress.needed
        # The last stage makes the draws. The slower it mixes, the slower the tails that it hides.
        short = moves < jnp.where(last, needed * (2 + needed // 4), needed)
        short |= tuner.uneven(state.tuning) & (last | (moves < _UNEVEN_MOVES))
        # A mean density that still changes shows that the particles had missed some of the mass.
        return (short | (state.progress.drift > _DRIFTING)) & (moves < MOST_MOVES) & ~mixing.mixed

    zeros, never = jnp.zeros_like(variance), jnp.int32(MOST_MOVES + 1)
    progress = _Progress(mixing.moves, never, zeros[0], zeros, zeros[0])
    first = _Moving(progress, starts, tuner.fit(job, seed, starts, tuning), mixing.faults)
    progress, ends, tuning, faults = lax.while_loop(unfinished, move_all, first)
    values = in_batches(lambda *own: kernel.value_after(target, *own), width)(values, starts, ends)
    mixed = (progress.needed < never) & ~(progress.drift > _UNMIXED)
    return values, tuning, Mixing(progress.moves, faults, mixed)


def _table(points: Point, dtype: Any) -> jax.Array:
    """A row for each particle: its coordinates and its density."""
    leaves = jax.tree.leaves((points.x, points.lp))
    return jnp.concatenate([x.reshape(len(x), -1).astype(dtype) for x in leaves], axis=1)
