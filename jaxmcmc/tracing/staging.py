"""Users' functions as values: traced once, compared by what they compute.

A staged function is a pytree. Its leaves are the data and the arrays that it closes over, and its
structure holds the trace, so two of them share a compiled program exactly when the traces agree.
"""

import collections
import functools
import inspect
import random
from collections.abc import Callable, Hashable, Sequence
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_numeric_array, is_traced, template_of
from jaxmcmc.core.backend import exact_products
from jaxmcmc.core.errors import explained
from jaxmcmc.core.frame import keep_order, plain_dicts
from jaxmcmc.core.promotion import usual_promotion
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.tracing.callbacks import ROUNDING, with_exact_callbacks
from jaxmcmc.tracing.conversions import forget_conversions, is_copy, is_stale, own_views
from jaxmcmc.tracing.jaxpr import Jaxpr, Source, evaluate, input_types, open_up, output_types
from jaxmcmc.tracing.numbers import hoist
from jaxmcmc.tracing.outline import by_value, outline, without_objects
from jaxmcmc.tracing.sharding import retype, varying

# JAX remembers the traces of jitted helpers and loop bodies, but only within one such context.
_context = jax.make_user_context()

_RETRACES = 24
"""Of a function that uses a global generator. Even a coin is then caught, but for one in 10⁷."""
_repeatable: collections.deque[int] = collections.deque(maxlen=256)


class Trace:
    """A jaxpr with no constants, which is equal to any other that computes the same thing."""

    def __init__(self, jaxpr: Jaxpr, inputs: PyTree, output: PyTree) -> None:
        self.jaxpr, self.inputs, self.output = jaxpr, jax.tree.leaves(inputs), output
        found = outline(jaxpr)
        self.fingerprint, self.work, self.largest, self.operations, self.primitives, *_ = found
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
    numbers: tuple[Any, ...] = ()
    """The scalars that `with_free_numbers` took out of the trace, in one vector for each dtype."""

    def __call__(self, *arguments: PyTree) -> PyTree:
        inputs, wanted = self.inputs(jax.tree.leaves(arguments)), input_types(self.trace.jaxpr)
        hidden = any(varying(kind) - varying(jax.typeof(x)) for x, kind in zip(inputs, wanted))
        if hidden:  # by `shardwise`
            inputs = [retype(x, varying(kind)) for x, kind in zip(inputs, wanted)]
        results = evaluate(self.trace.jaxpr, inputs)
        if hidden:
            results = retype(results, frozenset())
        return jax.tree.unflatten(jax.tree.structure(self.output), map(jnp.asarray, results))

    @property
    def output(self) -> PyTree:
        """The result's structure, shapes and dtypes."""
        return self.trace.output

    @property
    def first_argument(self) -> int:
        """The place of the arguments' first leaf among `inputs`."""
        return sum(map(len, self.numbers)) + len(self.constants)

    def inputs(self, leaves: Sequence[Any]) -> list[Any]:
        """All that the trace takes, given the leaves of the arguments."""
        given = zip(leaves, self.trace.inputs, strict=True)
        arguments = [x if x.dtype == like.dtype else x.astype(like.dtype) for x, like in given]
        vectors = (jnp.unstack(each) if is_traced(each) else each for each in self.numbers)
        return [*(x for each in vectors for x in each), *self.constants, *arguments, *self.data]

    def with_free_numbers(self) -> Staged:
        """The same function, which shares its programs with any that differs only in numbers."""
        if not jax.sharding.get_abstract_mesh().empty:  # they would need a type for the mesh
            return self
        trace, numbers, arrays = _hoisted(self.trace)
        numbers, arrays = own_views((numbers, arrays))
        return Staged((*arrays, *self.constants), self.data, trace, numbers)


