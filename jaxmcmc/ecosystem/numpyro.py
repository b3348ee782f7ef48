"""A NumPyro model as a log density, with its constraints and starts."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc import constraints
from jaxmcmc.constraints import Constraint
from jaxmcmc.core.arrays import PyTree, default_float, default_int, is_float, is_traced
from jaxmcmc.core.inputs import precision
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.results.result import Result
from jaxmcmc.sampling.sample import sample

Sites = dict[str, Any]

_START_TRIALS = 100


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Model:
    """The posterior of `model(*args, **kwargs)`: `mc.from_numpyro(model, x, y=y).sample(key)`."""
    return Model(model, args, kwargs)


class Model:
    """`sample` runs it. `logdensity`, `init`, `constraints` and `keep` also suit `run` and `bind`.

    A position is a dict of the latent sites. It holds natural values, except for the `free` sites.
    """

    def __init__(self, model: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if not callable(model):
            raise TypeError(f"from_numpyro takes a model function; got {model!r}.")
        self._model, self._arguments = model, (args, kwargs)
        self.constraints: dict[str, Constraint] = {}
        self.free: set[str] = set()
        """Sites whose support is unusual, or depends on other sites. They are unconstrained."""
        self.dims: dict[str, list[str | None]] = {}
        """The plate along each axis of each site, for `to_arviz`."""
        with precision(None):
            jax.eval_shape(self._survey, jax.ShapeDtypeStruct((2,), np.uint32))
        if not self.constraints and not self.free:
            raise ValueError("The model has no latent sites: every sample statement is observed.")

    def sample(
        self, key: jax.Array, kernel: Kernel | None = None, *, init: Any = None, **options: Any
    ) -> Result:
        """`mc.sample`, with its options. The draws are the latent and deterministic sites.

        `init` may be a dict of natural values for some of the sites, or an earlier `result.state`.
        """
        if init is None or isinstance(init, Mapping):
            init = functools.partial(self.init, values=init)
        if own := options.pop("keep", None):
            options["keep"] = lambda position: own(self.keep(position))
        elif self.free or self.dims.keys() - self.constraints.keys():
            options["keep"] = self.keep
        return sample(key, self.logdensity, init, kernel, constraints=self.constraints, **options)

    def logdensity(self, position: Sites) -> jax.Array:
        from numpyro.handlers import trace
        from numpyro.infer.util import potential_energy

        with trace() as sites:
            lp = -potential_energy(*self._given(position))
        # The bounds of a discrete site may depend on other sites.
        for name, site in sites.items():
            if name in self.constraints and site["fn"].support.is_discrete:
                lp = jnp.where(jnp.all(site["fn"].support(site["value"])), lp, -jnp.inf)
        return lp

    def keep(self, position: Sites) -> Sites:
        """The natural values of the latent and deterministic sites."""
        from numpyro.infer.util import constrain_fn

        natural = {name: x for name, x in position.items() if name not in self.free}
        return constrain_fn(*self._given(position), return_deterministic=True) | natural

    def init(self, key: jax.Array, values: Mapping[str, Any] | None = None) -> Sites:
        """A random position with a finite density, and `values` at the sites that it names."""
        from numpyro.distributions import biject_to

        if unknown := (values or {}).keys() - self.constraints.keys() - self.free:
            raise ValueError(f"init names {min(unknown)!r}, which is not a latent site.")

        def position_of(name: str, site: dict[str, Any]) -> jax.Array:
            value, support = site["value"], site["fn"].support
            value = biject_to(support).inv(value) if name in self.free else value
            return jnp.asarray(value, default_int() if support.is_discrete else default_float())

        def draw(trial: Any) -> Sites:
            sites = self._trace(jax.random.fold_in(key, trial), values or {})
            return {name: position_of(name, site) for name, site in _latent(sites).items()}

        def try_again(state: tuple[Any, Sites, Any]) -> tuple[Any, Sites, Any]:
            position = draw(state[0])
            return state[0] + 1, position, jnp.isfinite(self.logdensity(position))

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw, 0))
        return jax.lax.while_loop(
            lambda state: (state[0] < _START_TRIALS) & ~state[2], try_again, (0, blank, False)
        )[1]

    def _survey(self, key: jax.Array) -> None:
        sites = self._trace(key, {})
        for name, site in sites.items():
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise ValueError(f"The plate {name!r} is subsampled, which would bias the draws.")
            if site["type"] == "deterministic":
                self.dims[name] = []
        for name, site in _latent(sites).items():
            if (constraint := _translate(name, site["fn"].support)) is None:
                self.free.add(name)
            else:
                self.constraints[name] = constraint
            batch = jnp.ndim(site["value"]) - len(site["fn"].event_shape)
            plates = {batch + frame.dim: frame.name for frame in site["cond_indep_stack"]}
            self.dims[name] = [plates.get(axis) for axis in range(batch)]

    def _trace(self, key: jax.Array, values: Mapping[str, Any]) -> Sites:
        """Continuous sites start near the middle of their supports; discrete ones are drawn."""
        from numpyro.handlers import seed, substitute, trace
        from numpyro.infer import init_to_uniform

        def start(site: dict[str, Any]) -> Any:
            if site["name"] not in values:
                return init_to_uniform(site)
            dtype = default_int() if site["fn"].support.is_discrete else default_float()
            value = jnp.asarray(values[site["name"]], dtype)
            shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
            return jnp.broadcast_to(value, jnp.broadcast_shapes(shape, value.shape))

        args, kwargs = self._at_precision()
        model = substitute(seed(self._model, key), substitute_fn=start)
        return trace(model).get_trace(*args, **kwargs)

    def _given(self, position: Sites) -> tuple[Any, ...]:
        """The arguments of NumPyro's utilities, which transform the free sites themselves."""
        from numpyro.handlers import seed, substitute

        natural = {name: x for name, x in position.items() if name not in self.free}
        # The key serves a `param` that draws its fixed value.
        model = substitute(seed(self._model, 0), natural)
        return model, *self._at_precision(), {n: x for n, x in position.items() if n in self.free}

    def _at_precision(self) -> PyTree:
        """The model's arguments, as concrete as they came: it may use them for shapes."""

        def convert(x: Any) -> Any:
            if not isinstance(x, np.ndarray | jax.Array):
                return x
            wider = default_int() if x.dtype == np.int32 else x.dtype
            with jax.ensure_compile_time_eval():
                return x.astype(default_float() if is_float(x.dtype) else wider, copy=False)

        return jax.tree.map(convert, self._arguments)


