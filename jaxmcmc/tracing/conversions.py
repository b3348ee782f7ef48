"""Keeping JAX's old conversions of NumPy arrays out of a trace at another precision.

While any cached program closes over a NumPy array, JAX reuses the copy that it made for that
program, even once `enable_x64` has changed. So after `jit(logdensity)` in float32, a float64 trace
either fails or silently reads rounded data. Arrays that are passed in escape this as fresh views.

JAX's table of copies refers weakly to each original and to each copy.
"""

import gc
import weakref
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree


def own_views(tree: PyTree) -> PyTree:
    """With a fresh view of each NumPy array, for an object that may serve at either precision."""
    return jax.tree.map(lambda x: x.view(np.ndarray) if isinstance(x, np.ndarray) else x, tree)


def is_copy(constant: Any) -> bool:
    """Whether a trace's constant is that table's 32-bit copy. It only views a narrow original."""
    return _width(constant) == 4 and not weakref.getweakrefcount(constant.base)


def is_stale(constant: Any) -> bool:
    """Whether it came from that table, and was made for the other precision."""
    return is_copy(constant) if jax.enable_x64.value else _width(constant) == 8


def _width(constant: Any) -> int | None:
    listed = isinstance(constant, np.ndarray) and weakref.getweakrefcount(constant)
    return constant.real.itemsize if listed else None


def forget_conversions() -> None:
    """Empty that table, as the death of each original would. No trace or program is dropped."""
    probe = np.zeros(1)
    held = jax.make_jaxpr(lambda: jax.lax.neg(probe))()
    for own in weakref.getweakrefs(probe):
        forget = own.__callback__
        for entry in gc.get_referrers(forget):
            if isinstance(entry, weakref.ref):
                forget(entry)
    del held
