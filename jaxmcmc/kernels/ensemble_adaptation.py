"""Gathering an ensemble: a tuned walk spreads the walkers, and their places fill an archive."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.random import Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Tuner, WarmupSchedule, Window
from jaxmcmc.kernels.walk_adaptation import WalkTuner, initial_tuning

RECENT = 0.4
"""The share of the warm-up so far that `renewed` keeps draws of: about 1 - exp(-1/2)."""


class Archive(Struct):
    """What warm-up learns for `Ensemble`."""

    places: jax.Array
    """On the unconstrained scale, newest first. Before any warm-up they are the starts."""
    gamma: jax.Array
    """The usual multiple of a difference between two places."""
    walk: Any
    """A random walk's tuning. During warm-up, what its tuner shares."""

    @classmethod
    def initial(cls, target: Target) -> Archive:
        places = jnp.zeros((min(max(512, 32 * target.size), 2048), target.size), target.dtype)
        gamma = jnp.asarray(2.38 / math.sqrt(2 * target.size), target.dtype)
        return cls(places, gamma, initial_tuning(target))


class ArchiveTuner(Tuner):
    """Each step is one of the walk and one of the ensemble, which alone could not leave a point."""

    walker: WalkTuner

    def steps(self, target: Target, chains: int) -> int:
        return self.walker.steps(target, chains)

    def round_length(self, target: Target) -> int:
        return self.walker.round_length(target)

    def start(self, target: Target, tuning: Archive, schedule: WarmupSchedule) -> Archive:
        return tuning.replace(walk=self.walker.start(target, tuning.walk, schedule))

    def scratch(self, target: Target, shared: Archive) -> PyTree:
        return self.walker.scratch(target, shared.walk)

    def noise(self, target: Target, stream: Stream, shared: Archive) -> PyTree:
        own = self.kernel.noise(target, stream, self.finish(target, shared))
        return self.walker.noise(target, stream, shared.walk), own

    def explore(
        self, target: Target, noise: PyTree, point: Point, shared: Archive, scratch: PyTree
    ) -> tuple[Point, Info, PyTree, PyTree]:
        point, walked, scratch, _ = self.walker.explore(
            target, noise[0], point, shared.walk, scratch
        )
        point, info = self.kernel.move(target, noise[1], point, None)
        return point, info, scratch, (point.x, walked.accepted, noise[1].usual)

    def pool(
        self, target: Target, shared: Archive, scratch: PyTree, window: Window
    ) -> tuple[Archive, PyTree]:
        x, walked, usual = window.seen
        walk, scratch = self.walker.pool(
            target, shared.walk, scratch, window.replace(seen=x, accepted=walked)
        )
        tried, taken = (jnp.sum(n, dtype=target.dtype) for n in (usual, usual & window.accepted))
        excess = (taken - tried * (0.234 + 0.2 / target.size)) / (tried + 10)
        gamma = jnp.clip(shared.gamma * jnp.exp(2 * excess), 0.01 / math.sqrt(target.size), 2)
        places = renewed(shared.places, x, window.done)
        return Archive(places, gamma, walk), scratch

    def finish(self, target: Target, shared: Archive) -> Archive:
        return shared.replace(walk=self.walker.finish(target, shared.walk))


def renewed(places: jax.Array, seen: jax.Array, done: jax.Array) -> jax.Array:
    """Admit evenly spaced draws of a round, so many that only the `RECENT` ones remain."""
    rows, rounds = seen.reshape(-1, seen.shape[-1]), done // seen.shape[1]
    new = jnp.minimum(-(-2 * len(places) // rounds), len(places))
    slots = jnp.arange(len(places), dtype=jnp.int32)
    spaced = (slots.astype(float) * (len(rows) / new.astype(float))).astype(jnp.int32)
    # The shift gives every chain its turn when there are more chains than new places.
    picked = rows[(spaced + rounds * 7919) % len(rows)]
    return jnp.where((slots < new)[:, None], picked, jnp.roll(places, new, axis=0))
