"""How the chains of a job are taken together. It follows from shapes alone, so machines agree."""

from collections.abc import Callable

import jax

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.backend import on_cpu
from jaxmcmc.engine.job import Job
from jaxmcmc.tracing.batching import in_batches
from jaxmcmc.tracing.staging import traces_in

_WIDEST = 256
"""On a CPU, a wider batch falls out of the cache."""


def lanes(job: Job, chains: int) -> int:
    """How many of these chains to step in one batch; 1 to take them one by one."""
    largest = max(job.target.size, *(t.largest for t in traces_in((job.kernel, job.target))), 1)
    if not on_cpu():
        return min(chains, max(1, 2**27 // largest))
    if any(kernel.ragged and not kernel.in_step for kernel in job.kernels):
        return 1
    if largest <= 128:
        # Alone, short arrays leave the vector units idle. But a batch has a fixed cost.
        return min(chains, _WIDEST) if chains >= _smallest_batch(job) else 1
    # Long arrays are vectorised already, and share only the pass over a large matrix.
    shares_matrix = job.work > max(2**17, 24 * largest) and chains >= 16
    return min(chains, _WIDEST // 2, max(8, 2**22 // largest)) if shares_matrix else 1


def _smallest_batch(job: Job) -> int:
    if job.ragged:
        return 32
    if job.work >= 2**8:
        return 16
    return 2 if job.target.size == 1 else 3


def over_chains(job: Job, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Like `vmap`, in batches of the width that suits the job."""

    def mapped(*stacked: PyTree) -> PyTree:
        chains = len(jax.tree.leaves(stacked)[0])
        return in_batches(function, lanes(job, chains), job.ragged)(*stacked)

    return mapped
