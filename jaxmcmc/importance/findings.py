"""How the samplers without chains report: by errors at the top level, and by NaN under a trace."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, is_float, take
from jaxmcmc.core.inputs import as_data, nan_in
from jaxmcmc.importance.tails import tail_problems
from jaxmcmc.results.particles import Findings, Particles, fault_problems
from jaxmcmc.results.problems import Problem
from jaxmcmc.tracing.indexing import require_indices_in_range


class WeightFindings(Findings):
    ess: Any
    """How many independent draws the weighted proposals are worth."""
    nan: Any
    infinite: Any
    """How many log weights were NaN, and +inf. Both count as zero weights."""
    missing: Any
    """The target's share that lies beyond the draws, in its tails."""

    def weight_problems(self, count: int, noun: str) -> Iterator[Problem]:
        if self.ess:
            yield from fault_problems(self.nan, self.infinite, count)
            yield from tail_problems(self.missing)
            return
        yield Problem(
            "no_weight",
            f"None of the {count:,} {noun} has a valid weight: {self.nan:,} are NaN, "
            f"{self.infinite:,} infinite and the rest zero. Check the density, and use a proposal "
            "that covers the target.",
        )


def check(result: Particles, density: Any, data: PyTree, constraints: Any = ()) -> None:
    """Raise if a run at the top level failed, or if its density reads past an array's end."""
    if result.log_evidence == -jnp.inf:
        raise ValueError(result.problems[-1] + blame_data(data))
    require_indices_in_range(density, take(result.draws, 0), constraints)


def spoiled(result: Particles, failed: Any = False) -> Particles:
    """A traced run cannot raise, so it makes its draws NaN, or -1 if they are integers."""
    failed |= (result.log_evidence == -jnp.inf) | ~result.findings.valid_proposal

    def spoil(x: jax.Array) -> jax.Array:
        return jnp.where(failed, jnp.array(jnp.nan if is_float(x.dtype) else -1).astype(x.dtype), x)

    return result.replace(draws=jax.tree.map(spoil, result.draws))


def blame_data(data: PyTree) -> str:
    """A sentence to add to an error, if a NaN in the data may be its cause."""
    name = nan_in(as_data(data))
    return f" There is a NaN in {name}." if name else ""
