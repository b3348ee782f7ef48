"""From the chains' last state to a `Result`, the same way for `sample` and `run`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.state import State
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.loop import Tally
from jaxmcmc.results.problems import Flags, Problem
from jaxmcmc.results.result import Result
from jaxmcmc.sampling.probes import probe


class Record(NamedTuple):
    """What the chains left behind. Every array has a leading chain axis."""

    draws: PyTree
    stats: dict[str, Any]
    warmup_draws: PyTree
    state: State
    tally: Tally
    steps: int
    """Since the warm-up."""


class Checks(NamedTuple):
    """What a driver can tell of the job, once the chains have stopped."""

    evaluate: Callable[[list[PyTree]], Any]
    """The log densities, shaped (probe, chain), of a list of positions with a chain axis each."""
    conditional_errors: dict[str, Any]
    valid_settings: Any


def finalize(
    job: Job,
    record: Record,
    checks: Checks | None,
    diagnose: bool = True,
    shortfall: Problem | None = None,
) -> Result:
    """A checkpoint's snapshot has no `checks`. A `shortfall` says why the run ended early."""
    reporter = job.kernel.reporter(job.target)
    flags = Flags(record.tally, np.True_, None, None, {}, record.steps, reporter)
    if checks:
        flags = flags.replace(
            valid_settings=checks.valid_settings, conditional_errors=checks.conditional_errors
        )
    if checks and job.uses_density:
        rounding, improper = probe(record.state.position, checks.evaluate)
        flags = flags.replace(rounding=rounding, improper=improper)
    if not record.steps:  # the kernel has nothing to report yet
        flags = flags.replace(reporter=Reporter())
    return Result(
        record.draws,
        record.stats,
        record.state,
        flags,
        record.warmup_draws,
        derived=job.keep is not None,
        diagnose=diagnose,
        shortfall=shortfall,
    )
