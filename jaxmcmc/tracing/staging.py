"""Users' functions as values: traced once, compared by what they compute.

A staged function is a pytree. Its leaves are the data and the arrays that it closes over, and its
structure holds the trace, so two of them share a compiled program exactly when the traces agree.
"""

import dataclasses
import inspect
import math
import os
import weakref
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jaxmcmc.core.arrays import PyTree, template_of
from jaxmcmc.core.backend import exact_products
from jaxmcmc.core.errors import explained
from jaxmcmc.core.promotion import usual_promotion
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.tracing.conversions import Traced, at_own_precision
from jaxmcmc.tracing.sharding import retype, varying

# JAX remembers the traces of jitted helpers and loop bodies, but only within one such context.
_context = jax.make_user_context()
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        Path(__file__).parents[1],
        *(Path(jax.__file__).parents[1] / name for name in ("jax/_src", "blackjax", "numpyro")),
    )
)

Source = tuple[str | None, int | None]
"""The file and line where a function is defined."""


class Outline(NamedTuple):
    """What a trace computes, how many numbers it makes, and its largest array."""

    fingerprint: Hashable
    work: int
    largest: int
    helpers: frozenset[Source]
    """The user's loop bodies and jitted functions in it, whose traces JAX remembers."""


class Trace:
    """A jaxpr that is equal to any other that computes the same thing."""

    def __init__(self, jaxpr: Jaxpr, inputs: PyTree, output: PyTree) -> None:
        self.jaxpr, self.inputs, self.output = jaxpr, jax.tree.leaves(inputs), output
        self.fingerprint, self.work, self.largest, _ = _outline(jaxpr)
        self._identity = (self.fingerprint, jax.tree.structure(output))
        self._hash = hash(self.fingerprint)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self._identity == other._identity


class Staged(Struct):
    """A function with its data bound, for arguments of fixed shapes."""

    constants: tuple[Any, ...]
    data: tuple[Any, ...]
    trace: Trace = static()

    def __call__(self, *arguments: PyTree) -> PyTree:
        given = zip(jax.tree.leaves(arguments), self.trace.inputs, strict=True)
        flat = [x if x.dtype == like.dtype else x.astype(like.dtype) for x, like in given]
        inputs, wanted = [*self.constants, *flat, *self.data], self.trace.jaxpr.invars
        hidden = any(varying(v.aval) - varying(jax.typeof(x)) for x, v in zip(inputs, wanted))
        if hidden:  # by `shardwise`
            inputs = [retype(x, varying(v.aval)) for x, v in zip(inputs, wanted)]
        results = jax.core.eval_jaxpr(self.trace.jaxpr, (), *inputs)
        if hidden:
            results = retype(results, frozenset())
        return jax.tree.unflatten(jax.tree.structure(self.output), map(jnp.asarray, results))

    @property
    def output(self) -> PyTree:
        """The result's structure, shapes and dtypes."""
        return self.trace.output


@exact_products()
def stage(
    function: Callable[..., PyTree],
    *templates: PyTree,
    name: str,
    data: PyTree = None,
    then: Callable[[Any], PyTree] = lambda result: result,
) -> Staged:
    """Trace `then(function(*arguments, data))` afresh; `data` is left out when it is None.

    `name` is what error messages call the function.
    """
    if not callable(function):
        raise TypeError(f"{name} must be a function; got {function!r}")
    if isinstance(function, jax.stages.Wrapped) and not inspect.ismethod(function):
        function = getattr(function, "__wrapped__", function)  # or it would be traced twice
    leaves, structure = jax.tree.flatten(data)
    arrays = {i: x for i, x in enumerate(leaves) if _is_numeric(x)}

    def call(arguments: tuple[PyTree, ...], traced: dict[int, Any]) -> PyTree:
        if data is not None:
            filled = [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
            arguments = (*arguments, jax.tree.unflatten(structure, filled))
        with explained(function, name, arguments, data is not None):
            result = function(*arguments)
        with usual_promotion():
            return then(result)

    def trace_it(axes: frozenset[Any] = frozenset()) -> Traced:
        def fresh(arguments: tuple[PyTree, ...], traced: dict[int, Any]) -> PyTree:
            return call(retype(arguments, axes) if axes else arguments, traced)

        return jax.make_jaxpr(fresh, return_shape=True)(templates, arrays)

    def trace_all_of_it() -> Traced:
        closed, output = trace_it()
        # Each shard has its own function, so its gradient must not be summed over the shards.
        axes = frozenset().union(*map(varying, closed.out_avals))
        code = getattr(function, "__code__", None)
        if axes or _outline(closed.jaxpr).helpers - _defined_in(code):
            with _context(object()):
                return trace_it(axes)
        return closed, output

    closed, output = at_own_precision(trace_all_of_it, name)
    if _ignores_key(closed, templates) and _numbers_in(closed) != _numbers_in(trace_all_of_it()[0]):
        raise ValueError(
            f"{name} ignores its key, and draws from another source such as NumPy. It is traced "
            "once, so that draw would never change. Use jax.random with the key."
        )
    constants = tuple(x if isinstance(x, jax.Array) else np.asarray(x) for x in closed.consts)
    # As plain inputs, so that a cached trace holds on to no array or tracer.
    jaxpr = closed.jaxpr.replace(
        constvars=[], invars=[*closed.jaxpr.constvars, *closed.jaxpr.invars]
    )
    trace = Trace(jaxpr, templates, template_of(output))
    return Staged(constants, tuple(arrays.values()), trace)


def traces_in(tree: PyTree) -> list[Trace]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Staged))
    return [node.trace for node in nodes if isinstance(node, Staged)]


