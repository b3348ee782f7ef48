"""Reasons to distrust a run, in words that say what to do next."""

from jaxmcmc.results.problems.base import Flags, Problem, SamplingWarning, warn
from jaxmcmc.results.problems.constants import constant_problems
from jaxmcmc.results.problems.faults import (
    find_problems,
    precision_problems,
    step_problems,
    wrong_conditionals,
)
from jaxmcmc.results.problems.mixing import mixing_problems, scores

__all__ = [
    "Flags",
    "Problem",
    "SamplingWarning",
    "constant_problems",
    "find_problems",
    "mixing_problems",
    "precision_problems",
    "scores",
    "step_problems",
    "warn",
    "wrong_conditionals",
]
