"""What the samplers without chains return."""

from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree, take
from jaxmcmc.core.struct import Struct
from jaxmcmc.results.base import BaseResult, precision_of
from jaxmcmc.results.problems import Problem, precision_problems
from jaxmcmc.results.storage.contents import Contents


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


class Particles(BaseResult):
    """What `rejection`, `sir` and `smc` return. A pytree, so it can leave `jit` and `vmap`.

    `draws` is equally weighted, and arranged like a draw of the proposal, with one leading axis.
    """

    findings: Findings | Any
    """None in a loaded result."""

    has_chains: ClassVar[bool] = False

    def _summary_options(self) -> dict[str, Any]:
        return {"caption": "" if self._batch_shape else self._caption}

    def _as_chains(self) -> tuple[PyTree, dict[str, Any], PyTree]:
        return (
            jax.tree.map(lambda x: np.expand_dims(x, len(self._batch_shape)), self.draws),
            {},
            None,
        )

    @property
    def _dtype(self) -> np.dtype:
        return precision_of((self.draws, self.log_evidence))

    def _contents(self) -> Contents:
        caption = "" if self._batch_shape else self._caption
        facts = self._facts() | {"chains": False, "method": caption}
        values = {"report": {"figures": self.figures}}
        return Contents(facts, values, {"draws": (self.draws, {})}, len(self._batch_shape))

    @property
    def _caption(self) -> str:
        return self.saved.method if self.saved else self.findings.caption()

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return np.shape(self.log_evidence)

    def _figures(self) -> dict[str, Any]:
        return {name: getattr(self.findings, name) for name in self.findings.figures}

    def _find_problems(self) -> Iterator[Problem]:
        findings = self.findings
        if not findings.valid_proposal:
            yield Problem("setting", "A parameter of the proposal is out of range.")
            return
        rounding = np.finfo(findings.log_evidence.dtype).eps * abs(findings.log_evidence)
        yield from precision_problems(take(self.draws, None), rounding)
        yield from findings.problems(len(jax.tree.leaves(self.draws)[0]))

    def __getattr__(self, name: str) -> Any:
        # Only the figure that is asked for, since another may take a sort to compute.
        if not name.startswith("_") and self.findings and name in self.findings.figures:
            return getattr(self.findings, name)
        return super().__getattr__(name)

    def __repr__(self) -> str:
        parts = [f"draws: {jax.tree.map(np.shape, self.draws)}"]
        if isinstance(self.log_evidence, np.floating):  # one run, on the host
            parts.append(self._caption)
        return f"Particles({'; '.join(filter(None, parts))})"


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
