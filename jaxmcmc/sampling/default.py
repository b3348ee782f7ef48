"""The kernel of a call that names none."""

from jaxmcmc.core.arrays import is_float
from jaxmcmc.core.target import Target
from jaxmcmc.engine.job import Default
from jaxmcmc.gibbs.plan import make_plan
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.kernels.base import Kernel


def or_default(kernel: Kernel | None) -> Kernel | Default:
    return Default(_choose) if kernel is None else kernel


def _choose(target: Target) -> Kernel:
    return Auto() if all(is_float(leaf.dtype) for leaf in target.leaves) else make_plan(target)
