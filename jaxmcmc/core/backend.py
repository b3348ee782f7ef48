"""The machine, and which kind of device a program is being traced for."""

import contextlib
import os
from collections.abc import Iterator

import jax


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_cpu() -> bool:
    """A CPU is fastest with real branches and small batches, an accelerator with neither."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen) == "cpu"


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """Trace matrix products at full precision, unless the user has chosen another.

    By default an accelerator rounds float32 factors to 10 bits or fewer, which changes the density.
    """
    chosen = jax.default_matmul_precision.value
    with jax.default_matmul_precision(chosen or (None if on_cpu() else "highest")):
        yield
