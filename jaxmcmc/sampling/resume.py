"""What ties a run to its checkpoint: the job's identity, and the state that it goes on from."""

from typing import NamedTuple

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.engine.prepare import Setup
from jaxmcmc.engine.warmup import Warmup
from jaxmcmc.results.storage.identity import digests
from jaxmcmc.results.storage.trees import recast, same_layout
from jaxmcmc.sampling.segments import Chains


class RunState(NamedTuple):
    """All that a run needs in order to go on. It is replaced whole, so Ctrl-C cannot tear it."""

    chains: Chains
    tuning: PyTree
    warmup: Warmup | None
    """While a tuner is at work, its state. It holds the chains' present points."""
    warming: bool
    warmed: int
    """Steps of warm-up so far."""
    steps: int
    """Since the warm-up."""

    def restored(self, saved: PyTree) -> RunState | None:
        """`saved`, from a file, in the classes of this first state; None if it does not fit."""
        like = self if saved.warmup is not None else self._replace(warmup=None)
        if not same_layout(saved, like):
            return None
        state = recast(saved, like)
        return state._replace(
            warming=bool(state.warming), warmed=int(state.warmed), steps=int(state.steps)
        )


def identify(setup: Setup, data: PyTree, keep_warmup: bool) -> dict[str, str]:
    """By the argument to blame. A change may show in later entries too, so order counts."""
    seed, job, starts, schedule = setup
    return digests(
        {
            "key": tuple(map(int, seed)),
            "chains": schedule.chains,
            "thin": schedule.thin,
            "keep_warmup": bool(keep_warmup),
            "dtype": job.target.dtype,
            "data": [x for x in jax.tree.leaves(data) if isinstance(x, np.ndarray | jax.Array)],
            "init": (starts.positions, jax.tree.leaves((starts.tuning, starts.earlier))),
            "constraints": job.target.constraints,
            "logdensity": job.target,
            "kernel": (job.kernel, job.behaviour),
            "keep": job.keep,
            "warmup": (schedule.warmup, schedule.flexible, schedule.round_length),
        }
    )
