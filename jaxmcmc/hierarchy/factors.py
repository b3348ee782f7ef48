"""Normal laws in canonical form, as maps from a standard normal z.

With precision H and linear term g, the map is theta = H^-1 g + R z, where R R' = H^-1. H is the
prior's precision, known through its products with vectors, plus a site's. Arrays are shaped
(member, group): groups are independent, and the members of one are coupled.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
lazy from jax.scipy.linalg import solve_triangular

from jaxmcmc.core.arrays import matmul
from jaxmcmc.core.backend import policy
from jaxmcmc.core.struct import Struct

FEW = 6
"""Up to this many members, a factorisation is written out, and a site couples them all."""

_RATIOS = 1e-6, 30.0
"""How far a non-centred scale is followed from where its site was fitted. Below, the site has no
say anyway. Above, its errors would be magnified into a funnel of their own."""

type Product = Callable[[Any], jax.Array]


class Site(Struct):
    """The rest of the density, as a normal likelihood: linear' theta - theta' precision theta / 2.

    The precision is shaped (member, member, group), or like `linear` if it is diagonal.
    """

    linear: Any
    precision: Any
    basis: Any = None
    """If there is a `Basis`, the site is one for the coefficients in it."""
    scale: Any = None
    """For non-centred effects, theta is their `Line` in units of this, its slope at the fit."""

    @property
    def diagonal(self) -> jax.Array:
        return self.precision if self.precision.ndim == 2 else jnp.diagonal(self.precision).T

    def force(self, theta: jax.Array) -> jax.Array:
        pull = self.precision * theta
        return self.linear - (pull if pull.ndim == 2 else pull.sum(axis=1))


class Line(NamedTuple):
    """What the likelihood sees of a non-centred member x: intercept + slope * x."""

    slope: Any
    intercept: Any
    """None if it is 0, as it is wherever a site couples the members."""

    def ratio(self, scale: jax.Array) -> jax.Array:
        return jnp.clip(self.slope / scale, *_RATIOS)

    def without_intercept(self, site: Site) -> Site:
        """The site as one for ratio * x."""
        return site.replace(linear=site.linear - self._pull(site))

    def anchor(self, site: Site) -> Site:
        """A site for x, as one for the line itself."""
        site = site.replace(scale=self.slope)
        return site.replace(linear=site.linear + self._pull(site))

    def _pull(self, site: Site) -> Any:
        return 0 if self.intercept is None else site.precision * self.intercept / site.scale


class Basis(NamedTuple):
    vectors: Any
    """Columns of length 1."""
    dual: Any
    """The inverse of that matrix."""
    total: Any
    """The vectors' sum, from which one product gives the prior's precision along each."""


class Map(NamedTuple):
    forward: Product
    inverse: Product
    log_jacobian: jax.Array
    """Up to a constant."""
    sd: jax.Array
    """Roughly, the finest scale on which each member must be resolved."""

    def divided(self, ratio: jax.Array) -> Map:
        """The map to theta / ratio."""
        return Map(
            lambda z: self.forward(z) / ratio,
            lambda x: self.inverse(x * ratio),
            self.log_jacobian - jnp.log(ratio).sum(),
            self.sd / ratio,
        )


class _Row(NamedTuple):
    """Of H = L D L', and of L^-1 g. `lower` runs leftward from L's diagonal."""

    lower: list[Any]
    pivot: Any
    solved: Any


def banded(product: Product, linear: jax.Array, site: Site | None, width: int) -> Map:
    """For members that are coupled to those at most `width` away, in time linear in their count."""
    bands, zero = _bands(product, linear, width), jnp.zeros_like(linear[0])
    if site:
        linear = linear + site.linear
        if site.precision.ndim == 2:
            bands[0] += site.precision
        else:
            for offset in range(width + 1):
                band = jnp.diagonal(site.precision, -offset).T
                bands[offset] += jnp.pad(band, ((offset, 0), (0, 0)))

    def eliminate(above: list[_Row], entries: tuple[list[Any], Any]) -> tuple[list[_Row], _Row]:
        (band, solved), lower = entries, [zero] * width
        for j in reversed(range(width)):
            shared = zip(lower[j + 1 :], above[j + 1 :], above[j].lower)
            known = sum(own * row.pivot * other for own, row, other in shared)
            lower[j] = (band[j + 1] - known) / above[j].pivot
        pivot = band[0] - sum(each**2 * row.pivot for each, row in zip(lower, above))
        solved -= sum(each * row.solved for each, row in zip(lower, above))
        row = _Row(lower, _positive(pivot, band[0]), solved)
        return [row, *above][:width], row

    rows = _scan(eliminate, [_Row([zero] * width, zero + 1, zero)] * width, (bands, linear))
    sd = lax.rsqrt(rows.pivot)

    def substitute(owed: list[Any], entries: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
        lower, theta = entries[0], entries[1] - sum(owed[:1])
        return [later + each * theta for later, each in zip([*owed[1:], 0], lower)], theta

    def forward(z: jax.Array) -> jax.Array:
        entries = rows.lower, (rows.solved * sd + z) * sd
        return _scan(substitute, [zero] * width, entries, reverse=True)

    def inverse(theta: jax.Array) -> jax.Array:
        later = (
            jnp.pad((each * theta)[offset:], ((0, offset), (0, 0)))
            for offset, each in enumerate(rows.lower, 1)
        )
        return (theta + sum(later)) / sd - rows.solved * sd

    return Map(forward, inverse, -jnp.log(rows.pivot).sum() / 2, sd)


def dense(product: Product, linear: jax.Array, site: Site | None) -> Map:
    """For a precision matrix that parameters reshape, as a Gaussian process's length scale does."""
    precision = matrix_of(product, linear)
    if site:
        linear, precision = linear + site.linear, precision + site.precision
    root = jnp.linalg.cholesky(jnp.moveaxis(precision, -1, 0))
    solved = solve_triangular(root, linear.T[..., None], lower=True)
    sd = 1 / jnp.diagonal(root, axis1=1, axis2=2).T
    return Map(
        lambda z: solve_triangular(root, solved + z.T[..., None], lower=True, trans=1)[..., 0].T,
        lambda theta: (matmul(root.mT, theta.T[..., None]) - solved)[..., 0].T,
        jnp.log(sd).sum(),
        sd,
    )


