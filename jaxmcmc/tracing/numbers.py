"""Turning the numbers that are written in a function into arguments, so that they can change.

XLA would fold the arithmetic on such numbers, and divide by one as a product with its reciprocal.
It cannot do so with arguments, so both are done here on the host, and the results are passed.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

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

_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "ceil", "cos", "exp", "expm1", "floor")},
    **{name: getattr(np, name) for name in ("log", "log1p", "sign", "sin", "sqrt", "square")},
    **{"sub": np.subtract, "mul": np.multiply, "neg": np.negative, "pow": np.power},
    **{"max": np.maximum, "min": np.minimum, "is_finite": np.isfinite, "tanh": np.tanh},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal, "and": np.bitwise_and, "or": np.bitwise_or},
    **dict.fromkeys(("convert_element_type", "copy", "stop_gradient"), lambda x: x),
    "not": np.invert,
    "select_n": lambda which, *cases: cases[int(which)],
    "lgamma": lambda x: math.inf if x > 1e300 or (x <= 0 and x == np.floor(x)) else math.lgamma(x),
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
            on_host = isinstance(value, int | float | np.ndarray | np.generic)
            is_number = on_host and not kind.shape and kind.dtype.kind in "bif"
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
    """The one scalar result of an equation, if NumPy can compute it."""
    function = _FOLDS.get(equation.name)
    if equation.name == "integer_pow":
        function = lambda x: x ** equation.params["y"]  # noqa: E731
    if equation.name == "div" and numbers[0].value.dtype.kind == "f":
        function = np.divide
    if function is None or equation.outputs[0].dtype.kind not in "bif":
        return None
    with np.errstate(all="ignore"):
        result = np.asarray(function(*(x.value for x in numbers))).astype(equation.outputs[0].dtype)
    return _Number(result, any(x.free for x in numbers))
