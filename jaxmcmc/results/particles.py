"""What the samplers without chains return."""

import functools
import html
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, is_traced, take
from jaxmcmc.core.struct import Struct
from jaxmcmc.results.problems import Problem, precision_problems
from jaxmcmc.results.result import Exportable, require_one_run
from jaxmcmc.results.summary import Summary, summarize


class Findings(Struct):
    """What a sampler without chains learnt as it ran. The methods see one run, on the host."""

    log_evidence: Any
    """The log of the integral of exp(logdensity)."""
    valid_proposal: Any

    figures: ClassVar[tuple[str, ...]] = ("log_evidence",)
    """The attributes that the result offers as its own, and saves."""

    def problems(self, draws: int) -> Iterator[Problem]:
        """Those that are particular to the sampler, given the number of draws."""
        raise NotImplementedError

    def caption(self) -> str:
        """The figures in one line."""
        raise NotImplementedError


class Particles(Exportable):
    """What `rejection`, `sir` and `smc` return. A pytree, so it can leave `jit` and `vmap`."""

    draws: PyTree
    """Equally weighted, and arranged like one draw of the proposal, with one leading axis."""
    findings: Findings

    has_chains: ClassVar[bool] = False

    @property
    def figures(self) -> dict[str, Any]:
        """The sampler's own figures by name. Each is also an attribute."""
        return {name: getattr(self.findings, name) for name in self.findings.figures}

    def __getattr__(self, name: str) -> Any:
        if "findings" in vars(self) and name in self.findings.figures:
            return getattr(self.findings, name)
        return object.__getattribute__(self, name)

    @functools.cached_property
    def problems(self) -> tuple[Problem, ...]:
        """Reasons to distrust the draws, each with what to do. Empty if the run is healthy."""
        runs, found = self._on_host("problems"), []
        for run in np.ndindex(np.shape(self.log_evidence)):  # more than one under vmap
            prefix = f"Run {', '.join(map(str, run))}: " if run else ""
            found += [Problem(p.kind, prefix + p) for p in take(runs, run)._find_problems()]
        return tuple(found)

    def _find_problems(self) -> Iterator[Problem]:
        if not self.findings.valid_proposal:
            yield Problem("setting", "A parameter of the proposal is out of range.")
            return
        rounding = np.finfo(self.log_evidence.dtype).eps * abs(self.log_evidence)
        yield from precision_problems(take(self.draws, None), rounding)
        yield from self.findings.problems(len(jax.tree.leaves(self.draws)[0]))

    def summary(self) -> Summary:
        """A table of means and quantiles, above the sampler's own figures."""
        run = self._on_host("summary()")
        require_one_run(run)
        return _Captioned(summarize(run.draws, chains=False), run.findings.caption())

    def _on_host(self, name: str) -> Any:
        if is_traced(self):
            raise TypeError(f"{name} is read on the host. Return the result from jit first.")
        return jax.tree.map(np.asarray, self)

    def __repr__(self) -> str:
        text = f"draws: {jax.tree.map(np.shape, self.draws)}"
        if isinstance(self.log_evidence, np.floating):
            text += f"; {self.findings.caption()}"
        return f"Particles({text})"


class _Captioned(Summary):
    def __init__(self, table: Summary, caption: str) -> None:
        vars(self).update(vars(table))
        self._caption = caption

    def to_string(self, max_rows: int | None = None) -> str:
        return f"{super().to_string(max_rows)}\n{self._caption}"

    def _repr_html_(self) -> str:
        return f"{super()._repr_html_()}<p>{html.escape(self._caption)}</p>"


def fault_problems(nan: int, infinite: int, proposals: int) -> Iterator[Problem]:
    if nan:
        yield Problem(
            "nan",
            f"{nan:,} of {proposals:,} proposals had a NaN log density, and were given no weight. "
            "That is right only if NaN means zero probability: return -inf outside the support.",
        )
    if infinite:
        yield Problem(
            "infinite",
            f"{infinite:,} of {proposals:,} proposals had a log weight of +inf, and were given no "
            "weight, so the draws leave that region out. Look for an overflow or a pole in the "
            "density, or a proposal whose log_prob is -inf at its own draws.",
        )
