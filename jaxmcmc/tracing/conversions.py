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


def is_stale(constant: Any) -> bool:
    """Whether a trace's constant came from that table, and was made for the other precision."""
    if not isinstance(constant, np.ndarray) or not weakref.getweakrefcount(constant):
        return False
    size = constant.real.itemsize
    if not jax.enable_x64.value:
        return size == 8
    # An array that was 32 bits wide all along is not copied, but viewed.
    return size == 4 and not weakref.getweakrefcount(constant.base)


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
