"""A distribution over correlation matrices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from jax.scipy.special import gammaln, xlogy

from jaxmcmc.core.arrays import PyTree, as_array
from jaxmcmc.core.inputs import count
from jaxmcmc.core.random import Shape, Stream
from jaxmcmc.core.struct import Requirements, Struct, static
from jaxmcmc.dist.base import Distribution, is_positive
from jaxmcmc.dist.variates import gamma_noise, log_gamma


class LKJCholesky(Distribution):
    """The Cholesky factor of a correlation matrix R, with density det(R)^(concentration - 1).

    Its density is over the entries below the diagonal, as `correlation_cholesky` needs. Row i is a
    point of the i-dimensional ball with density (1 - r^2)^(a - 1), where a = concentration +
    (size - 1 - i) / 2 (Lewandowski, Kurowicka and Joe 2009).
    """

    size: int = static()
    concentration: Any

    event_axes = 2

    def __post_init__(self) -> None:
        vars(self).update(size=count(self.size, "size"))
        vars(self).update(concentration=as_array(self.concentration, float))
        Struct.__post_init__(self)

    def requirements(self) -> Requirements:
        yield is_positive(self.concentration), "concentration must be positive"

    @property
    def shape(self) -> Shape:
        return (*np.shape(self.concentration), self.size, self.size)

    @property
    def _row_concentrations(self) -> jax.Array:
        return jnp.asarray(self.concentration)[..., None] + jnp.arange(self.size)[::-1] / 2

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        return stream.normal(shape), gamma_noise(stream, shape[:-1])

    def draw(self, noise: PyTree) -> jax.Array:
        normals, log_squares = noise[0], math.log(2) + log_gamma(noise[1], self._row_concentrations)
        diagonal = jnp.exp(jnp.maximum(log_squares, math.log(np.finfo(normals.dtype).tiny) / 2) / 2)
        rows = jnp.tril(normals, -1) + diagonal[..., None] * jnp.eye(self.size, dtype=normals.dtype)
        return rows / jnp.linalg.norm(rows, axis=-1, keepdims=True)

    def log_prob(self, x: Any) -> jax.Array:
        if (x := jnp.asarray(x)).shape[-2:] != self.shape[-2:]:
            raise ValueError(f"LKJCholesky of size {self.size} was given the shape {x.shape}.")
        a, half = self._row_concentrations, jnp.arange(self.size) / 2
        diagonal = jnp.diagonal(x, axis1=-2, axis2=-1)
        terms = (
            xlogy(2 * a - 2, diagonal) + gammaln(a + half) - gammaln(a) - half * math.log(math.pi)
        )
        unit = abs(jnp.sum(x**2, axis=-1) - 1) < 1e-4
        inside = (unit & (diagonal > 0) & (jnp.triu(x, 1) == 0).all(axis=-1)).all(axis=-1)
        return jnp.where(inside, terms.sum(axis=-1), -jnp.inf)