def ridge(product: Product, linear: jax.Array, site: Site) -> Map:
    """`dense` for a diagonal prior, with a first derivative that needs no further factorisation.

    With H = L L' and W = L^-1, a change D in H's diagonal changes W by -tril(W D W') W, where tril
    also halves the diagonal (Murray 2016). `change` is 0, and carries the derivative of D.
    """
    prior, linear = product(jnp.ones_like(linear))[:, 0], (linear + site.linear)[:, 0]
    fixed = lax.stop_gradient(prior)
    whiten = inverse_root(site.precision[..., 0] + jnp.diag(fixed))
    solved, sd, change = matmul(whiten, linear), jnp.diagonal(whiten), prior - fixed

    def forward(z: jax.Array) -> jax.Array:
        mean, rows = lax.stop_gradient((matmul(solved, whiten), z * whiten))
        below = _scan(lambda total, row: (total + row, total + row / 2), mean, rows, reverse=True)
        return matmul(solved + z[:, 0] - matmul(whiten * below, change), whiten)[:, None]

    return Map(
        forward,
        lambda theta: solve_triangular(whiten, theta, lower=True, trans=1) - solved[:, None],
        jnp.log(sd).sum() - matmul((whiten**2).sum(axis=0), change) / 2,
        sd[:, None],
    )


def inverse_root(matrix: jax.Array) -> jax.Array:
    """L^-1, for L L' = matrix. In the loop, each row borders the inverse above it."""
    unit = jnp.eye(len(matrix), dtype=matrix.dtype)
    matrix *= 1 + len(matrix) * np.finfo(matrix.dtype).eps * unit  # positive despite rounding
    if len(matrix) > policy().looped_factor:
        root = lax.linalg.cholesky(matrix, symmetrize_input=False)
        return solve_triangular(root, unit, lower=True)

    def border(j: jax.Array, whiten: jax.Array) -> jax.Array:
        lower = matmul(whiten, matrix[j])
        pivot = _positive(matrix[j, j] - matmul(lower, lower), matrix[j, j])
        return whiten.at[j].set((unit[j] - matmul(lower, whiten)) * lax.rsqrt(pivot))

    return lax.fori_loop(0, len(matrix), border, 0 * unit)


def spectral(product: Product, linear: jax.Array, site: Site) -> Map:
    """For a prior that parameters only rescale, in a basis that makes it and the site diagonal."""
    vectors, dual, total = site.basis
    prior, linear = (matmul(x[:, 0], vectors)[:, None] for x in (product(total), linear))
    # Where the prior is flat, what is left of it is rounding.
    precision = _positive(abs(prior) + site.precision, 0)
    sd = lax.rsqrt(precision)
    offset = (linear + site.linear) * sd
    return Map(
        lambda z: matmul(vectors, ((offset + z) * sd)[:, 0])[:, None],
        lambda theta: matmul(dual, theta) / sd - offset,
        -jnp.log(precision).sum() / 2,
        sd.min(),
    )


def matrix_of(product: Product, like: jax.Array) -> jax.Array:
    """Shaped (member, member, group)."""
    units = jnp.eye(len(like), dtype=like.dtype)[..., None] * jnp.ones_like(like)
    return jax.vmap(product)(units)


def _bands(product: Product, like: jax.Array, width: int) -> list[jax.Array]:
    """H[t, t - offset] for each offset. Columns that share no row are probed together."""
    members, colours = np.arange(len(like))[:, None], min(2 * width + 1, len(like))
    columns = [
        product(np.broadcast_to(members % colours == colour, like.shape).astype(like.dtype))
        for colour in range(colours)
    ]
    if not width:
        return columns
    return [
        sum(
            jnp.where((members >= offset) & ((members - offset) % colours == colour), column, 0)
            for colour, column in enumerate(columns)
        )  # type: ignore[misc]
        for offset in range(width + 1)
    ]


def _positive(pivot: jax.Array, diagonal: Any) -> jax.Array:
    info = np.finfo(pivot.dtype)
    return jnp.maximum(pivot, info.eps * diagonal + info.tiny**0.5)


def _scan(step: Callable[..., Any], carry: Any, rows: Any, reverse: bool = False) -> Any:
    """The stacked results of `lax.scan`, which is written out if it is short."""
    if (length := len(jax.tree.leaves(rows)[0])) > FEW:
        return lax.scan(step, carry, rows, reverse=reverse)[1]
    results = [None] * length
    for t in reversed(range(length)) if reverse else range(length):
        carry, results[t] = step(carry, jax.tree.map(lambda x: x[t], rows))  # noqa: B023
    return jax.tree.map(lambda *each: jnp.stack(each), *results)
