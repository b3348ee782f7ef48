"""Proving that a density is a sum of terms, each of which reads one element of a block.

Those elements are then independent given the rest. A primitive with no rule here ends the proof.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import is_float
from jaxmcmc.tracing.graph import (
    ELEMENTWISE,
    SUMS,
    Node,
    evaluate,
    is_linear,
    settings,
    upstream,
)

_REDUCTIONS = {"argmax", "argmin"} | {
    f"reduce_{kind}" for kind in ("and", "max", "min", "or", "prod", "sum")
}


class Owned(NamedTuple):
    """Each element reads at most one element of the block: the one that `route` holds there."""

    route: Node
    """A leaf, or a rearrangement of one."""
    axes: tuple[int, ...]
    """Where each of the route's axes that is longer than 1 lies in this array."""


SUMMED, TANGLED = "summed", "tangled"
Owners = dict[Node, Owned | str]
"""For each node that reads the block: `Owned`, a linear function of such nodes, or neither."""


def find_owners(output: Node, leaves: Sequence[Node]) -> Owners:
    owners: Owners = {leaf: Owned(leaf, _long_axes(leaf)) for leaf in leaves}
    routes: dict[Hashable, Node] = {}
    for node in upstream([output]):
        inputs = [owners.get(each) for each in node.inputs]
        if not any(inputs):
            continue
        owned = {place: each for place, each in enumerate(inputs) if isinstance(each, Owned)}
        if TANGLED in inputs:
            owners[node] = TANGLED
        elif SUMMED not in inputs and (kept := _carry(node, owned)):
            owners[node] = kept
        elif SUMMED not in inputs and owned.keys() <= set(node.sources):
            # The same rearrangement of f(x) and of g(x) lines their elements up.
            parts = [
                (owned.get(place), each.shape) if place in node.sources else each
                for place, each in enumerate(node.inputs)
            ]
            params = settings({k: v for k, v in node.params.items() if k != "fill_value"})
            route = routes.setdefault((node.name, params, node.pick, *parts), node)
            owners[node] = Owned(route, _long_axes(node))
        else:
            owners[node] = SUMMED if is_linear(node, list(map(bool, inputs))) else TANGLED
    return owners


def _long_axes(node: Node) -> tuple[int, ...]:
    return tuple(axis for axis, length in enumerate(node.shape) if length != 1)


def _carry(node: Node, owned: dict[int, Owned]) -> Owned | None:
    """The node's owners, if it keeps apart the elements that its inputs do."""
    results = set()
    for place, (route, axes) in owned.items():
        moves = _axis_moves(node, place) if axes else {}
        if not all(axis in moves for axis in axes):
            return None
        results.add(Owned(route, tuple(moves[axis] for axis in axes)))
    return results.pop() if len(results) == 1 else None


def _axis_moves(node: Node, place: int) -> dict[int, int]:
    """The axes of an input that the primitive merely maps over, and where they go."""
    name, params, source = node.name, node.params, node.inputs[place]
    axes = range(len(source.shape))
    if name in ELEMENTWISE:
        return {axis: axis for axis in axes}
    if name in ("concatenate", "dynamic_slice", "slice"):
        return {axis: axis for axis in axes if source.shape[axis] == node.shape[axis]}
    if name == "broadcast_in_dim":
        return dict(enumerate(params["broadcast_dimensions"]))
    if name == "transpose":
        return {old: new for new, old in enumerate(params["permutation"])}
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        before, after = ([x.shape[axis] for axis in _long_axes(x)] for x in (source, node))
        return dict(zip(_long_axes(source), _long_axes(node))) if before == after else {}
    if name in _REDUCTIONS:
        return {old: new for new, old in enumerate(a for a in axes if a not in params["axes"])}
    if name == "gather" and place == 1:
        offsets = params["dimension_numbers"].offset_dims
        return dict(enumerate(axis for axis in range(len(node.shape)) if axis not in offsets))
    if name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        free = [a for a in axes if a not in (*contracted[place], *batch[place])]
        first = len(node.shape) - len(free) if place else len(batch[0])
        return {a: i for i, a in [*enumerate(batch[place]), *enumerate(free, first)]}
    return {}


