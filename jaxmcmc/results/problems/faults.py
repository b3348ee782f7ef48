"""Problems that a run's flags show."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree, is_float, take
from jaxmcmc.core.names import named_leaves
from jaxmcmc.core.state import State
from jaxmcmc.results.problems.base import FAR, Flags, Problem, name_chains
from jaxmcmc.results.problems.constants import constant_problems
from jaxmcmc.results.problems.funnels import funnel_advice
from jaxmcmc.results.problems.mixing import MORE_DRAWS, mixing_problems
from jaxmcmc.results.problems.modes import mode_problems
from jaxmcmc.results.problems.outliers import outlier_problems

_FAULTS = {
    "nan": "had a NaN log density, and were rejected. That is right only if NaN means zero "
    "probability: declare the parameters' constraints, or return -inf outside the support.",
    "infinite": "had a log density of +inf, and were rejected, so the draws leave that region "
    "out. Look for an overflow or a pole in the density.",
    "invalid": "gave an invalid draw, and the old value was kept, so the draws are wrong. Look "
    "for a NaN, a parameter out of range, or a draw outside the declared constraint.",
    "diverging": "ended in a divergence, so the draws may miss a narrow region.",
    "max_depth": "reached max_depth before turning back, so the chains move slowly.",
}
_CURES = {
    "diverging": "Reparameterise so that the curvature varies less, as a non-centred form does. "
    "If they are few, raise target_acceptance.",
    "max_depth": "Raise max_depth, or reparameterise.",
    "frozen": "Use smaller steps, a tuned kernel or another start.",
}
_SYMPTOMS = ("diverging", "max_depth", "frozen", "rhat", "ess", "constant")
"""What a NaN gradient can cause."""
_MEND_GRADIENT = "Mend the gradient first."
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
    draws: PyTree, stats: dict[str, Any], state: State, flags: Flags, diagnose: bool, derived: bool
) -> Iterator[Problem]:
    """The problems of one run, causes before symptoms."""
    if not np.all(state.valid):
        yield Problem(
            "start",
            f"{name_chains(~state.valid)} started outside the constraints, or where the log "
            "density or its gradient is not finite. Start elsewhere; look for NaNs in the data.",
        )
    if not flags.valid_settings:
        yield Problem("setting", "A setting of the kernel or of a constraint is out of range.")
    if wrong := wrong_conditionals(flags.conditional_errors):
        yield Problem("conditional", wrong)

    if diagnose and "mode" in stats and (modes := flags.reporter.modes(take(state.tuning, 0))):
        yield from mode_problems(draws, stats["mode"], *modes)
    if flags.missed_mode:
        yield Problem(
            "modes",
            "The density has another mode, which the draws miss, since mc.run cannot add jumps. "
            "Use mc.sample or mc.Tempering(), or mc.Auto(search=False) to stay in one mode.",
        )

    nan_gradients = _total(flags, "nan_gradient")
    mixing: list[Problem] = []
    evidence = None if derived else draws, stats.get("lp"), flags.reporter.scales()
    find_funnel = functools.cache(lambda: funnel_advice(*evidence))
    if diagnose:
        superchains = flags.reporter.superchains(take(state.tuning, 0))
        cause = _MEND_GRADIENT if nan_gradients else None
        cause = cause or ("Remove the divergences first." if _diverges_often(flags) else None)
        mixing += outlier_problems(draws, flags.valley)
        mixing += constant_problems(draws, state.position, flags)
        mixing += mixing_problems(draws, superchains, cause or _advice(flags), bool(cause))
        if not cause and any(MORE_DRAWS in problem for problem in mixing) and find_funnel():
            mixing = [Problem(x.kind, x.replace(MORE_DRAWS, find_funnel() or "")) for x in mixing]
    flat = any(problem.kind == "rhat" for problem in mixing) and _is_flat(flags, stats.get("lp"))
    if improper := _improper(state.position, flags, flat):
        yield Problem("improper", f"The density looks improper: {improper}")
        # More draws or other steps are no cure for that.
        mixing = [problem for problem in mixing if problem.kind not in ("outliers", "rhat", "ess")]
    else:
        yield from precision_problems(None if derived else draws, flags.rounding)

    cures = dict.fromkeys(_CURES, _MEND_GRADIENT) if nan_gradients else _CURES
    if not nan_gradients and _total(flags, "diverging") and (funnel := find_funnel()):
        cures = cures | {"diverging": funnel}
    symptoms = [*_faults(flags, cures), *mixing]
    if nan_gradients and any(problem.kind in _SYMPTOMS for problem in symptoms):
        yield Problem(
            "nan_gradient",
            f"{nan_gradients:,} steps ended where the log density is finite but its gradient is "
            "NaN or infinite, and a gradient kernel cannot move from there. Look for a log, root "
            "or division at 0, such as a probability z * p at z = 0, even in the unused branch of "
            "a jnp.where. Give it a safe argument: jnp.where(ok, f(jnp.where(ok, x, 0.5)), other).",
        )
    yield from symptoms


def _improper(position: PyTree, flags: Flags, flat: bool) -> str | None:
    """The evidence, and the cure."""
    leaves = named_leaves(position)
    if np.any(flags.escaped):
        far = ", ".join([repr(name) for name, x in leaves if np.any(np.abs(x) > FAR)][:6])
        return (
            f"{name_chains(flags.escaped).lower()} ran off toward infinity in {far}, and it does "
            "not fall there. Give every parameter a proper prior, and check that the function "
            "returns a log density, with the right sign."
        )
    if flags.edge is not None and np.any(sunk := flags.edge >= 0):
        names = ", ".join(repr(leaves[index][0]) for index in np.unique(flags.edge[sunk])[:6])
        return (
            f"{name_chains(sunk).lower()} ran to the edge of the constraint on {names}, where it "
            "grows too fast to have a finite integral, as 1/x does at 0. Give it a proper prior: "
            "for a scale, a half-normal, say."
        )
    if flat:
        return (
            "it is the same at every draw, and no proposal was refused. Give every parameter a "
            "proper prior. If it has bounds that no chain reached, declare them as constraints, or "
            "take larger steps."
        )
    return None


def _is_flat(flags: Flags, lp: np.ndarray | None) -> bool:
    rates = list(flags.acceptance.values())
    return bool(rates and np.min(rates) == 1 and lp is not None and lp.min() == lp.max())


def _total(flags: Flags, kind: str) -> int:
    return sum(int(np.sum(tally.get(kind, 0), dtype=np.int64)) for tally in flags.tally.values())


def _diverges_often(flags: Flags) -> bool:
    """In a chain's 1% of steps, divergences are a likelier cause of poor mixing than its length."""
    worst = [np.max(tally.get("diverging", 0)) for tally in flags.tally.values()]
    return bool(max(worst, default=0) > flags.steps / 100)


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


