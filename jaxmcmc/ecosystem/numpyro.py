"""A NumPyro model as a log density, with its constraints and starts."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.inputs import precision
from jaxmcmc.ecosystem.posterior import PRIOR_DRAWS, Posterior, Values
from jaxmcmc.ecosystem.sites import Position, Sites, entry, is_random, log_prob
from jaxmcmc.ecosystem.starts import first_trial, search, why_no_start
from jaxmcmc.engine.begin import UnsoundStart
from jaxmcmc.results.apply import apply
from jaxmcmc.results.result import Result


def from_numpyro(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> NumPyroPosterior:
    """The posterior of `model(*args, **kwargs)`: `mc.from_numpyro(model, x, y=y).sample(key)`."""
    if not callable(model):
        raise TypeError(f"from_numpyro takes a model function; got {model!r}.")
    return NumPyroPosterior(Sites(model, args, kwargs))


class NumPyroPosterior(Posterior):
    def __init__(self, sites: Sites) -> None:
        constraints = {name: each.constraint for name, each in sites.latent.items()}
        super().__init__(constraints, sites.dims, sites.observed, {})
        self._sites = sites

    def logdensity(self, position: Values) -> jax.Array:
        return self._sites.logdensity(position)

    def keep(self, position: Values) -> Values:
        trace = self._sites.at(position)
        return {name: trace[name]["value"] for name in self.dims}

    def init(self, key: jax.Array, values: Values | None = None) -> Position:
        """A random position with a finite density and gradient, and `values` at their sites."""
        return search(self._sites, self._checked(values), key)

    def _started(self, run: Callable[[Any], Result], values: Values, dtype: Any) -> Result:
        # The first trial nearly always serves, and the search is slow to compile.
        with contextlib.suppress(UnsoundStart):
            return run(partial(first_trial, self._sites, values))
        try:
            return run(partial(search, self._sites, values))
        except UnsoundStart as error:
            with precision(dtype):
                if cause := why_no_start(self._sites, values):
                    raise ValueError(f"Cannot start: {cause}") from error
            raise

    def _observed(self) -> Values:
        def observed(key: jax.Array) -> Values:
            trace = self._sites.at(first_trial(self._sites, {}, key))
            return {name: trace[name]["value"] for name in self._sites.observed}

        return jax.jit(observed)(jax.random.key(0))

    def _log_likelihood(self, draw: Values) -> Values:
        trace = self._sites.run(lambda site: (entry(draw, site), ()))
        return {name: log_prob(trace[name]) for name in self._sites.observed}

    def _prior(self, key: jax.Array, dtype: np.dtype) -> dict[str, Any]:
        def simulate(key: jax.Array, nothing: Values) -> Values:
            trace = self._sites.simulate(key, nothing)
            return {name: trace[name]["value"] for name in self.dims | self._sites.observed}

        return dict(apply(simulate, {}, (1, PRIOR_DRAWS), dtype, key, name="the model"))

    def _predict(self, key: jax.Array, latents: Result, /, *args: Any, **kwargs: Any) -> Values:
        def simulate(key: jax.Array, draw: Values) -> Values:
            trace = self._sites.simulate(key, draw, (args, kwargs) if args or kwargs else None)
            return {
                name: x["value"] for name, x in trace.items() if is_random(x) and name not in draw
            }

        return apply(
            simulate, latents.draws, latents._leading, latents._dtype, key, name="the model"
        )
