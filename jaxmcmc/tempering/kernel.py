"""Non-reversible parallel tempering."""

import math
from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, is_float, repeat, take
from jaxmcmc.core.backend import policy
from jaxmcmc.core.inputs import count
from jaxmcmc.core.moments import Moments
from jaxmcmc.core.random import Seed, Stream, stream_in_loop
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Point, Target
from jaxmcmc.core.transition import Info, Transition, Tuner, cast, require_kernel
from jaxmcmc.dist.product import Product, as_product
from jaxmcmc.gibbs.conditionals import Exact
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.kernels.base import Kernel, NaturalKernel
from jaxmcmc.modes.bridge import Bridge
from jaxmcmc.modes.mixture import Mixture
from jaxmcmc.tempering.ladder import Ladder, LadderTuner, reference_scale
from jaxmcmc.tempering.path import Reference, WideNormal, log_density_ratio, tempered
from jaxmcmc.tempering.replicas import LadderReporter, Replicas, SwapStatistics, swap
from jaxmcmc.tracing.batching import in_batches

_MOST_RUNGS = 1000
_JUMP_TRIES = 3
_RTOL, _ATOL = 1e-5, 1e-3
"""For the rounding of a log density that another program computed, perhaps in float32."""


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
            reference = as_product(reference, target.template, "Tempering's reference")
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
        moments = Moments(0 * ones[0], 0 * ones, ones) if self.reference is None else None
        return Ladder(
            betas, repeat(self.kernel.init(target), self.rungs), moments, Mixture.empty(target)
        )

    def tuner(self, target: Target) -> Tuner:
        return LadderTuner(self)

    def reporter(self, target: Target) -> Reporter:
        return LadderReporter(self.kernel.reporter(target))

    def locate(self, target: Target, value: PyTree, lp: Any = None) -> Point:
        lp = target.lp(value) if lp is None else lp
        return Replicas.at(value, lp, self.rungs)

    def restore(self, target: Target, point: Any, earlier: Any) -> Point:
        values = jax.tree.map(lambda x, cold: x.at[-1].set(cold), earlier.values, point.x)
        # Under new data the replicas are still a good start, but have to reach equilibrium again.
        same = jnp.isclose(target.lp(earlier.x), earlier.lp, _RTOL, _ATOL)
        awaited = jnp.where(same, earlier.awaited, point.awaited)
        return point.replace(values=values, inbound=earlier.inbound, awaited=awaited)

    def noise(self, target: Target, stream: Stream, tuning: Ladder) -> Seed:
        return stream.seed()

    def move(self, target: Target, noise: Seed, point: Any, tuning: Ladder) -> tuple[Point, Info]:
        def update(rung: Target, stream: Stream, before: Point, own: PyTree) -> PyTree:
            return self.kernel.move(rung, self.kernel.noise(rung, stream, own), before, own)

        moved, entry, infos = self.sweep(target, noise, point, tuning, update, tuning.tunings)
        return moved.recording(entry), take(infos, -1)

    def reference_of(self, target: Target, ladder: Ladder) -> Reference:
        if ladder.moments is None:
            return self.reference
        return WideNormal(
            target.replace(density=None),
            ladder.moments.mean,
            reference_scale(target, ladder.moments),
        )

    def rung(self, target: Target, ladder: Ladder, beta: jax.Array) -> Target:
        return tempered(target, self.reference_of(target, ladder), beta)

    def sweep(
        self,
        target: Target,
        seed: Seed,
        point: Replicas,
        ladder: Ladder,
        update: Callable[[Target, Stream, Point, PyTree], tuple[Point, PyTree]],
        settings: PyTree,
    ) -> tuple[Replicas, SwapStatistics, PyTree]:
        """Move each replica by `update`, swap neighbours, and let the coldest jump.

        Also returns this sweep's statistics, and what else `update` gave for each rung.
        """

        def explore(index: jax.Array, beta: jax.Array, value: PyTree, own: PyTree) -> PyTree:
            rung = self.rung(target, ladder, beta)
            before = self.kernel.locate(rung, value)
            after, rest = update(rung, stream_in_loop(seed, index, target.dtype), before, own)
            return self.kernel.value_after(rung, value, before, after), rest

        ragged = any(kernel.ragged for kernel, _ in self.kernel.innermost(target))
        rungs = (jnp.arange(self.rungs), ladder.betas, point.values, settings)
        values, rest = in_batches(explore, 1 if ragged and policy().branches else self.rungs)(
            *rungs
        )

        stream = stream_in_loop(seed, self.rungs, target.dtype)
        reference = self.reference_of(target, ladder)
        fresh = cast(reference.draw(reference.noise(stream)), target)
        values = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), fresh, values)
        log_ratios, lps = jax.vmap(lambda value: log_density_ratio(target, reference, value))(
            values
        )
        gaps = jnp.diff(jnp.pad(ladder.betas, (1, 0)))
        closed = (point.awaited > 0) & (jnp.arange(self.rungs) == self.rungs - 1)
        log_uniforms = jnp.where(closed, jnp.inf, stream.log_uniform(gaps.shape))
        order, rejections = swap(gaps, log_ratios, log_uniforms)
        inbound = jnp.pad(point.inbound, (1, 0), constant_values=True)
        values, inbound, lps = take((values, inbound, lps), order[1:])

        cold, lp, across = take(values, -1), lps[-1], take(Bridge.empty(1, target.dtype), 0)
        if ladder.mixture is not None:
            cold, lp, _, log_weights = ladder.mixture.jump(target, stream, cold, _JUMP_TRIES)
            across = Bridge.of(log_weights[1:], log_weights[0])
            values = jax.tree.map(lambda x, last: x.at[-1].set(last), values, cold)
        along = Bridge.of((gaps * log_ratios[:-1])[:, None], gaps * log_ratios[1:])
        bridges = jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]]), along, across)
        entry = SwapStatistics(jnp.int32(1), inbound[-1].astype(jnp.int32), rejections, bridges)
        return point.replace(x=cold, lp=lp, values=values, inbound=inbound), entry, rest


def require_temperable(
    kernel: Transition, target: Target, reference: Product | None, name: str
) -> None:
    target.require_density(name)
    for inner, block in kernel.innermost(target):
        if isinstance(inner, Exact):
            raise ValueError(
                f"{name} cannot use the {type(inner).__name__} for {block.label}: it draws from "
                "the target's own conditional, whatever the temperature. Give that block a "
                "Metropolis or gradient kernel."
            )
        if isinstance(inner, Tempering):
            raise ValueError(f"{name} already tempers. Give it a plain kernel, not Tempering.")
    kernel.check(target)
    drawn = jax.tree.leaves(target.template if reference is None else reference.template)
    for leaf, like in zip(target.leaves, drawn):
        if reference is None and not is_float(leaf.dtype):
            raise ValueError(
                f"{leaf.name!r} is an integer, so {name} needs a reference: a distribution for "
                "each leaf of the position, such as its prior."
            )
        if is_float(leaf.dtype) != is_float(like.dtype):
            raise ValueError(
                f"{name} draws {like.dtype} for {leaf.name!r}, but the kernel moves it as "
                f"{leaf.dtype}. An integer needs a discrete distribution and a kernel of integers."
            )
