"""`plan`: a Gibbs sampler worked out from a plain log density."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree, default_float, is_traced
from jaxmcmc.core.inputs import as_data, precision, under_trace
from jaxmcmc.engine.job import as_declared, bare_target
from jaxmcmc.engine.starts import read_init
from jaxmcmc.gibbs.plan import make_plan
from jaxmcmc.gibbs.sweep import Gibbs


def plan(
    logdensity: Callable[..., Any],
    init: Any,
    *,
    data: PyTree = None,
    constraints: PyTree = None,
    sum_out: bool = True,
) -> Gibbs:
    """A `Gibbs` for the density, which prints its blocks and why each was chosen.

    It draws conjugate blocks exactly, enumerates or walks integers, and leaves the rest to `Auto`.
    With `sum_out`, bounded integers that are independent given the rest are summed out instead.
    The other arguments are those of `sample`, and only their shapes and constraints matter.
    """
    traced = is_traced((init, data, constraints)) or under_trace()
    with contextlib.nullcontext() if traced else precision(None):
        template = read_init(init, None, (np.uint32(0), np.uint32(0))).template
        target = bare_target(template, constraints, default_float())
        planned = make_plan(as_declared(target, logdensity, as_data(data, default_float())))
    return planned if sum_out else planned.replace(summed=())
