"""The set-up that `sample`, `run` and `bind` share."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.random import Seed
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.schedule import Schedule, make_schedule
from jaxmcmc.engine.starts import Starts, read_init


class Setup(NamedTuple):
    seed: Seed
    job: Job
    starts: Starts
    schedule: Schedule


def prepare(
    seed: Seed,
    job_for: Callable[[PyTree], Job],
    init: Any,
    chains: int | None,
    draws: int = 1,
    thin: int = 1,
    warmup: int | None = None,
) -> Setup:
    """Check the arguments. `job_for` makes the job, given the shapes of a position."""
    starts = read_init(init, chains, seed)
    job = job_for(starts.template)
    starts = starts.fit(job)
    schedule = make_schedule(job, starts.chains, draws, thin, warmup, starts.resumed)
    return Setup(seed, job, starts, schedule)
