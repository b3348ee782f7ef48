"""Draws as the DataTree that ArviZ reads."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy import xarray

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.names import named_leaves
from jaxmcmc.version import VERSION

type Dims = Mapping[str, Sequence[str | None]]

_SAMPLE_DIMS = ["chain", "draw"]
_ATTRIBUTES = {
    "inference_library": "jaxmcmc",
    "inference_library_version": VERSION,
    "sample_dims": _SAMPLE_DIMS,
}


def to_arviz(
    draws: PyTree,
    stats: Mapping[str, Any] | None,
    warmup_draws: PyTree,
    dims: Dims | None,
    coords: Mapping[str, Any] | None,
) -> xarray.DataTree:
    """Every array has leading (chain, draw) axes. All but `draws` may be None."""
    try:
        from_groups = xarray.DataTree.from_dict
    except ImportError as error:
        raise ImportError("to_arviz() needs ArviZ: pip install arviz") from error

    dims, coords = dims or {}, coords or {}
    _check_names(draws, dims, coords)
    labels = {_legal(name): np.asarray(values) for name, values in coords.items()}
    groups = {"posterior": _dataset(draws, dims, labels)}
    if stats:
        groups["sample_stats"] = _dataset(_with_divergences(dict(stats)), {}, labels)
    if warmup_draws is not None:
        labels.pop("draw", None)
        groups["warmup_posterior"] = _dataset(warmup_draws, dims, labels)
    return from_groups(groups)


def _check_names(draws: PyTree, dims: Dims, coords: Mapping[str, Any]) -> None:
    leaves = dict(named_leaves(draws))
    if unknown := [name for name in dims if name not in leaves]:
        raise ValueError(f"dims names {unknown[0]!r}, but the draws are {list(leaves)[:12]}.")
    used = {axis for name, x in leaves.items() for axis in _axes(name, x, dims)}
    if unknown := [name for name in coords if _legal(name) not in used]:
        raise ValueError(
            f"coords labels {unknown[0]!r}, but no axis has that name. Give it in dims."
        )


def _dataset(tree: PyTree, dims: Dims, labels: Mapping[str, np.ndarray]) -> xarray.Dataset:
    leaves = [(name, np.asarray(x), _axes(name, x, dims)) for name, x in named_leaves(tree)]
    sizes = {axis: size for _, x, axes in leaves for axis, size in zip(axes, x.shape)}
    variables: dict[str, Any] = {}
    for name, x, axes in leaves:
        label = _legal(name)
        while label in sizes or label in variables:
            label += "_"
        variables[label] = (axes, x, {} if label == name else {"long_name": name})
    ticks = {axis: labels.get(axis, np.arange(size)) for axis, size in sizes.items()}
    return xarray.Dataset(variables, ticks, _ATTRIBUTES)


def _axes(name: str, x: Any, dims: Dims) -> list[str]:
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
    """ArviZ looks for one `diverging`, and a saved Gibbs run may have only its blocks'."""
    blocks = [x for name, x in stats.items() if name.endswith(".diverging")]
    return {"diverging": functools.reduce(np.logical_or, blocks)} | stats if blocks else stats
