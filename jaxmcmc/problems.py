"""Reasons to distrust a run, in words that say what to do next."""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float
from jaxmcmc.core.struct import Struct, static
from jaxmcmc.diagnostics import convergence
from jaxmcmc.names import element_name, named_leaves

_FAULTS = {
    "nan": "had a NaN log density, and were rejected. That is right only if NaN means zero "
    "probability: declare the parameters' constraints, or return -inf outside the support.",
    "infinite": "had a log density of +inf, and were rejected, so the draws leave that region "
    "out. Look for an overflow or a pole in the density.",
    "invalid": "gave an invalid draw, and the old value was kept, so the draws are wrong. Look "
    "for a NaN, a parameter out of range, or a draw outside the declared constraint.",
}
_SEVERAL_MODES = " If the chains sit in separate modes, use mc.Tempering()."
_MORE_PRECISION = (
    "Use float64 (the default in mc.sample; jax_enable_x64 for mc.run), and centre or rescale "
    "the parameters and data."
)


class SamplingWarning(UserWarning):
    """The draws may be wrong. `result.problems` holds the same text."""


class Problem(str):
    """A message, with a `kind` for programs to test."""

    kind: str

    def __new__(cls, kind: str, message: str) -> "Problem":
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

    @property
    def acceptance(self) -> dict[str, Any]:
        counts = {block: tally["accepted"] for block, tally in self.tally.items()}
        return {block: n / self.steps for block, n in counts.items() if n is not None}


def warn(problems: Iterable[str]) -> None:
    """Emit one warning, pointing at the caller's caller."""
    if lines := [f"- {problem}" for problem in problems]:
        text = "\n".join(["These draws may be wrong:", *lines])
        warnings.warn(text, SamplingWarning, stacklevel=3)


def wrong_conditionals(errors: dict[str, Any]) -> str | None:
    wrong = {name: error for name, error in errors.items() if error > 0}
    if not wrong:
        return None
    sentences = [
        f"The Conditional for {name} does not match logdensity: "
        + (
            f"their log ratios differ by up to {error:.3g}."
            if error < np.inf
            else "their supports differ."
        )
        for name, error in wrong.items()
    ]
    return " ".join(sentences) + (
        " Check the derivation and the parameters (Normal takes a standard deviation, Gamma a "
        "rate, InverseGamma a scale). For a collapsed update, use Draw."
    )


def find_problems(
    draws: PyTree, flags: Flags, valid: np.ndarray, diagnose: bool, derived: bool
) -> Iterator[Problem]:
    """The problems of one run, causes before symptoms."""
    if not np.all(valid):
        yield Problem(
            "start",
            f"{_chains(~valid)} started outside the constraints, or where the log density or its "
            "gradient is not finite. Start elsewhere, and look for NaNs in the data.",
        )
    if not flags.valid_settings:
        yield Problem("setting", "A setting of the kernel or of a constraint is out of range.")
    if wrong := wrong_conditionals(flags.conditional_errors):
        yield Problem("conditional", wrong)
    if flags.improper is not None and np.any(flags.improper):
        yield Problem(
            "improper",
            f"The density looks improper: {_chains(flags.improper).lower()} ran off toward "
            "infinity, and it does not fall there. Give every parameter a proper prior, and "
            "check the density's sign.",
        )
    else:
        yield from _precision(None if derived else draws, flags)
    yield from _faults(flags)
    if diagnose:
        yield from _mixing(draws, flags)


