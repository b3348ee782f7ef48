"""A NumPyro model as a log density, with its constraints and starts."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax

from jaxmcmc.core.inputs import precision
from jaxmcmc.ecosystem.sites import Position, Sites
from jaxmcmc.ecosystem.starts import Values, first_trial, search, why_no_start
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.results.result import Result
from jaxmcmc.sampling.sample import sample


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Model:
    """The posterior of `model(*args, **kwargs)`: `mc.from_numpyro(model, x, y=y).sample(key)`."""
    if not callable(model):
        raise TypeError(f"from_numpyro takes a model function; got {model!r}.")
    return Model(Sites(model, args, kwargs))


class Model:
    """`sample` runs it. `logdensity`, `init`, `constraints` and `keep` also suit `run` and `bind`.

    A position is a dict of the latent sites. It holds natural values, except for the `free` sites.
    """

    def __init__(self, sites: Sites) -> None:
        if not sites.latent:
            raise ValueError("The model has no latent sites: every sample statement is observed.")
        self._sites = sites
        self.constraints = {name: x.constraint for name, x in sites.latent.items() if x.constraint}
        self.free = sites.latent.keys() - self.constraints.keys()
        """Sites whose support is unusual, or depends on other sites. They are unconstrained."""
        self.dims = dict(sites.dims)
        """The plate along each axis of each site, for `to_arviz`."""

    def sample(
        self, key: jax.Array, kernel: Kernel | None = None, *, init: Any = None, **options: Any
    ) -> Result:
        """`mc.sample`, with its options. The draws are the latent and deterministic sites.

        `init` may be a dict of natural values for some of the sites, or an earlier `result.state`.
        """
        if own := options.pop("keep", None):
            options["keep"] = lambda position: own(self.keep(position))
        elif self._sites.dims.keys() - self.constraints.keys():
            options["keep"] = self.keep

        def run(init: Any) -> Result:
            return sample(
                key, self.logdensity, init, kernel, constraints=self.constraints, **options
            )

        if not isinstance(init, Mapping | None):
            return run(init)
        values = self._checked(init)
        # The first trial nearly always serves, and the search is slow to compile.
        with contextlib.suppress(ValueError):
            return run(partial(first_trial, self._sites, values))
        try:
            return run(partial(search, self._sites, values))
        except ValueError as error:
            with precision(options.get("dtype")):
                if cause := why_no_start(self._sites, values):
                    raise ValueError(f"Cannot start: {cause}") from error
            raise

    def logdensity(self, position: Position) -> jax.Array:
        return self._sites.logdensity(position)

    def keep(self, position: Position) -> Position:
        """The natural values of the latent and deterministic sites."""
        trace = self._sites.at(position)
        return {name: trace[name]["value"] for name in self._sites.dims}

    def init(self, key: jax.Array, values: Values | None = None) -> Position:
        """A random position with a finite density and gradient, and `values` at their sites."""
        return search(self._sites, self._checked(values), key)

    def _checked(self, values: Values | None) -> Values:
        if unknown := (values or {}).keys() - self._sites.latent.keys():
            raise ValueError(f"init names {min(unknown)!r}, which is not a latent site.")
        return values or {}
