"""Callbacks to the host at the precision of their trace.

`enable_x64` holds in one thread, and XLA runs a callback in any. There JAX would round its
arguments and results to 32 bits, so they cross as 32-bit words instead.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.tracing.jaxpr import Equation, Jaxpr, Values, evaluate
from jaxmcmc.tracing.outline import outline

ROUNDING = frozenset({"pure_callback", "io_callback", "debug_callback"})
BLACKBOX = "buffer_callback"
"""What `mc.blackbox` calls the host by. It reads XLA's buffers as they are."""
CALLBACKS = ROUNDING | {BLACKBOX}
OPAQUE = CALLBACKS | {"while"}
"""What may not end, or may raise, and has no reverse derivative of its own."""


def with_exact_callbacks(jaxpr: Jaxpr, arguments: Values) -> Values:
    """Evaluate a trace, with each callback in it sent and answered in words."""
    return evaluate(jaxpr, arguments, _rule)


def _rule(equation: Equation, values: Values) -> Values:
    if equation.name in ROUNDING:
        return _call_in_words(equation, values)
    if equation.kind and _calls_back(equation):
        return equation.rebuild(values, with_exact_callbacks)
    return equation.bind(values)


def _calls_back(equation: Equation) -> bool:
    alone = jax.make_jaxpr(lambda *values: equation.bind(values))(*equation.inputs)
    return not ROUNDING.isdisjoint(outline(alone).primitives)


def _call_in_words(equation: Equation, values: Values) -> Values:
    given, returned = ([x.dtype for x in kinds] for kinds in (equation.inputs, equation.outputs))
    changes: dict[str, Any] = {
        "callback": _InWords(equation.params["callback"], tuple(given), tuple(returned))
    }
    encode = _words
    if equation.name != "debug_callback":
        encode = _words_without_derivative
        changes["result_avals"] = tuple(
            x.update(shape=(*x.shape, x.dtype.itemsize // 4), dtype=np.dtype(np.uint32))
            if _is_wide(x.dtype)
            else x
            for x in equation.outputs
        )
    sent = [encode(jnp.asarray(x)) if _is_wide(dtype) else x for x, dtype in zip(values, given)]
    return list(map(_numbers, equation.bind(sent, **changes), returned))


@dataclasses.dataclass(frozen=True)
class _InWords:
    """A callback's side of the crossing."""

    callback: Callable[..., Sequence[Any]]
    given: tuple[Any, ...]
    returned: tuple[Any, ...]

    def __call__(self, *received: Any) -> list[np.ndarray]:
        with jax.enable_x64(True):
            results = self.callback(*map(_received, received, self.given))
            if len(results) != len(self.returned):
                return list(results)  # for JAX to refuse
            arrays = [
                np.asarray(x).astype(dtype, casting="same_kind")
                for x, dtype in zip(results, self.returned)
            ]
        return [_words(x) if _is_wide(x.dtype) else x for x in arrays]


def _received(x: Any, dtype: Any) -> Any:
    return jax.device_put(_numbers(np.asarray(x), dtype)) if _is_wide(dtype) else x


def _is_wide(dtype: Any) -> bool:
    return dtype in (np.float64, np.int64, np.uint64, np.complex128)


def _words(x: Any) -> Any:
    return x[..., None].view(np.uint32)


def _numbers(words: Any, dtype: Any) -> Any:
    return words.view(dtype)[..., 0] if _is_wide(dtype) else words


@jax.custom_jvp
def _words_without_derivative(x: jax.Array) -> jax.Array:
    """JAX refuses to differentiate a callback, but would give its words a derivative of zero."""
    return _words(x)


@_words_without_derivative.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    raise ValueError("A callback has no derivative. Give it one with jax.custom_jvp or custom_vjp.")
