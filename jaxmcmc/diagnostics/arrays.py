"""Check inputs, choose NumPy or JAX for them, and cut the work into bounded pieces."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import namespace
from jaxmcmc.core.backend import cores
from jaxmcmc.core.inputs import total_memory

type Array = Any  # NumPy's on the host, JAX's under a trace

BATCH_VALUES = 2**17  # small enough to stay in cache, large enough that threads seldom wait
VALUES_IN_FLIGHT = 2**20  # over all threads, so that memory does not grow with the cores
ROUNDING_ULPS = 64  # what a sum of some hundred terms may be off by, both ways together


def real_array(x: Any, name: str) -> Array:
    """`x` as a tracer or a NumPy array of real numbers, uncopied."""
    array = x if namespace(x) is jnp else np.asarray(x)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        found = type(x).__name__ if array.dtype == object else array.dtype
        raise TypeError(f"{name} must be one array of real numbers, not {found}")
    return array


def chain_array(x: Any, name: str = "x") -> Array:
    """`x` as a real array with leading (chain, draw) axes."""
    x = real_array(x, name)
    if x.ndim < 2:
        raise ValueError(
            f"{name} must be shaped (chain, draw, ...), not {x.shape}; "
            "for a single chain, add a leading axis"
        )
    if 0 in x.shape[:2]:
        raise ValueError(f"{name} has no draws: its shape is {x.shape}")
    return x


def as_float(x: Array) -> Array:
    """`x` in the widest float on offer, and contiguous on the host."""
    return x.astype(float) if namespace(x) is jnp else np.ascontiguousarray(x, float)


def constant(x: np.ndarray) -> np.ndarray:
    """Which variables of (chain, draw, ...) have one finite value throughout, up to rounding."""

    def agree(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "f":
            return (a == b) & np.isfinite(a)
        with np.errstate(all="ignore"):
            return abs(a - b) <= ROUNDING_ULPS * np.spacing(abs(a))

    # Two draws clear nearly every variable, and spare a pass over them all.
    found = agree(x[0, 0], x[-1, -1])
    return agree(x.min(axis=(0, 1)), x.max(axis=(0, 1))) if found.any() else found


def map_variables(fn: Callable[[Array], Sequence[Array]], x: Array) -> list[Array]:
    """Apply `fn` to blocks of `x` shaped (variable, chain, draw).

    Each output of `fn` leads with the variable axis, and comes back ending in `x.shape[2:]`.
    """
    xp = namespace(x)
    chains, draws, *shape = x.shape
    x = xp.moveaxis(x, (0, 1), (-2, -1))
    count = max(1, BATCH_VALUES // (chains * draws))

    def outputs_of(slab: Array) -> Iterator[Sequence[Array]]:
        blocks = [slab] if xp is jnp else list(_blocks(slab, count))
        return map_threads(
            lambda block: fn(block.reshape(-1, chains, draws)), blocks, count * chains * draws
        )

    outputs = outputs_of(x)
    if xp is np and x.nbytes > total_memory() // 2:
        # It may be a memory map, of which each block would read a page for every draw.
        slabs = _blocks(x, max(count, total_memory() // 16 // (x.itemsize * chains * draws)))
        outputs = (output for slab in slabs for output in outputs_of(np.array(slab)))
    whole = xp is jnp or math.prod(shape) <= count
    joined = next(outputs) if whole else _join(outputs, math.prod(shape))
    return [xp.moveaxis(y, 0, -1).reshape((*y.shape[1:], *shape))[()] for y in joined]


def map_on_device(fn: Callable[[Array], Sequence[Array]], x: np.ndarray, count: int) -> list[Array]:
    """The same for blocks shaped (chain, draw, `count`), so that a compiled `fn` has one shape."""
    chains, draws, *shape = x.shape
    flat, outputs = x.reshape(chains, draws, -1), []
    with jax.enable_x64(True):
        for first in range(0, flat.shape[2], count):
            block = jnp.asarray(flat[..., first : first + count])
            outputs.append(fn(jnp.pad(block, ((0, 0), (0, 0), (0, count - block.shape[2])))))
    joined = (np.concatenate(each)[: flat.shape[2]] for each in zip(*outputs))
    return [y.reshape(shape)[()] for y in joined]


def _join(outputs: Iterator[Sequence[np.ndarray]], variables: int) -> list[np.ndarray]:
    """Concatenate the blocks' outputs as they arrive, so that none is held twice."""
    joined: list[np.ndarray] = []
    start = 0
    for parts in outputs:
        joined = joined or [np.empty((variables, *part.shape[1:])) for part in parts]
        for whole, part in zip(joined, parts):
            whole[start : start + len(part)] = part
        start += len(parts[0])
    return joined


def _blocks(x: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Views of at most `count` variables each. Flattening first could copy all of `x`."""
    if math.prod(x.shape[:-2]) <= count:
        yield x
    elif step := count // math.prod(x.shape[1:-2]):
        yield from (x[start : start + step] for start in range(0, len(x), step))
    else:
        for row in x:
            yield from _blocks(row, count)


def map_threads[T](fn: Callable[[Array], T], items: Sequence[Array], values: int) -> Iterator[T]:
    """`map` over items of about `values` numbers each, on as many cores as memory allows."""

    def quietly(item: Array) -> T:
        # Degenerate variables divide by zero on the way; their results are replaced afterwards.
        with np.errstate(all="ignore"):
            return fn(item)

    workers = min(len(items), cores(), VALUES_IN_FLIGHT // max(values, 1))
    if workers < 2 or namespace(items[0]) is jnp:
        yield from map(quietly, items)
    else:
        with ThreadPoolExecutor(workers) as pool:
            yield from pool.map(quietly, items)
