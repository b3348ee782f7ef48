"""A trace as one flat graph of primitives, in which equal expressions are the same node."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import is_float
from jaxmcmc.dist.variates import stirling_poisson_log_prob, textbook_poisson_log_prob
from jaxmcmc.tracing import jaxpr
from jaxmcmc.tracing.callbacks import OPAQUE
from jaxmcmc.tracing.jaxpr import CALLS, Equation, Jaxpr
from jaxmcmc.tracing.outline import outline
from jaxmcmc.tracing.staging import Trace

# Primitives that only copy elements, and which of their inputs they copy from.
_SOURCES = {
    **dict.fromkeys(
        ("broadcast_in_dim", "copy", "dynamic_slice", "gather", "reshape", "rev", "slice"), slice(1)
    ),
    **dict.fromkeys(("split", "squeeze", "tile", "transpose", "unstack"), slice(1)),
    **dict.fromkeys(("concatenate", "pad", "stack"), slice(None)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}
ELEMENTWISE = {
    *("abs", "add", "add_any", "clamp", "div", "max", "min", "mul", "neg", "rem", "sign", "sub"),
    *("and", "eq", "ge", "gt", "is_finite", "le", "le_to", "lt", "lt_to", "ne", "not", "or", "xor"),
    *("cbrt", "exp", "exp2", "expm1", "integer_pow", "log", "log1p", "pow", "rsqrt", "sqrt"),
    *("asinh", "atan", "atan2", "atanh", "cos", "cosh", "logistic", "sin", "sinh", "tan", "tanh"),
    *("digamma", "erf", "erf_inv", "erfc", "lgamma", "square", "ceil", "floor", "round"),
    *("convert_element_type", "copy", "select_n", "stop_gradient"),
}
ADDITIONS = {"add", "add_any", "sub"}
SUMS = {*ADDITIONS, "neg", "reduce_sum"}


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """An array: an input of the trace, a constant `value`, or a primitive's result."""

    shape: tuple[int, ...]
    dtype: Any
    value: Any = None
    equation: Equation | None = None
    inputs: tuple[Node, ...] = ()
    pick: int = 0
    """Which of the primitive's results it is."""

    @property
    def name(self) -> str:
        return self.equation.name if self.equation else ""

    @property
    def params(self) -> Mapping[str, Any]:
        return self.equation.params if self.equation else {}

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sources(self) -> range:
        """If the node only copies elements, the places of the inputs that it copies from."""
        return range(len(self.inputs))[_SOURCES.get(self.name, slice(0))]

    def on(self, renewed: Mapping[Node, Node]) -> Node:
        """The same operation, on the nodes that have replaced its inputs."""
        inputs = tuple(renewed[each] for each in self.inputs)
        return self if inputs == self.inputs else dataclasses.replace(self, inputs=inputs)

    def apply(self, arguments: Sequence[Any]) -> Any:
        """The node's value for other inputs, with zeros for any that it reads out of range."""
        assert self.equation
        fill = {"fill_value": 0} if "fill_value" in self.params else {}
        return self.equation.bind(arguments, **fill)[self.pick]


class Graph(NamedTuple):
    inputs: list[Node]
    output: Node


def settings(params: Mapping[str, Any]) -> Hashable:
    """Equal only if the primitive's settings are."""
    items = tuple(params.items())
    try:
        hash(items)
    except TypeError:
        return object()
    return items


@functools.lru_cache(32)
def graph_of(trace: Trace, textbook: bool = False) -> Graph:
    """With `textbook`, formulas arranged for accuracy give way to ones that show their form."""
    made: dict[Hashable, Any] = {}

    def constant(value: Any, kind: Any) -> Node:
        if kind.shape or not jnp.issubdtype(kind.dtype, jnp.number):
            return made.setdefault(id(value), Node(kind.shape, kind.dtype, value))
        value = np.asarray(value, kind.dtype)
        return made.setdefault((value.dtype, value.tobytes()), Node((), value.dtype, value))

    def inline(body: Jaxpr, arguments: Sequence[Node]) -> list[Node]:
        return jaxpr.evaluate(body, arguments, results, constant)

    def results(equation: Equation, arguments: Sequence[Node]) -> list[Node]:
        inputs = tuple(arguments)
        if textbook and _is_poisson(equation):
            return inline(_traced(textbook_poisson_log_prob, inputs), inputs)
        if equation.kind in CALLS and not _needs_its_rule(equation):
            return inline(equation.body, inputs)
        outputs = list(map(_shape_and_dtype, equation.outputs))
        if equation.name == "dot_general" and _is_inner_product(inputs, *outputs[0]):
            return inline(_traced(lambda a, b: jnp.sum(a * b), inputs), inputs)
        fresh = [Node(*out, None, equation, inputs, i) for i, out in enumerate(outputs)]
        return made.setdefault((equation.primitive, settings(equation.params), inputs), fresh)

    inputs = [Node(*_shape_and_dtype(kind)) for kind in jaxpr.input_types(trace.jaxpr)]
    return Graph(inputs, inline(trace.jaxpr, inputs)[0])


