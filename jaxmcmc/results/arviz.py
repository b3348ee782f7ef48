"""A result as ArviZ's own container: a DataTree in ArviZ 1, and InferenceData before that."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxmcmc.core.arrays import PyTree, take
from jaxmcmc.core.names import named_leaves
from jaxmcmc.results.result import require_one_run
from jaxmcmc.version import VERSION

_SAMPLE_DIMS = ["chain", "draw"]


def to_arviz(
    result: Any, dims: Mapping[str, Sequence[str | None]], coords: Mapping[str, Any]
) -> Any:
    try:
        import arviz
        import xarray
    except ImportError as error:
        raise ImportError("to_arviz() needs ArviZ: pip install arviz") from error

    require_one_run(result)
    draws = result.draws if result.has_chains else take(result.draws, None)  # as one chain
    names = [name for name, _ in named_leaves(draws)]
    if unknown := [name for name in dims if name not in names]:
        raise ValueError(f"dims names {unknown[0]!r}, but the draws are {names[:12]}.")
    used = {
        *_SAMPLE_DIMS,
        *(axis for name, x in named_leaves(draws) for axis in _axes(name, x, dims)),
    }
    if unknown := [name for name in coords if _legal(name) not in used]:
        raise ValueError(
            f"coords labels {unknown[0]!r}, but no axis has that name. Give it in dims."
        )
    labels = {_legal(name): np.asarray(values) for name, values in coords.items()}

    def dataset(tree: PyTree, dims: Mapping[str, Sequence[str | None]]) -> Any:
        leaves = [(name, np.asarray(x), _axes(name, x, dims)) for name, x in named_leaves(tree)]
        sizes = {axis: size for _, x, axes in leaves for axis, size in zip(axes, x.shape)}
        variables: dict[str, Any] = {}
        for name, x, axes in leaves:
            label = _legal(name)
            while label in sizes or label in variables:
                label += "_"
            variables[label] = (axes, x, {} if label == name else {"long_name": name})
        ticks = {axis: labels.get(axis, np.arange(size)) for axis, size in sizes.items()}
        return xarray.Dataset(variables, ticks, attributes)

    attributes = {"inference_library": "jaxmcmc", "inference_library_version": VERSION}
    groups = {"posterior": dataset(draws, dims)}
    if result.has_chains and result.stats:
        groups["sample_stats"] = dataset(_with_divergences(result.stats), {})
    if result.has_chains and result.warmup_draws is not None:
        labels.pop("draw", None)
        groups["warmup_posterior"] = dataset(result.warmup_draws, dims)
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(save_warmup=True, **groups)
    for group in groups.values():
        group.attrs["sample_dims"] = _SAMPLE_DIMS
    return xarray.DataTree.from_dict(groups)


def _axes(name: str, x: Any, dims: Mapping[str, Sequence[str | None]]) -> list[str]:
    given, own = dims.get(name, ()), np.ndim(x) - 2
    given = [given] if isinstance(given, str) else list(given)
    if len(given) > own:
        raise ValueError(f"dims gives {name!r} the axes {given}, but one draw of it has {own}.")
    given += [None] * (own - len(given))
    return _SAMPLE_DIMS + [_legal(axis or f"{name}_dim_{i}") for i, axis in enumerate(given)]


def _legal(name: str) -> str:
    """xarray and netCDF read a slash as a path, so a division slash stands in for it."""
    return name.replace("/", "\N{DIVISION SLASH}") or "_"


def _with_divergences(stats: dict[str, Any]) -> dict[str, Any]:
    """ArviZ looks for one `diverging`, where a Gibbs sweep has one for each block."""
    blocks = [x for name, x in stats.items() if name.endswith(".diverging")]
    return {"diverging": functools.reduce(np.logical_or, blocks)} | stats if blocks else stats
