"""Kernels for integer leaves.

Where the trace proves a leaf's elements independent given the rest, they move all at once.
Otherwise they move one at a time.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.constraints import Constraint, Integer
from jaxmcmc.core.arrays import PyTree, default_int, is_float, is_traced, select
from jaxmcmc.core.random import Shape, Stream
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import Leaf, Part, Point, Target
from jaxmcmc.core.transition import Info, Tuner, Window, accept
from jaxmcmc.dist.variates import FEW_CATEGORIES, choose
from jaxmcmc.gibbs.conditionals import Direct
from jaxmcmc.gibbs.proofs.proof import prove
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.tracing.staging import traces_in

MOST_VALUES = 2**20
_BATCH_NUMBERS = 2**18
_LONG_SHARE = 1 / 8

Conditionals = Callable[[jax.Array], jax.Array]
"""From values of some elements to each one's log density given the rest, up to a constant."""

Outcome = tuple[jax.Array, Any, dict[str, jax.Array]]
"""The elements' new values, which of them accepted a proposal, and which met each fault."""


class IntegerKernel(Direct):
    """Moves the elements of each leaf in turn. Subclasses say how."""

    def update(
        self, leaf: Target, lp: Conditionals, x: jax.Array, bounds: PyTree, noise: PyTree
    ) -> Outcome:
        raise NotImplementedError

    def check(self, target: Target) -> None:
        target.require_density(type(self).__name__)
        for leaf, _ in target.moving_leaves:
            if is_float(leaf.dtype):
                raise ValueError(
                    f"{type(self).__name__} moves integers, but {leaf.name!r} is real. Declare it "
                    "with mc.constraints.integer(low, high)."
                )

    def integers(self, target: Target) -> set[int]:
        return {index for index in target.moving.indices if target.leaves[index].dtype == bool}

    def move(
        self, target: Target, noise: PyTree, point: Point, tuning: PyTree
    ) -> tuple[Point, Info]:
        values, outcomes = target.spread(point.x), []
        for leaf, own in zip(each_leaf(target), noise):
            leaf = leaf.replace(context=values)
            moved, *outcome = self._move_leaf(leaf, leaf.moving.gather(values), own)
            values = leaf.spread(moved)
            outcomes.append(outcome)
        accepted, faults = jax.tree.map(
            lambda *x: jnp.concatenate([a.ravel() for a in x]), *outcomes
        )
        rate = None if accepted is None else jnp.mean(accepted, dtype=target.dtype)
        return Point(target.moving.gather(values)), Info(rate, jax.tree.map(jnp.any, faults), {})

    def _move_leaf(self, leaf: Target, value: jax.Array, noise: PyTree) -> Outcome:
        x, proof = value.astype(default_int()), prove(leaf)
        bounds = jax.tree.map(lambda b: jnp.asarray(b, x.dtype), bounds_of(*leaf.moving_leaves[0]))

        def all_at_once(k: jax.Array) -> jax.Array:
            return proof.shares(leaf, [jnp.broadcast_to(k.astype(value.dtype), x.shape)])[0]

        def one_element(flat: jax.Array, turn: PyTree) -> PyTree:
            place, (own_bounds, own_noise) = turn

            def lp(k: jax.Array) -> jax.Array:
                return leaf.lp(flat.at[place].set(k).reshape(x.shape).astype(value.dtype))

            moved, *outcome = self.update(leaf, lp, flat[place], own_bounds, own_noise)
            return flat.at[place].set(moved), outcome

        if proof.independent:
            moved, accepted, faults = self.update(leaf, all_at_once, x, bounds, noise)
        else:
            each = jax.tree.map(lambda a: jnp.broadcast_to(a, x.shape).ravel(), (bounds, noise))
            turns = jnp.arange(x.size), each
            moved, (accepted, faults) = lax.scan(one_element, x.ravel(), turns)
        return moved.reshape(x.shape).astype(value.dtype), accepted, faults


