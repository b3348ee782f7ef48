"""Summing out labels: the real parameters move on their marginal, and the labels are then drawn.

The labels are independent given the rest, so the joint is f(x) + sum_i g_i(x, z_i), and the
marginal is f(x) + sum_i logsumexp_k g_i(x, k).
"""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, cond, default_int, is_float, template_of
from jaxmcmc.core.random import Seed, Stream, stream_in_loop
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import static
from jaxmcmc.core.target import MappedPoint, Part, Point, Target
from jaxmcmc.core.transition import Info, Transition, Tuner
from jaxmcmc.dist.variates import choose
from jaxmcmc.gibbs.discrete import bounds_of, count_values
from jaxmcmc.gibbs.proofs.proof import prove
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.hmc.auto_tuning import AutoTuner, AutoTuning
from jaxmcmc.hmc.base import GradientReporter
from jaxmcmc.tracing.gradient import why_no_gradient
from jaxmcmc.tracing.graph import evaluate, graph_of
from jaxmcmc.tracing.jaxpr import open_up
from jaxmcmc.tracing.staging import Staged, Trace

_NO_SEED = (np.uint32(0), np.uint32(0))
_NAN_CHECK = 8
"""A label's NaN counts as impossible. Looking costs a density, so one step in these does."""


class Marginal(Target):
    """The joint's leaves and density, but the size and the points of its `reals`.

    A point's `unmapped` is the unconstrained reals, and a seed to draw the labels with. So labels
    are drawn only for the draws that keep them.
    """

    reals: Any = None
    count: int = static(default=0)
    """The most values that a label has."""

    @property
    def size(self) -> int:
        return int(self.reals.size)

    @property
    def traces(self) -> list[Trace]:
        return list(self.reals.traces)

    def evaluate(self, x: jax.Array, gradient: bool = False) -> Point:
        return _seeded(self.reals.evaluate(x, gradient), _NO_SEED)

    def weigh(self, x: jax.Array) -> tuple[list[Any], list[jax.Array]]:
        """The real leaves at an unconstrained vector, and each integer leaf's log weights."""
        reals = self.reals.constrain(x)[0]
        return reals, _tables(self.plain, self.count, reals)[1]


class SumOut(Auto):
    """The default sampler, on a `Marginal`."""

    marginal: ClassVar[bool] = True

    def init(self, target: Any) -> AutoTuning:
        return AutoTuning.untuned(target.reals, "Auto")

    def tuner(self, target: Target) -> Tuner:
        return _MarginalTuner(self)

    def reporter(self, target: Any) -> Reporter:
        scales = super().reporter(target.reals).scales()
        return _MarginalReporter(scales, tuple(target.leaves[i].name for i in by_kind(target)[1]))

    def tuned(self, target: Target, tuning: Any) -> Target:
        if not isinstance(target, Marginal):
            return super().tuned(target, tuning)
        reals = super().tuned(target.reals, tuning)
        return target if reals is target.reals else target.replace(reals=reals)

    def locate(self, target: Any, value: PyTree, lp: Any = None) -> Point:
        leaves = jax.tree.leaves(value)
        reals = [leaves[index] for index in by_kind(target)[0]]
        return _seeded(super().locate(target.reals, reals), _NO_SEED)

    def noise(self, target: Target, stream: Stream, tuning: PyTree) -> Any:
        return super().noise(target, stream, tuning), stream.fork()

    def transition(self, target: Any, noise: Any, point: Point, tuning: Any) -> tuple[Point, Info]:
        point, info = super().transition(target.reals, noise[0], _bare(point, target), tuning)

        def has_nan() -> jax.Array:
            return jnp.stack([jnp.isnan(x).any() for x in target.weigh(point.unmapped)[1]]).any()

        _, (counter, _) = noise[0]
        nan = cond(counter % _NAN_CHECK == 0, has_nan, lambda: jnp.asarray(False))
        faults = info.faults | {"nan": info.faults["nan"] | nan}
        return _seeded(point, noise[1]), info.replace(faults=faults)

    def value(self, target: Any, x: PyTree) -> PyTree:
        reals, tables = target.weigh(x[0])
        stream, leaves = (
            stream_in_loop(x[1], 0, target.dtype),
            dict(zip(by_kind(target)[0], reals)),
        )
        for index, table in zip(by_kind(target)[1], tables):
            leaf = target.leaves[index]
            low = jnp.asarray(bounds_of(leaf, target.constraints[index])[0], default_int())
            offset = choose(_possible(table), stream.uniform(leaf.shape))[0]
            leaves[index] = (low + offset).astype(leaf.dtype)
        return target.whole.gather([leaves[index] for index in sorted(leaves)])


class _MarginalTuner(AutoTuner):
    def remaps(self, target: Any) -> bool:
        return super().remaps(target.reals)

    def remap(self, target: Any, tuning: Any, seen: PyTree, points: Point) -> PyTree:
        unseeded = (*seen[:-1], seen[-1][0]), _bare(points, target)
        proposal, moved = super().remap(target.reals, tuning, *unseeded)
        return proposal, _seeded(moved, points.unmapped[1])


