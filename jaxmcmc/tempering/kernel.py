"""Non-reversible parallel tempering."""

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcmc.core.arrays import PyTree, repeat, take, zeros_of
from jaxmcmc.core.backend import on_cpu
from jaxmcmc.core.inputs import count
from jaxmcmc.core.moments import Moments
from jaxmcmc.core.random import Seed, Stream, stream_in_loop
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Tuner, cast, require_kernel
from jaxmcmc.dist.law import as_law
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.kernels.base import Kernel, NaturalKernel
from jaxmcmc.modes.atlas import Atlas
from jaxmcmc.modes.bridge import Bridge
from jaxmcmc.tempering.ladder import Ladder, LadderTuner, reach
from jaxmcmc.tempering.path import Reference, Wide, require_temperable, tempered, tilt
from jaxmcmc.tempering.replicas import LadderReporter, Ledger, Replicas, swap
from jaxmcmc.tracing.batching import in_batches

_MOST_RUNGS = 1000
_JUMP_TRIES = 3
_SETTLING = 8
"""Sweeps for each rung that spread out replicas which have had no warm-up."""


class Tempering(NaturalKernel):
    """Runs `kernel` at a ladder of temperatures and swaps neighbours, for separated modes.

    The ladder leads from `reference` to the target. That is a normalised distribution, or a pytree
    of them, such as the prior; by default, a normal far wider than the target. Warm-up spaces the
    `rungs`, tunes the kernel on each, and searches for modes, between which the coldest then jumps.
    """

    kernel: Any = None
    reference: Any = field(default=None, kw_only=True)
    rungs: Any = static(default=None, kw_only=True)

    ragged = True
    tempers: ClassVar[bool] = True

    def __post_init__(self) -> None:
        vars(self)["kernel"] = Auto() if self.kernel is None else self.kernel
        require_kernel(self.kernel, "Tempering's kernel")
        if self.rungs is not None:
            vars(self)["rungs"] = count(self.rungs, "rungs", least=2)
            if self.rungs > _MOST_RUNGS:
                raise ValueError(f"rungs must be at most {_MOST_RUNGS}; got {self.rungs}.")

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        if target.context is not None:
            raise ValueError(
                "Tempering cannot be a Gibbs block: its hot replicas would go stale whenever "
                "another block moves. Temper the whole sweep: Tempering(Gibbs(...))."
            )
        reference = self.reference
        if reference is not None:
            reference = as_law(reference, target.template, "Tempering's reference")
        rungs = self.rungs or min(4 + math.ceil(6 * math.sqrt(target.size)), 128)
        kernel = self.kernel.prepare(target, data)
        return self.replace(kernel=kernel, reference=reference, rungs=rungs)

    def check(self, target: Target) -> None:
        require_temperable(self.kernel, target, self.reference, "Tempering")

    def integers(self, target: Target) -> set[int]:
        return self.kernel.integers(target)

    def init(self, target: Target) -> Ladder:
        betas = jnp.exp(jnp.linspace(-8, 0, self.rungs, dtype=target.dtype))
        ones = jnp.ones(target.size, target.dtype)
        bulk = Moments(0 * ones[0], 0 * ones, ones) if self.reference is None else None
        return Ladder(
            betas, repeat(self.kernel.init(target), self.rungs), bulk, Atlas.empty(target)
        )

    def tuner(self, target: Target) -> Tuner:
        return LadderTuner(self)

    def reporter(self, target: Target) -> Reporter:
        return LadderReporter(self.kernel.reporter(target))

    def locate(self, target: Target, value: PyTree, lp: Any = None) -> Point:
        return Replicas(
            value,
            target.lp(value) if lp is None else lp,
            values=repeat(value, self.rungs),
            inbound=jnp.zeros(self.rungs, bool),
            ledger=Ledger.empty(self.rungs, target.dtype),
            unmoved=jnp.asarray(True),
        )

    def noise(self, target: Target, stream: Stream, tuning: Ladder) -> Seed:
        return stream.seed()

    def move(self, target: Target, noise: Seed, point: Any, tuning: Ladder) -> tuple[Point, Info]:
        def update(rung: Target, stream: Stream, before: Point, own: PyTree) -> PyTree:
            return self.kernel.move(rung, self.kernel.noise(rung, stream, own), before, own)

        @jax.jit
        def sweep(index: jax.Array, point: Replicas) -> PyTree:
            seed = Stream(noise, index, target.dtype).seed()
            point, entry, infos = self.sweep(target, seed, point, tuning, update, tuning.tunings)
            return point, entry, take(infos, -1)

        sweeps = jnp.where(point.unmoved, _SETTLING * self.rungs, 1).astype(jnp.int32)
        first = (point, *zeros_of(jax.eval_shape(sweep, sweeps, point)[1:]))
        point, entry, info = lax.fori_loop(0 * sweeps, sweeps, lambda i, s: sweep(i, s[0]), first)
        return point.replace(ledger=point.ledger + entry), info

    def hot_end(self, target: Target, ladder: Ladder) -> Reference:
        if ladder.bulk is None:
            return self.reference
        return Wide(target.replace(density=None), ladder.bulk.mean, reach(target, ladder.bulk))

    def rung(self, target: Target, ladder: Ladder, beta: jax.Array) -> Target:
        return tempered(target, self.hot_end(target, ladder), beta)

    def sweep(
        self,
        target: Target,
        seed: Seed,
        point: Replicas,
        ladder: Ladder,
        update: Callable[[Target, Stream, Point, PyTree], tuple[Point, PyTree]],
        settings: PyTree,
    ) -> tuple[Replicas, Ledger, PyTree]:
        """Move each replica by `update`, swap neighbours, and let the coldest jump.

        Also returns this sweep's entry for the ledger, and what else `update` gave for each rung.
        """

        def explore(index: jax.Array, beta: jax.Array, value: PyTree, own: PyTree) -> PyTree:
            rung = self.rung(target, ladder, beta)
            before = self.kernel.locate(rung, value)
            after, rest = update(rung, stream_in_loop(seed, index, target.dtype), before, own)
            return self.kernel.value_after(rung, value, before, after), rest

        ragged = any(kernel.ragged for kernel, _ in self.kernel.innermost(target))
        rungs = (jnp.arange(self.rungs), ladder.betas, point.values, settings)
        values, rest = in_batches(explore, 1 if ragged and on_cpu() else self.rungs)(*rungs)

        stream = stream_in_loop(seed, self.rungs, target.dtype)
        reference = self.hot_end(target, ladder)
        fresh = cast(reference.draw(reference.noise(stream)), target)
        values = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), fresh, values)
        tilts, lps = jax.vmap(lambda value: tilt(target, reference, value))(values)
        gaps = jnp.diff(jnp.pad(ladder.betas, (1, 0)))
        order, rejections = swap(gaps, tilts, stream.log_uniform(gaps.shape))
        inbound = jnp.pad(point.inbound, (1, 0), constant_values=True)
        values, inbound, lps = take((values, inbound, lps), order[1:])

        cold, lp, across = take(values, -1), lps[-1], take(Bridge.empty(1, target.dtype), 0)
        if ladder.atlas is not None:
            cold, lp, _, log_weights = ladder.atlas.jump(target, stream.fork(), cold, _JUMP_TRIES)
            across = Bridge.of(log_weights[1:], log_weights[0])
            values = jax.tree.map(lambda x, last: x.at[-1].set(last), values, cold)
        along = Bridge.of((gaps * tilts[:-1])[:, None], gaps * tilts[1:])
        bridges = jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]]), along, across)
        entry = Ledger(jnp.int32(1), inbound[-1].astype(jnp.int32), rejections, bridges)
        inbound, unmoved = inbound.at[-1].set(False), jnp.asarray(False)
        moved = point.replace(x=cold, lp=lp, values=values, inbound=inbound, unmoved=unmoved)
        return moved, entry, rest
