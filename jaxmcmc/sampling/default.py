"""The kernel of a call that names none."""

import functools
from typing import Any

from jaxmcmc.core.arrays import is_float
from jaxmcmc.core.state import State
from jaxmcmc.core.target import Target
from jaxmcmc.engine.job import Default
from jaxmcmc.gibbs.plan import make_plan
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.hmc.base import GradientKernel
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.crank_nicolson import CrankNicolson
from jaxmcmc.kernels.walk import RandomWalk
from jaxmcmc.kernels.walk_adaptation import DENSE_LIMIT
from jaxmcmc.modes.kernel import Jumping
from jaxmcmc.sampling.recentring import is_recentred
from jaxmcmc.tracing.gradient import why_no_gradient


def or_default(kernel: Kernel | None, init: Any = None) -> Kernel | Default:
    """A run that jumped between modes, or recentred its effects, goes on doing so."""
    tuning = init.tuning if isinstance(init, State) else None
    if hasattr(tuning, "mixture") and (kernel is None or (type(kernel) is Auto and kernel.search)):
        return Jumping(kernel or Auto(), None)
    recentre = is_recentred(tuning) or None
    if isinstance(kernel, GradientKernel) and kernel.recentre is None:
        return kernel.replace(recentre=recentre)
    return Default(functools.partial(_choose, recentre)) if kernel is None else kernel


def _choose(recentre: bool | None, target: Target) -> Kernel:
    if not all(is_float(leaf.dtype) for leaf in target.leaves):
        return make_plan(target)
    if target.is_blackbox and why_no_gradient(target):
        return CrankNicolson() if target.size <= DENSE_LIMIT else RandomWalk()
    return Auto(recentre=recentre)
