"""A PyMC model as a log density, with its constraints and starts."""

import difflib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
lazy import pymc
lazy from pymc.distributions import transforms
lazy from pymc.initial_point import make_initial_point_expression
lazy from pymc.logprob.basic import transformed_conditional_logp
lazy from pymc.logprob.transforms import IntervalTransform
lazy from pymc.logprob.utils import replace_rvs_by_values
lazy from pytensor.graph import ancestors
lazy from pytensor.tensor.random.op import RandomVariable

from jaxmcmc import constraints
from jaxmcmc.constraints import Constraint
from jaxmcmc.core.arrays import is_float
from jaxmcmc.core.inputs import require_memory
from jaxmcmc.core.random import seed_of
from jaxmcmc.ecosystem.graphs import Variables, data_of, frozen, in_jax, in_numpy
from jaxmcmc.ecosystem.posterior import PRIOR_DRAWS, Posterior, Values
from jaxmcmc.results.result import Result


def from_pymc(model: Any) -> PyMCPosterior:
    """The posterior of a `pymc.Model`, with its present data: `mc.from_pymc(model).sample(key)`."""
    if "pymc" not in sys.modules or not isinstance(model, pymc.Model):
        raise TypeError(f"from_pymc takes a pymc.Model; got {model!r}.")
    return PyMCPosterior(model)


class PyMCPosterior(Posterior):
    def __init__(self, model: Any) -> None:
        self._model, self._free = model, _by_name(model.free_RVs)
        self._data = data_of([*model.named_vars.values(), *model.rvs_to_values.values()])

        def dims(variables: list[Any]) -> dict[str, list[str | None]]:
            return {x.name: list(model.named_vars_to_dims.get(x.name, ())) for x in variables}

        super().__init__(
            {name: self._constraint(rv) for name, rv in self._free.items()},
            dims(model.free_RVs + model.deterministics),
            dims(model.observed_RVs),
            {name: labels for name, labels in model.coords.items() if labels is not None},
        )
        self._transforms = {
            rv: model.rvs_to_transforms[rv] if rv.name in self.free else None
            for rv in model.basic_RVs
        }
        self._terms = self._function(self._transforms, model.basic_RVs, model.potentials)

    def logdensity(self, position: Values) -> jax.Array:
        return sum(map(jax.numpy.sum, self._terms(position).values()))  # type: ignore[return-value]

    def keep(self, position: Values) -> Values:
        return self._natural(position)

    def init(self, key: jax.Array, values: Values | None = None) -> Values:
        """PyMC's initial point, with `values` at their variables. Warm-up scatters the chains."""
        given = {self._free[name]: np.asarray(x) for name, x in self._checked(values).items()}
        return self._initial_point(given) if given else self._usual_start

    def _started(self, run: Callable[[Any], Result], values: Values, dtype: Any) -> Result:
        return run(self.init(None, values))  # type: ignore[arg-type]

    @functools.cached_property
    def _usual_start(self) -> Values:
        return self._initial_point({})

    def _initial_point(self, given: dict[Any, Any]) -> Values:
        starts = make_initial_point_expression(
            free_rvs=self._model.free_RVs,
            rvs_to_transforms=self._transforms,
            initval_strategies=self._model.rvs_to_initial_values | given,
            return_transformed=True,
        )
        return self._evaluated(dict(zip(self._free, starts)))

    @functools.cached_property
    def _natural(self) -> Callable[[Values], Values]:
        return self._function(
            self._transforms, [], self._model.free_RVs + self._model.deterministics
        )

    @functools.cached_property
    def _pointwise(self) -> Callable[[Values], Values]:
        return self._function(dict.fromkeys(self._transforms), self._model.observed_RVs, [])

    def _log_likelihood(self, draw: Values) -> Values:
        return self._pointwise(draw)

    def _function(
        self, transforms: dict[Any, Any], scored: list[Any], plain: list[Any]
    ) -> Callable[[Values], Values]:
        """From a position under these transforms, to the log densities or values of variables."""
        values = dict(self._model.rvs_to_values)
        values |= {rv: rv.type(rv.name) for rv in self._model.free_RVs if not transforms[rv]}
        maps = {"rvs_to_values": values, "rvs_to_transforms": transforms}
        outputs = transformed_conditional_logp(scored, **maps) if scored else []
        outputs += replace_rvs_by_values(plain, **maps) if plain else []
        named = dict(zip(_by_name(scored + plain), outputs))
        inputs = {name: values[rv] for name, rv in self._free.items()}
        return in_jax(inputs, frozen(named, self._data))

    def _constraint(self, rv: Any) -> Constraint | None:
        """Ours for the variable's support, if one holds whatever the other variables are."""
        if not is_float(np.dtype(rv.dtype)):
            return constraints.integer(*map(self._known, _integer_bounds(rv)))
        match transform := self._model.rvs_to_transforms[rv]:
            case None:
                return constraints.real
            case transforms.LogTransform():
                return constraints.positive
            case transforms.LogOddsTransform():
                return constraints.interval(0, 1)
            case transforms.SimplexTransform():
                return constraints.simplex
            case IntervalTransform():
                ends = list(map(self._known, transform.get_a_and_b(rv.owner.inputs)[:2]))
                if all(x is not None and np.isinf(x).any() == np.isinf(x).all() for x in ends):
                    return constraints.interval(*ends)
        return None

    def _known(self, bound: Any) -> Any:
        """Its value; None if it depends on a random variable."""
        if not hasattr(bound, "owner"):
            return bound
        if not set(self._free.values()).isdisjoint(ancestors([bound])):
            return None
        return self._evaluated({"": bound})[""]

    def _evaluated(self, outputs: Variables) -> dict[str, np.ndarray]:
        return dict(zip(outputs, in_numpy([], list(frozen(outputs, self._data).values()), 0)()))

    def _observed(self) -> Values:
        return self._evaluated(
            {x.name: self._model.rvs_to_values[x] for x in self._model.observed_RVs}
        )

    def _prior(self, key: jax.Array, dtype: np.dtype) -> dict[str, Any]:
        every = _by_name(self._model.basic_RVs + self._model.deterministics)
        return _simulated(key, frozen(every, self._data), {}, (1, PRIOR_DRAWS), dtype)

    def _predict(self, key: jax.Array, latents: Result, /, *args: Any, **new: Any) -> Values:
        if args:
            raise TypeError(
                "New data for a PyMC model goes by name: predict(key, result, x=values)."
            )
        inputs = {rv: rv.type() for rv in self._model.free_RVs}
        observed, data = _by_name(self._model.observed_RVs), self._data | self._new_data(new)
        if any(x.shape != self._data.get(each, x).shape for each, x in data.items()):
            self._require_same_shapes(data)
            observed = self._sized_by_parameters(observed)
        draws = {inputs[rv]: latents.draws[name] for name, rv in self._free.items()}
        graphs = frozen(observed, data, inputs)
        return _simulated(key, graphs, draws, latents._leading, latents._dtype)

    def _new_data(self, new: Values) -> dict[Any, np.ndarray]:
        """By shared variable, with the lengths that it gives its dims."""
        model, data = self._model, {}
        known = {x.name: x for x in model.data_vars}
        for name, values in new.items():
            if name not in known:
                close = difflib.get_close_matches(name, known, n=8, cutoff=0)
                raise ValueError(f"The model has no pm.Data named {name!r}. It has {close}.")
            x, like = np.asarray(values), known[name].type
            if x.ndim != like.ndim or not np.array_equal(x.astype(like.dtype), x) | is_float(
                like.dtype
            ):
                raise ValueError(f"{name!r} must be {like.dtype} with {like.ndim} axes, as it was.")
            data[known[name]] = x.astype(like.dtype)
            for axis, size in zip(model.named_vars_to_dims.get(name, ()), x.shape):
                if (length := model.dim_lengths.get(axis)) in self._data:
                    data[length] = np.asarray(size, length.dtype)
        return data

    def _require_same_shapes(self, data: dict[Any, np.ndarray]) -> None:
        shapes = {name: rv.shape for name, rv in self._free.items()}
        old, new = (_shapes(frozen(shapes, each)) for each in (self._data, data))
        if changed := [name for name in old if old[name] != new[name]]:
            raise ValueError(
                f"{changed[0]!r} was fitted with shape {old[changed[0]]}, and the new data give it "
                f"{new[changed[0]]}. For new groups, use pm.sample_posterior_predictive."
            )

    def _sized_by_parameters(self, observed: Variables) -> dict[str, Any]:
        """A variable whose parameters have the shape of its observations now follows them."""
        plain = {n: rv for n, rv in observed.items() if isinstance(rv.owner.op, RandomVariable)}
        implied = {name: _without_size(rv) for name, rv in plain.items()}
        shapes = _shapes(frozen({name: rv.shape for name, rv in implied.items()}, self._data))
        seen = self._observed()
        return {**observed, **{n: rv for n, rv in implied.items() if shapes[n] == seen[n].shape}}


