"""Running a NumPyro model with its latent sites set from outside."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy import numpyro
lazy from numpyro import distributions, handlers

from jaxmcmc.constraints import Constraint
from jaxmcmc.core.arrays import default_float, default_int, is_traced
from jaxmcmc.core.inputs import precision
from jaxmcmc.ecosystem import supports
from jaxmcmc.ecosystem.arguments import at_precision

type Site = dict[str, Any]
type Position = Mapping[str, Any]

_STEP = "_scan_current_index"


class Latent(NamedTuple):
    shape: tuple[int, ...]
    constraint: Constraint | None
    """None for a free site, which a position holds unconstrained."""
    free_shape: tuple[int, ...] | None
    """None for a discrete site."""
    is_matrix: bool


class Sites:
    """The sites of `model(*args, **kwargs)`."""

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._model, self._arguments = _refuse_subsampling(model), (args, kwargs)
        self.latent: dict[str, Latent] = {}
        self.dims: dict[str, list[str | None]] = {}
        """The plate along each axis of the latent and deterministic sites."""
        self.observed: dict[str, list[str | None]] = {}
        """The same for the observed ones."""
        with precision(None):
            jax.eval_shape(self._survey, 0)

    def run(self, choose: Callable[[Site], tuple[jax.Array, Any]], key: Any = 0) -> dict[str, Site]:
        """The model's trace. `choose(site)` gives each latent site's value, and a note about it.

        The note comes back in `site["args"]`: NumPyro carries that out of `scan` and `cond`, and
        no handler scales or masks it, as it would a `factor`.
        """

        def substitute(site: Site) -> jax.Array | None:
            if not _is_latent(site):
                return None
            value, site["args"] = choose(site)
            # NumPyro's test that a simplex sums to 1 can fail on rounding alone.
            if supports.event_axes(site["fn"].support):
                site["fn"] = _without_validation(site["fn"])
            return value

        return self._trace(substitute, key, self._arguments)

    def simulate(self, key: jax.Array, draw: Position, arguments: Any = None) -> dict[str, Site]:
        """A trace in which all that `draw` does not hold is drawn, the observed sites too."""

        def substitute(site: Site) -> jax.Array | None:
            if not is_random(site):
                return None
            name, given, step = site["name"], site["value"], site["infer"].get(_STEP)
            if name in draw:
                if (shape := shape_of(site)) != (value := entry(draw, site)).shape:
                    raise ValueError(
                        f"The latent site {name!r} was fitted with shape {value.shape}, and the "
                        f"new arguments give it {shape}. Give new groups a site of their own."
                    )
                if supports.event_axes(site["fn"].support):
                    site["fn"] = _without_validation(site["fn"])
                # A scan that runs on past the fitted steps makes a forecast.
                return value if step is None else _later(step >= len(draw[name]), site, value)
            if site["is_observed"] and not site["kwargs"]["sample_shape"]:  # it may have no plate
                batch = jnp.shape(given)[: jnp.ndim(given) - site["fn"].event_dim]
                site["fn"] = site["fn"].expand(np.broadcast_shapes(batch, site["fn"].batch_shape))
            value = drawn(site)
            return value if given is None else value.astype(jnp.result_type(given, value))

        return self._trace(substitute, key, arguments or self._arguments)

    def _trace(
        self, substitute: Callable[[Site], Any], key: Any, arguments: Any
    ) -> dict[str, Site]:
        args, kwargs = at_precision(arguments)
        seeded = handlers.seed(handlers.substitute(self._model, substitute_fn=substitute), key)
        return handlers.trace(seeded).get_trace(*args, **kwargs)

    def at(self, position: Position) -> dict[str, Site]:
        return self.run(lambda site: self.natural(site, entry(position, site)))

    def logdensity(self, position: Position) -> jax.Array:
        samples = [site for site in self.at(position).values() if site["type"] == "sample"]
        terms = [*map(log_prob, samples), *(each for site in samples for each in site["args"])]
        return jnp.asarray(sum(map(jnp.sum, terms)))

    def natural(self, site: Site, x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        """A site's value, from its entry in a position; and the log Jacobian, if it is free."""
        if self.latent[site["name"]].constraint:
            return x, ()
        if x.shape != supports.free_shape(site["fn"].support, shape_of(site)):
            raise ValueError(
                f"The site {site['name']!r} cannot be transformed: it is in a cond inside a scan, "
                "or the position gives it the wrong shape."
            )
        value, log_jacobian = supports.constrain(site["fn"].support, x)
        return value, (log_jacobian,)

    def _survey(self, zero: jax.Array) -> None:
        """Every latent value is traced, so a bound that depends on one is traced too."""
        trace = self.run(lambda site: (jnp.full(shape_of(site), zero, dtype_of(site)), ()))
        frames = [each for site in trace.values() for each in site.get("cond_indep_stack", ())]
        for name, site in trace.items():
            if site["type"] == "deterministic":
                self.dims[name] = _likely_plates(site, frames)
            elif is_random(site):
                (self.observed if site["is_observed"] else self.dims)[name] = _plates(site)
            if not _is_latent(site):
                continue
            support, shape = site["fn"].support, jnp.shape(site["value"])
            self.latent[name] = Latent(
                shape,
                supports.translate(name, support),
                None if support.is_discrete else supports.free_shape(support, shape),
                is_matrix=supports.event_axes(support) == 2,
            )


