"""Dropping the tests that a block's support decides, such as `where(x > 0, ..., -inf)`."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.core.arrays import is_float
from jaxmcmc.tracing.graph import Node, upstream

Range = tuple[Any, Any]
"""Bounds, both included, on every element of an array that holds no NaN."""

_ARITHMETIC: dict[str, Any] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": np.divide,
}
_FLAGS = (np.False_, np.True_)


class Simplified(NamedTuple):
    output: Node
    """Equal to the original on the support."""
    fixed: dict[Node, float]
    """The values of the nodes that are constant."""
    tests: tuple[float | None, ...]
    """The outcome of each test that was decided. The numbers shape `output` only through these."""


def simplify(
    output: Node, leaves: Sequence[Node], support: str, numbers: dict[Node, float]
) -> Simplified:
    """`numbers` are the scalar inputs whose values may be relied on."""
    ranges: dict[Node, Any] = {
        node: (node.dtype.type(value),) * 2 for node, value in numbers.items()
    }
    ranges = {node: bounds for node, bounds in ranges.items() if not np.isnan(bounds[0])}
    ranges |= {leaf: _whole(support, leaf.dtype) for leaf in leaves if is_float(leaf.dtype)}
    renewed: dict[Node, Node] = {}
    for old in upstream([output]):
        node = old.on(renewed)
        inputs = node.inputs
        choice = ranges.get(inputs[0], (0, 1)) if node.name == "select_n" else (0, 1)
        if choice[0] == choice[1] and inputs[0].dtype == bool:
            node = inputs[1 + int(choice[0])]
        elif support != "real" and _is_xlogy(node):
            test, is_nan = inputs[0].inputs
            test = dataclasses.replace(inputs[0], inputs=(test, _constant(is_nan, False)))
            node = dataclasses.replace(node, inputs=(test, *inputs[1:]))
        elif support == "simplex" and _sums_rows(node, leaves):
            node = _constant(node, 1)
        with np.errstate(all="ignore"):
            found = None if node in ranges else _range(node, [ranges.get(x) for x in node.inputs])
        if found and found[0] <= found[1]:
            node = (
                _constant(node, found[0]) if node.dtype == bool and found[0] == found[1] else node
            )
            ranges[node] = found
        renewed[old] = node
    fixed = {node: float(a) for node, (a, b) in ranges.items() if a == b}
    tests = (fixed.get(node) for node in renewed.values() if node.dtype == bool)
    return Simplified(renewed[output], fixed, tuple(tests))


def _whole(support: str, dtype: Any) -> Range:
    info = np.finfo(dtype)
    highest = {"unit": 1 - info.epsneg, "simplex": dtype.type(1)}.get(support, info.max)
    return info.min if support == "real" else info.tiny, highest


def _constant(like: Node, value: Any) -> Node:
    return Node(like.shape, like.dtype, np.asarray(value, like.dtype))


def _is_xlogy(node: Node) -> bool:
    """`where(test | isnan(y), x * log(y), 0)`, in which `isnan` does nothing but spread NaNs."""
    if node.name != "select_n" or node.inputs[0].name != "or" or node.inputs[-1].name != "mul":
        return False
    is_nan, log = node.inputs[0].inputs[1], node.inputs[-1].inputs[1]
    return is_nan.name == "ne" and log.name in ("log", "log1p") and is_nan.inputs == log.inputs * 2


def _sums_rows(node: Node, leaves: Sequence[Node]) -> bool:
    last_axis = (len(node.shape),)
    return (
        node.name == "reduce_sum"
        and node.inputs[0] in leaves
        and len(node.inputs[0].shape) == len(node.shape) + 1
        and tuple(node.params["axes"]) == last_axis
    )


def _fills_with_nan(gather: Node) -> bool:
    """Any other value for an index that is out of bounds could be meant, and be out of range."""
    fill = gather.params["fill_value"]
    return is_float(gather.dtype) and (fill is None or fill != fill)


def _range(node: Node, inputs: list[Any]) -> Range | None:
    name = node.name
    if not name:
        is_number = isinstance(node.value, np.ndarray | np.generic | bool) and not np.shape(
            node.value
        )
        return (np.asarray(node.value)[()],) * 2 if is_number and node.dtype.kind in "bif" else None
    if node.dtype == bool and name in ("and", "or"):
        combine = min if name == "and" else max
        low, high = map(combine, *(each or _FLAGS for each in inputs))
        return low, high
    if node.sources:
        inputs = [inputs[place] for place in node.sources]
        if name == "gather" and not _fills_with_nan(node):
            return None
    if None in inputs or not inputs or not all(each.size for each in node.inputs):
        return None
    (low, high), (other_low, other_high) = inputs[0], inputs[-1]
    if node.sources:
        return min(each[0] for each in inputs), max(each[1] for each in inputs)
    if node.dtype == bool:
        same = node.inputs[0] is node.inputs[-1]
        overlap = low <= other_high and other_low <= high
        equal = (same or low == high == other_low == other_high, overlap)
        return {
            "lt": (high < other_low, low < other_high),
            "le": (high <= other_low, low <= other_high),
            "gt": (low > other_high, high > other_low),
            "ge": (low >= other_high, high >= other_low),
            "eq": equal,
            "ne": (not equal[1], not equal[0]),
            "not": (not high, not low),
            "is_finite": (low > -np.inf and high < np.inf, True),
            "reduce_and": (low, high),
            "reduce_or": (low, high),
        }.get(name)
    if node.dtype not in (np.float32, np.float64):
        return None
    if name == "convert_element_type":
        return node.dtype.type(low), node.dtype.type(high)
    if name == "neg":
        return -high, -low
    if name == "abs":
        return max(low, -high, node.dtype.type(0)), max(abs(low), abs(high))
    if name in _ARITHMETIC and not (name == "div" and other_low <= 0 <= other_high):
        corners = [_ARITHMETIC[name](a, b) for a in inputs[0] for b in inputs[1]]
        return np.min(corners), np.max(corners)
    return None