def step_problems(
    counts: dict[str, Any], steps: int, where: str = "", cures: dict[str, str] = _CURES
) -> Iterator[Problem]:
    """From how often each kind of fault occurred, in each chain of so many `steps`."""
    for kind, each in counts.items():
        # A NaN gradient biases nothing, so it is named only as the cause of another problem.
        if kind not in ("accepted", "nan_gradient") and (total := np.sum(each, dtype=np.int64)):
            what = f"{_FAULTS.get(kind, f'reported {kind!r}.')} {cures.get(kind, '')}".strip()
            yield Problem(kind, f"{total:,} of {np.size(each) * steps:,} steps{where} {what}")


def _faults(flags: Flags, cures: dict[str, str]) -> Iterator[Problem]:
    for block, tally in flags.tally.items():
        where = f" in block {block!r}" if block else ""
        yield from step_problems(tally, flags.steps, where, cures)
        accepted = tally["accepted"]
        if accepted is None or (flags.settled or {}).get(block):
            continue
        # Among many short chains, some refuse every proposal by chance.
        chance = accepted.size * (1 - min(np.mean(accepted) / flags.steps, 0.1)) ** flags.steps
        frozen = accepted < 0.5
        if np.any(frozen) and (
            chance < 0.01 or (np.all(frozen) and accepted.size * flags.steps >= 40)
        ):
            yield Problem(
                "frozen",
                f"{name_chains(frozen)} never moved{where}: the draws are frozen, since no "
                f"proposal was accepted. {cures['frozen']}",
            )
