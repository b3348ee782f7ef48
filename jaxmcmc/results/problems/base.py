"""A problem, the evidence that problems are read from, and the warning that reports them."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxmcmc.core.names import split_run
from jaxmcmc.core.report import Reporter
from jaxmcmc.core.struct import Struct, static

FAR = 1e10
"""A chain beyond this may be running off to infinity."""

_PACKAGE = os.path.join(Path(__file__).parents[2], "")


class SamplingWarning(UserWarning):
    """The draws may be wrong. `result.problems` holds the same text."""


class Problem(str):
    """A message, with a `kind` for programs to test."""

    kind: str

    def __new__(cls, kind: str, message: str) -> Problem:
        problem = super().__new__(cls, message)
        problem.kind = kind
        return problem

    @property
    def run(self) -> int | tuple[int, ...] | None:
        """In a batch of runs, the index of its run: a tuple if the batch has several axes."""
        run, _ = split_run(self)
        return run[0] if len(run) == 1 else run or None

    def __reduce__(self) -> tuple[Any, ...]:
        return Problem, (self.kind, str(self))


class Flags(Struct):
    """Fixed-shape evidence that a run gathers, even under a trace."""

    tally: dict[str, dict[str, Any]]
    """For each block and chain, the number of acceptances and of each fault."""
    steps: int = static()
    reporter: Reporter
    conditional_errors: dict[str, Any]
    valid_settings: Any = np.True_

    # What the density showed where the chains ended. Each is None if it was not asked.
    rounding: Any = None
    """For each chain, the rounding noise in the log density."""
    escaped: Any = None
    """For each chain, whether it is far out, where the density does not fall."""
    edge: Any = None
    """For each chain, the number of a leaf at whose edge the mass is infinite, or -1."""
    valley: Any = None
    """For each chain, whether the density dips between it and the other chains."""
    missed_mode: Any = None
    """Whether `run` saw another mode, which it cannot jump to."""
    stuck: dict[str, Any] | None = None
    """By integer leaf, the elements that never moved, although other values are plausible."""
    settled: dict[str, Any] | None = None
    """By block, whether it holds only integers that the data leave no choice."""

    cholesky: tuple[str, ...] = static(default=())
    """The leaves that are Cholesky factors of correlation matrices."""
    device: str = static(default="")
    """Where the chains ran, if the machine has an accelerator."""
    start: Any = None
    """The first position of a lone chain, which has no other chain to be compared with."""

    @property
    def acceptance(self) -> dict[str, Any]:
        counts = {block: tally["accepted"] for block, tally in self.tally.items()}
        return {block: n / self.steps for block, n in counts.items() if n is not None}


def warn(problems: Iterable[str]) -> None:
    """Emit one warning, pointing at the user's own line."""
    if lines := [f"- {problem}" for problem in problems]:
        text = "\n".join(["These draws may be wrong:", *lines])
        warnings.warn(text, SamplingWarning, skip_file_prefixes=(_PACKAGE,))


def name_chains(which: np.ndarray) -> str:
    """Such as "Chains 3, 17", for a mask."""
    indices, most = np.flatnonzero(which), 12
    more = f" and {len(indices) - most:,} more" * (len(indices) > most)
    return f"Chain{'s' * (len(indices) > 1)} {', '.join(map(str, indices[:most]))}{more}"
