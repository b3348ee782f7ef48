"""Keeping JAX's old conversions of NumPy arrays out of a trace at another precision.

While any cached program closes over a NumPy array, JAX reuses the copy that it made for that
program, even once `enable_x64` has changed. So after `jit(logdensity)` in float32, a float64 trace
either fails or silently reads rounded data. Arrays that are passed in escape this as fresh views.
"""

import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxmcmc.core.arrays import PyTree

_CLASH = re.compile(r"same dtypes, got (float|int)(32|64), \1(32|64)")

Traced = tuple[ClosedJaxpr, PyTree]


def at_own_precision(trace: Callable[[], Traced], name: str) -> Traced:
    """`trace()`, again after clearing JAX's caches if it met such a copy."""
    try:
        traced = trace()
        if not _reuses_copy(traced, trace):
            return traced
        del traced  # it holds the copy too
    except TypeError as error:
        if not _CLASH.search(str(error)):
            raise
    jax.clear_caches()
    if _reuses_copy(traced := trace(), trace):
        raise ValueError(
            f"{name} closes over a NumPy array that JAX has converted to another precision, for a "
            "compiled function that is still in use. Pass the array in `data`, or use a copy of it."
        )
    return traced


def _reuses_copy(traced: Traced, trace: Callable[[], Traced]) -> bool:
    # JAX refers weakly to each array that it has met, and so never to a copy of its own.
    size = 4 if jax.enable_x64.value else 8
    copies = {
        id(x)
        for x in _constants(traced[0])
        if isinstance(x, np.ndarray) and x.itemsize == size and not weakref.getweakrefcount(x.base)
    }
    return bool(copies) and any(id(x) in copies for x in _constants(trace()[0]))


def _constants(closed: ClosedJaxpr) -> Iterator[Any]:
    """Those of a trace, and of the traces inside it."""
    yield from closed.consts
    for equation in closed.eqns:
        for inner in equation.params.get("branches") or equation.params.values():
            if isinstance(inner, ClosedJaxpr):
                yield from _constants(inner)