def terms_of(output: Node, owners: Owners) -> list[Node]:
    """The owned nodes of which the output is a linear function."""
    adds_up = functools.partial(_adds_up, owners)
    return [node for node in upstream([output], adds_up) if node in owners and not adds_up(node)]


def _adds_up(owners: Owners, node: Node) -> bool:
    varies = [each in owners for each in node.inputs]
    simple = node.name in SUMS or (node.name in ("mul", "div") and not node.shape)
    plain = node in owners and simple and is_linear(node, varies)
    return plain or owners.get(node) == SUMMED


def weights_of(
    output: Node, owners: Owners, known: dict[Node, Any], dtype: Any
) -> dict[Node, jax.Array]:
    """What each term is multiplied by on its way to the output."""
    total, zeros = as_sum(output, owners, known, dtype)
    return dict(zip(terms_of(output, owners), jax.grad(total)(zeros)))


def as_sum(
    output: Node, owners: Owners, known: dict[Node, Any], dtype: Any
) -> tuple[Callable[[list[jax.Array]], jax.Array], list[jax.Array]]:
    """The output as an affine function of its terms, and zeros for them."""
    adds_up, terms = functools.partial(_adds_up, owners), terms_of(output, owners)
    reached = upstream([output], adds_up)
    others = [node for node in reached if node not in owners]
    values = dict(zip(others, evaluate(others, known)))

    def real(node: Node) -> Any:
        """Counts become floats, so that their sums can be transposed."""
        return node.dtype if is_float(node.dtype) else dtype

    def total(given: list[jax.Array]) -> jax.Array:
        flow = values | dict(zip(terms, given))
        for node in filter(adds_up, reached):
            arguments = [flow[each] for each in node.inputs]
            if node.name == "convert_element_type":
                flow[node] = arguments[0].astype(real(node))
                continue
            if not is_float(node.dtype):
                for place in node.sources or range(len(arguments)):
                    arguments[place] = arguments[place].astype(dtype)
            flow[node] = node.apply(arguments)
        return flow[output]

    return total, [jnp.zeros(x.shape, real(x)) for x in terms]


def weighted(weight: jax.Array, term: jax.Array, dtype: Any) -> jax.Array:
    """A term that is masked out may be anything, even NaN."""
    return jnp.where(weight == 0, 0, weight * term.astype(weight.dtype)).astype(dtype)


def shares(
    output: Node, leaves: Sequence[Node], owners: Owners, known: dict[Node, Any], dtype: Any
) -> list[jax.Array]:
    """For each element of the leaves, the sum of the terms that read it."""
    weights = weights_of(output, owners, known, dtype)
    values = evaluate(list(weights), known)

    def spread(arrays: list[jax.Array]) -> list[jax.Array]:
        return list(map(_follower(dict(zip(leaves, arrays)), owners, known, dtype), weights))

    collect = jax.vjp(spread, [jnp.zeros(leaf.shape, dtype) for leaf in leaves])[1]
    return collect([weighted(w, x, dtype) for w, x in zip(weights.values(), values)])[0]


def _follower(
    routed: dict[Node, jax.Array], owners: Owners, known: dict[Node, Any], dtype: Any
) -> Callable[[Node], jax.Array]:
    """Sends an array for each leaf the way that the leaf's own elements go to an owned node."""

    def follow(node: Node) -> jax.Array:
        if not isinstance(owned := owners.get(node), Owned):
            return jnp.zeros(node.shape, dtype)
        route, axes = owned
        if route not in routed:
            arguments = [
                follow(each) if place in route.sources else evaluate([each], known)[0]
                for place, each in enumerate(route.inputs)
            ]
            if route.name == "gather":
                # Going back, this is a sum over rows. Kept apart from the other terms, it is lifted
                # out of the sampling loop if it reads only data.
                arguments[0] = jax.lax.optimization_barrier(arguments[0])
            routed[route] = route.apply(arguments)
        ordered = jnp.squeeze(routed[route]).transpose([axes.index(a) for a in sorted(axes)])
        return jax.lax.broadcast_in_dim(ordered, node.shape, sorted(axes))

    return follow