@functools.lru_cache(32)
def _hoisted(trace: Trace) -> tuple[Trace, tuple[np.ndarray, ...], list[Any]]:
    jaxpr, numbers, arrays = hoist(trace.jaxpr)
    copies = [x if isinstance(x, jax.Array | jax.Ref) else np.array(x) for x in arrays]
    return Trace(jaxpr, trace.inputs, trace.output), numbers, copies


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
    code = getattr(function, "__code__", None)
    leaves, structure = jax.tree.flatten(keep_order(data))
    arrays = {i: x for i, x in enumerate(leaves) if is_numeric_array(x)}

    def call(arguments: tuple[PyTree, ...], traced: dict[int, Any]) -> PyTree:
        if data is not None:
            filled = [traced.get(i, leaf) for i, leaf in enumerate(leaves)]
            arguments = (*arguments, plain_dicts(jax.tree.unflatten(structure, filled)))
        with explained(function, name, arguments, data is not None):
            result = function(*arguments)
        with usual_promotion():
            return then(result)

    def trace_once(axes: frozenset[Any] = frozenset()) -> Staged:
        def fresh(arguments: tuple[PyTree, ...], traced: dict[int, Any]) -> PyTree:
            return call(retype(arguments, axes) if axes else arguments, traced)

        closed, output = jax.make_jaxpr(fresh, return_shape=True)(templates, arrays)
        jaxpr, constants = open_up(closed)
        trace = Trace(jaxpr, templates, template_of(output))
        return Staged(tuple(constants), tuple(arrays.values()), trace)

    def trace_all_of_it() -> Staged:
        staged = trace_once()
        # Each shard has its own function, so its gradient must not be summed over the shards.
        axes = frozenset().union(*map(varying, output_types(staged.trace.jaxpr)))
        if axes or outline(staged.trace.jaxpr).helpers - _defined_in(code):
            with _context(object()):
                staged = trace_once(axes)
            # The helper's trace keeps its copies alive, though their originals may be refilled.
            if not jax.enable_x64.value and any(map(is_copy, _closed_over(staged))):
                forget_conversions()
        return staged

    staged = _at_own_precision(trace_all_of_it)
    _require_repeatable(staged, trace_all_of_it, name, code)
    if jax.enable_x64.value and not ROUNDING.isdisjoint(staged.trace.primitives):
        staged = _with_exact_callbacks(staged)
    # As plain views, so that JAX's conversions do not outlive the trace.
    return staged.replace(constants=own_views(staged.constants))


def traces_in(tree: PyTree) -> list[Trace]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Staged))
    return [node.trace for node in nodes if isinstance(node, Staged)]


def _defined_in(code: CodeType | None) -> set[Source]:
    """The functions that are made anew whenever `code` runs, so that JAX cannot remember them."""
    inner = [each for each in getattr(code, "co_consts", ()) if isinstance(each, CodeType)]
    own: set[Source] = {(each.co_filename, each.co_firstlineno) for each in inner}
    return own.union(*map(_defined_in, inner))


def _closed_over(staged: Staged) -> tuple[Any, ...]:
    return *staged.constants, *outline(staged.trace.jaxpr).arrays


def _at_own_precision(trace: Callable[[], Staged]) -> Staged:
    """`trace()`, again if it may have met an array that JAX converted for another precision."""
    try:
        staged = trace()
        if not any(map(is_stale, _closed_over(staged))):
            return staged
    except TypeError:
        pass  # such an array clashes with the others; any other cause will raise again
    forget_conversions()
    with _context(object()):
        return trace()


def _require_repeatable(staged: Staged, trace: Callable[[], Staged], name: str, code: Any) -> None:
    """Raise unless `trace()` gives the same again. A trace that has passed is not tried twice."""
    glimpse = hash((code, staged.trace, *map(_glimpse, staged.constants)))
    if glimpse in _repeatable:
        return
    first = _contents(staged)
    for _ in range(_RETRACES):
        before = _global_generators()
        if _contents(trace()) != first:
            keyed = any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in staged.trace.inputs)
            raise ValueError(
                f"{name} {'ignores its key' if keyed else 'changes from call to call'}: it draws "
                "from a source such as np.random, or it keeps some state. It is traced once, so "
                "one such draw would serve for the whole run. "
                + ("Use jax.random with the key." if keyed else "Use all the data, with no noise.")
            )
        if _global_generators() == before:
            break
    _repeatable.append(glimpse)


def _glimpse(constant: Any) -> Hashable:
    """Enough of a constant to tell one random array from the next, whatever its size."""
    if isinstance(constant, np.ndarray):
        return constant.flat[:: constant.size // 256 + 1].tobytes()
    return None if is_traced(constant) else id(constant)


def _contents(staged: Staged) -> Hashable:
    return without_objects((staged.trace.fingerprint, *map(by_value, staged.constants)))


def _global_generators() -> Any:
    _, words, *rest = np.random.get_state()
    return np.asarray(words).tobytes(), rest, random.getstate()


def _with_exact_callbacks(staged: Staged) -> Staged:
    trace = staged.trace
    closed = jax.make_jaxpr(lambda *x: with_exact_callbacks(trace.jaxpr, list(x)))
    jaxpr, constants = open_up(closed(*input_types(trace.jaxpr)))
    return Staged(
        (*constants, *staged.constants), staged.data, Trace(jaxpr, trace.inputs, trace.output)
    )