class _MarginalReporter(GradientReporter):
    summed: tuple[str, ...] = static(default=())

    def describe(self, tuning: Any) -> str:
        return f"{super().describe(tuning)}; {', '.join(self.summed)} summed out"


def summed_out(target: Target) -> tuple[Transition, Target] | None:
    """For a target whose integers are independent. None if the sum has lost the gradient."""
    real, count = by_kind(target)[0], most_values(target)
    leaves, structure = jax.tree.flatten(target)
    kinds = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, leaves))
    density = _marginal_density(structure, kinds, count).replace(data=tuple(leaves))
    part = Part.of(list(range(len(real))))
    constraints = tuple(target.constraints[index] for index in real)
    own = tuple(target.leaves[index] for index in real)
    reals = Target(density, constraints, None, own, part, part, target.dtype)
    if why_no_gradient(reals):
        return None
    return SumOut(), Marginal(**vars(target), reals=Auto().as_sampler(reals)[1], count=count)


@functools.lru_cache(32)
def _marginal_density(structure: Any, kinds: tuple[Any, ...], count: int) -> Staged:
    """As a function of the real leaves, whose data will be the joint target's arrays."""

    def density(reals: list[jax.Array], leaves: tuple[Any, ...]) -> jax.Array:
        rest, tables = _tables(structure.unflatten(leaves), count, reals)
        return rest + sum(_log_total(_possible(table)) for table in tables)

    like = structure.unflatten(kinds)
    templates = [like.leaves[index].template for index in by_kind(like)[0]]

    def staged(function: Callable[..., jax.Array]) -> Staged:
        closed, output = jax.make_jaxpr(function, return_shape=True)(templates, kinds)
        jaxpr, constants = open_up(closed)
        return Staged(tuple(constants), (), Trace(jaxpr, templates, template_of(output)))

    def pruned(*inputs: PyTree) -> jax.Array:
        """Without its unused and repeated parts, which would inflate the count of its work."""
        graph, given = graph_of(whole.trace), (*whole.constants, *jax.tree.leaves(inputs))
        return evaluate([graph.output], dict(zip(graph.inputs, given)))[0]

    whole = staged(density)
    return staged(pruned)


def _tables(target: Target, count: int, reals: list[Any]) -> tuple[jax.Array, list[jax.Array]]:
    """f, and each integer leaf's g, with a first axis that counts up from its lower bound."""
    real, whole = by_kind(target)
    context = dict(zip(real, reals))
    block = target.replace(
        moving=Part.of(whole), context=tuple(map(context.get, range(len(target.leaves))))
    )
    bounds = [
        [jnp.asarray(end, default_int()) for end in bounds_of(*each)]
        for each in block.moving_leaves
    ]
    proof, offsets = prove(block), jnp.arange(count, dtype=default_int())

    def weigh(offset: jax.Array) -> list[jax.Array]:
        values = [jnp.minimum(low + offset, high) for low, high in bounds]
        pairs = zip(bounds, proof.shares_at(block, values))
        return [jnp.where(offset <= high - low, g, -jnp.inf) for (low, high), g in pairs]

    if proof.steps and len(whole) == 1:
        return proof.rest(block), [proof.table(block, bounds[0][0] + offsets)]
    return proof.rest(block), jax.vmap(weigh)(offsets)


def _log_total(table: jax.Array) -> jax.Array:
    """`logsumexp(table, axis=0).sum()`, with one logarithm for a product of several sums."""
    peak = jax.lax.stop_gradient(table.max(axis=0, keepdims=True))
    sums = jnp.exp(table - jnp.where(jnp.isfinite(peak), peak, 0)).sum(axis=0).ravel()
    fixed = jnp.maximum(jax.lax.stop_gradient(sums), 1)  # as each is, unless its peak is -inf
    # No sum exceeds the number of values, so this many cannot overflow.
    factors = min(8, int(np.log(np.finfo(table.dtype).max) / np.log(len(table) + 1)))
    rows = jnp.pad(fixed, (0, -len(fixed) % factors), constant_values=1).reshape(factors, -1)
    change = jnp.sum((sums - jax.lax.stop_gradient(sums)) / fixed)  # 0, with the log's gradient
    return peak.sum() + jnp.log(functools.reduce(jnp.multiply, rows)).sum() + change


def _possible(table: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(table), -jnp.inf, table)


def by_kind(target: Target) -> tuple[list[int], list[int]]:
    """Of the real leaves, and of the integer ones."""
    real = [index for index, leaf in enumerate(target.leaves) if is_float(leaf.dtype)]
    return real, [index for index in range(len(target.leaves)) if index not in real]


def most_values(target: Target) -> int:
    """Of any integer leaf."""
    labels = by_kind(target)[1]
    return max(count_values(target.leaves[i], target.constraints[i]) or 0 for i in labels)


def _seeded(point: Point, seed: Seed) -> MappedPoint:
    place = point.unmapped, tuple(map(jnp.asarray, seed))
    return MappedPoint(point.x, point.lp, point.log_jacobian, point.gradient, place)


def _bare(point: Point, target: Marginal) -> Point:
    """Undoes `_seeded`."""
    if type(target.reals) is Target:
        return Point(point.x, point.lp, point.log_jacobian, point.gradient)
    return point.replace(place=point.unmapped[0])
