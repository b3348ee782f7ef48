"""Pick the scalars of a result that a figure shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmcmc.core.names import named_leaves
from jaxmcmc.diagnostics.arrays import Array, chain_array
from jaxmcmc.diagnostics.elements import Elements

Names = str | Sequence[str] | None


class Variable(NamedTuple):
    name: str
    draws: np.ndarray  # (chain, draw); a result without chains counts as one chain


class Selection(NamedTuple):
    variables: list[Variable]
    note: str  # says so if some were left out


def select(result: Any, names: Names, max_variables: int, *, warmup: bool = False) -> Selection:
    """The scalars that `names` picks, from the kept draws or those of the warm-up."""
    if not hasattr(result, "has_chains"):
        raise TypeError(f"plots take the result of a sampler, not {type(result).__name__}")
    if max_variables < 1:
        raise ValueError(f"max_variables must be at least 1, not {max_variables}")
    tree = getattr(result, "warmup_draws", None) if warmup else result.draws
    if warmup and tree is None:
        raise ValueError("this result has no warm-up draws; pass keep_warmup=True to sample")
    leaves: list[tuple[str, Array]] = [
        (name, np.asarray(leaf) if result.has_chains else np.asarray(leaf)[None])
        for name, leaf in named_leaves(tree)
    ]
    if not warmup:  # a warm-up may be empty
        leaves = [(name, chain_array(x, f"the draws of {name!r}")) for name, x in leaves]
    elements = Elements([(name, x.shape[2:]) for name, x in leaves])

    if names is None:
        total = len(elements)
        # The first scalars of every leaf, so that a large leaf cannot crowd out a small one.
        numbers = sorted(np.argsort(elements.offsets(), kind="stable")[:max_variables])
    else:
        listed = [names] if isinstance(names, str) else names
        numbers = list(dict.fromkeys(n for name in listed for n in elements.find(name).flat))
        total = len(numbers)
    if not total:
        raise ValueError("there are no variables to plot")

    def variable(number: int) -> Variable:
        leaf, index = elements.locate(number)
        x = leaves[leaf][1][:, :, *index]
        return Variable(elements.name(number), x.astype(float if x.dtype.kind in "fV" else int))

    note = f"{max_variables} of {total:,} variables; choose with names= or max_variables="
    return Selection(
        [variable(number) for number in numbers[:max_variables]],
        note if total > max_variables else "",
    )


def divergences(result: Any) -> np.ndarray | None:
    """Which draws ended a divergent transition, if any did."""
    flags = (getattr(result, "stats", None) or {}).get("diverging")
    return np.asarray(flags, bool) if flags is not None and np.any(flags) else None


def remark(draws: np.ndarray) -> str:
    """What a reader must know about these draws that the picture cannot show."""
    finite = draws[np.isfinite(draws)]
    if not finite.size:
        return "no finite draws"
    if finite.size < draws.size:
        return f"{draws.size - finite.size:,} not finite"
    return "constant" if finite.min() == finite.max() else ""