def _is_numeric(leaf: Any) -> bool:
    is_host_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm"
    return is_host_array or isinstance(leaf, jax.Array)


def _ignores_key(closed: ClosedJaxpr, templates: tuple[PyTree, ...]) -> bool:
    dtype = getattr(templates[0], "dtype", float) if templates else float
    if not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return False
    key = closed.jaxpr.invars[0]
    return not any(atom is key for equation in closed.eqns for atom in equation.invars)


def _numbers_in(closed: ClosedJaxpr) -> list[Hashable]:
    atoms = [*(atom for each in closed.eqns for atom in each.invars), *closed.jaxpr.outvars]
    numbers = [*closed.consts, *(atom.val for atom in atoms if isinstance(atom, Literal))]
    return [by_value(number) for number in numbers if not isinstance(number, jax.core.Tracer)]


# Each jax.numpy function is a cached inner jaxpr, so most of a fresh trace has been seen before.
_outlines: weakref.WeakKeyDictionary[Jaxpr, Outline] = weakref.WeakKeyDictionary()


def _outline(jaxpr: Jaxpr) -> Outline:
    if (known := _outlines.get(jaxpr)) is not None:
        return known
    number = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
    parts: list[Hashable] = [tuple(var.aval for var in number)]
    work = largest = 0
    helpers: set[Source] = set()

    def refer(atom: Any) -> Hashable:
        return (atom.aval, by_value(atom.val)) if isinstance(atom, Literal) else number[atom]

    for equation in jaxpr.eqns:
        inner: list[Outline] = []
        settings = equation.params
        if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
            # The derivative rule is a new closure on every trace; its name is in the debug info.
            body = settings["call_jaxpr"]
            settings = {"body": body, "rule": body.jaxpr.debug_info.func_src_info}
        else:
            helpers.update(_users(jaxprs_in_params(settings)))
        frozen = tuple((key, _freeze(value, inner)) for key, value in settings.items())
        parts.append((equation.primitive, frozen, *map(refer, equation.invars)))
        sizes = [math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars]
        if equation.primitive.name == "dot_general":
            work += max(var.aval.size for var in equation.invars)  # type: ignore[attr-defined]
        work += settings.get("length", 1) * sum(o.work for o in inner) if inner else sum(sizes)
        largest = max([largest, *sizes, *(o.largest for o in inner)])
        helpers.update(*(o.helpers for o in inner))
        for var in equation.outvars:
            number[var] = len(number)
    fingerprint = (*parts, *map(refer, jaxpr.outvars))
    _outlines[jaxpr] = outline = Outline(fingerprint, work, largest, frozenset(helpers))
    return outline


def _users(jaxprs: Iterable[Jaxpr]) -> list[Source]:
    sources = [(each.debug_info.func_filename, each.debug_info.func_lineno) for each in jaxprs]
    return [(file, line) for file, line in sources if not (file or "").startswith(_LIBRARIES)]


def _defined_in(code: CodeType | None) -> set[Source]:
    """The functions that are made anew whenever `code` runs, so that JAX cannot remember them."""
    inner = [each for each in getattr(code, "co_consts", ()) if isinstance(each, CodeType)]
    own: set[Source] = {(each.co_filename, each.co_firstlineno) for each in inner}
    return own.union(*map(_defined_in, inner))


def _freeze(value: Any, inner: list[Outline]) -> Hashable:
    """An equation's setting as a hashable value. Jaxprs inside it are added to `inner`."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        inner.append(_outline(value if isinstance(value, Jaxpr) else value.jaxpr))
        return inner[-1].fingerprint, *map(by_value, getattr(value, "consts", ()))
    if isinstance(value, tuple | list):
        return tuple(_freeze(item, inner) for item in value)
    return value if isinstance(value, Hashable) else _Unhashable(value)


@dataclasses.dataclass(eq=False)
class _Unhashable:
    """Equal to nothing else, so it is never cached, though a checkpoint can still compare it."""

    value: Any


def by_value(array: Any) -> Hashable:
    """A constant that is compiled into a program, as part of that program's identity."""
    if isinstance(array, jax.core.Tracer):
        return object()
    if isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return np.asarray(array).tobytes()
