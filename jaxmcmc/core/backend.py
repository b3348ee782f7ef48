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
    chunk_bytes: int
    """How many bytes of draws one call of a program may return."""
    fused_product: int
    """A matrix of up to this size multiplies a batch of vectors as a sum, which can be fused."""
    fused_factor: int
    """A factorisation of up to so many rows is written out, for the same reason."""
    looped_factor: int
    """Up to so many rows, a loop inverts a Cholesky factor sooner than the library does."""
    refined_work: int
    """How many times its steps a refined trajectory may take. Past that it is shortened instead:
    an accelerator's run lasts as long as its slowest chain."""


_CPU = Policy(
    True, None, 64, 2**21, fused_product=0, fused_factor=0, looped_factor=64, refined_work=2**10
)
_ACCELERATOR = Policy(
    False, "highest", 0, 2**24, fused_product=64**2, fused_factor=6, looped_factor=0, refined_work=3
)

_CACHE = 2**14
"""How many numbers stay in a CPU's cache."""

_WIDEST = 256
"""On a CPU, a wider batch of chains falls out of the cache."""

STEP_WORK = 200
"""What a step costs a CPU besides its density, in numbers computed."""

_SMALL_JOB = 2**18
"""A CPU computes this many numbers in the time that a GPU takes to launch a step's kernels."""

_TURN, _LAUNCH = 2**16, 2**7
"""What a turn's bookkeeping and one operation's share of a launch cost a GPU, in numbers that it
could compute meanwhile for each of some thousands of chains."""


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
    blackbox: bool = False
    """Whether the density runs in Python, which is then called once for all chains."""


def cores() -> int:
    return os.process_cpu_count() or 1


def on_cpu() -> bool:
    """Whether the program that is being traced is for a CPU."""
    chosen = jax.default_device.value or jax.default_backend()
    return (chosen if isinstance(chosen, str) else chosen.platform) == "cpu"


def default_device() -> jax.Device:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def device_name() -> str:
    """Empty on a machine that has only CPUs."""
    if jax.default_backend() == "cpu":
        return ""
    return "the CPU" if on_cpu() else default_device().device_kind


def following(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """JAX computes where arrays are committed. If that is another kind of device, plan for it."""
    for x in jax.tree.leaves(tree):
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed:
            device: Any = next(iter(x.sharding.addressable_devices))
            if (device.platform == "cpu") != on_cpu():
                return jax.default_device(device)
    return contextlib.nullcontext()


def better_device(cost: Cost, chains: int) -> jax.Device | None:
    """The CPU, for a blackbox, or if no device is named and an accelerator would mostly wait."""
    free = jax.default_device.value is None and jax.process_count() == 1
    small = not on_cpu() and free and chains * (cost.work + STEP_WORK) < _SMALL_JOB
    spread = not on_cpu() or (free and jax.device_count() > 1)
    if not small and not (cost.blackbox and spread):
        return None
    allowed = jax.config.jax_platforms or "cpu"
    return jax.local_devices(backend="cpu")[0] if "cpu" in allowed else None


def policy() -> Policy:
    return _CPU if on_cpu() else _ACCELERATOR


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """Trace matrix products at full precision, unless the user has chosen another."""
    chosen = jax.default_matmul_precision.value
    with jax.default_matmul_precision(chosen or policy().matmul_precision):
        yield


def is_light(cost: Cost, chains: int, times: int = 1) -> bool:
    """Whether a few steps of these chains, so many `times`, take a CPU less than Python's calls."""
    few = on_cpu() and chains <= 16 and not cost.blackbox
    return few and times * chains * (cost.work + STEP_WORK) < 2**17


def batch_width(cost: Cost, chains: int) -> int:
    """How many of these chains to step in one batch; 1 to take them one by one."""
    if cost.blackbox:
        return chains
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


def chain_width(chains: int) -> int:
    """The same for work that is seldom done, where a CPU would rather compile less."""
    return 1 if on_cpu() else chains


def block_steps(cost: Cost, chains: int, size: int) -> int:
    """How many steps to draw noise for at once, if a step's arrays have up to `size` elements."""
    if on_cpu():
        # Steps with loops of their own cost far more than their noise, and gain little.
        cached = max(_CACHE // (batch_width(cost, chains) * size), 16)
        length = min(cached, 32 if cost.ragged else 512, 2**20 // (chains * size))
    else:  # memory allowing, and without wasting much on the steps that fill up a last block
        length = min(32, 2**25 // (chains * size), 2**30 // (chains * cost.work))
    return 1 << (max(length, 1).bit_length() - 1)


def fused_steps(operations: int) -> int:
    """How many steps of so many operations an accelerator should fuse into one kernel.

    0 if they are too long to write out, which costs compiling.
    """
    return 8 if operations <= 2**8 else 0


def leapfrog_unroll(size: int, work: int, operations: int) -> int:
    """Steps for each turn of a trajectory's loop, given the density's `work` and `operations`.

    On an accelerator, they should cost about as much as the rest of the turn does.
    """
    if on_cpu():
        return 1
    return min(max((_TURN + 32 * size) // (work + _LAUNCH * operations), 1), 8)


def draw_overhead(work: int, chains: int) -> float:
    """What a draw costs besides its moves, in turns of the integrator's loop. Both were measured.

    On a CPU, that is storing it and its share of a call's fixed cost. An accelerator's chains are
    short, so there it is mostly the draw's share of the warm-up.
    """
    return 0.3 + 6000 / (400 + work) * min(1, 16 / chains) if on_cpu() else 3.0


def point_width(largest: int, cached: int | None = None) -> int:
    """How many points to evaluate at once. `cached` of them fit a CPU's cache, if that is known."""
    return (cached or max(128, _CACHE // largest)) if on_cpu() else 2**15


def variables_on_device(chains: int, draws: int) -> int:
    """How many variables' draws to send to an accelerator for diagnostics at a time; 0 for none.

    Fewer draws are ranked on the host in less time than compiling would take.
    """
    worthwhile = not on_cpu() and chains >= 64 and 2**16 <= chains * draws <= 2**25
    return min(max(2**23 // (chains * draws), 1), 64) if worthwhile else 0


def group_width(cost: Cost, chains: int) -> int:
    """How many chains one call of a program steps. A CPU's threads share out these groups."""
    if cost.blackbox or not on_cpu():
        return chains
    # Up to 4 cores the groups are the same, and so is the rounding within them.
    batch = batch_width(cost, max(chains // 4, 16)) if chains >= 32 else 1
    groups = min(chains // (batch if batch > 1 else max(1, chains // 8)), 64)
    return max(1, chains // cores()) if cores() > max(groups, 4) else -(-chains // groups)


def compiler_options(cost: Cost, arrays: Sequence[Any], dtype: Any, level: int) -> dict[str, Any]:
    """For a program that reads these arrays. `level` is how hard to optimise it, from 0 to 3."""
    if not on_cpu():
        return {"xla_gpu_deterministic_ops": True}  # no atomic adds, and no choices by the clock
    options: dict[str, Any] = {
        "xla_backend_optimization_level": level,
        "xla_llvm_disable_expensive_passes": True,  # they cost compiling and gain nothing here
    }
    if cost.blackbox:  # operations then run in turn, and no thread need wake between two calls
        options["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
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
