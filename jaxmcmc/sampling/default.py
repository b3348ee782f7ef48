"""The kernel of a call that names none."""

from typing import Any

from jaxmcmc.core.arrays import is_float
from jaxmcmc.core.state import State
from jaxmcmc.core.target import Target
from jaxmcmc.engine.job import Default
from jaxmcmc.gibbs.plan import make_plan
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.crank_nicolson import CrankNicolson
from jaxmcmc.kernels.walk import RandomWalk
from jaxmcmc.kernels.walk_adaptation import DENSE_LIMIT
from jaxmcmc.modes.kernel import Jumping
from jaxmcmc.tracing.gradient import why_no_gradient


def or_default(kernel: Kernel | None, init: Any = None) -> Kernel | Default:
    """A run that jumped between modes goes on doing so."""
    jumped = isinstance(init, State) and hasattr(init.tuning, "mixture")
    if jumped and (kernel is None or (type(kernel) is Auto and kernel.search)):
        return Jumping(kernel or Auto(), None)
    return Default(_choose) if kernel is None else kernel


def _choose(target: Target) -> Kernel:
    if not all(is_float(leaf.dtype) for leaf in target.leaves):
        return make_plan(target)
    if target.is_blackbox and why_no_gradient(target):
        return CrankNicolson() if target.size <= DENSE_LIMIT else RandomWalk()
    return Auto()