def _latent(sites: Sites) -> Sites:
    return {n: s for n, s in sites.items() if s["type"] == "sample" and not s["is_observed"]}


def _translate(name: str, support: Any) -> Constraint | None:
    """Our constraint for a support, if there is one that holds whatever the other sites are."""
    from numpyro.distributions import constraints as theirs

    while isinstance(support, theirs.independent):
        support = support.base_constraint
    low, high = (getattr(support, end, None) for end in ("lower_bound", "upper_bound"))
    if isinstance(support, type(theirs.boolean)):
        return constraints.integer(0, 1)
    if isinstance(support, theirs.integer_interval | theirs.integer_greater_than):
        return constraints.integer(*(None if is_traced(end) else end for end in (low, high)))
    if support.is_discrete:
        raise ValueError(
            f"The latent site {name!r} has the discrete support {support}, whose elements cannot "
            "be moved one at a time. Write it with Categorical or Binomial sites."
        )
    if isinstance(support, type(theirs.positive) | type(theirs.nonnegative)):
        return constraints.positive
    if isinstance(support, theirs.interval | theirs.greater_than | theirs.less_than):
        return None if is_traced((low, high)) else constraints.interval(low, high)
    if isinstance(support, type(theirs.simplex)):
        return constraints.simplex
    return constraints.real if isinstance(support, type(theirs.real)) else None
