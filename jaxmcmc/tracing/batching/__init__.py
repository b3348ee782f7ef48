"""`vmap` for vector units: inside, the batch is the last axis of every array, a lane each.

XLA vectorises along the last axis, which under `vmap` holds a position's few elements. Asking
`vmap` for a last axis does not help, since most of its rules move the batch to the front. So this
evaluates a trace anew, with rules that leave the batch where it is, and `vmap` for the rest.
"""

from jaxmcmc.tracing.batching.mapping import in_batches, in_lanes

__all__ = ["in_batches", "in_lanes"]
