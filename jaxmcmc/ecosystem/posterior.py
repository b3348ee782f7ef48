"""What the adapters of modelling libraries have in common."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmcmc.constraints import Constraint
from jaxmcmc.core.arrays import repeat
from jaxmcmc.core.inputs import precision
from jaxmcmc.core.random import APPLYING, chain_seeds, key_of, seed_of
from jaxmcmc.kernels.base import Kernel
from jaxmcmc.results.arviz import to_arviz
from jaxmcmc.results.axes import Axes, Dims
from jaxmcmc.results.result import Result
from jaxmcmc.sampling.sample import sample

type Values = Mapping[str, Any]

PRIOR_DRAWS = 1000


class Posterior:
    """`sample` runs it. `logdensity`, `init`, `constraints` and `keep` also suit `run` and `bind`.

    A position is a dict of the latent variables. Its values are natural, except the `free` ones.
    """

    def __init__(
        self,
        constraints: Mapping[str, Constraint | None],
        dims: Dims,
        observed: Dims,
        coords: Values,
    ) -> None:
        """`dims` covers the latent and deterministic variables, and `observed` the rest."""
        if not constraints:
            raise ValueError("The model has no latent sites: every random variable is observed.")
        self.constraints = {name: each for name, each in constraints.items() if each}
        self.free = constraints.keys() - self.constraints.keys()
        """Those whose support is unusual, or depends on other variables. They are unconstrained."""
        self.dims = dict(dims)
        """The name of each axis of each variable in the draws."""
        self._latent, self._axes = list(constraints), Axes.of({**dims, **observed}, coords)

    def sample(
        self, key: jax.Array, kernel: Kernel | None = None, *, init: Any = None, **options: Any
    ) -> Result:
        """`mc.sample`, with its options. The draws are the latent and deterministic variables.

        `init` may be a dict of natural values for some of them, or an earlier `result.state`.
        """
        if own := options.pop("keep", None):
            options["keep"] = lambda position: own(self.keep(position))
        elif self.dims.keys() - self.constraints.keys():
            options["keep"] = self.keep
        run: Callable[[Any], Result] = partial(
            sample, key, self.logdensity, kernel=kernel, constraints=self.constraints, **options
        )
        if isinstance(init, Mapping | None):
            result = self._started(run, self._checked(init), options.get("dtype"))
        else:
            result = run(init)
        return result.replace(axes=self._axes)

    def to_arviz(
        self,
        key: jax.Array,
        result: Result | None = None,
        *,
        dims: Dims | None = None,
        coords: Values | None = None,
    ) -> Any:
        """All that ArviZ's checks and comparisons read. With no `result`, what precedes a fit."""
        first, second = key_of(chain_seeds(seed_of(key), APPLYING, 2))
        dtype = result._dtype if result else np.dtype(np.float64)
        latents = self._latents_of(result) if result else None
        with precision(dtype):
            groups: dict[str, Any] = {"observed_data": self._observed()}
        if drawn := _unless_impossible("prior", partial(self._prior, first, dtype)):
            groups["prior"] = {name: drawn.pop(name) for name in self.dims}
            groups["prior_predictive"] = drawn
        if latents is None:
            return to_arviz(groups, (), self._axes, dims, coords)
        assert result
        if result._batch_shape:  # every run shares the model, and so its prior
            groups |= {
                name: repeat(groups[name], *result._batch_shape)
                for name in groups.keys() - {"observed_data"}
            }
        predict = partial(self._predict, second, latents)
        groups["posterior_predictive"] = _unless_impossible("posterior predictive", predict)
        groups["log_likelihood"] = latents.apply(self._log_likelihood)
        return result.replace(axes=self._axes).to_arviz(dims=dims, coords=coords, **groups)

    def predict(self, key: jax.Array, result: Result, /, *args: Any, **kwargs: Any) -> Values:
        """A draw of the observed variables for each of `result`, given new arguments or data."""
        return self._predict(key, self._latents_of(result), *args, **kwargs)

    def logdensity(self, position: Values) -> jax.Array:
        raise NotImplementedError

    def keep(self, position: Values) -> Values:
        """The natural values of the latent and deterministic variables."""
        raise NotImplementedError

    def _started(self, run: Callable[[Any], Result], values: Values, dtype: Any) -> Result:
        """`run(init)`, from a start that has these values."""
        raise NotImplementedError

    def _observed(self) -> Values:
        raise NotImplementedError

    def _log_likelihood(self, draw: Values) -> Values:
        raise NotImplementedError

    def _prior(self, key: jax.Array, dtype: np.dtype) -> dict[str, Any]:
        """One chain of `PRIOR_DRAWS` draws of every variable."""
        raise NotImplementedError

    def _predict(self, key: jax.Array, latents: Result, /, *args: Any, **kwargs: Any) -> Values:
        raise NotImplementedError

    def _checked(self, values: Values | None) -> Values:
        if unknown := (values or {}).keys() - self._latent:
            raise ValueError(f"init names {min(unknown)!r}, which is not a latent site.")
        return values or {}

    def _latents_of(self, result: Result) -> Result:
        """With the natural values of the latent variables as its draws."""
        if not isinstance(result, Result):
            raise TypeError(
                f"Expected the result of posterior.sample; got {type(result).__name__}."
            )
        draws = result.draws if isinstance(result.draws, Mapping) else {}
        if missing := [name for name in self._latent if name not in draws]:
            raise ValueError(
                f"The result has no draws of {missing[0]!r}. It must be this model's, and any "
                "`keep` must keep every latent variable."
            )
        if self.free and not result.derived:  # from `run`, with no `keep`
            draws = result.apply(self.keep)
        return result.replace(draws={name: draws[name] for name in self._latent})


def _unless_impossible(what: str, draw: Callable[[], Any]) -> Any:
    try:
        return draw()
    except NotImplementedError:
        text = f"The {what} is left out: the model has a distribution that cannot be drawn from."
        warnings.warn(text, stacklevel=3)
        return None