def _traced(function: Callable[..., Any], inputs: Sequence[Node]) -> Jaxpr:
    return jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs))


def _needs_its_rule(equation: Equation) -> bool:
    """Whether it has a custom derivative, and a body that could not be differentiated instead."""
    return equation.kind == "custom" and not OPAQUE.isdisjoint(outline(equation.body).primitives)


def _is_poisson(equation: Equation) -> bool:
    """Its source alone is not enough: that survives transformations such as `jvp`."""
    code = inspect.unwrap(stirling_poisson_log_prob).__code__
    source = code.co_filename, code.co_firstlineno
    if equation.kind != "call" or jaxpr.source_of(equation.body) != source:
        return False
    kinds = jaxpr.input_types(equation.body)
    if len(kinds) != 2 or len(set(map(_shape_and_dtype, kinds))) > 1:
        return False
    [ours] = jaxpr.equations(jax.make_jaxpr(stirling_poisson_log_prob)(*kinds))
    return outline(ours.body).fingerprint == outline(equation.body).fingerprint


def _shape_and_dtype(aval: Any) -> tuple[tuple[int, ...], Any]:
    return getattr(aval, "shape", ()), getattr(aval, "dtype", None)


def _is_inner_product(inputs: Sequence[Node], shape: tuple[int, ...], dtype: Any) -> bool:
    vectors = all(len(x.shape) == 1 and x.dtype == dtype for x in inputs)
    return vectors and not shape and is_float(dtype)


def upstream(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """The roots and their inputs' inputs as far as `enter` allows, each after its own inputs."""
    order: dict[Node, None] = {}
    stack = [(root, False) for root in roots]
    while stack:
        node, ready = stack.pop()
        if node in order:
            continue
        if ready or not enter(node):
            order[node] = None
        else:
            stack += [(node, True), *((each, False) for each in node.inputs)]
    return list(order)


def evaluate(roots: Sequence[Node], known: dict[Node, Any]) -> list[Any]:
    """The roots' values. `known` starts with the graph's inputs, and gains all that is computed."""
    calls: dict[Hashable, Any] = {}
    for node in upstream(roots, lambda node: node not in known):
        if node in known:
            continue
        if node.equation is None:
            known[node] = jnp.broadcast_to(jnp.asarray(node.value, node.dtype), node.shape)
            continue
        if (call := (node.equation, node.inputs)) not in calls:
            calls[call] = node.equation.bind([known[each] for each in node.inputs])
        known[node] = calls[call][node.pick]
    return [known[root] for root in roots]


def is_linear(node: Node, varies: Sequence[bool]) -> bool:
    """Whether the node is an affine function of the inputs that vary."""
    places = {place for place, flag in enumerate(varies) if flag}
    if not _is_wide(node.dtype) or not all(_is_wide(node.inputs[p].dtype) for p in places):
        return False
    if node.sources:
        return places <= set(node.sources)
    if node.name == "convert_element_type":
        source = node.inputs[0].dtype
        widens = is_float(source) == is_float(node.dtype) and np.can_cast(source, node.dtype)
        return widens or (is_float(node.dtype) and not is_float(source))
    if node.name in SUMS or (node.name == "mul" and len(places) == 1):
        return True
    allowed = {
        "cumsum": [{0}],
        "div": [{0}],
        "dot_general": [{0}, {1}],
        "scatter-add": [{0}, {2}, {0, 2}],
        "triangular_solve": [{1}],
    }
    return is_float(node.dtype) and places in allowed.get(node.name, [])


def _is_wide(dtype: Any) -> bool:
    """Whether arithmetic in this dtype stands for that of real numbers."""
    return dtype in (np.float32, np.float64, np.int32, np.int64)
