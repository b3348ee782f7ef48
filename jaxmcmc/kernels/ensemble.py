"""Stretch and differential-evolution moves."""

import math
from dataclasses import field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import as_array
from jaxmcmc.core.random import Stream
from jaxmcmc.core.struct import Requirements
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Tuner, accept
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.ensemble_adaptation import Archive, ArchiveTuner
from jaxmcmc.kernels.walk import RandomWalk
from jaxmcmc.kernels.walk_adaptation import WalkTuner

_HOPS = 0.1
"""The share of differences that are taken whole, which leads from one mode to another."""


class Proposal(NamedTuple):
    """x goes to x + (factor - 1) (x - pivot) + shift."""

    factor: jax.Array
    pivot: jax.Array
    shift: jax.Array
    log_correction: jax.Array
    log_uniform: jax.Array
    usual: jax.Array
    """Whether the shift is `gamma` times a difference."""


class Ensemble(Kernel):
    """Moves each walker by the places of others, so it needs no gradient and no scale.

    A share `stretch` of the moves are Goodman and Weare's (2010), and the rest are ter Braak's
    (2006) differential evolution. A chain is one walker. It moves by an archive of places that
    all the walkers visited late in warm-up. That is then fixed, so the chains are independent,
    and any number of them will do.
    """

    stretch: Any = field(default=0.1, kw_only=True)

    def requirements(self) -> Requirements:
        share = as_array(self.stretch, float)
        holds = share.ndim == 0 and (share >= 0) & (share <= 1)
        yield holds, "stretch is a share of the moves, so it must be one number from 0 to 1"

    def init(self, target: Target) -> Archive:
        return Archive.initial(target)

    def init_among(self, target: Target, starts: Point) -> Archive:
        archive = self.init(target)
        room, walkers = len(archive.places), len(starts.x)
        return archive.replace(places=starts.x[np.arange(room) * walkers // room])

    def tuner(self, target: Target) -> Tuner:
        return ArchiveTuner(self, WalkTuner(RandomWalk()))

    def noise(self, target: Target, stream: Stream, tuning: Archive) -> Proposal:
        # One request, behind a barrier, compiles one hash.
        kind, size, uniform, axis, length, *pair = lax.optimization_barrier(stream.uniform((7,)))
        first, second = (_pick(tuning.places, each) for each in pair)
        stretching, hopping = kind < self.stretch, size < _HOPS
        gamma = jnp.where(hopping, 1, tuning.gamma * (0.7 + size / 2))
        # With no warm-up the archive may be a tight ball, so the jitter tries every scale.
        spread = jnp.where(tuning.walk.learnt, 1, jnp.exp(36 * size - 18))
        shift = gamma * (first - second) + spread * (length - 0.5) * _axis(tuning.walk.root, axis)
        # The classic limit of 2 is too bold in many dimensions.
        limit = 1 + min(1, 3 / math.sqrt(target.size))
        factor = jnp.where(stretching, ((limit - 1) * size + 1) ** 2 / limit, 1)
        log_correction = (target.size - 1) * jnp.log(factor)
        shift, usual = jnp.where(stretching, 0, shift), ~stretching & ~hopping
        return Proposal(factor, first, shift, log_correction, jnp.log(uniform), usual)

    def move(
        self, target: Target, noise: Proposal, point: Point, tuning: Any
    ) -> tuple[Point, Info]:
        x = point.x + (noise.factor - 1) * (point.x - noise.pivot) + noise.shift
        return accept(noise.log_uniform, point, target.evaluate(x), noise.log_correction)


def _pick(rows: jax.Array, uniform: jax.Array) -> jax.Array:
    return rows.at[(uniform * len(rows)).astype(np.int32)].get(mode="clip")


def _axis(root: jax.Array, uniform: jax.Array) -> jax.Array:
    """One of a random walk's axes. Short steps along them reach what the archive does not span."""
    if root.ndim == 2:
        return _pick(root.T, uniform)
    index = jnp.arange(len(root))
    return jnp.where(index == _pick(index, uniform), root, 0)
