"""Fast, reproducible Markov chain Monte Carlo on JAX."""

from jaxmcmc import constraints, diagnostics, dist, plots, targets, testing
from jaxmcmc.core.kernel import Info, Kernel, accept
from jaxmcmc.core.struct import static
from jaxmcmc.drivers.host import sample
from jaxmcmc.drivers.planner import plan
from jaxmcmc.drivers.pure import run
from jaxmcmc.drivers.starts import per_chain
from jaxmcmc.ecosystem.blackjax import BlackJAX
from jaxmcmc.ecosystem.numpyro import from_numpyro
from jaxmcmc.importance.rejection import rejection
from jaxmcmc.importance.sir import sir
from jaxmcmc.kernels.auto import Auto
from jaxmcmc.kernels.conjugate import Conjugate
from jaxmcmc.kernels.ensemble import Ensemble
from jaxmcmc.kernels.exact import Conditional, Draw
from jaxmcmc.kernels.gibbs import Gibbs
from jaxmcmc.kernels.hamiltonian import HMC, MALA
from jaxmcmc.kernels.hastings import Independence, MetropolisHastings
from jaxmcmc.kernels.integers import Enumerate, IntegerWalk
from jaxmcmc.kernels.nuts import NUTS
from jaxmcmc.kernels.slice import EllipticalSlice, Slice
from jaxmcmc.kernels.walk import RandomWalk
from jaxmcmc.problems import SamplingWarning
from jaxmcmc.result import Result, State
from jaxmcmc.storage.results import load
from jaxmcmc.tempering.kernel import Tempering
from jaxmcmc.tempering.smc import smc

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "Auto",
    "BlackJAX",
    "Conditional",
    "Conjugate",
    "Draw",
    "EllipticalSlice",
    "Ensemble",
    "Enumerate",
    "Gibbs",
    "Independence",
    "Info",
    "IntegerWalk",
    "Kernel",
    "MetropolisHastings",
    "RandomWalk",
    "Result",
    "SamplingWarning",
    "Slice",
    "State",
    "Tempering",
    "accept",
    "constraints",
    "diagnostics",
    "dist",
    "from_numpyro",
    "load",
    "per_chain",
    "plan",
    "plots",
    "rejection",
    "run",
    "sample",
    "sir",
    "smc",
    "static",
    "targets",
    "testing",
]
