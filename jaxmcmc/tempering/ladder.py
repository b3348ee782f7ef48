"""Tuning a ladder: the reference, the modes, the rungs' spacing and each rung's kernel."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.constraints import Constraint
from jaxmcmc.core.arrays import PyTree, select, take
from jaxmcmc.core.moments import Moments
from jaxmcmc.core.random import Seed, Stream
from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import WARMUP, Info, Tuner, WarmupSchedule, Window
from jaxmcmc.modes.mixture import MOST_MODES, Mixture
from jaxmcmc.modes.search import search, thorough_rays

_SEARCHING, _SPACING = 0.5, 0.8
"""The shares of warm-up after which the modes and the reference are fixed, and the rungs too."""
_SAMPLE = 64
"""At most this many of a round's sweeps are searched for modes."""
_ROUND = 25
"""The longest round, so that the spacing gets a few dozen updates."""
_BATCHED_SIZE = 16
"""Up to this many dimensions the rungs pool in a batch, which compiles faster but skips no fit."""


class Ladder(Struct):
    """What warm-up learns for `Tempering`."""

    betas: jax.Array
    """Ascending to 1. The reference, at 0, is not a rung: it is drawn from afresh."""
    tunings: PyTree
    """The kernel's, for each rung. During warm-up, what its tuner shares."""
    moments: Moments | None
    """Of the target's draws, on the unconstrained scale. The default reference is built on it."""
    mixture: Mixture | None


def reference_scale(target: Target, moments: Moments) -> jax.Array:
    """The default reference's scale: 20 units (3 on a log or logit scale), within 5 to 100 sd."""
    leaves = zip(target.constraints, target.free_shapes)
    units = [np.full(shape, 20 if type(c) is Constraint else 3).ravel() for c, shape in leaves]
    sd = jnp.sqrt(moments.covariance)
    return jnp.clip(np.concatenate(units).astype(target.dtype), 5 * sd, 100 * sd)


class LadderTuner(Tuner):
    kernel: Any

    def _inner(self, target: Target) -> Tuner:
        return self.kernel.kernel.tuner(target) or Tuner(self.kernel.kernel)

    def _each_rung(
        self, target: Target, ladder: Ladder, function: Any, *stacked: PyTree, apart: bool = False
    ) -> PyTree:
        def one(arguments: PyTree) -> PyTree:
            return function(self.kernel.rung(target, ladder, arguments[0]), *arguments[1:])

        rungs = ladder.betas, ladder.tunings, *stacked
        return lax.map(one, rungs) if apart else jax.vmap(one)(rungs)

    def steps(self, target: Target, chains: int) -> int:
        return max(WARMUP, self._inner(target).steps(target, chains))

    def round_length(self, target: Target) -> int:
        return min(self._inner(target).round_length(target), _ROUND)

    def start(self, target: Target, tuning: Ladder, schedule: WarmupSchedule) -> Ladder:
        inner = self._inner(target)
        shared = self._each_rung(target, tuning, lambda rung, own: inner.start(rung, own, schedule))
        return tuning.replace(tunings=shared)

    def scratch(self, target: Target, shared: Ladder) -> PyTree:
        return self._each_rung(target, shared, self._inner(target).scratch)

    def noise(self, target: Target, stream: Stream, shared: Ladder) -> Seed:
        return stream.seed()

    def explore(
        self, target: Target, noise: Seed, point: Any, shared: Ladder, scratch: PyTree
    ) -> tuple[Point, Info, PyTree, PyTree]:
        inner = self._inner(target)

        def update(rung: Target, stream: Stream, before: Point, own: PyTree) -> PyTree:
            after, info, *rest = inner.explore(
                rung, inner.noise(rung, stream, own[0]), before, *own
            )
            return after, (info, *rest)

        # A warm-up need not be invariant, so the coldest replica swaps at once.
        point, settings = point.replace(awaited=jnp.int32(0)), (shared.tunings, scratch)
        moved, entry, rest = self.kernel.sweep(target, noise, point, shared, update, settings)
        infos, scratch, seen = rest
        sample, last = None, len(shared.betas) - 1
        if shared.moments is not None or shared.mixture is not None:
            rung = noise[0] % (last + 1)
            replicas = take(point.values, jnp.stack([rung * 0, rung, rung * 0 + last]))
            sample = noise, jax.vmap(target.unconstrain)(replicas)
        # No spacing helps a draw of the reference that falls outside the target's support.
        outside = (jnp.arange(last + 1) == 0) & (entry.bridges.total[0, 0] == 0)
        seen = seen, infos.accepted, jnp.where(outside, 0, entry.rejections), sample
        moved = moved.replace(inbound=moved.inbound & (jnp.arange(last + 1) < last))
        return moved, take(infos, -1), scratch, seen

    def pool(
        self, target: Target, shared: Ladder, scratch: PyTree, window: Window
    ) -> tuple[Ladder, PyTree]:
        seen, accepted, rejections, sample = window.seen

        def pool(rung: Target, own: PyTree, scratch: PyTree, seen: PyTree, accepted: Any) -> PyTree:
            own_window = window.replace(seen=seen, accepted=accepted)
            return self._inner(target).pool(rung, own, scratch, own_window)

        by_rung = _move_axis(scratch, 1, 0), *_move_axis((seen, accepted), 2, 0)
        tunings, scratch = self._each_rung(
            target, shared, pool, *by_rung, apart=target.size > _BATCHED_SIZE
        )
        length = rejections.shape[1]
        progress = (window.done - length).astype(target.dtype) / window.total.astype(target.dtype)
        gain = jnp.where(progress < _SEARCHING, 0.5, jnp.where(progress < _SPACING, 0.2, 0))
        betas = _respaced(shared.betas, jnp.mean(rejections, axis=(0, 1)), gain)
        shared = shared.replace(betas=betas, tunings=tunings)
        if sample is not None:
            shared = _searched(target, shared, window, progress < _SEARCHING, *sample)
        return shared, _move_axis(scratch, 0, 1)

    def finish(self, target: Target, shared: Ladder) -> Ladder:
        return shared.replace(tunings=self._each_rung(target, shared, self._inner(target).finish))


