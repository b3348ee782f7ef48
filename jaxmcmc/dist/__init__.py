"""The distributions that conditionals and proposals need."""

from jaxmcmc.dist.continuous import (
    Beta,
    Dirichlet,
    Gamma,
    InverseGamma,
    MultivariateNormal,
    Normal,
    StudentT,
    Uniform,
)
from jaxmcmc.dist.correlation import LKJCholesky
from jaxmcmc.dist.discrete import Bernoulli, Categorical, Poisson

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Dirichlet",
    "Gamma",
    "InverseGamma",
    "LKJCholesky",
    "MultivariateNormal",
    "Normal",
    "Poisson",
    "StudentT",
    "Uniform",
]
