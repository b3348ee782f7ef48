"""Groups: the chains that one call of a compiled program steps."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, take
from jaxmcmc.core.backend import on_cpu
from jaxmcmc.engine.batching import lanes
from jaxmcmc.engine.job import Job
from jaxmcmc.sampling.devices import Layout

_MOST_GROUPS = 64


class Groups(NamedTuple):
    """What one call of a program steps. The last group is padded with copies of the last chain."""

    chains: int
    width: int

    @classmethod
    def of(cls, job: Job, chains: int, layout: Layout | None) -> Groups:
        if layout:
            return cls(chains, chains + -chains % layout.mesh.size)
        if not on_cpu():
            return cls(chains, chains)
        # Several groups keep several cores busy. One that is not a batch may be of any width.
        batch = lanes(job, max(chains // 4, 16)) if chains >= 32 else 1
        width = batch if batch > 1 else max(1, chains // 8)
        return cls(chains, -(-chains // min(chains // width, _MOST_GROUPS)))

    @property
    def number(self) -> int:
        return -(-self.chains // self.width)

    def span(self, group: int) -> slice:
        return slice(group * self.width, min((group + 1) * self.width, self.chains))

    def split(self, tree: PyTree) -> list[PyTree]:
        index = np.minimum(np.arange(self.number * self.width), self.chains - 1)
        padded = tree if len(index) == self.chains else take(tree, index)
        leaves, structure = jax.tree.flatten(padded)
        spans = (slice(g * self.width, (g + 1) * self.width) for g in range(self.number))
        return [jax.tree.unflatten(structure, [leaf[span] for leaf in leaves]) for span in spans]

    def join(self, parts: list[PyTree], xp: Any = np) -> PyTree:
        return jax.tree.map(lambda *each: xp.concatenate(each)[: self.chains], *parts)
