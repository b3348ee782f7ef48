"""Moving a population of particles with a kernel, at one temperature."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import PyTree, take
from jaxmcmc.core.noise import WARMING, Seed, Stream, chain_seeds
from jaxmcmc.core.struct import Struct
from jaxmcmc.drivers.job import Job
from jaxmcmc.drivers.phases import begin_chains, make_schedule, warm_up
from jaxmcmc.problems import Flags, Problem, find_problems
from jaxmcmc.tempering.path import value_after

MOST_MOVES = 512
_PILOTS, _PILOT_ROUNDS = 8, 4


class Mixing(Struct):
    """How one stage's moves went."""

    moves: Any
    """By each particle."""
    particles: Any
    faults: dict[str, Any]
    mixed: Any

    @classmethod
    def empty(cls, job: Job) -> "Mixing":
        def faults(job: Job, value: PyTree) -> PyTree:
            kernel, target, word = job.kernel, job.target, jnp.uint32(0)
            tuning = kernel.init(target)
            noise = kernel.noise(target, Stream((word, word), 0, target.dtype), tuning)
            return kernel.move(target, noise, kernel.locate(target, value), tuning)[1].faults

        zero, kinds = jnp.int32(0), jax.eval_shape(faults, job, job.target.template)
        return cls(zero, zero, dict.fromkeys(kinds, zero), jnp.asarray(False))

    def problems(self) -> Iterator[Problem]:
        """Its faults, in the words that they would have in one long chain."""
        tally = {"": self.faults | {"accepted": None}}
        flags = Flags(tally, True, None, None, {}, int(self.moves) * int(self.particles))
        return find_problems(None, flags, np.ones(1, bool), False, False)


def over_particles(
    function: Callable[..., PyTree], batch: int, ragged: bool = False
) -> Callable[..., PyTree]:
    """Like `vmap`, in bounded memory."""
    size = None if ragged else batch
    return lambda *stacked: lax.map(lambda each: function(*each), stacked, batch_size=size)


def retune(job: Job, seed: Seed, values: PyTree, tuning: PyTree) -> PyTree:
    """A short warm-up on copies of a few particles, since its steps need not be invariant."""
    if not job.tuner:
        return tuning
    particles = len(jax.tree.leaves(values)[0])
    pilots = take(values, (2 * np.arange(_PILOTS) + 1) * particles // (2 * _PILOTS))
    steps = _PILOT_ROUNDS * job.tuner.round_length(job.target)
    schedule, seeds = (
        make_schedule(job, _PILOTS, 1, 1, steps, False),
        chain_seeds(seed, WARMING, _PILOTS),
    )
    return warm_up(job, schedule, seeds, begin_chains(job, pilots)[0], tuning)[1]


def mix(job: Job, seed: Seed, values: PyTree, tuning: PyTree, each: Any) -> tuple[PyTree, Mixing]:
    """Double the number of moves until the particles get no farther from where they were."""
    kernel, target = job.kernel, job.target
    starts = each(lambda value: kernel.locate(target, value))(values)

    def table(x: PyTree) -> jax.Array:
        columns = [leaf.reshape(len(leaf), -1).astype(target.dtype) for leaf in jax.tree.leaves(x)]
        return jnp.concatenate(columns, axis=1)

    origin = table(starts.x)
    numbers, variance = jnp.arange(len(origin)), jnp.var(origin, axis=0)

    def move_all(index: jax.Array, state: PyTree) -> PyTree:
        own = Stream(seed, index, target.dtype).seed()

        def move(number: jax.Array, point: PyTree) -> PyTree:
            noise = kernel.noise(target, Stream(own, number, target.dtype), tuning)
            point, info = kernel.move(target, noise, point, tuning)
            return point, info.faults

        points, faults = each(move, ragged=job.ragged)(numbers, state[0])
        return points, {
            kind: n + jnp.sum(faults[kind], dtype=n.dtype) for kind, n in state[1].items()
        }

    def double(state: PyTree) -> PyTree:
        points, mixing, before = state
        moves = jnp.maximum(2 * mixing.moves, 1)
        points, faults = lax.fori_loop(mixing.moves, moves, move_all, (points, mixing.faults))
        # Independent draws are twice the variance apart. Separated modes stall sooner.
        distance = jnp.mean((table(points.x) - origin) ** 2, axis=0)
        mixed = (distance > 1.4 * variance) | (distance < 1.25 * before) | (variance == 0)
        mixed = jnp.all(mixed) & jnp.any(distance > 0)
        return points, Mixing(moves, jnp.int32(len(origin)), faults, mixed), distance

    def unfinished(state: PyTree) -> jax.Array:
        return ~state[1].mixed & (state[1].moves < MOST_MOVES)

    ends, mixing, _ = lax.while_loop(unfinished, double, (starts, Mixing.empty(job), 0 * variance))
    values = each(lambda *own: value_after(kernel, target, *own))(values, starts, ends)
    return values, mixing
