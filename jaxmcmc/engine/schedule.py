"""How many steps a run takes, and how its warm-up is cut into rounds."""

from typing import Any, NamedTuple

from jaxmcmc.core.backend import is_light
from jaxmcmc.core.inputs import count
from jaxmcmc.core.random import MAX_STEPS
from jaxmcmc.core.transition import WARMUP, MoveTuner
from jaxmcmc.engine.job import Job

_WINDOW_NUMBERS = 2**20
"""The most positions' elements that a round may record."""


class Schedule(NamedTuple):
    chains: int
    draws: int
    thin: int
    warmup: int
    round_length: int
    """Warm-up runs in rounds of this length, after a first one that takes the remainder."""
    flexible: bool
    """Whether the tuner may end the warm-up early."""

    @property
    def steps(self) -> int:
        return self.draws * self.thin

    def require_countable(self) -> None:
        if max(self.steps, self.warmup) > MAX_STEPS:
            raise ValueError(
                f"A chain can take at most {MAX_STEPS:,} steps in one call (draws times thin, or "
                "warmup). Use more chains, or continue from result.state; thin and keep save "
                "memory."
            )


def make_schedule(
    job: Job, chains: int, draws: Any, thin: Any, warmup: Any, resumed: bool
) -> Schedule:
    draws, thin, tuner = count(draws, "draws"), count(thin, "thin"), job.tuner
    length = longest_round(job, chains)
    flexible = warmup is None and tuner is not None and tuner.stops_early
    if warmup is not None:
        warmup = count(warmup, "warmup", least=0)
        length = min(length, max(1, warmup // 4))
    elif resumed:
        warmup = 0
    else:
        warmup = -(-tuner.steps(job.target, chains) // length) * length if tuner else WARMUP
    return Schedule(chains, draws, thin, warmup, length, flexible)


def longest_round(job: Job, chains: int) -> int:
    """The tuner's choice, unless the chains would then see too much to hold."""
    length = job.tuner.round_length(job.target) if job.tuner else 1
    # Where pooling costs more than the steps, do it less often.
    if isinstance(job.tuner, MoveTuner):
        length *= 4 if is_light(job.cost, chains, 16) else 2 if is_light(job.cost, chains) else 1
    return min(length, max(4, _WINDOW_NUMBERS // (chains * job.target.size)))
