"""The distribution that a kernel moves on: a density, its constraints, and which leaves move."""

import difflib
import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.constraints import Constraint
from jaxmcmc.core.arrays import PyTree, is_float
from jaxmcmc.core.names import path_name
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.tracing.callbacks import BLACKBOX
from jaxmcmc.tracing.conversions import own_views
from jaxmcmc.tracing.staging import Staged, Trace, traces_in

_MANY_LEAVES = 8


class Point(Struct):
    """Where a chain is, in its kernel's coordinates, with what is known about that place."""

    x: PyTree
    lp: Any = None
    """The user's log density, on the natural scale."""
    log_jacobian: Any = None
    gradient: Any = None
    """Of `logdensity` with respect to `x`, for kernels that use it."""

    @property
    def logdensity(self) -> jax.Array:
        """The log density of `x` itself, which is what an acceptance ratio compares."""
        return self.lp if self.log_jacobian is None else self.lp + self.log_jacobian

    @property
    def unmapped(self) -> PyTree:
        """What the kernel's `value` takes: `x`, unless a hierarchy's map lies between them."""
        return self.x


class MappedPoint(Point):
    """`x` is in a map's coordinates, and the gradient and the Jacobian are for those."""

    place: Any = None

    @property
    def unmapped(self) -> Any:
        return self.place