def _move_axis(tree: PyTree, source: int, destination: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), tree)


def _respaced(betas: jax.Array, rejections: jax.Array, gain: jax.Array) -> jax.Array:
    """Toward equal rejection rates (Syed et al. 2022), interpolating in log beta."""
    # A rate saturates at 1 however wide the gap. On this scale the barrier keeps growing.
    barriers = 0.01 - jnp.log1p(-0.99 * rejections)
    ends, logs = jnp.cumsum(barriers), jnp.log(betas)
    even = ends[-1] * np.linspace(0, 1, len(betas) + 1, dtype=betas.dtype)[1:, None]
    # How much of each link lies above each new rung. The first link counts as 3 long.
    above = jnp.clip((ends[None] - even) / barriers[None], 0, 1)
    wanted = -jnp.sum(above * jnp.diff(logs, prepend=logs[0] - 3)[None], axis=1)
    logs = jnp.maximum(logs + gain * (wanted - logs), np.log(jnp.finfo(betas.dtype).tiny) / 2)
    return jnp.where(jnp.arange(len(betas)) < len(betas) - 1, jnp.exp(logs), 1)


def _searched(
    target: Target, ladder: Ladder, window: Window, searching: Any, seeds: Seed, replicas: Any
) -> Ladder:
    """Refit the reference to the round's draws, and look for modes, for as long as `searching`.

    `replicas` holds, for each chain and step, the hottest, one at random and the coldest.
    """
    cold, (_, length, _, size) = replicas[:, :, -1], replicas.shape
    if (old := ladder.moments) is not None:
        new = Moments.of(cold.reshape(-1, size), jnp.ones_like(old.weight), False)
        # Chains that have yet to move say only that the target is narrower than their steps.
        new = new.replace(covariance=jnp.maximum(new.covariance, old.covariance / 1000))
        recent = jnp.minimum(old.covariance, 30 * new.covariance)
        moments = Moments(0.6 * old.weight, old.mean, recent).merge(new)
        sound = jnp.all(jnp.isfinite(moments.covariance) & (moments.covariance > 0))
        ladder = ladder.replace(moments=select(searching & sound, moments, old))
    if ladder.mixture is None:
        return ladder
    # The first round fits from every chain's start, before a swap can carry it off.
    first, seen = cold[:MOST_MODES, 0], replicas.reshape(-1, 3, size)
    rows = jnp.concatenate([first, *seen[:: -(-len(seen) // _SAMPLE)].swapaxes(0, 1)])
    starts = jnp.where(window.done < 2 * length, len(first), 0)
    share = jnp.minimum(length / _SEARCHING / window.total.astype(target.dtype), 1 / 8)
    rays, patience = share * thorough_rays(target), jnp.where(searching, 2, 0)
    mixture = search(target, ladder.mixture, take(seeds, (0, 0)), rows, starts, rays, patience)
    return ladder.replace(mixture=mixture)