def _precision(draws: PyTree, flags: Flags) -> Iterator[Problem]:
    if flags.rounding is not None and 0.1 < (noise := np.median(flags.rounding)) < np.inf:
        yield Problem(
            "precision",
            f"The precision is too low: in {flags.rounding.dtype}, rounding alone changes the log "
            f"density by {noise:.2g}. {_MORE_PRECISION}",
        )
        return
    for name, x in named_leaves(draws):
        if not is_float(x.dtype) or x.shape[1] < 20:
            continue
        recent = x[:4, -max(20, min(200, 2**18 // max(1, x[0, 0].size))) :]
        with np.errstate(invalid="ignore", over="ignore"):
            spread = np.ptp(recent, axis=(0, 1))
            coarse = (spread > 0) & (spread < 16 * np.spacing(np.abs(recent[0, 0])))
        if np.any(coarse):
            yield Problem(
                "precision",
                f"The precision is too low: the draws of {name} fall on a few neighbouring "
                f"{x.dtype} numbers. {_MORE_PRECISION}",
            )
            return


def _faults(flags: Flags) -> Iterator[Problem]:
    for block, tally in flags.tally.items():
        where = f" in block {block!r}" if block else ""
        for kind, counts in tally.items():
            if kind != "accepted" and (total := int(np.sum(counts, dtype=np.int64))):
                what = _FAULTS.get(kind, f"reported {kind!r}.")
                steps = counts.size * flags.steps
                yield Problem(kind, f"{total:,} of {steps:,} steps{where} {what}")
        accepted = tally["accepted"]
        if accepted is None:
            continue
        # Among many short chains, some refuse every proposal by chance.
        chance = accepted.size * (1 - min(np.mean(accepted) / flags.steps, 0.1)) ** flags.steps
        frozen = accepted < 0.5
        if np.any(frozen) and (
            chance < 0.01 or (np.all(frozen) and accepted.size * flags.steps >= 40)
        ):
            yield Problem(
                "frozen",
                f"{_chains(frozen)} never moved{where}: the draws are frozen, since no proposal "
                "was accepted. Use smaller steps, a tuned kernel or another start.",
            )


def _mixing(draws: PyTree, flags: Flags) -> Iterator[Problem]:
    leaves = [(name, x) for name, x in named_leaves(draws) if x.size]
    if not leaves:
        return
    chains, length = leaves[0][1].shape[:2]
    if length < 4:
        yield Problem("ess", "R-hat and ESS need at least 4 draws in each chain. Take more draws.")
        return
    ends = np.cumsum([x[0, 0].size for _, x in leaves])

    def label(flat: Any) -> str:
        which = int(np.searchsorted(ends, flat, side="right"))
        name, x = leaves[which]
        index = np.unravel_index(flat - ends[which] + x[0, 0].size, x.shape[2:])
        return element_name(name, tuple(map(int, index)))

    rhat, ess = np.concatenate([scores(x) for _, x in leaves], axis=1)
    if np.any(broken := np.isnan(ess)):
        yield Problem(
            "not_finite",
            f"Some draws of {label(np.argmax(broken))} are NaN or infinite{_more(broken)}. Look "
            "for an overflow in the density or in `keep`.",
        )
    if np.any(constant := ess == 0):
        yield Problem(
            "constant",
            f"{label(np.argmax(constant))} is constant in every chain{_more(constant)}, so nothing "
            "shows that it was explored. Check that its block can move it, and the precision.",
        )
    rhat, ess = np.where(broken | constant, 1, rhat), np.where(broken | constant, np.inf, ess)
    # The largest of many R-hats is higher by chance alone.
    limit, enough = 1.01 + 0.005 * math.log10(len(rhat)), min(400, 100 * chains)
    advice = _advice(flags)
    if np.any(high := ~(rhat <= limit)):
        worst = np.argmax(rhat)
        yield Problem(
            "rhat",
            f"Poor mixing: R-hat is {rhat[worst]:.3f} for {label(worst)}{_more(high)}, and should "
            f"be under {limit:.3g}. The chains, or their halves, disagree. {advice}"
            + _SEVERAL_MODES * bool(rhat[worst] > 1.1 and chains > 1),
        )
        advice = ""
    if np.any(low := ess < enough):
        worst = np.argmin(ess)
        message = (
            f"Poor mixing: the effective sample size (ESS) is {ess[worst]:.0f} for "
            f"{label(worst)}{_more(low)}, and should be at least {enough}. {advice}"
        )
        yield Problem("ess", message.strip())


def scores(x: np.ndarray) -> np.ndarray:
    """Each element's R-hat and lowest ESS."""
    rhat, bulk, tail = convergence(x)
    # A discrete variable's tail quantile may be its only value there, which leaves no tail ESS.
    ess = np.where(tail > 0, np.minimum(bulk, tail), bulk)
    if x.ndim > 3 and x.shape[-1] == x.shape[-2] and np.any(ess > 0):
        # The fixed entries of a Cholesky factor have nothing to explore.
        size = x.shape[-1]
        fixed = (ess == 0) & np.tri(size, dtype=bool).T & (x[0, 0] == np.eye(size))
        rhat, ess = np.where(fixed, 1, rhat), np.where(fixed, np.inf, ess)
    return np.stack([np.ravel(rhat), np.ravel(ess)])


def _advice(flags: Flags) -> str:
    for block, rates in flags.acceptance.items():
        rate, where = np.mean(rates), f" in block {block!r}" if block else ""
        if rate > 0.9 or rate < 0.1:
            fault, cure = ("small", "larger") if rate > 0.9 else ("large", "smaller")
            return (
                f"With {rate:.0%} of proposals accepted{where}, the steps look too {fault}: use a "
                f"{cure} scale, or let mc.RandomWalk() tune it, or take more draws."
            )
    return "Take more draws (`thin` saves memory) and a longer warmup, or reparameterise."


def _chains(which: np.ndarray) -> str:
    indices = np.flatnonzero(which)
    listed = ", ".join(map(str, indices[:6])) + (
        f" and {len(indices) - 6} more" * (len(indices) > 6)
    )
    return f"Chain{'s' * (len(indices) > 1)} {listed}"


def _more(which: np.ndarray) -> str:
    others = int(np.sum(which)) - 1
    return f" (and {others} more)" if others else ""
