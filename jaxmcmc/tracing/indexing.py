"""Catching an index past the end of an array, where JAX silently reads the last element.

Interval arithmetic on the host clears most densities. For the rest, one compiled program changes
whatever is read outside an array, to see if the density depends on it.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.constraints import Constraint, Integer, real
from jaxmcmc.core.arrays import PyTree, is_float, is_traced, template_of
from jaxmcmc.core.random import key_of
from jaxmcmc.tracing.jaxpr import CALLS, Equation, Jaxpr, Values, evaluate, input_types
from jaxmcmc.tracing.outline import runs_user_code
from jaxmcmc.tracing.staging import Staged, Trace, stage

_LOOKUPS = ("gather", "dynamic_slice")
_JITTERS = (1, 0.1, 1e-3)
"""Distances from the start, which may hide a read, as s = 0 does in s * a[g]. The larger ones
reach further, and the smaller stay within the support."""


def require_indices_in_range(
    density: Staged,
    position: PyTree,
    constraints: Sequence[Constraint] = (),
    name: str = "logdensity",
) -> None:
    """Raise if the density depends on such a read. One that is masked is harmless.

    `position` is one position, and `constraints` has an entry for each of its leaves, or none.
    """
    if density.trace.primitives.isdisjoint(_LOOKUPS):
        return
    if is_traced((density, position, constraints)) or not jax.sharding.get_abstract_mesh().empty:
        return
    start = [
        np.asarray(x, like.dtype)
        for x, like in zip(jax.tree.leaves(position), density.trace.inputs)
    ]
    constraints = tuple(constraints) or (real,) * len(start)
    with jax.core.eval_context():  # the caller may be under `jit`
        ranges = list(map(_range_of, density.inputs(start), input_types(density.trace.jaxpr)))
        for place, (x, constraint) in enumerate(zip(start, constraints), density.first_argument):
            ranges[place] = _range_within(constraint, x.dtype)
        if not _is_cleared(density.trace, tuple(ranges)):
            for leaves in _with_integers_at_ends(start, constraints):
                _require_at(density, leaves, constraints, name)


def require_lookups_in_range(function: Staged, position: PyTree, name: str) -> None:
    """The same for a function with any results, which may take a key before the position."""
    keys = len(function.trace.inputs) - len(jax.tree.leaves(position))

    def total(position: PyTree) -> jax.Array:
        results = jax.tree.leaves(function(*[key_of((np.uint32(0),) * 2)] * keys, position))
        return sum((jnp.nan_to_num(x, posinf=0, neginf=0).sum() for x in results), jnp.zeros(()))

    if not function.trace.primitives.isdisjoint(_LOOKUPS):
        require_indices_in_range(
            stage(total, template_of(position), name=name), position, name=name
        )


def _is_lookup(equation: Equation) -> bool:
    """Plain indexing of numbers. Any other mode says what to do out of range."""
    if equation.name == "gather":
        mode, modes = equation.params["mode"], lax.GatherScatterMode
        # `vmap` makes a slice into a gather that clips, and that keeps the axes which it indexes.
        sliced = not equation.params["dimension_numbers"].collapsed_slice_dims
        if not (mode == modes.PROMISE_IN_BOUNDS or (mode == modes.CLIP and sliced)):
            return False
    elif equation.name != "dynamic_slice":
        return False
    return not jnp.issubdtype(equation.outputs[0].dtype, jax.dtypes.extended)


def _indexed_axes(lookup: Equation) -> Iterator[tuple[int, int]]:
    """The place among the indices, and the length, of each axis that gives one element."""
    shape, sizes = lookup.inputs[0].shape, lookup.params["slice_sizes"]
    gathers = lookup.name == "gather"
    axes = lookup.params["dimension_numbers"].start_index_map if gathers else range(len(shape))
    return ((place, shape[axis]) for place, axis in enumerate(axes) if sizes[axis] == 1)


def _is_trusted(equation: Equation) -> bool:
    """JAX's own functions, such as `searchsorted`, know what they do out of range."""
    return equation.kind == "call" and not runs_user_code(equation)


class Range(NamedTuple):
    """Bounds on the elements of an array of integers, both included."""

    low: int
    high: int
    columns: tuple[Range, ...] = ()
    """For indices into several axes, the range of each."""


