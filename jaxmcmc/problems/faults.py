"""Problems that a run's flags show."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float
from jaxmcmc.names import named_leaves
from jaxmcmc.problems.base import Flags, Problem
from jaxmcmc.problems.mixing import mixing_problems

_FAULTS = {
    "nan": "had a NaN log density, and were rejected. That is right only if NaN means zero "
    "probability: declare the parameters' constraints, or return -inf outside the support.",
    "infinite": "had a log density of +inf, and were rejected, so the draws leave that region "
    "out. Look for an overflow or a pole in the density.",
    "invalid": "gave an invalid draw, and the old value was kept, so the draws are wrong. Look "
    "for a NaN, a parameter out of range, or a draw outside the declared constraint.",
    "diverging": "ended in a divergence, so the draws may miss a narrow region. Raise "
    "target_acceptance, or reparameterise: a hierarchical model usually wants its non-centred "
    "form. The default kernel copes better than HMC and NUTS, since it retries with smaller steps.",
    "max_depth": "reached max_depth before turning back, so the chains move slowly. Raise "
    "max_depth or the step size, or reparameterise.",
}
_MORE_PRECISION = (
    "Use float64 (the default in mc.sample; jax_enable_x64 for mc.run), and centre or rescale "
    "the parameters and data."
)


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
    draws: PyTree,
    flags: Flags,
    valid: np.ndarray,
    diagnose: bool,
    derived: bool,
    superchains: int = 0,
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
        yield from mixing_problems(draws, flags, superchains)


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


def _chains(which: np.ndarray) -> str:
    indices = np.flatnonzero(which)
    listed = ", ".join(map(str, indices[:6])) + (
        f" and {len(indices) - 6} more" * (len(indices) > 6)
    )
    return f"Chain{'s' * (len(indices) > 1)} {listed}"
