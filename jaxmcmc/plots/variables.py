"""Pick the scalars of a result that a figure shows."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmcmc.core.names import named_leaves
from jaxmcmc.diagnostics.arrays import chain_array, constant
from jaxmcmc.diagnostics.elements import Elements, Names
from jaxmcmc.plots.canvas import EVENTS
from jaxmcmc.results.base import BaseResult


class Variable(NamedTuple):
    name: str
    draws: np.ndarray  # (chain, draw); a result without chains counts as one chain


class Selection(NamedTuple):
    variables: list[Variable]
    note: str  # says so if some were left out
    events: list[tuple[np.ndarray, dict[str, Any]]]  # masks of draws to mark, and their styles


def select(
    result: BaseResult, names: Names, max_variables: int, *, warmup: bool = False
) -> Selection:
    """The scalars that `names` picks. With `warmup`, its draws come before the kept ones."""
    if not isinstance(result, BaseResult):
        raise TypeError(f"plots take the result of a sampler, not {type(result).__name__}")
    if max_variables < 1:
        raise ValueError(f"max_variables must be at least 1, not {max_variables}")
    draws, stats, earlier = result._one_run("A plot")._as_chains()
    if warmup and earlier is None:
        raise ValueError("this result has no warm-up draws; pass keep_warmup=True to sample")
    leaves = [(name, chain_array(x, f"the draws of {name!r}")) for name, x in named_leaves(draws)]
    elements = Elements([(name, x.shape[2:]) for name, x in leaves], result.axes.labels)

    if names is None:
        total = len(elements)
        # The first scalars of every leaf, so that a large leaf cannot crowd out a small one.
        fixed = np.hstack([[], *(np.ravel(constant(x)) for _, x in leaves)])
        numbers = sorted(np.lexsort([elements.offsets(), fixed])[:max_variables])
    else:
        numbers = list(elements.select(names))
        total = len(numbers)
    if not total:
        raise ValueError("there are no variables to plot")

    def variable(number: int) -> Variable:
        leaf, index = elements.locate(number)
        x = leaves[leaf][1][:, :, *index]
        x = np.full_like(x, x[0, 0]) if constant(x) else x  # rounding is not worth a picture
        x = np.hstack([jax.tree.leaves(earlier)[leaf][:, :, *index], x]) if warmup else x
        return Variable(elements.name(number), x.astype(float if x.dtype.kind in "fV" else int))

    note = f"{max_variables} of {total:,} variables; choose with names= or max_variables="
    return Selection(
        [variable(number) for number in numbers[:max_variables]],
        note if total > max_variables else "",
        [(mask, style) for name, style in EVENTS.items() if np.any(mask := _where(stats, name))],
    )


def _where(stats: dict[str, Any], event: str) -> Any:
    """The draws at which an event occurred, in any Gibbs block."""
    return np.any([x for name, x in stats.items() if name.rpartition(".")[2] == event], axis=0)


def remark(draws: np.ndarray) -> str:
    """What a reader must know about these draws that the picture cannot show."""
    finite = draws[np.isfinite(draws)]
    if not finite.size:
        return "no finite draws"
    if finite.size < draws.size:
        return f"{draws.size - finite.size:,} not finite"
    return "constant" if finite.min() == finite.max() else ""
