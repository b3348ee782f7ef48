"""Distributions over real numbers. Draws that would underflow become the smallest normal number."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from jax.scipy.special import gammaln, xlog1py, xlogy

from jaxmcmc.core.arrays import PyTree, is_traced, matmul, namespace
from jaxmcmc.core.linalg import cholesky, solve_triangular
from jaxmcmc.core.random import Shape, Stream
from jaxmcmc.core.struct import Requirements
from jaxmcmc.dist.base import Distribution, exactly_one, is_finite, is_positive
from jaxmcmc.dist.variates import gamma, gamma_noise, log_gamma

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


def _representable(x: jax.Array) -> jax.Array:
    """Keep a positive number and its reciprocal away from zero and infinity."""
    tiny = jnp.finfo(x.dtype).tiny
    return jnp.clip(x, tiny, 1 / tiny)


def _within(inside: Any, log_prob: jax.Array) -> jax.Array:
    return jnp.where(inside, log_prob, -jnp.inf)


class Normal(Distribution):
    loc: Any = 0.0
    scale: Any = 1.0

    def requirements(self) -> Requirements:
        yield is_finite(self.loc), "loc must be finite"
        yield is_positive(self.scale), "scale must be positive"

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        return stream.normal(shape)

    def unwhiten(self, white: jax.Array) -> jax.Array:
        return self.scale * white

    def whiten(self, x: Any) -> jax.Array:
        return (x - self.loc) / self.scale

    def draw(self, noise: PyTree) -> jax.Array:
        return self.loc + self.unwhiten(noise)

    def log_prob(self, x: Any) -> jax.Array:
        return -jnp.square(self.whiten(x)) / 2 - jnp.log(self.scale) - _LOG_ROOT_TWO_PI


class FactoredNormal(Normal):
    """A multivariate normal whose `scale` is a triangular root of its covariance.

    It takes only matrix products, which unlike solves let a loop fuse.
    """

    inverse: Any = None
    event_axes = 1

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(np.shape(self.loc), self.scale.shape[:-1])

    def requirements(self) -> Requirements:
        yield is_finite(self.loc), "loc must be finite"

    def unwhiten(self, white: jax.Array) -> jax.Array:
        return _times(self.scale, white)

    def whiten(self, x: Any) -> jax.Array:
        return _times(self.inverse, jnp.asarray(x - self.loc))

    def log_prob(self, x: Any) -> jax.Array:
        return _normal_log_prob(self.whiten(x), _log_diagonal(self.scale))


class MultivariateNormal(Distribution):
    """Given by its covariance matrix or by the inverse of that, its precision."""

    loc: Any
    covariance: Any = None
    precision: Any = None
    event_axes = 1

    def __post_init__(self) -> None:
        exactly_one("MultivariateNormal", covariance=self.covariance, precision=self.precision)
        super().__post_init__()

    @property
    def _matrix(self) -> Any:
        return self.precision if self.covariance is None else self.covariance

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(np.shape(self.loc), self._matrix.shape[:-1])

    def requirements(self) -> Requirements:
        matrix = self._matrix
        square = np.ndim(matrix) >= 2 and matrix.shape[-1] == matrix.shape[-2]
        yield square, "the covariance or precision must be a square matrix"
        yield np.shape(self.loc)[-1:] in ((), (1,), matrix.shape[-1:]), "loc must match the matrix"
        yield is_finite(self.loc), "loc must be finite"
        if not is_traced(matrix):  # under a trace, the failed factorisation gives NaN draws
            sd = np.sqrt(np.abs(np.diagonal(matrix, axis1=-2, axis2=-1)))
            yield is_positive(sd), "the matrix must be positive definite"
            scaled = matrix / sd[..., None] / sd[..., None, :]
            yield (
                np.abs(scaled - np.swapaxes(scaled, -1, -2)) < 1e-4,
                "the matrix must be symmetric",
            )
            yield np.linalg.eigvalsh(scaled) > 0, "the matrix must be positive definite"

    def factored(self) -> FactoredNormal:
        xp = namespace(self._matrix)
        upper = xp.linalg.cholesky((self._matrix + self._matrix.mT) / 2).mT
        inverted = xp.linalg.inv(upper)  # an upper triangle needs no pivoting, so it stays one
        if self.covariance is None:
            return FactoredNormal(self.loc, inverted, upper)
        return FactoredNormal(self.loc, upper.mT, inverted.mT)

    def for_reuse(self) -> Distribution:
        return self if is_traced(self._matrix) else self.factored()

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        return stream.normal(shape)

    def draw(self, noise: PyTree) -> jax.Array:
        root = cholesky(self._matrix)
        if self.covariance is None:
            return self.loc + solve_triangular(root.mT, noise, lower=False)
        return self.loc + _times(root, noise)

    def log_prob(self, x: Any) -> jax.Array:
        if not is_traced(self._matrix):
            return self.factored().log_prob(x)
        root, centred = cholesky(self._matrix), jnp.asarray(x - self.loc)
        if self.covariance is None:
            return _normal_log_prob(_times(root.mT, centred), -_log_diagonal(root))
        return _normal_log_prob(solve_triangular(root, centred, lower=True), _log_diagonal(root))


def _normal_log_prob(white: jax.Array, log_scales: jax.Array) -> jax.Array:
    return jnp.sum(-white * white / 2 - log_scales - _LOG_ROOT_TWO_PI, axis=-1)


def _log_diagonal(matrix: Any) -> jax.Array:
    return jnp.log(matrix.diagonal(axis1=-2, axis2=-1))


def _times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    return matmul(matrix, vector[..., None])[..., 0]


class StudentT(Distribution):
    df: Any
    loc: Any = 0.0
    scale: Any = 1.0

    def requirements(self) -> Requirements:
        yield is_positive(self.df), "df must be positive"
        yield is_finite(self.loc), "loc must be finite"
        yield is_positive(self.scale), "scale must be positive"

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        return stream.normal(shape), gamma_noise(stream, shape)

    def draw(self, noise: PyTree) -> jax.Array:
        base, log_shrink = gamma(noise[1], self.df / 2)
        spread = _representable(jnp.sqrt(self.df / 2 / base) * jnp.exp(-log_shrink / 2))
        return self.loc + self.scale * noise[0] * spread

    def log_prob(self, x: Any) -> jax.Array:
        df, z = self.df, (x - self.loc) / self.scale
        # For a large df the two log gammas cancel, so their difference comes from its series.
        series = (-1 / 4 + (1 / 24 - 1 / (20 * df * df)) / (df * df)) / df
        direct = gammaln((df + 1) / 2) - gammaln(df / 2) - jnp.log(df / 2) / 2
        constant = jnp.where(df > 60, series, direct) - _LOG_ROOT_TWO_PI
        return constant - jnp.log(self.scale) - (df + 1) / 2 * jnp.log1p(z * z / df)


class Uniform(Distribution):
    low: Any = 0.0
    high: Any = 1.0

    def requirements(self) -> Requirements:
        yield is_positive(self.high - self.low), "low and high must be finite, with low < high"

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        return stream.uniform(shape)

    def draw(self, noise: PyTree) -> jax.Array:
        low, high = jnp.asarray(self.low, noise.dtype), jnp.asarray(self.high, noise.dtype)
        # Rounding must not reach an end, which an interval constraint would refuse.
        inner = jnp.nextafter(low, high), jnp.nextafter(high, low)
        return jnp.clip(low + (high - low) * noise, *inner)

    def log_prob(self, x: Any) -> jax.Array:
        return _within((x >= self.low) & (x <= self.high), -jnp.log(self.high - self.low))


class _GammaFamily(Distribution):
    concentration: Any

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        return gamma_noise(stream, shape)


class Gamma(_GammaFamily):
    """Mean shape / rate."""

    rate: Any

    def __init__(self, shape: Any, rate: Any = 1.0) -> None:
        vars(self).update(concentration=shape, rate=rate)
        self.__post_init__()

    def requirements(self) -> Requirements:
        yield is_positive(self.concentration), "shape must be positive"
        yield is_positive(self.rate), "rate must be positive"

    def draw(self, noise: PyTree) -> jax.Array:
        base, log_shrink = gamma(noise, self.concentration)
        half = jnp.exp(log_shrink / 2)  # in two halves, so that a tiny rate can undo an underflow
        return _representable(base * half / self.rate * half)

    def log_prob(self, x: Any) -> jax.Array:
        a, rate = self.concentration, self.rate
        return _within(x >= 0, a * jnp.log(rate) + xlogy(a - 1, x) - rate * x - gammaln(a))


class InverseGamma(_GammaFamily):
    """The law of scale / Gamma(shape, 1)."""

    scale: Any

    def __init__(self, shape: Any, scale: Any = 1.0) -> None:
        vars(self).update(concentration=shape, scale=scale)
        self.__post_init__()

    def requirements(self) -> Requirements:
        yield is_positive(self.concentration), "shape must be positive"
        yield is_positive(self.scale), "scale must be positive"

    def draw(self, noise: PyTree) -> jax.Array:
        base, log_shrink = gamma(noise, self.concentration)
        half = jnp.exp(-log_shrink / 2)
        return _representable(self.scale * (half / base) * half)

    def log_prob(self, x: Any) -> jax.Array:
        a, scale = self.concentration, self.scale
        return _within(x > 0, a * jnp.log(scale) - (a + 1) * jnp.log(x) - scale / x - gammaln(a))


class Dirichlet(_GammaFamily):
    event_axes = 1

    def requirements(self) -> Requirements:
        yield np.ndim(self.concentration) > 0, "concentration must be a vector"
        yield is_positive(self.concentration), "concentration must be positive"

    def draw(self, noise: PyTree) -> jax.Array:
        return _representable(jax.nn.softmax(log_gamma(noise, self.concentration)))

    def log_prob(self, x: Any) -> jax.Array:
        a, x = self.concentration, jnp.asarray(x)
        inside = jnp.all(x >= 0, axis=-1) & (jnp.abs(jnp.sum(x, axis=-1) - 1) < 1e-4)
        terms = jnp.sum(xlogy(a - 1, x) - gammaln(a), axis=-1)
        return _within(inside, terms + gammaln(jnp.sum(a, axis=-1)))


class Beta(Distribution):
    a: Any
    b: Any

    def requirements(self) -> Requirements:
        yield is_positive(self.a) & is_positive(self.b), "a and b must be positive"

    def noise(self, stream: Stream, shape: Shape) -> PyTree:
        return gamma_noise(stream, shape), gamma_noise(stream, shape)

    def draw(self, noise: PyTree) -> jax.Array:
        x = jax.nn.sigmoid(log_gamma(noise[0], self.a) - log_gamma(noise[1], self.b))
        return jnp.minimum(_representable(x), 1 - jnp.finfo(x.dtype).epsneg)

    def log_prob(self, x: Any) -> jax.Array:
        a, b = self.a, self.b
        constant = gammaln(a + b) - gammaln(a) - gammaln(b)
        return _within((x >= 0) & (x <= 1), xlogy(a - 1, x) + xlog1py(b - 1, -x) + constant)
