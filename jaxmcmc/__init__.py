"""Fast, reproducible Markov chain Monte Carlo on JAX."""

from jaxmcmc import constraints, diagnostics, dist, plots, targets, testing
from jaxmcmc.core.state import State
from jaxmcmc.core.struct import static
from jaxmcmc.core.transition import Info, accept
from jaxmcmc.ecosystem.blackbox import blackbox
from jaxmcmc.ecosystem.blackjax import BlackJAX
from jaxmcmc.ecosystem.numpyro import from_numpyro
from jaxmcmc.ecosystem.pymc import from_pymc
from jaxmcmc.engine.starts import per_chain
from jaxmcmc.gibbs.conditionals import Conditional, Draw
from jaxmcmc.gibbs.conjugate import Conjugate
from jaxmcmc.gibbs.discrete import Enumerate, IntegerWalk
from jaxmcmc.gibbs.sweep import Gibbs
from jaxmcmc.hmc.auto import Auto
from jaxmcmc.hmc.base import GradientKernel
from jaxmcmc.hmc.hmc import HMC, MALA
from jaxmcmc.hmc.nuts import NUTS
from jaxmcmc.importance.rejection import rejection
from jaxmcmc.importance.sir import sir
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.kernels.crank_nicolson import CrankNicolson
from jaxmcmc.kernels.ensemble import Ensemble
from jaxmcmc.kernels.metropolis import Independence, MetropolisHastings
from jaxmcmc.kernels.slice import EllipticalSlice, Slice
from jaxmcmc.kernels.walk import RandomWalk
from jaxmcmc.results.load import load
from jaxmcmc.results.problems import SamplingWarning
from jaxmcmc.results.result import Result
from jaxmcmc.sampling.planner import plan
from jaxmcmc.sampling.run import run
from jaxmcmc.sampling.sample import sample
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
    "CrankNicolson",
    "Draw",
    "EllipticalSlice",
    "Ensemble",
    "Enumerate",
    "Gibbs",
    "GradientKernel",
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
    "blackbox",
    "constraints",
    "diagnostics",
    "dist",
    "from_numpyro",
    "from_pymc",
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