class Enumerate(IntegerKernel):
    """Draws each bounded integer from its conditional, by weighing every value that it can take."""

    counts: tuple[tuple[int, int], ...] = static(repr=False)
    """Each leaf's index and number of values."""

    def __init__(self) -> None:
        vars(self)["counts"] = ()

    def prepare(self, target: Target, data: PyTree) -> Kernel:
        counts = [count_values(*each) or 0 for each in target.moving_leaves]
        return self.replace(counts=tuple(zip(target.moving.indices, counts)))

    def check(self, target: Target) -> None:
        super().check(target)
        for index, count in self.counts:
            name = target.leaves[index].name
            if not count:
                raise ValueError(
                    f"Enumerate needs both bounds of {name!r}, as numbers that are not traced: "
                    "mc.constraints.integer(low, high). Otherwise use mc.IntegerWalk()."
                )
            if count > MOST_VALUES:
                raise ValueError(
                    f"{name!r} can take {count:,} values, and Enumerate tries at most "
                    f"{MOST_VALUES:,}. Use mc.IntegerWalk()."
                )

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        def one(leaf: Target, shape: Shape) -> PyTree:
            return stream.uniform(shape) if self._batches(leaf)[0] == 1 else stream.seed(shape)

        return [one(leaf, leaf.template.shape) for leaf in each_leaf(target)]

    def update(
        self, leaf: Target, lp: Conditionals, x: jax.Array, bounds: PyTree, noise: PyTree
    ) -> Outcome:
        (low, high), (batches, width) = bounds, self._batches(leaf)

        def weigh(offset: jax.Array) -> jax.Array:
            return jnp.where(
                offset <= high - low, lp(low + jnp.minimum(offset, high - low)), -jnp.inf
            )

        def draw(first: Any, uniform: jax.Array) -> PyTree:
            offsets, proof = first + jnp.arange(width, dtype=x.dtype), prove(leaf)
            if proof.steps:
                logits = jnp.where(
                    offsets <= high - low, proof.table(leaf, low + offsets), -jnp.inf
                )
            else:
                logits = jax.vmap(weigh)(offsets)
            faults = {"nan": jnp.isnan(logits).any(), "infinite": (logits == jnp.inf).any()}
            index, mass = choose(jnp.where(logits < jnp.inf, logits, -jnp.inf), uniform)
            return low + first + index, mass, faults

        def merge(state: PyTree, batch: jax.Array) -> PyTree:
            # Each batch's draw replaces the earlier one with that batch's share of the mass.
            (earlier, earlier_mass), stream = state, Stream(noise, batch, leaf.dtype)
            value, mass, faults = draw(batch * width, stream.uniform())
            total = jnp.logaddexp(earlier_mass, mass)
            return (select(stream.log_uniform() < mass - total, value, earlier), total), faults

        if batches == 1:
            value, mass, faults = draw(0, noise)
        else:
            nothing = x, jnp.full(x.shape, -jnp.inf, leaf.dtype)
            (value, mass), faults = lax.scan(merge, nothing, jnp.arange(batches, dtype=x.dtype))
        return select(mass > -jnp.inf, value, x), None, faults | {"invalid": ~(mass > -jnp.inf)}

    def _batches(self, leaf: Target) -> tuple[int, int]:
        """How many batches of how many values keep the arrays small."""
        count = dict(self.counts)[leaf.moving.indices[0]]
        largest = max([leaf.size, 1, *(trace.largest for trace in traces_in(leaf))])
        # Each batch draws noise for every element, so a large leaf weighs several values at once.
        width = max(1, max(_BATCH_NUMBERS, FEW_CATEGORIES * leaf.size) // largest)
        batches = 1 if prove(leaf).steps else -(-count // width)
        return batches, -(-count // batches)


class IntegerWalk(IntegerKernel):
    """Metropolis on each integer, bounded or not, with a step size that warm-up learns for each.

    One step in eight is long, to cross between modes: ten times the size, or the whole range.
    """

    def init(self, target: Target) -> PyTree:
        return [jnp.ones(leaf.shape, target.dtype) for leaf, _ in target.moving_leaves]

    def tuner(self, target: Target) -> Tuner:
        return StepTuner(self)

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> PyTree:
        def one(size: jax.Array, low: Any, high: Any) -> PyTree:
            far = 10 * size
            if low is not None and high is not None:
                far = jnp.asarray(high, size.dtype) - jnp.asarray(low, size.dtype)
            # One uniform gives the direction, whether the step is long, and its length.
            signed = 2 * stream.uniform(size.shape) - 1
            past = jnp.abs(signed) - _LONG_SHARE
            size = jnp.where(past < 0, far, size).astype(size.dtype)
            longest = jnp.clip(size, 1, np.iinfo(default_int()).max // 4)
            share = jnp.where(past < 0, -past / _LONG_SHARE, past / (1 - _LONG_SHARE))
            step = jnp.sign(signed) * jnp.ceil(longest * share)
            return step.astype(default_int()), stream.log_uniform(size.shape)

        return [one(size, *bounds_of(*each)) for size, each in zip(tuning, target.moving_leaves)]

    def update(
        self, leaf: Target, lp: Conditionals, x: jax.Array, bounds: PyTree, noise: PyTree
    ) -> Outcome:
        (low, high), (step, log_uniform) = bounds, noise
        inside = (x + step > x) == (step > 0)  # it did not overflow
        for bound, beyond in (low, operator.lt), (high, operator.gt):
            inside &= True if bound is None else ~beyond(x + step, bound)
        moved = jnp.where(inside, x + step, x)
        here, there = jax.vmap(lp)(jnp.stack([x, moved]))
        proposal = Point(moved, jnp.where(inside, there, -jnp.inf))
        point, info = accept_each(log_uniform, Point(x, here), proposal)
        return point.x, info.accepted, info.faults


class StepTuner(Tuner):
    """Scales each element's steps by how often it moved, and whether it kept to one direction."""

    def round_length(self, target: Target) -> int:
        return 25

    def explore(
        self, target: Target, noise: PyTree, point: Point, shared: PyTree, scratch: PyTree
    ) -> tuple[Point, Info, PyTree, PyTree]:
        moved, info = self.kernel.move(target, noise, point, shared)
        pairs = zip(jax.tree.leaves(moved.x), jax.tree.leaves(point.x))
        ways = [(new > old).astype(np.int8) - (new < old).astype(np.int8) for new, old in pairs]
        return moved, info, scratch, ways

    def pool(
        self, target: Target, shared: PyTree, scratch: PyTree, window: Window
    ) -> tuple[PyTree, PyTree]:
        progress = window.done.astype(target.dtype) / window.total.astype(target.dtype)
        gain = jnp.clip(8 * (1 - progress), 0.5, 4)

        def resize(size: jax.Array, ways: jax.Array) -> jax.Array:
            moves, net = (jnp.sum(x, axis=1, dtype=target.dtype) for x in (jnp.abs(ways), ways))
            # On a long slope half of all steps are taken, however short, but all the same way.
            drift = jnp.maximum(jnp.mean(net**2 / jnp.maximum(moves, 1), axis=0) - 1.5, 0)
            rate = (jnp.mean(moves, axis=0) + drift) / ways.shape[1]
            return jnp.clip(size * jnp.exp(gain * (rate - 0.38)), 1, 2.0**62)

        return list(map(resize, shared, window.seen)), scratch


def accept_each(log_uniform: jax.Array, *choice: Any) -> tuple[Point, Info]:
    """`accept`, for each of an array of independent elements."""
    return functools.reduce(lambda f, _: jax.vmap(f), log_uniform.shape, accept)(
        log_uniform, *choice
    )


def each_leaf(target: Target) -> list[Target]:
    return [target.replace(moving=Part.of(index)) for index in target.moving.indices]


def bounds_of(leaf: Leaf, constraint: Constraint) -> tuple[Any, Any]:
    low, high = (
        (constraint.low, constraint.high) if isinstance(constraint, Integer) else (None, None)
    )
    if leaf.dtype != bool:
        return low, high
    return (0 if low is None else low.clip(0, 1)), (1 if high is None else high.clip(0, 1))


def count_values(leaf: Leaf, constraint: Constraint) -> int | None:
    """The most values that an element can take; None if that is infinite, or unknown in a trace."""
    low, high = bounds = bounds_of(leaf, constraint)
    if low is None or high is None or is_traced(bounds):
        return None
    widest = np.max(np.asarray(high, object) - np.asarray(low, object), initial=0)
    return int(widest) + 1 if widest < np.inf else None