def _by_name(variables: list[Any]) -> dict[str, Any]:
    return {each.name: each for each in variables}


def _without_size(rv: Any) -> Any:
    op, node = rv.owner.op, rv.owner
    return op.make_node(op.rng_param(node), None, *op.dist_params(node)).outputs[rv.index]


def _shapes(graphs: Variables) -> dict[str, tuple[int, ...]]:
    folded = (pymc.pytensorf.constant_fold([x])[0] for x in graphs.values())
    return {name: tuple(x.tolist()) for name, x in zip(graphs, folded)}


def _integer_bounds(rv: Any) -> tuple[Any, Any]:
    """For the families whose values can be summed out. Elsewhere the density sets them."""
    op = rv.owner.op
    parameters: Any = op.dist_params(rv.owner) if isinstance(op, RandomVariable) else ()
    if isinstance(op, pymc.Multinomial | pymc.DirichletMultinomial):
        raise ValueError(
            f"The elements of {rv.name!r} cannot be moved one at a time. Use Categorical."
        )
    match op:
        case pymc.Bernoulli():
            return 0, 1
        case pymc.Categorical():
            return 0, parameters[0].shape[-1] - 1
        case pymc.DiscreteUniform():
            return tuple(parameters)
        case pymc.Binomial():
            return 0, parameters[0]
    return None, None


def _simulated(
    key: jax.Array, graphs: Variables, draws: dict[Any, Any], leading: tuple[int, ...], dtype: Any
) -> dict[str, Any]:
    """By PyMC's own samplers, of which JAX lacks many. `draws` has the graphs' inputs as keys."""
    if not graphs:
        return {}
    draw = in_numpy(list(draws), list(graphs.values()), list(map(int, seed_of(key))))
    arrays, tables = list(map(np.asarray, draws.values())), list[np.ndarray]()
    for index in np.ndindex(leading):
        row = draw(*(x[index] for x in arrays))
        if not tables:
            needed = math.prod(leading) * sum(x.nbytes for x in row)
            require_memory(needed, "Predict for fewer draws or less data at a time.")
            tables = [
                np.empty(leading + x.shape, dtype if is_float(x.dtype) else x.dtype) for x in row
            ]
        for table, x in zip(tables, row):
            table[index] = x
    return dict(zip(graphs, tables))
