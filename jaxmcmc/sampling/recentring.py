"""When `sample` turns to the map for non-centred effects: once warm-up shows them to be slow.

The map costs compiling, and work in every gradient, which most non-centred models would not repay.
"""

from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.target import Target
from jaxmcmc.engine.job import Job
from jaxmcmc.engine.warmup import Warmup
from jaxmcmc.hierarchy.target import Hierarchical
from jaxmcmc.hmc.warmup.tuner import GradientTuner

_LEAST_ROUNDS = 4
"""Before that, a poor metric makes any model's trajectories long."""
_SLOW = 300
"""Gradients for each autocorrelation time. A mapped model takes about 10, but compiles again."""
_SLOW_IF_LONG, _LONG = 50, 10**8
"""Fewer suffice if the chains compute so many numbers in that time, which dwarfs compiling."""
_COST = 40
"""The same bound, for each time that the map's work holds the density's."""
_CONFINED = 1.5
"""An effect's sd over its Fisher scale. It is 1 where the data are too weak to tie it to others."""
_LATEST = 1 / 3
"""Of the warm-up. The sites are fitted in its first half."""


def recentred(job: Job) -> Job | None:
    """The job with that map, if it has such effects and the user has left the choice open."""
    kernel: Any = job.kernel
    if type(job.target) not in (Target, Hierarchical) or not isinstance(job.tuner, GradientTuner):
        return None
    if kernel.recentre is not None:
        return None
    kernel, target = kernel.replace(recentre=True).as_sampler(job.target.plain)
    if isinstance(target, Hierarchical) and any(x.effects for x in target.hierarchy.blocks):
        return job.replace(kernel=kernel, target=target)
    return None


def better_job(job: Job, warmup: Warmup) -> Job | None:
    """`recentred(job)`, if mixing is costly, the data confine its effects, and the metric fails
    where that map acts."""
    shared = warmup.shared
    if not isinstance(job.tuner, GradientTuner) or shared.rounds < _LEAST_ROUNDS:
        return None
    due = warmup.done <= _LATEST * warmup.total
    slowness = float(shared.step.cost / shared.fit.decay)
    long = slowness * job.cost.work * shared.schedule.chains > _LONG
    if not (due and slowness > (_SLOW_IF_LONG if long else _SLOW) and (other := recentred(job))):
        return None
    hierarchy: Any = other.target.hierarchy  # type: ignore[attr-defined]
    repays = slowness > _COST * hierarchy.work / job.cost.work
    metric, spread = shared.tuning.metric, shared.fit.spread
    ratios = spread * np.sqrt(metric.variances) / metric.scale
    confined = any(ratios[x.members].max() > _CONFINED for x in hierarchy.blocks if x.effects)
    return other if repays and confined and hierarchy.recentres(np.argmax(spread)) else None


def is_recentred(tuning: PyTree) -> bool:
    """Whether a tuning, which may be a record from a file, was learnt under that map."""
    sites = getattr(tuning, "sites", None) or ()
    return any(getattr(site, "scale", None) is not None for site in sites)
