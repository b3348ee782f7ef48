"""Fitting the sites to where the chains are."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
lazy from jax.scipy.linalg import solve_triangular

from jaxmcmc.core.arrays import matmul, select
from jaxmcmc.hierarchy.blocks import Block
from jaxmcmc.hierarchy.factors import Basis, Line, Site, matrix_of
from jaxmcmc.hierarchy.secants import Axial, Whitened, measure
from jaxmcmc.hierarchy.target import Hierarchical, Sites, pick, with_values

_SAME_MODE = 5.0
"""A chain counts if its mean is within so many standard deviations of a typical chain's."""


def initial_sites(target: Hierarchical) -> Sites:
    """Unit precision, since a prior alone may be improper."""

    def site(block: Block) -> Site:
        zeros, unit = np.zeros(block.members.shape, target.dtype), None
        scale = zeros + 1 if block.effects else None
        if block.coupled_site:
            unit = np.eye(len(zeros), dtype=target.dtype)
        if block.form == "spectral":
            return Site(zeros, zeros + 1, Basis(unit, unit, zeros + 1), scale)
        return Site(zeros, zeros + 1 if unit is None else unit[..., None] + zeros, None, scale)

    return tuple(None if block.exact else site(block) for block in target.hierarchy.blocks)


def fit_sites(target: Hierarchical, x: jax.Array, z: jax.Array) -> tuple[Sites, jax.Array]:
    """From draws shaped (chain, step, coordinate), before and after the map.

    It also says how much the sites changed: a mean square, on the scale of the draws.
    """
    blocks = target.hierarchy.blocks
    old = {block: _unrotated(site) for block, site in zip(blocks, target.sites) if site}
    weights = _best_attended(x)
    (centre, sd), z_centre, lines = _moments(x, weights), _moments(z, weights)[0], {}
    for block in (block for block in blocks if block.effects):
        line = lines[block] = target.line(centre, block)
        old[block] = _for_members(old[block], line)
        mean, spread = _moments(_centred(target, x, block, line), weights)
        centre = with_values(centre, block.members, mean)
        sd = with_values(sd, block.members, spread)
    least = np.finfo(x.dtype).eps ** 0.5 * (abs(centre) + 1e-3)
    priors = {
        block: matrix_of(*target.quadratic(centre, block))[..., 0]
        for block in old
        if block.form in ("ridge", "spectral")
    }

    def secants_for(block: Block, site: Site) -> Axial | Whitened:
        theta, spread, floor = (
            pick(x, block.members) for x in (centre, jnp.maximum(sd, least), least)
        )
        if block.collinear:
            return Whitened.of(site, theta, spread, priors[block])
        return Axial(site, theta, spread, jnp.clip(lax.rsqrt(site.diagonal), floor, spread))

    secants = {block: secants_for(block, site) for block, site in old.items()}
    fitted = measure(target, centre, z_centre, secants)
    change = jnp.stack([secants[block].change(site) for block, site in fitted.items()]).max()
    fitted |= {x: _rotated(fitted[x], priors[x]) for x in old if x.form == "spectral"}
    fitted |= {block: line.anchor(fitted[block]) for block, line in lines.items()}
    sites = tuple(map(fitted.get, blocks))
    sound = jnp.isfinite(change + sum(each.sum() for each in jax.tree.leaves(sites)))
    return select(sound, (sites, change), (target.sites, 0))


def _best_attended(x: jax.Array) -> jax.Array:
    """1 for the chains of the mode that has the most, and 0 for the others."""
    means, variances = x.mean(axis=1), x.var(axis=1)
    distances = (means[:, None] - means) ** 2 / (variances[:, None] + variances)
    near = (jnp.nan_to_num(distances).mean(axis=-1) < _SAME_MODE**2).astype(x.dtype)
    return near[jnp.argmax(near.sum(axis=1))]


def _moments(x: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    centre = jnp.average(x.mean(axis=1), 0, weights)
    return centre, jnp.sqrt(jnp.average(((x - centre) ** 2).mean(axis=1), 0, weights))


def _centred(target: Hierarchical, x: jax.Array, block: Block, line: Line) -> jax.Array:
    """For each draw, the members that would give the same effects on this line."""

    def one(draw: jax.Array) -> jax.Array:
        own = target.line(draw, block)
        theta = pick(draw, block.members) * own.ratio(line.slope)
        if line.intercept is None:
            return theta
        return theta + (own.intercept - line.intercept) / line.slope

    return lax.map(one, x.reshape(-1, x.shape[-1])).reshape(*x.shape[:2], *block.members.shape)


def _rotated(site: Site, prior: jax.Array) -> Site:
    """In the basis of the generalised eigenproblem of the prior's precision and the site's."""
    precision = site.precision[..., 0]
    root = jnp.linalg.cholesky(prior + precision)
    whiten = solve_triangular(root, jnp.eye(len(root), dtype=root.dtype), lower=True)
    turn = jnp.linalg.eigh(matmul(matmul(whiten, prior), whiten.T))[1]
    basis = matmul(whiten.T, turn)
    lengths = jnp.linalg.norm(basis, axis=0)
    basis, dual = basis / lengths, (matmul(root, turn) * lengths).T
    diagonal = abs((basis * matmul(precision, basis)).sum(axis=0))[:, None]
    total = basis.sum(axis=1, keepdims=True)
    return Site(matmul(basis.T, site.linear), diagonal, Basis(basis, dual, total))


def _unrotated(site: Site) -> Site:
    if site.basis is None:
        return site
    dual = site.basis.dual
    precision = matmul(dual.T, site.precision * dual)[..., None]
    return Site(matmul(dual.T, site.linear), precision, None, site.scale)


def _for_members(site: Site, line: Line) -> Site:
    """A non-centred block's site, in the block's own coordinates."""
    ratio, site = line.ratio(site.scale), line.without_intercept(site)
    other = ratio if site.precision.ndim == 2 else ratio[:, None]
    return Site(site.linear * ratio, site.precision * ratio * other)
