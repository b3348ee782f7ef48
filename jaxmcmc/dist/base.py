"""What the distributions have in common."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree, as_array, default_float, default_int
from jaxmcmc.core.promotion import usual_promotion
from jaxmcmc.core.random import SAMPLING, Shape, Stream, seed_of
from jaxmcmc.core.struct import Struct, is_valid
from jaxmcmc.tracing.sharding import shardwise


class Distribution(Struct):
    """A family whose draws are a function of noise that does not depend on its parameters."""

    discrete: ClassVar[bool] = False
    event_axes: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "log_prob" in vars(cls):  # its parameters broadcast, even in a strict user's density
            cls.log_prob = usual_promotion()(cls.log_prob)  # type: ignore[method-assign]

    def __post_init__(self) -> None:
        for name, parameter in vars(self).items():
            if parameter is not None and not isinstance(parameter, float | jax.core.Tracer):
                vars(self)[name] = as_array(parameter, float)
        super().__post_init__()
        try:
            _ = self.shape
        except ValueError:
            shapes = " and ".join(str(np.shape(x)) for x in jax.tree.leaves(self))
            raise ValueError(f"{type(self).__name__}: shapes {shapes} do not broadcast.") from None

    @property
    def shape(self) -> Shape:
        """The shape of one draw, unless a larger one is asked for."""
        return np.broadcast_shapes(*map(np.shape, jax.tree.leaves(self)))

    def fills(self, shape: Shape) -> bool:
        """Whether the parameters broadcast to a value of this shape."""
        own, events = self.shape[::-1], self.event_axes
        batch_fits = all(n in (1, m) for n, m in zip(own, shape[::-1]))
        return len(own) <= len(shape) and batch_fits and own[:events] == shape[::-1][:events]

    def template(self, shape: Shape) -> PyTree:
        return jax.ShapeDtypeStruct(shape, default_int() if self.discrete else default_float())

    def for_reuse(self) -> Distribution:
        """The same distribution, with any work that every draw would repeat done now."""
        return self

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        """The randomness of one draw. It may read the parameters' shapes, not their values."""
        raise NotImplementedError

    def draw(self, noise: PyTree) -> jax.Array:
        raise NotImplementedError

    def log_prob(self, x: Any) -> jax.Array:
        """The normalised log density or mass of each element (each vector, if multivariate)."""
        raise NotImplementedError

    def sample(self, key: jax.Array, shape: Shape | None = None) -> jax.Array:
        """One value of `shape`. Traced parameters that are invalid give NaN, or -1 if discrete."""
        shape = self.shape if shape is None else tuple(shape)
        if not self.fills(shape):
            raise ValueError(f"Parameters of shape {self.shape} do not broadcast to {shape}.")
        return _sample(self, seed_of(key), shape)


def _draw_once(distribution: Distribution, seed: PyTree, shape: Shape) -> jax.Array:
    value = distribution.draw(distribution.noise(Stream(seed, SAMPLING, default_float()), shape))
    return jnp.where(is_valid(distribution), value, -1 if distribution.discrete else jnp.nan)


_sample = jax.jit(shardwise(_draw_once), static_argnums=2)


def is_positive(parameter: Any) -> Any:
    return (parameter > 0) & (parameter < np.inf)


def is_finite(parameter: Any) -> Any:
    return abs(parameter) < np.inf


def exactly_one(family: str, **alternatives: Any) -> None:
    if sum(value is not None for value in alternatives.values()) != 1:
        raise TypeError(f"{family} takes exactly one of {' and '.join(alternatives)}.")
