"""Mapping a function of one chain over many."""

from collections.abc import Callable

import jax

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.backend import batch_width
from jaxmcmc.engine.job import Job
from jaxmcmc.tracing.batching import in_batches


def over_chains(job: Job, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Like `vmap`, in batches of the width that suits the job."""

    def mapped(*stacked: PyTree) -> PyTree:
        width = batch_width(job.cost, len(jax.tree.leaves(stacked)[0]))
        return in_batches(function, width, job.ragged)(*stacked)

    return mapped
