"""From the chains' last state to a `Result`, the same way for `sample` and `run`."""

from typing import Any, NamedTuple

from jaxmcmc.constraints import CorrelationCholesky
from jaxmcmc.core.arrays import PyTree, is_traced
from jaxmcmc.core.backend import device_name
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.state import State
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.routine import Tally
from jaxmcmc.results.problems import Flags, Problem
from jaxmcmc.results.problems.outliers import MANY_CHAINS, outlying
from jaxmcmc.results.result import Result
from jaxmcmc.sampling.labels import probe_labels
from jaxmcmc.sampling.probes import Evaluate, probe


class Record(NamedTuple):
    """What the chains left behind. Every array has a leading chain axis."""

    draws: PyTree
    stats: dict[str, Any]
    warmup_draws: PyTree
    state: State
    tally: Tally
    steps: int
    """Since the warm-up."""
    starts: PyTree = None
    """The first positions."""


class Checks(NamedTuple):
    """What a driver can tell of the job, once the chains have stopped."""

    evaluate: Evaluate
    conditional_errors: dict[str, Any]
    valid_settings: Any
    missed_mode: Any = None


def finalize(
    job: Job,
    record: Record,
    checks: Checks | None,
    diagnose: bool = True,
    shortfall: Problem | None = None,
) -> Result:
    """A checkpoint's snapshot has no `checks`. A `shortfall` says why the run ended early."""
    draws, state, target = record.draws, record.state, job.target
    chains, derived = len(state.valid), job.keep is not None
    flags = Flags(
        record.tally,
        record.steps,
        job.kernel.reporter(target) if record.steps else Reporter(),  # with nothing to report yet
        checks.conditional_errors if checks else {},
        cholesky=tuple(
            leaf.name for leaf, c in target.moving_leaves if isinstance(c, CorrelationCholesky)
        ),
        device=device_name(),
        start=record.starts if derived and chains == 1 else None,
    )
    if checks:
        flags = flags.replace(valid_settings=checks.valid_settings, missed_mode=checks.missed_mode)
    if checks and job.uses_density:
        # Under a trace, it is not known yet whether any chain is outlying.
        valleys = diagnose and chains >= MANY_CHAINS and (is_traced(draws) or bool(outlying(draws)))
        flags = flags.replace(**probe(target, state.position, checks.evaluate, valleys))
    if checks and diagnose:
        flags = flags.replace(**probe_labels(job, draws, state.position, checks.evaluate))
    return Result(
        draws, record.stats, state, flags, record.warmup_draws, derived, diagnose, shortfall
    )
