"""A problem, the evidence that problems are read from, and the warning that reports them."""

import inspect
import warnings
from collections.abc import Iterable
from typing import Any

from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import Struct, static

FAR = 1e10
"""A chain beyond this may be running off to infinity."""


class SamplingWarning(UserWarning):
    """The draws may be wrong. `result.problems` holds the same text."""


class Problem(str):
    """A message, with a `kind` for programs to test."""

    kind: str

    def __new__(cls, kind: str, message: str) -> Problem:
        problem = super().__new__(cls, message)
        problem.kind = kind
        return problem

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self.kind, str(self))


class Flags(Struct):
    """Fixed-shape evidence that a run gathers, even under a trace."""

    tally: dict[str, dict[str, Any]]
    """For each block and chain, the number of acceptances and of each fault."""
    valid_settings: Any
    rounding: Any
    """For each chain, the rounding noise in the log density."""
    improper: Any
    conditional_errors: dict[str, Any]
    steps: int = static()
    reporter: Reporter = Reporter()

    @property
    def acceptance(self) -> dict[str, Any]:
        counts = {block: tally["accepted"] for block, tally in self.tally.items()}
        return {block: n / self.steps for block, n in counts.items() if n is not None}


def warn(problems: Iterable[str]) -> None:
    """Emit one warning, pointing at the user's own line."""
    if lines := [f"- {problem}" for problem in problems]:
        frame, level = inspect.currentframe(), 1
        while frame and frame.f_globals.get("__name__", "").startswith("jaxmcmc."):
            frame, level = frame.f_back, level + 1
        text = "\n".join(["These draws may be wrong:", *lines])
        warnings.warn(text, SamplingWarning, stacklevel=level)
