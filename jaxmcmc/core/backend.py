"""All that the library assumes of the hardware: what suits a CPU, and what an accelerator."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np


class Policy(NamedTuple):
    """The choices that follow from the kind of device alone."""

    branches: bool
    """Whether to skip work by real branches and loops, which an accelerator's host must read."""
    matmul_precision: str | None
    """GPUs round float32 factors to 10 bits by default. On a CPU, asking only picks slower code."""
    vector_bytes: int
    """Short arrays of noise are padded to fill vectors of this size."""
    block_numbers: int
    """How many numbers a block of steps may make: what fits a CPU's cache, or keeps a GPU busy."""
    chunk_bytes: int
    """How many bytes of draws one call of a program may return."""
    rare_refinement: float
    """Many chains stop refining their steps if a smaller share of trajectories needs it. On a
    CPU a chain refines alone, and on an accelerator it holds up all the rest."""


_CPU = Policy(True, None, 64, block_numbers=2**14, chunk_bytes=2**21, rare_refinement=0.0005)
_ACCELERATOR = Policy(
    False, "highest", 0, block_numbers=2**22, chunk_bytes=2**26, rare_refinement=0.005
)

_WIDEST = 256
"""On a CPU, a wider batch of chains falls out of the cache."""


class Cost(NamedTuple):
    """Of one step of one chain, from shapes alone."""

    size: int
    """The length of the unconstrained position."""
    largest: int
    """The most elements of any array."""
    work: int
    """Roughly how many numbers one evaluation computes."""
    ragged: bool
    in_step: bool
    """As for a kernel."""


def cores() -> int:
    return os.process_cpu_count() or 1


def on_cpu() -> bool:
    """Whether the program that is being traced is for a CPU."""
    chosen = jax.default_device.value or jax.default_backend()
    return (chosen if isinstance(chosen, str) else chosen.platform) == "cpu"


def policy() -> Policy:
    return _CPU if on_cpu() else _ACCELERATOR


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """Trace matrix products at full precision, unless the user has chosen another."""
    chosen = jax.default_matmul_precision.value
    with jax.default_matmul_precision(chosen or policy().matmul_precision):
        yield


def batch_width(cost: Cost, chains: int) -> int:
    """How many of these chains to step in one batch; 1 to take them one by one."""
    if not on_cpu():
        return min(chains, max(1, 2**27 // cost.largest))
    if not cost.in_step:
        return 1
    if cost.largest <= 128:
        # Alone, short arrays leave the vector units idle. But a batch has a fixed cost.
        fewest = 32 if cost.ragged else 16 if cost.work >= 2**8 else min(cost.size, 2) + 1
        return min(chains, _WIDEST) if chains >= fewest else 1
    # Long arrays are vectorised already, and share only the pass over a large matrix.
    shares_matrix = cost.work > max(2**17, 24 * cost.largest) and chains >= 16
    return min(chains, _WIDEST // 2, max(8, 2**22 // cost.largest)) if shares_matrix else 1


def point_width(largest: int, cached: int | None = None) -> int:
    """How many points to evaluate at once. `cached` of them fit a CPU's cache, if that is known."""
    return (cached or max(128, _CPU.block_numbers // largest)) if on_cpu() else 2**15


def group_width(cost: Cost, chains: int) -> int:
    """How many chains one call of a program steps. A CPU's threads share out these groups."""
    if not on_cpu():
        return chains
    # Up to 4 cores the groups are the same, and so is the rounding within them.
    batch = batch_width(cost, max(chains // 4, 16)) if chains >= 32 else 1
    groups = min(chains // (batch if batch > 1 else max(1, chains // 8)), 64)
    return max(1, chains // cores()) if cores() > max(groups, 4) else -(-chains // groups)


def compiler_options(cost: Cost, arrays: Sequence[Any], dtype: Any, level: int) -> dict[str, Any]:
    """For a program that reads these arrays. `level` is how hard to optimise it, from 0 to 3."""
    if not on_cpu():
        return {}
    options: dict[str, Any] = {
        "xla_backend_optimization_level": level,
        "xla_llvm_disable_expensive_passes": True,  # they cost compiling and gain nothing here
    }
    if not any(map(_is_tall_and_thin, arrays)):
        options["xla_cpu_prefer_vector_width"] = 512
    if cost.work < 2**18:  # handing small loops to other threads costs more than it saves
        passes = ["cpu-parallel-task-assigner"]
        if dtype == np.float64:  # precise enough to add short sums in one fused pass
            passes.append("tree_reduction_rewriter")
        options["xla_disable_hlo_passes"] = ",".join(passes)
    return options


def _is_tall_and_thin(x: Any) -> bool:
    """Rows that fill 256 bits but not 512 are multiplied at half the speed by wide vectors."""
    return np.ndim(x) == 2 and x.nbytes > 2**23 and 32 <= x.nbytes // len(x) < 64