_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge")},
    **{"max": max, "min": min},
}
_COPIES = {
    *("broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "reshape", "rev"),
    *("slice", "split", "squeeze", "stop_gradient", "tile", "transpose", "unstack"),
}


@functools.cache
def _widest(dtype: Any) -> Range:
    """Anything but an integer gets a range that no index has."""
    if jnp.issubdtype(dtype, jnp.integer):
        return Range(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return Range(0, 1) if dtype == np.bool_ else Range(-(2**64), 2**64)


def _range_of(value: Any, kind: Any) -> Range:
    discrete = kind.dtype == np.bool_ or jnp.issubdtype(kind.dtype, jnp.integer)
    if not discrete or not isinstance(kind, jax.core.ShapedArray) or not kind.size:
        return _widest(kind.dtype)
    return Range(int(np.asarray(value).min()), int(np.asarray(value).max()))


def _range_within(constraint: Constraint, dtype: Any) -> Range:
    if isinstance(constraint, Integer) and len(jax.tree.leaves(constraint)) == 2:
        return Range(int(np.min(constraint.low)), int(np.max(constraint.high)))
    return _widest(dtype)


def _union(ranges: Sequence[Range]) -> Range:
    return Range(min(each.low for each in ranges), max(each.high for each in ranges))


@functools.lru_cache(64)
def _is_cleared(trace: Trace, inputs: tuple[Range, ...]) -> bool:
    """Whether every index is in range, for any inputs within these."""
    doubts: list[Equation] = []

    def run(jaxpr: Jaxpr, ranges: Values, checked: bool = True) -> Values:
        return evaluate(jaxpr, ranges, functools.partial(rule, checked=checked), _range_of)

    def rule(equation: Equation, ranges: Values, checked: bool) -> Values:
        widest = [_widest(kind.dtype) for kind in equation.outputs]
        if checked and _is_lookup(equation) and not _stays_inside(equation, ranges[1:]):
            doubts.append(equation)
        if equation.kind in CALLS:
            return run(equation.body, ranges, checked and not _is_trusted(equation))
        if checked and equation.kind == "cond":
            for branch in equation.branches:
                run(branch, ranges[1:])
        elif checked and equation.kind == "while":
            tested, fixed, _ = equation.split(ranges)
            run(equation.test, tested + widest)
            run(equation.body, fixed + widest)
        elif checked and equation.kind == "scan":
            fixed, _, rows = equation.split(ranges)
            run(equation.body, fixed + _carried(equation, ranges, run) + rows)
        found = _result_range(equation, ranges)
        fits = found and widest and _union([found, widest[0]]) == widest[0]
        return [found] * len(widest) if fits and not is_float(equation.outputs[0].dtype) else widest

    run(trace.jaxpr, list(inputs))
    return not doubts


def _stays_inside(lookup: Equation, indices: Sequence[Range]) -> bool:
    if lookup.name == "gather":
        count = lookup.inputs[1].shape[-1]
        indices = indices[0].columns if len(indices[0].columns) == count else [indices[0]] * count
    return all(indices[i].low >= 0 and indices[i].high < n for i, n in _indexed_axes(lookup))


def _carried(scan: Equation, ranges: Values, run: Callable[..., Values]) -> Values:
    """The range of each carry as a turn starts, if it counts the turns as `fori_loop` does."""
    (fixed, carry, rows), last = scan.split(ranges), scan.params["length"] - 1
    counts = [Range(each.low, each.high + last) for each in carry]
    ends = run(scan.body, fixed + counts + rows, checked=False)
    return [
        count if end == Range(count.low + 1, count.high + 1) else _widest(kind.dtype)
        for count, end, kind in zip(counts, ends, scan.outputs)
    ]


def _result_range(equation: Equation, ranges: Values) -> Range | None:
    name, params = equation.name, equation.params
    if name in _COPIES or _is_lookup(equation):
        return _union(ranges[:1])
    if name in _ARITHMETIC:
        corners = [int(_ARITHMETIC[name](a, b)) for a in ranges[0][:2] for b in ranges[1][:2]]
        return Range(min(corners), max(corners))
    if name == "select_n":
        return _union(ranges[1:][max(ranges[0].low, 0) : ranges[0].high + 1] or ranges[1:])
    if name == "concatenate":
        by_column = params["dimension"] == equation.outputs[0].ndim - 1
        return _union(ranges)._replace(columns=tuple(ranges) if by_column else ())
    if name == "iota":
        return Range(0, params["shape"][params["dimension"]] - 1)
    if name in ("argmax", "argmin"):
        return Range(0, equation.inputs[0].shape[params["axes"][0]] - 1)
    return None


def _with_integers_at_ends(start: Values, constraints: Sequence[Constraint]) -> Iterator[Values]:
    """The start, and then with every bounded integer at its highest, and at its lowest."""
    yield start
    for end in operator.attrgetter("high"), operator.attrgetter("low"):
        bounds = [end(each) if isinstance(each, Integer) else None for each in constraints]
        if any(bound is not None for bound in bounds):
            yield [x if b is None else np.full_like(x, b) for x, b in zip(start, bounds)]


def _require_at(
    density: Staged, start: Values, constraints: Sequence[Constraint], name: str
) -> None:
    # A jitter would break a constraint that ties elements together.
    loose = [is_float(x.dtype) and not c.event_axes for x, c in zip(start, constraints)]
    bounds = [each if free else real for each, free in zip(constraints, loose)]
    generator = np.random.default_rng(0)
    for size in itertools.chain([0], _JITTERS, _JITTERS):
        leaves = [
            (x + size * generator.uniform(-1, 1, x.shape)).astype(x.dtype) if free else x
            for x, free in zip(start, loose)
        ]
        plain, (index, length) = jax.device_get(_read(density, leaves, bounds, False))
        if not length:
            return
        if np.isfinite(plain) and plain != np.asarray(_read(density, leaves, bounds, True)[0]):
            raise ValueError(
                f"{name} reads index {index} of an axis of length {length}, where JAX would "
                "silently use the nearest element. Indices count from 0, and integer(low, high) "
                "includes high. To clip on purpose, write x[jnp.clip(i, 0, len(x) - 1)]."
            )


@jax.jit
def _read(
    density: Staged, leaves: Values, bounds: Sequence[Constraint], spoil: Any
) -> tuple[jax.Array, jax.Array]:
    """The density, and an index that is out of range with its axis's length; zeros if none.

    `spoil` changes what is read outside.
    """
    report = jax.new_ref(jnp.zeros(2, int))

    def run(jaxpr: Jaxpr, values: Values) -> Values:
        return evaluate(jaxpr, values, rule)

    def rule(equation: Equation, values: Values) -> Values:
        if equation.kind and not _is_trusted(equation):
            calls = equation.kind in CALLS
            return run(equation.body, values) if calls else equation.rebuild(values, run)
        results = equation.bind(values)
        if not _is_lookup(equation):
            return results
        indices = jnp.unstack(values[1], axis=-1) if equation.name == "gather" else values[1:]
        for place, length in _indexed_axes(equation):
            index = jnp.asarray(indices[place], int)
            low, high = index.min(initial=0), index.max(initial=0)
            # A negative index has had the length added once.
            worst = jnp.stack([jnp.where(high >= length, high, low - length), length])
            report[...] = jnp.where((low < 0) | (high >= length), worst, report[...])
        return [jnp.where(spoil & ~_inside(equation, values), _other(results[0]), results[0])]

    [lp] = run(density.trace.jaxpr, density.inputs(leaves))
    supported = jnp.stack([each.contains(x) for each, x in zip(bounds, leaves)]).all()
    return jnp.where(supported, lp, -jnp.inf), report[...]


def _inside(lookup: Equation, values: Values) -> Any:
    """Which of its results it reads inside the array."""
    if lookup.name == "gather":
        ones, fill = jnp.ones(lookup.inputs[0].shape, bool), lax.GatherScatterMode.FILL_OR_DROP
        return lookup.bind([ones, values[1]], mode=fill, fill_value=False)[0]
    tests = ((values[1 + i] >= 0) & (values[1 + i] < n) for i, n in _indexed_axes(lookup))
    return functools.reduce(operator.and_, tests, jnp.asarray(True))


def _other(x: jax.Array) -> jax.Array:
    return ~x if x.dtype == bool else x + (0.37 if is_float(x.dtype) else 1)