def shape_of(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def dtype_of(site: Site) -> np.dtype:
    return default_int() if site["fn"].support.is_discrete else default_float()


def entry(arrays: Mapping[str, Any], site: Site) -> jax.Array:
    """The site's array, or inside a `scan` this step's row of it."""
    step, array = site["infer"].get(_STEP), jnp.asarray(arrays[site["name"]])
    return array if step is None else array[step]


def log_prob(site: Site) -> jax.Array:
    """A sample site's terms of the log joint density."""
    fn, value = site["fn"], site["value"]
    terms = fn.log_prob(value) if site["scale"] is None else site["scale"] * fn.log_prob(value)
    if _is_latent(site) and site["name"].endswith("_unobserved"):
        # `obs_mask` leaves the unused elements flat. Their prior is proper, and integrates out.
        terms = jnp.where(terms == 0, _unmasked(fn).log_prob(value), terms)
    if _is_latent(site) and fn.support.is_discrete:  # its bounds may depend on other sites
        terms = jnp.where(fn.support(value), terms, -jnp.inf)
    return terms


def is_random(site: Site) -> bool:
    """Whether it is a sample site, and no `factor`."""
    return site["type"] == "sample" and not isinstance(_unmasked(site["fn"]), distributions.Unit)


def drawn(site: Site) -> jax.Array:
    return jnp.asarray(site["fn"].sample(numpyro.prng_key(), site["kwargs"]["sample_shape"]))


def _later(is_later: jax.Array, site: Site, fitted: jax.Array) -> jax.Array:
    return jnp.where(is_later, drawn(site).astype(fitted.dtype), fitted)


def _plates(site: Site) -> list[str | None]:
    """Along each batch axis; and then the names that ArviZ's convention gives the event's."""
    batch = jnp.ndim(site["value"]) - site["fn"].event_dim
    plates = {batch + frame.dim: frame.name for frame in site["cond_indep_stack"]}
    return [*map(plates.get, range(batch)), *site["infer"].get("event_dims", ())]


def _likely_plates(site: Site, frames: list[Any]) -> list[str | None]:
    """For a deterministic site: the plate of each axis's size, if that leaves only one."""
    shape, own = np.shape(site["value"]), site.get("cond_indep_stack", ())
    found: list[str | None] = []
    for axis, size in enumerate(shape):
        around = [frame for frame in own if frame.size == size]
        placed = [frame for frame in around if frame.dim == axis - len(shape)]
        names = {x.name for x in placed or around or frames if x.size == size} - set(found)
        found.append(names.pop() if len(names) == 1 else None)
    return found


def _is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _refuse_subsampling(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model, watched for a subsampled plate, also in the bodies of `scan` and `cond`."""

    def watch(site: Site) -> bool:
        name = None
        if site["type"] == "control_flow":
            bodies = (0,) if callable(site["args"][0]) else (1, 2)
            args = enumerate(site["args"])
            site["args"] = tuple(_refuse_subsampling(x) if i in bodies else x for i, x in args)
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

    return handlers.block(model, hide_fn=watch)  # which sees every message, and here hides none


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
