"""Turning the numbers that are written in a function into arguments, so that they can change.

XLA would fold the arithmetic on such numbers, and divide by one as a product with its reciprocal.
It cannot do so with arguments, so both are done here on the host, and the results are passed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxmcmc.tracing.callbacks import CALLBACKS
from jaxmcmc.tracing.jaxpr import (
    CALLS,
    Equation,
    Jaxpr,
    Values,
    evaluate,
    index_arithmetic,
    input_types,
    open_up,
    source_of,
)
from jaxmcmc.tracing.outline import runs_user_code, users

_DTYPES = (np.bool_, np.int32, np.int64, np.float32, np.float64)
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "exp", "expm1", "floor", "log", "log1p")},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "pow": np.power},
    **{"sign": np.sign, "sqrt": np.sqrt, "square": np.square, "is_finite": np.isfinite},
    **{"max": np.maximum, "min": np.minimum, "eq": np.equal, "ne": np.not_equal},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"rem": np.fmod, "shift_right_arithmetic": np.right_shift},
}


@dataclasses.dataclass(frozen=True, eq=False)
class _Number:
    """A scalar that is known on the host."""

    value: np.ndarray
    free: bool
    """Whether it may differ in the next call. The constants inside JAX's functions do not."""


def hoist(jaxpr: Jaxpr) -> tuple[Jaxpr, tuple[np.ndarray, ...], Values]:
    """The same function of more inputs, and their values: numbers by dtype, and then arrays.

    The arrays are those that its jitted helpers closed over.
    """
    hoister = _Hoister()
    general = jax.make_jaxpr(lambda *x: hoister.run(jaxpr, list(x)))(*input_types(jaxpr))
    numbers = {id(array): number.value for number, array in hoister.arguments.items()}
    general, constants = open_up(general, lambda x: (0, x.dtype.name) if id(x) in numbers else (1,))
    vectors: dict[np.dtype, list[np.ndarray]] = {}
    for each in constants:
        if id(each) in numbers:
            vectors.setdefault(each.dtype, []).append(numbers[id(each)])
    arrays = [x for x in constants if id(x) not in numbers]
    return general, tuple(map(np.stack, vectors.values())), arrays


class _Hoister:
    def __init__(self) -> None:
        self.arguments: dict[_Number, jax.Array] = {}

    def run(self, jaxpr: Jaxpr, values: Values) -> Values:
        return list(map(self.array, self.fold(jaxpr, values, free=True)))

    def fold(self, jaxpr: Jaxpr, values: Values, free: bool) -> Values:
        """The results, of which some may be numbers. `free` is for the trace's own numbers."""

        def constant(value: Any, kind: Any) -> Any:
            is_number = _is_scalar(kind) and not isinstance(value, jax.Array)
            return _Number(np.asarray(value, kind.dtype), free) if is_number else value

        def rule(equation: Equation, values: Values) -> Values:
            return self.apply(equation, values, equation in indexing)

        indexing = index_arithmetic(jaxpr)
        return evaluate(jaxpr, values, rule, constant)

    def apply(self, equation: Equation, values: Values, indexes: bool) -> Values:
        name, kind = equation.name, equation.kind
        known = bool(values) and all(isinstance(x, _Number) for x in values)
        if known and (folded := _folded(equation, values)):
            return [folded]
        if kind in CALLS and (known or (kind == "call" and runs_user_code(equation))):
            return self.fold(equation.body, values, free=bool(users([source_of(equation.body)])))
        # Integers that steer are worth more to XLA as constants, as are divisors and exponents.
        array = functools.partial(self.array, fix_integers=indexes or name in ("div", "rem"))
        if kind not in (None, "call", "custom"):
            return equation.rebuild(values, self.run, array)
        if name == "pow" and isinstance(values[1], _Number):
            return equation.bind([array(values[0]), values[1].value])
        if name == "div" and isinstance(by := values[1], _Number) and by.value.dtype.kind == "f":
            with np.errstate(all="ignore"):
                reciprocal = _Number(np.asarray(1 / by.value), by.free)
            return [lax.mul(array(values[0]), array(reciprocal))]
        return equation.bind(list(map(array, values)))

    def array(self, value: Any, fix_integers: bool = False) -> Any:
        if not isinstance(value, _Number):
            return value
        if not value.free or (fix_integers and value.value.dtype.kind == "i"):
            return value.value
        if value not in self.arguments:
            # A trace writes out NumPy's scalars, but keeps JAX's as inputs.
            with jax.core.eval_context():
                self.arguments[value] = jax.device_put(value.value)
        return self.arguments[value]


def _folded(equation: Equation, numbers: list[_Number]) -> _Number | None:
    """The result of an equation, if that is one scalar."""
    kinds, values = equation.outputs, [x.value for x in numbers]
    if len(kinds) != 1 or not _is_scalar(kinds[0]) or equation.inner or equation.name in CALLBACKS:
        return None
    with np.errstate(all="ignore"):
        if (result := _by_numpy(equation, values)) is None:
            with jax.core.eval_context():  # compiles the primitive, once for all numbers
                [result] = equation.bind(values)
        return _Number(np.asarray(result).astype(kinds[0].dtype), any(x.free for x in numbers))


def _by_numpy(equation: Equation, values: list[np.ndarray]) -> Any:
    """What the densities in `jax.scipy.stats` need; None for any other primitive."""
    x, *others = values
    match equation.name:
        case "convert_element_type" | "stop_gradient":
            return x
        case "bitcast_convert_type":
            return x.view(equation.outputs[0].dtype)
        case "select_n":
            return others[int(x)]
        case "clamp":
            return np.clip(others[0], x, others[1])
        case "div" if x.dtype.kind == "f":
            return x / others[0]
        case "integer_pow":
            return x ** equation.params["y"]
        case "polynomial":
            return np.polyval(others[::-1], x)
        case "round" if equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            return np.rint(x)
        case "sinpi":
            return np.sin(np.pi * (x - np.rint(x))) * (1 - 2 * (np.rint(x) % 2))
    return _UFUNCS[equation.name](*values) if equation.name in _UFUNCS else None


def _is_scalar(kind: Any) -> bool:
    return isinstance(kind, jax.core.ShapedArray) and not kind.shape and kind.dtype in _DTYPES
