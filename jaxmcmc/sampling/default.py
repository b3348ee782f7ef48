"""The kernel of a call that names none."""

from typing import Any

from jaxmcmc.core.arrays import is_float
from jaxmcmc.core.state import State
from jaxmcmc.core.target import Target
from jaxmcmc.engine.job import Default
from jaxmcmc.gibbs.plan import make_plan
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.modes.kernel import Jumping


def or_default(kernel: Kernel | None, init: Any = None) -> Kernel | Default:
    """A run that jumped between modes goes on doing so."""
    jumped = isinstance(init, State) and hasattr(init.tuning, "mixture")
    if jumped and (kernel is None or (type(kernel) is Auto and kernel.search)):
        return Jumping(kernel or Auto(), None)
    return Default(_choose) if kernel is None else kernel


def _choose(target: Target) -> Kernel:
    return Auto() if all(is_float(leaf.dtype) for leaf in target.leaves) else make_plan(target)
