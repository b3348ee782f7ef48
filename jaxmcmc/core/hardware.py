"""Which kind of device a program is being traced for."""

import contextlib
from typing import Any

import jax


def on_cpu() -> bool:
    """A CPU is fastest with real branches and small batches, an accelerator with neither."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) == "cpu"


def exact_products() -> contextlib.AbstractContextManager[Any]:
    """Trace matrix products at full precision, unless the user has chosen another.

    By default an accelerator rounds float32 factors to 10 bits or fewer, which changes the density.
    """
    if on_cpu() or jax.default_matmul_precision.value:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")
