"""A function of NumPy values as a log density."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import MethodType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from jaxmcmc.core.arrays import PyTree, float_for, is_numeric_array
from jaxmcmc.core.errors import carrier_of, shown
from jaxmcmc.core.frame import keep_order, plain_dicts


def blackbox(
    fn: Callable[..., Any], *, gradient: Callable[..., Any] | None = None, vectorized: bool = False
) -> Callable[..., jax.Array]:
    """A log density that calls `fn(position)`, or `fn(position, data)`, on float64 NumPy values.

    Args:
        fn: Any Python function that returns one number, and the same for the same position.
        gradient: Takes the same arguments, and returns an array for each leaf of the position.
        vectorized: Whether both take the positions of all chains, stacked along a first axis.
    """
    for name, function in {"fn": fn, "gradient": fn if gradient is None else gradient}.items():
        if not callable(function):
            raise TypeError(f"blackbox: {name} must be a function; got {function!r}.")

    @functools.wraps(fn, updated=())
    def logdensity(position: PyTree, *data: PyTree) -> jax.Array:
        leaves, structure = jax.tree.flatten(position)
        rest, layout = jax.tree.flatten(keep_order(data))
        leaves, arrays = list(map(jnp.asarray, leaves)), [x for x in rest if is_numeric_array(x)]
        others = tuple(None if is_numeric_array(x) else _Same(x) for x in rest)
        call = _Call(_Same(fn), None, bool(vectorized), structure, layout, others)
        if gradient is None:
            return call.send(leaves, arrays)[0]
        return _differentiable(call, _Same(gradient), leaves, arrays)

    return logdensity


@dataclasses.dataclass(frozen=True)
class _Call:
    """The host's side. Equal calls share a compiled program."""

    fn: _Same
    gradient: _Same | None
    vectorized: bool
    structure: Any
    layout: Any
    others: tuple[_Same | None, ...]
    """The leaves of the data that are no arrays."""

    def send(self, leaves: list[jax.Array], arrays: list[Any]) -> list[jax.Array]:
        """The log density, and then any gradient. `pure_callback` would take 20 times as long."""
        dtype, shapes = float_for(leaves), [(), *(x.shape for x in leaves if self.gradient)]
        results = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
        return buffer_callback(self, results, vmap_method="expand_dims")(leaves, arrays)

    def __call__(
        self, context: Any, results: list[Any], leaves: list[Any], arrays: list[Any]
    ) -> None:
        """Under `vmap`, every buffer has the batch's axes first, of length 1 if it is shared."""
        try:
            self._fill([np.asarray(x) for x in results], leaves, arrays)
        except BaseException as error:
            raise carrier_of(error) from None

    def _fill(self, results: list[np.ndarray], leaves: list[Any], arrays: list[Any]) -> None:
        batch, count = results[0].shape, results[0].size
        if arrays and any(math.prod(x.shape[: len(batch)]) > 1 for x in arrays):  # data for each
            for index in np.ndindex(batch):
                own = ([_copied(x, batch)[index] for x in each] for each in (leaves, arrays))
                self._fill([x[*index, ...] for x in results], *own)
            return
        tables = [x.reshape((count, *x.shape[len(batch) :])) for x in results]
        rows = [_copied(x, batch).reshape((count, *x.shape[len(batch) :])) for x in leaves]
        data = self._data(arrays, len(batch)) if self.layout.num_nodes > 1 else ()
        chosen: Any = range(count)
        # An overflow has no density. For so few numbers, Python's sum is the quickest test.
        if not math.isfinite(sum([sum(x.ravel().tolist()) for x in rows])):
            finite = [np.isfinite(x).reshape(count, -1).all(axis=1) for x in rows]
            chosen = np.flatnonzero(np.all(finite, axis=0))
            for table in tables:
                table[...] = -np.inf
        if self.vectorized and len(chosen):
            chosen = [np.asarray(chosen)]
        for which in chosen:
            self._evaluate(tables, rows, which, data)

    def _data(self, arrays: list[Any], batch_axes: int) -> tuple[PyTree, ...]:
        own = (_copied(x).reshape(x.shape[batch_axes:]) for x in arrays)
        leaves = [next(own) if x is None else x.value for x in self.others]
        return plain_dicts(self.layout.unflatten(leaves))

    def _evaluate(
        self, tables: list[Any], rows: list[Any], index: Any, data: tuple[Any, ...]
    ) -> None:
        """At one row, or at an array of them. Each call gets a copy, which it may write into."""
        position = self.structure.unflatten
        try:
            lp = self.fn.value(position([x[index].copy() for x in rows]), *data)
            plain = isinstance(lp, float) and not self.vectorized
            tables[0][index] = lp if plain else _numbers(lp, np.shape(index), "logdensity")
            if self.gradient:
                slopes = self.gradient.value(position([x[index].copy() for x in rows]), *data)
                for table, slope in zip(tables[1:], self.structure.flatten_up_to(slopes)):
                    table[index] = _numbers(slope, table[index].shape, "gradient")
        except Exception as error:
            for each in index[:, None] if np.size(index) > 1 else ():  # which one is to blame
                self._evaluate(tables, rows, each, data)
            where = shown(position([x[index] for x in rows]), exactly=True)
            error.add_note(f"mc.blackbox was at the position {where}.")
            raise


class _Same:
    """Any object, as part of a program's identity. A checkpoint sees none of it, so that it takes
    a mended function."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, value if isinstance(value, str | MethodType) else id(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._key == other._key


def _copied(buffer: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
    """XLA will reuse its buffer, and the function may keep what it is given."""
    if (x := np.asarray(buffer)).shape[: len(batch)] != batch:
        x = np.broadcast_to(x, batch + x.shape[len(batch) :])
    return x.astype(float if x.dtype.kind == "f" else x.dtype)


def _numbers(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must return real numbers; got {value!r}.")
    if array.shape != shape and not array.size == math.prod(shape) == 1:
        raise ValueError(f"{name} must return the shape {shape}, but returned {array.shape}.")
    return array.reshape(shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(call: _Call, gradient: Any, leaves: list[Any], arrays: list[Any]) -> jax.Array:
    return call.send(leaves, arrays)[0]


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _derivative(call: _Call, gradient: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    if not all(isinstance(x, SymbolicZero) for x in tangents[1]):
        raise TypeError("The gradient of a blackbox is for its first argument alone.")
    lp, *slopes = dataclasses.replace(call, gradient=gradient).send(*primals)
    moved = [(g, dx) for g, dx in zip(slopes, tangents[0]) if not isinstance(dx, SymbolicZero)]
    return lp, sum((jnp.sum(g * dx) for g, dx in moved), jnp.zeros_like(lp))
