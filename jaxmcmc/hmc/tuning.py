"""What warm-up learns for a gradient kernel, and what it learns it from."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.struct import Struct
from jaxmcmc.core.target import Target
from jaxmcmc.hierarchy.sites import initial_sites
from jaxmcmc.hierarchy.target import Hierarchical
from jaxmcmc.hmc.metric import Metric


class Tuning(Struct):
    """Lengths are in whitened units, where a standard normal's period is 2 pi."""

    metric: Metric
    step_size: Any
    shortest: Any
    longest: Any
    """A good integration time is uniform between `shortest` and this."""
    superchains: Any
    """If not 0, the chains began as this many equal groups (even of one), each at one point."""
    learnt: Any
    sites: Any
    """Those of a hierarchy's map, if there is one."""
    kernel: dict[str, None]
    """Its key is the kernel's name. One kernel's step size does not suit another, and a key is
    part of the structure that is compared, under a trace and in a file alike."""

    @classmethod
    def initial(cls, target: Target, kernel: str, *others: Any) -> Self:
        real = target.dtype.type
        return cls(
            Metric.identity(target.size, target.dtype),
            real(target.size**-0.25),  # the leapfrog's optimal scaling (Beskos et al. 2013)
            real(0.4 * math.pi),
            real(0.6 * math.pi),
            np.int32(0),
            np.False_,
            initial_sites(target) if isinstance(target, Hierarchical) else None,
            {kernel: None},
            *others,
        )

    def duration(self, uniform: jax.Array) -> jax.Array:
        """An integration time. It is random, so that no direction resonates with it."""
        return self.shortest + uniform * (self.longest - self.shortest)

    def describe(self) -> str:
        [kernel], rank, size = self.kernel, int(self.metric.rank), len(self.metric.scale)
        shape = "diagonal" if not rank else "dense" if rank == size else f"rank-{rank}"
        return f"{kernel}: a {shape} metric, steps of {self.step_size:.2g}"


class Feedback(NamedTuple):
    """Sums over the trajectories of a step. Loops carry it as one vector, to compile less."""

    trajectories: Any = 0
    acceptance: Any = 0
    """The probability, at the tuned step size."""
    smooth_acceptance: Any = 0
    """The same, if the density had no walls or jumps."""
    unstable: Any = 0
    """Whether the step size was too large for the curvature, and was not refined."""
    refinements: Any = 0
    diverging: Any = 0
    evaluations: Any = 0
    independent: Any = 0
    independent_accepted: Any = 0
    """Independence proposals, which count in no other sum."""
    accepted: Any = 0
    nan: Any = 0
    infinite: Any = 0

    def pack(self, dtype: Any) -> jax.Array:
        packed, places = jnp.zeros(len(self), dtype), np.arange(len(self))
        for place, each in enumerate(self):  # unlike a stack, this compiles to one operation
            packed = jnp.where(places == place, jnp.asarray(each, dtype), packed)
        return packed
