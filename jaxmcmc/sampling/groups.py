"""Groups: the chains that one call of a compiled program steps."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, take
from jaxmcmc.core.backend import group_width, policy
from jaxmcmc.engine.job import Job
from jaxmcmc.sampling.devices import Layout


class Groups(NamedTuple):
    """What one call of a program steps. The last group is padded with copies of the last chain."""

    chains: int
    width: int
    resident: bool = False
    """Whether there is one group, whose arrays stay on an accelerator between calls."""

    @classmethod
    def of(cls, job: Job, chains: int, layout: Layout | None) -> Groups:
        if layout:
            return cls(chains, chains + -chains % layout.mesh.size)
        return cls(chains, group_width(job.cost, chains), not policy().branches)

    @property
    def number(self) -> int:
        return -(-self.chains // self.width)

    def span(self, group: int) -> slice:
        return slice(group * self.width, min((group + 1) * self.width, self.chains))

    def split(self, tree: PyTree) -> list[PyTree]:
        if self.resident:
            return [tree]
        padded = jax.tree.map(np.asarray, tree)
        if self.chains % self.width:
            padded = take(padded, np.minimum(np.arange(self.number * self.width), self.chains - 1))
        leaves, structure = jax.tree.flatten(padded)
        spans = (slice(g * self.width, (g + 1) * self.width) for g in range(self.number))
        return [jax.tree.unflatten(structure, [leaf[span] for leaf in leaves]) for span in spans]

    def join(self, parts: list[PyTree]) -> PyTree:
        def join(*each: Any) -> np.ndarray:
            return np.concatenate([np.asarray(x) for x in each])[: self.chains]

        return parts[0] if self.resident else jax.tree.map(join, *parts)
