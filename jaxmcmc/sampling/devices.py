"""Spreading chains over several devices, which may belong to several processes.

Only the stepping is split. Each device steps its own chains to the end of a chunk or a round,
without a word to the others. The little that remains, such as pooling, every device repeats.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmcmc.core.arrays import PyTree

_BY_CHAIN = PartitionSpec("jaxmcmc_chains")


def across_processes() -> bool:
    """Whether `sample` is one job for all the processes of `jax.distributed`."""
    return jax.default_device.value is None and jax.process_count() > 1


class Layout(NamedTuple):
    mesh: Mesh

    @classmethod
    def of(cls, chains: int) -> Layout | None:
        """None if the chains stay on one device."""
        if jax.default_device.value is not None:
            return None
        # Every process needs the result, so each takes part even if it only has padding to step.
        devices = jax.devices() if across_processes() else jax.local_devices()[:chains]
        return cls(Mesh(np.array(devices), tuple(_BY_CHAIN))) if len(devices) > 1 else None

    def by_chain(self, template: PyTree) -> PyTree:
        """Marks an argument of `trace` as split along its first axis."""
        sharding = NamedSharding(self.mesh, _BY_CHAIN)
        return jax.tree.map(lambda x: x.update(sharding=sharding), template)

    def trace(self, function: Callable[..., PyTree], templates: PyTree) -> tuple[Any, PyTree]:
        """The traced function and its arguments' shardings.

        If any argument is split, each device calls the function on its own chains, and all that it
        returns must have a leading chain axis.
        """
        whole = NamedSharding(self.mesh, PartitionSpec())
        shardings, output = jax.tree.map(lambda x: x.sharding or whole, templates), whole
        specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
        if _BY_CHAIN in jax.tree.leaves(specs):
            function = jax.shard_map(
                function, mesh=self.mesh, in_specs=specs, out_specs=_BY_CHAIN, check_vma=False
            )
            # A host can read only its own devices, so several need a gather at the end.
            output = whole if self.mesh.is_multi_process else NamedSharding(self.mesh, _BY_CHAIN)
        jitted = jax.jit(function, in_shardings=shardings, out_shardings=output)
        return jitted.trace(*templates), shardings

    def replicate(self, tree: PyTree) -> PyTree:
        whole = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(lambda x: place(x, whole), tree)


def place(x: Any, sharding: NamedSharding) -> jax.Array:
    """Like `device_put`, which would send each process's copy to all the others to compare them."""
    if sharding.is_fully_addressable or (isinstance(x, jax.Array) and not x.is_fully_addressable):
        return jax.device_put(x, sharding)
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])


def require_agreement(digests: dict[str, str]) -> None:
    """Raise in every process unless all have the same digests, which are named by argument."""
    own = np.array([np.frombuffer(each.encode(), np.uint8) for each in digests.values()])
    everyone = multihost_utils.process_allgather(own)
    for name, agrees in zip(digests, np.all(everyone == own, axis=(0, 2))):
        if not agrees:
            raise ValueError(
                f"The processes share one run, so each must make the same call, but `{name}` "
                "differs. To give each a run of its own, call mc.sample inside "
                "`with jax.default_device(jax.local_devices()[0]):`."
            )
