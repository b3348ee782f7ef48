"""What warm-up learns for a gradient kernel."""

import math

import jax
import jax.numpy as jnp

from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.core.target import Target
from jaxmcmc.hmc.metric import Metric

MAX_STEPS = 1024
"""In one trajectory, before any retry."""

RETRIES = 4


class Tuning(Struct):
    """Lengths are in whitened units. All but the first four fields are the default sampler's."""

    metric: Metric
    step_size: jax.Array
    shortest: jax.Array
    longest: jax.Array
    """Trajectories last for a time that is uniform between `shortest` and this."""
    brief: jax.Array
    """The chance of a much shorter trajectory, which can get out of a corner between walls."""
    retries: jax.Array
    """How many times an unstable trajectory is tried again with smaller steps."""
    repeats: jax.Array
    """Trajectories in each step."""
    leaps: jax.Array
    """The chance that an independence proposal comes before a trajectory."""
    centre: jax.Array
    spread: jax.Array
    """The leaps' scale in each coordinate, relative to the metric's."""
    superchains: jax.Array
    """If not 0, the chains began as this many equal groups (even of one), each at one point."""
    learnt: jax.Array
    kernel: str = static()
    """Whose it is: one kernel's step size does not suit another."""

    @classmethod
    def initial(cls, target: Target, kernel: str) -> Tuning:
        one, ones = jnp.ones((), target.dtype), jnp.ones(target.size, target.dtype)
        return cls(
            Metric.identity(target.size, target.dtype),
            step_size=one * target.size**-0.25,
            shortest=one * 0.4 * math.pi,
            longest=one * 0.6 * math.pi,
            brief=0 * one,
            retries=jnp.int32(RETRIES),
            repeats=jnp.int32(1),
            leaps=0 * one,
            centre=0 * ones,
            spread=ones,
            superchains=jnp.int32(0),
            learnt=jnp.asarray(False),
            kernel=kernel,
        )

    def describe(self) -> str:
        rank = int(self.metric.rank)
        shape = "diagonal" if not rank else "dense" if rank == len(self.spread) else f"rank-{rank}"
        words = f"{self.kernel}: a {shape} metric, steps of {self.step_size:.2g}"
        if self.kernel != "Auto":
            return words
        words += (
            f" that solve the Gaussian part exactly, {self.repeats} trajectories of length "
            f"{self.shortest:.2g} to {self.longest:.2g} for each draw"
        ).replace(" 1 trajectories", " 1 trajectory")
        if self.leaps >= 0.005:
            words += f", a Student-t independence proposal before {self.leaps:.0%} of them"
        return words + (
            ", smaller steps where unstable" if self.retries else ", all chains in step"
        )


class GradientReporter(Reporter):
    def describe(self, tuning: Tuning) -> str:
        return tuning.describe()

    def superchains(self, tuning: Tuning) -> int:
        return int(tuning.superchains)
