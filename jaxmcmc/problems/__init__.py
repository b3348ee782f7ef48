"""Reasons to distrust a run, in words that say what to do next."""

from jaxmcmc.problems.base import Flags, Problem, SamplingWarning, warn
from jaxmcmc.problems.faults import find_problems, wrong_conditionals
from jaxmcmc.problems.mixing import scores

__all__ = [
    "Flags",
    "Problem",
    "SamplingWarning",
    "find_problems",
    "scores",
    "warn",
    "wrong_conditionals",
]