class Leaf(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def template(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class Part(NamedTuple):
    """Some of a position's leaves, arranged as a pytree."""

    structure: Any
    indices: tuple[int, ...]

    @classmethod
    def of(cls, indices: PyTree) -> Part:
        flat, structure = jax.tree.flatten(indices)
        return cls(structure, tuple(flat))

    def gather(self, leaves: Sequence[Any]) -> PyTree:
        return jax.tree.unflatten(self.structure, [leaves[i] for i in self.indices])


class Target(Struct):
    """The law of a *value*: the whole position, or one Gibbs block of it given the rest."""

    density: Staged | None
    constraints: tuple[Constraint, ...]
    context: tuple[Any, ...] | None
    """For a block, the current value of every leaf."""
    leaves: tuple[Leaf, ...] = static()
    whole: Part = static()
    moving: Part = static()
    dtype: np.dtype = static()

    @property
    def template(self) -> PyTree:
        return self.moving.gather([leaf.template for leaf in self.leaves])

    @property
    def position_template(self) -> PyTree:
        return self.whole.gather([leaf.template for leaf in self.leaves])

    @property
    def moving_leaves(self) -> list[tuple[Leaf, Constraint]]:
        return [(self.leaves[i], self.constraints[i]) for i in self.moving.indices]

    @property
    def label(self) -> str:
        return ", ".join(repr(self.leaves[i].name) for i in self.moving.indices)

    @property
    def free_shapes(self) -> list[tuple[int, ...]]:
        return [constraint.free_shape(leaf.shape) for leaf, constraint in self.moving_leaves]

    @property
    def size(self) -> int:
        """The length of the unconstrained vector."""
        return sum(map(math.prod, self.free_shapes))

    @property
    def traces(self) -> list[Trace]:
        """What `evaluate` runs."""
        return traces_in(self)

    @property
    def plain(self) -> Target:
        """Without whatever coordinates a subclass gives it."""
        return Target(**{name: vars(self)[name] for name in vars(Target)["__dataclass_fields__"]})

    @property
    def is_blackbox(self) -> bool:
        return any(BLACKBOX in trace.primitives for trace in traces_in(self.density))

    def position(self, value: PyTree) -> PyTree:
        """The whole position in which the moving leaves hold `value`."""
        if self.context is None:
            return value
        return self.whole.gather(self.spread(value))

    def spread(self, value: PyTree) -> tuple[Any, ...]:
        """Every leaf of the position, with `value` in place of the moving ones."""
        leaves = list(self.context or [None] * len(self.leaves))
        for index, leaf in zip(self.moving.indices, jax.tree.leaves(value), strict=True):
            leaves[index] = leaf
        return tuple(leaves)

    def inside(self, value: PyTree) -> list[jax.Array]:
        """For each moving leaf, whether it meets its constraint."""
        batches = self._batches(jax.tree.leaves(value))
        return _by_leaf(batches, [batch.contains_each() for batch in batches])

    def contains(self, value: PyTree) -> jax.Array:
        batches = self._batches(jax.tree.leaves(value))
        return functools.reduce(operator.and_, (c.contains(x) for _, c, x in batches))

    def lp_inside(self, value: PyTree) -> jax.Array:
        """Like `lp`, but -inf for a value that breaks a constraint."""
        return jnp.where(self.contains(value), self.lp(value), -jnp.inf)

    def lp(self, value: PyTree) -> jax.Array:
        """The user's log density at a natural value."""
        assert self.density is not None
        return self.density(self.position(value))

    def unconstrain(self, value: PyTree) -> jax.Array:
        batches = self._batches(jax.tree.leaves(value))
        return join_leaves(_by_leaf(batches, [c.unconstrain(x) for _, c, x in batches]))

    def constrain(self, x: jax.Array) -> tuple[PyTree, Any]:
        """The natural value of an unconstrained vector, and the log Jacobian if there is one."""
        batches = self._batches(split_leaves(x, self.free_shapes))
        values, terms = zip(*(c.constrain(piece) for _, c, piece in batches))
        terms = tuple(term for term in terms if term is not None)
        log_jacobian = functools.reduce(operator.add, terms) if terms else None
        return self.moving.structure.unflatten(_by_leaf(batches, values)), log_jacobian

    def _batches(self, arrays: Sequence[jax.Array]) -> list[_Batch]:
        """An array for each moving leaf. Many of a kind are stacked, so as to compile once."""
        constraints = [self.constraints[index] for index in self.moving.indices]
        kinds: dict[Hashable, list[int]] = {}
        for place, pair in enumerate(zip(constraints, arrays, strict=True)):
            parts, structure = jax.tree.flatten(pair)
            types = ((np.shape(part), jnp.result_type(part)) for part in parts)
            kinds.setdefault((structure, *types), []).append(place)
        groups = [
            group
            for places in kinds.values()
            for group in ([places] if len(places) >= _MANY_LEAVES else [[each] for each in places])
        ]
        return [_Batch.of(places, constraints, arrays) for places in sorted(groups)]

    def evaluate(self, x: jax.Array, gradient: bool = False) -> Point:
        """The point at an unconstrained vector."""

        def logdensity(x: jax.Array) -> tuple[jax.Array, Point]:
            value, log_jacobian = self.constrain(x)
            point = Point(x, self.lp(value), log_jacobian)
            return point.logdensity, point

        if not gradient:
            return logdensity(x)[1]
        derivative, point = jax.grad(logdensity, has_aux=True)(x)
        return point.replace(gradient=derivative)

    def find(self, name: str, where: str) -> PyTree:
        """The indices of the leaves under a key, field or dotted path of the value."""
        found = _names_in(self.moving)
        if name not in found:
            close = difflib.get_close_matches(name, found, n=1)
            known = ", ".join(map(repr, list(found)[:12])) + (", ..." if len(found) > 12 else "")
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {known}."
            raise ValueError(f"{where} names {name!r}, which is not in the position. {hint}")
        if len(found[name]) > 1:
            raise ValueError(
                f"{where} names {name!r}, which is the dotted path of {len(found[name])} parts of "
                "the position. Rename the key that has a dot in it."
            )
        return found[name][0]

    def constrained(self, constraints: PyTree) -> Target:
        """With the user's `constraints`: one for all leaves, or a pytree that names some."""
        matched, arrays = list(self.constraints), {leaf.name for leaf in self.leaves}
        given = jax.tree.leaves_with_path(constraints, lambda node: isinstance(node, Constraint))
        for path, constraint in given:
            if not isinstance(constraint, Constraint):
                raise TypeError(
                    "constraints must come from mc.constraints, such as mc.constraints.positive or "
                    f"mc.constraints.interval(0, 1); got {constraint!r}."
                )
            is_element = path and isinstance(path[-1], jax.tree_util.SequenceKey)
            if is_element and path_name(path[:-1]) in arrays:
                raise ValueError(
                    f"A constraint covers the whole of the array {path_name(path[:-1])!r}. To "
                    "constrain some of its elements, make the position a dict with a key for them."
                )
            indices = self.find(path_name(path), "constraints") if path else self.whole.indices
            for index in jax.tree.leaves(indices):
                leaf, matched[index] = self.leaves[index], constraint
                if not constraint.fits(leaf.shape):
                    raise ValueError(
                        f"{leaf.name!r} has shape {leaf.shape}, which does not suit its "
                        f"{type(constraint).__name__} constraint."
                        + " Start a vector from an array, not a list."
                        * leaf.name[-1:].isdigit()
                    )
        return self.replace(constraints=own_views(tuple(matched)))

    def require_density(self, kernel: str) -> None:
        if self.density is None:
            raise ValueError(f"{kernel} needs a log density, but logdensity is None.")

    def require_continuous(self, kernel: str) -> None:
        for leaf, _ in self.moving_leaves:
            if not is_float(leaf.dtype):
                raise ValueError(
                    f"{kernel} moves real numbers, but {leaf.name!r} is an integer. Leave the "
                    "kernel out, or give it a Gibbs block of its own, such as mc.Enumerate(), "
                    "mc.IntegerWalk() or a Conditional."
                )


class _Batch(NamedTuple):
    """One leaf as it is, or several stacked along a new first axis."""

    places: list[int]
    constraint: Constraint
    array: jax.Array

    @classmethod
    def of(
        cls, places: list[int], constraints: Sequence[Constraint], arrays: Sequence[jax.Array]
    ) -> _Batch:
        if len(places) == 1:
            return cls(places, constraints[places[0]], arrays[places[0]])
        array = jnp.stack([arrays[place] for place in places])

        def stack(*bounds: Any) -> jax.Array:
            return jnp.expand_dims(jnp.stack(bounds), range(1, array.ndim - np.ndim(bounds[0])))

        return cls(places, jax.tree.map(stack, *(constraints[place] for place in places)), array)

    def contains_each(self) -> jax.Array:
        contains = type(self.constraint).contains
        each = jax.vmap(contains) if len(self.places) > 1 else contains
        return each(self.constraint, self.array)


def _by_leaf(batches: list[_Batch], results: Sequence[jax.Array]) -> list[jax.Array]:
    """The batches' results, taken apart and put back in the leaves' order."""
    found: dict[int, jax.Array] = {}
    for batch, result in zip(batches, results):
        found.update(zip(batch.places, jnp.unstack(result) if len(batch.places) > 1 else [result]))
    return [found[place] for place in range(len(found))]


@functools.lru_cache(32)
def _names_in(part: Part) -> dict[str, list[PyTree]]:
    """The subtrees of indices that go by each name. A key with a dot in it can make that two."""
    found: dict[str, list[PyTree]] = {}

    def visit(path: tuple[Any, ...], node: PyTree) -> bool:
        if path or isinstance(node, int):
            found.setdefault(path_name(path), []).append(node)
        return False

    indices = part.structure.unflatten(part.indices)
    jax.tree.leaves_with_path(indices, is_leaf=visit, is_leaf_takes_path=True)
    return found


def join_leaves(leaves: Sequence[jax.Array]) -> jax.Array:
    return jnp.concatenate([jnp.ravel(leaf) for leaf in leaves])


def split_leaves(x: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Undoes `join_leaves`."""
    pieces = jax.lax.split(x.ravel(), list(map(math.prod, shapes))) if len(shapes) > 1 else [x]
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes)]


def conform(value: PyTree, template: PyTree, source: str) -> PyTree:
    """`value` as arrays, once it is known to have the structure and shapes of `template`."""
    structure: Any = jax.tree.structure(template)
    try:
        leaves = [jnp.asarray(leaf) for leaf in structure.flatten_up_to(value)]
    except TypeError, ValueError:
        leaves = []
    if [x.shape for x in leaves] != [x.shape for x in jax.tree.leaves(template)]:
        expected, got = (jax.tree.map(np.shape, tree) for tree in (template, value))
        raise ValueError(f"{source} must give a value of shape {expected}, but gave {got}.")
    return jax.tree.unflatten(structure, leaves)


def is_whole(value: PyTree, template: PyTree) -> Any:
    """Whether `value` survives a cast to the discrete dtypes of `template`; None if it must."""
    pairs = zip(jax.tree.leaves(value), jax.tree.leaves(template))
    tests = [
        jnp.all(x.astype(like.dtype).astype(x.dtype) == x)
        for x, like in pairs
        if not is_float(like.dtype) and not np.can_cast(x.dtype, like.dtype)
    ]
    return functools.reduce(operator.and_, tests) if tests else None


def nudged(value: PyTree, ulps: Any) -> PyTree:
    """`value` moved toward zero by about `ulps` floats, to show the rounding in a density."""

    def nudge(x: Any) -> Any:
        return (x * (1 - ulps * np.finfo(x.dtype).eps)).astype(x.dtype) if is_float(x.dtype) else x

    return jax.tree.map(nudge, value)
