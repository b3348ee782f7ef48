"""Running a NumPyro model with its latent sites set from outside."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from numpyro import distributions, handlers

from jaxmcmc.core.arrays import default_float, default_int, is_float, is_traced
from jaxmcmc.ecosystem import supports

type Site = dict[str, Any]


def trace(
    model: Callable[..., Any],
    arguments: tuple[Any, Any],
    choose: Callable[[Site], tuple[jax.Array, Any]],
    key: Any = 0,
) -> dict[str, Site]:
    """The sites of one run. `choose(site)` gives each latent site's value, and a note about it.

    The note comes back in `site["args"]`: NumPyro carries that out of `scan` and `cond`, and no
    handler scales or masks it, as it would a `factor`.
    """

    def substitute(site: Site) -> jax.Array | None:
        if not is_latent(site):
            return None
        value, site["args"] = choose(site)
        # NumPyro's test that a simplex sums to 1 fails on rounding alone.
        if supports.event_axes(site["fn"].support):
            site["fn"] = _without_validation(site["fn"])
        return value

    args, kwargs = _at_precision(arguments)
    seeded = handlers.seed(handlers.substitute(model, substitute_fn=substitute), key)
    return handlers.trace(seeded).get_trace(*args, **kwargs)


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def shape_of(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def dtype_of(site: Site) -> np.dtype:
    return default_int() if site["fn"].support.is_discrete else default_float()


def entry(arrays: Mapping[str, Any], site: Site) -> jax.Array:
    """The site's array, or inside a `scan` this step's row of it."""
    step, array = site["infer"].get("_scan_current_index"), jnp.asarray(arrays[site["name"]])
    return array if step is None else array[step]


def log_prob(site: Site) -> jax.Array:
    """A sample site's terms of the log joint density."""
    fn, value = site["fn"], site["value"]
    terms = fn.log_prob(value) if site["scale"] is None else site["scale"] * fn.log_prob(value)
    if is_latent(site) and site["name"].endswith("_unobserved"):
        # `obs_mask` leaves the unused elements flat. Their prior is proper, and integrates out.
        terms = jnp.where(terms == 0, _unmasked(fn).log_prob(value), terms)
    if is_latent(site) and fn.support.is_discrete:  # its bounds may depend on other sites
        terms = jnp.where(fn.support(value), terms, -jnp.inf)
    return terms


def faults(site: Site) -> tuple[jax.Array, jax.Array]:
    """Which of a sample site's terms are not finite since a NaN is observed, and which at all."""
    impossible = ~jnp.isfinite(log_prob(site))
    nan = jnp.isnan(site["value"]).any(axis=tuple(range(-site["fn"].event_dim, 0)))
    return impossible & nan & site["is_observed"], impossible


def refuse_subsampling(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model, watched for a subsampled plate, also in the bodies of `scan` and `cond`."""

    def watch(site: Site) -> bool:
        name = None
        if site["type"] == "control_flow":
            bodies = (0,) if callable(site["args"][0]) else (1, 2)
            args = enumerate(site["args"])
            site["args"] = tuple(refuse_subsampling(x) if i in bodies else x for i, x in args)
        elif site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            name = site["name"]
        elif site["type"] == "sample" and site["cond_indep_stack"]:
            # A plate under `block` shows only as a scale that no `scale` handler accounts for.
            scales = site["scale"], site.get("plate_to_scale", {}).get(None)
            if not is_traced(scales) and np.any(np.not_equal(*scales)):
                name = site["cond_indep_stack"][0].name
        if name is not None:
            raise ValueError(f"The plate {name!r} is subsampled, which would bias the draws.")
        return False

    return handlers.block(model, hide_fn=watch)


def _unmasked(fn: Any) -> Any:
    while isinstance(fn, distributions.ExpandedDistribution | distributions.MaskedDistribution):
        fn = fn.base_dist
    return fn


def _without_validation(fn: Any) -> Any:
    fn = copy.copy(fn)
    fn._validate_args = False
    if fn is not _unmasked(fn) or isinstance(fn, distributions.Independent):
        fn.base_dist = _without_validation(fn.base_dist)
    return fn


def _at_precision(node: Any) -> Any:
    """`node` with its arrays in the run's precision, and otherwise as the user gave it.

    `jax.tree.map` would sort dicts, and the model may use concrete arrays for shapes.
    """
    if isinstance(node, np.ndarray | np.generic | jax.Array):
        narrow = jnp.issubdtype(node.dtype, jnp.integer) and node.dtype.itemsize < 4
        dtype = default_int() if narrow or node.dtype == np.int32 else node.dtype
        dtype = default_float() if is_float(node.dtype) else dtype
        with jax.ensure_compile_time_eval():
            return node if dtype == node.dtype else node.astype(dtype)
    children, rebuild = _open(node)
    converted = list(map(_at_precision, children))
    return node if all(map(operator.is_, converted, children)) else rebuild(converted)


def _open(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a container holds, and a function that makes one like it from other contents."""

    def refill(children: list[Any]) -> Any:
        clone = copy.copy(node)
        contents = clone if isinstance(node, dict) else vars(clone)
        for name, child in zip(list(contents), children):
            contents[name] = child
        return clone

    if isinstance(node, dict):
        return list(node.values()), refill
    if type(node) in (frozendict, MappingProxyType):
        return list(node.values()), lambda children: type(node)(dict(zip(node, children)))
    if jax.tree_util.all_leaves([node]) or isinstance(node, Mapping):
        is_record = isinstance(node, SimpleNamespace) or dataclasses.is_dataclass(type(node))
        return list(getattr(node, "__dict__", {}).values()) if is_record else [], refill
    children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    return children, functools.partial(jax.tree.unflatten, structure)
