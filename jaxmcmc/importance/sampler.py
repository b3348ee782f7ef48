"""Numbered proposals and their importance weights.

A proposal is a function of the seed and its number, so it can be made in a batch of any size,
and made again later rather than stored.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, default_float, is_float, is_traced, size_of, take
from jaxmcmc.core.inputs import as_data, precision, stage_density, under_trace
from jaxmcmc.core.random import SAMPLING, Seed, Stream, chain_seeds, seed_of
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.dist.product import Product, as_product
from jaxmcmc.importance.batches import batch_width, from_host
from jaxmcmc.tracing.batching import in_batches
from jaxmcmc.tracing.staging import traces_in

MAX_PROPOSALS = 2_000_000_000
"""Proposals are numbered in int32, with room for a last batch."""

_CACHED = 2**11
_BATCH_SIZES = (2**8, 2**12, 2**15)  # few, so that runs of different lengths share a program


class ImportanceSampler(Struct):
    """A target, a proposal and a seed. Its structure identifies the compiled programs."""

    density: Any
    """A staged function, or another callable pytree."""
    proposal: Product
    seed: Seed
    dtype: np.dtype = static()

    @property
    def template(self) -> PyTree:
        return _in_precision(self.proposal.template, self.dtype)

    @property
    def work(self) -> int:
        """Roughly how many numbers one proposal computes."""
        return 30 * size_of(self.template) + sum(trace.work for trace in traces_in(self))

    def batch_size(self, wanted: int) -> int:
        size = next((size for size in _BATCH_SIZES if size >= wanted), _BATCH_SIZES[-1])
        return batch_width(self, size_of(self.template), size)

    def over(self, method: Callable[[ImportanceSampler, Any], PyTree], items: PyTree) -> PyTree:
        """Map one of the methods below over the first axis; on the host, into NumPy arrays."""
        length = len(jax.tree.leaves(items)[0])
        if is_traced((self, items)):
            return self.batch(method, items)
        program = functools.partial(_batch, self, method)
        return from_host(program, items, self.batch_size(length))

    def batch(self, method: Callable[[ImportanceSampler, Any], PyTree], items: PyTree) -> PyTree:
        width = batch_width(self, size_of(self.template), _CACHED)
        return in_batches(functools.partial(method, self), width)(items)

    def propose(self, number: jax.Array) -> tuple[PyTree, jax.Array]:
        """A draw from the proposal, and an independent uniform number."""
        stream = Stream(self.seed, number, default_float())
        value = self.proposal.draw(self.proposal.noise(stream))
        value = jax.tree.map(lambda x, like: x.astype(like.dtype), value, self.template)
        # Or XLA makes the value again for each use, which is slower and may round differently.
        return jax.lax.optimization_barrier(value), stream.uniform()

    def weigh(self, value: PyTree) -> tuple[jax.Array, jax.Array]:
        """The log weight, which may be NaN or +inf, and the proposal's log density."""
        lp, lq = self.density(value), self.proposal.log_prob(value).astype(self.dtype)
        return jnp.where(lp == -jnp.inf, lp, lp - lq), lq

    def draw(self, number: jax.Array) -> PyTree:
        return self.propose(number)[0]

    def log_weight(self, number: jax.Array) -> jax.Array:
        return self.weigh(self.draw(number))[0]

    def reseeded(self, purpose: np.uint32) -> ImportanceSampler:
        return self.replace(seed=take(chain_seeds(self.seed, purpose, 1), 0))


@contextlib.contextmanager
def prepare(
    key: jax.Array,
    logdensity: Callable[..., Any],
    proposal: Any,
    data: PyTree,
    dtype: Any,
    settings: PyTree = None,
    stage: Callable[..., Any] = stage_density,
) -> Iterator[tuple[ImportanceSampler, bool]]:
    """Trace the user's functions afresh. Yields the sampler, and whether this is the top level.

    The top level computes in `dtype`, float64 by default; a trace in the caller's precision.
    """

    def make(dtype: np.dtype) -> ImportanceSampler:
        seed, law = seed_of(key), as_product(proposal, None, "proposal")
        template = _in_precision(law.template, dtype)
        if not size_of(template):
            raise ValueError("The proposal draws no numbers: its shape is empty.")
        density = stage(logdensity, template, as_data(data, dtype), dtype)
        return ImportanceSampler(density, law, seed, dtype).reseeded(SAMPLING)

    top_level = precision(dtype)
    if not (under_trace() or is_traced((key, proposal, data, settings))):
        with top_level:
            sampler = make(default_float())
            if not is_traced(sampler):  # the density may close over a tracer of vmap
                yield sampler, True
                return
    if dtype is not None and np.dtype(dtype).itemsize > default_float().itemsize:
        raise ValueError("Under a trace, dtype=float64 needs JAX's jax_enable_x64 setting.")
    yield make(default_float() if dtype is None else np.dtype(dtype)), False


def _in_precision(template: PyTree, dtype: np.dtype) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, dtype if is_float(x.dtype) else x.dtype), template
    )


_batch = jax.jit(ImportanceSampler.batch, static_argnums=1)
