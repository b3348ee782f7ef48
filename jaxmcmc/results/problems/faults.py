"""Problems that a run's flags show."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float
from jaxmcmc.core.names import named_leaves
from jaxmcmc.results.problems.base import FAR, Flags, Problem
from jaxmcmc.results.problems.mixing import MORE_DRAWS, mixing_problems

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
    lp: np.ndarray | None = None,
) -> Iterator[Problem]:
    """The problems of one run, causes before symptoms. `lp` is each draw's log density."""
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
    mixing = list(mixing_problems(draws, superchains, _advice(flags))) if diagnose else []
    escaped = flags.improper is not None and np.any(flags.improper)
    flat = any(problem.kind == "rhat" for problem in mixing) and _is_flat(flags, lp)
    if escaped:
        yield Problem(
            "improper",
            f"The density looks improper: {_chains(flags.improper).lower()} ran off toward "
            f"infinity{_farthest(draws)}, and it does not fall there. Give every parameter a "
            "proper prior, and check that the function returns a log density, with the right sign.",
        )
    elif flat:
        yield Problem(
            "improper",
            "The density looks improper: it is the same at every draw, and no proposal was "
            "refused. Give every parameter a proper prior. If it has bounds that no chain reached, "
            "declare them as constraints, or take larger steps.",
        )
    else:
        yield from precision_problems(None if derived else draws, flags.rounding)
    yield from _faults(flags)
    # More draws or other steps are no cure for an improper density.
    yield from (p for p in mixing if not ((escaped or flat) and p.kind in ("rhat", "ess")))


def _farthest(draws: PyTree) -> str:
    """Which leaves ended far out."""
    names = [name for name, x in named_leaves(draws) if np.any(np.abs(x[:, -1:]) > FAR)]
    return f" in {', '.join(map(repr, names[:6]))}" if names else ""


def _is_flat(flags: Flags, lp: np.ndarray | None) -> bool:
    rates = list(flags.acceptance.values())
    return bool(rates and np.min(rates) == 1 and lp is not None and lp.min() == lp.max())


def _advice(flags: Flags) -> str:
    for block, reporter in flags.reporter.blocks.items():
        where, rates = f" in block {block!r}" if block else "", flags.acceptance.get(block)
        if rates is not None and (advice := reporter.advice(float(np.mean(rates)), where)):
            return advice
    return MORE_DRAWS


def precision_problems(draws: PyTree, rounding: Any) -> Iterator[Problem]:
    """From draws with (chain, draw) axes and the rounding in their density. Either may be None."""
    if rounding is not None and 0.1 < (noise := np.median(rounding)) < np.inf:
        yield Problem(
            "precision",
            f"The precision is too low: in {rounding.dtype}, rounding alone changes the log "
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


def step_problems(counts: dict[str, Any], steps: int, where: str = "") -> Iterator[Problem]:
    """From how often each kind of fault occurred, in each chain of so many `steps`."""
    for kind, each in counts.items():
        if kind != "accepted" and (total := int(np.sum(each, dtype=np.int64))):
            what = _FAULTS.get(kind, f"reported {kind!r}.")
            yield Problem(kind, f"{total:,} of {np.size(each) * steps:,} steps{where} {what}")


def _faults(flags: Flags) -> Iterator[Problem]:
    for block, tally in flags.tally.items():
        where = f" in block {block!r}" if block else ""
        yield from step_problems(tally, flags.steps, where)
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
