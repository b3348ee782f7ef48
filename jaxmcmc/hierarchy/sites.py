"""Fitting the sites: the slope and curvature of all but a block's own prior, where the chains are.

The curvature comes from secants across the bulk of the draws, not from a Hessian. So it averages
over a likelihood that is far from normal, and needs no second derivative of the user's code. All
coordinates are displaced at once, with the signs of orthogonal Walsh functions.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
lazy from jax.scipy.linalg import solve_triangular

from jaxmcmc.core.arrays import matmul, select
from jaxmcmc.hierarchy.blocks import Block
from jaxmcmc.hierarchy.factors import Basis, Line, Site, matrix_of
from jaxmcmc.hierarchy.target import Hierarchical, Sites, pick, with_values

_SECANTS = 32
"""Coordinates that share a Walsh function confuse each other, by about its inverse square root."""

_SAME_MODE = 5.0
"""A chain counts if its mean is within so many standard deviations of a typical chain's."""

_COLLINEAR_WIDTH = 1 / 64
"""Basis functions leave some directions flat. The errors of wide secants would make those stiff."""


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
    widths = {
        block: jnp.maximum(_width(block, pick(sd, block.members), site), pick(least, block.members))
        for block, site in old.items()
    }
    signs = _signs(list(old), x.dtype)
    forces = _forces(target, centre, z_centre, {b: signs[b] * widths[b] for b in old})
    fitted, changes = {}, []
    for block, before in old.items():
        theta, spread = pick(centre, block.members), pick(jnp.maximum(sd, least), block.members)
        site = _regressed(block, theta, widths[block], signs[block], forces[block])
        if block.form == "spectral" or block.collinear:
            prior = matrix_of(*target.quadratic(centre, block))[..., 0]
        if block.collinear:
            changes.append(_change_in_full(before, site, theta, prior))
        else:
            changes.append(_change(before, site, theta, spread))
        if block.form == "spectral":
            site = _rotated(site, prior)
        if block.effects:
            site = lines[block].anchor(site)
        fitted[block] = site
    sites, change = tuple(map(fitted.get, blocks)), jnp.stack(changes).max()
    sound = jnp.isfinite(change + sum(each.sum() for each in jax.tree.leaves(sites)))
    return select(sound, (sites, change), (target.sites, 0))


def _change(before: Site, after: Site, theta: jax.Array, spread: jax.Array) -> jax.Array:
    precision = jnp.maximum(_diagonal(after), _diagonal(before)) + spread**-2
    shift = (_force(after, theta) - _force(before, theta)) / precision / spread
    stiffening = (_diagonal(after) - _diagonal(before)) / precision
    return jnp.mean(shift**2 + stiffening**2)


def _change_in_full(before: Site, after: Site, theta: jax.Array, prior: jax.Array) -> jax.Array:
    """The same in whitened coordinates, since the diagonal shows only the stiffest directions."""
    pull = _force(after, theta) - _force(before, theta)
    gaps = jnp.hstack([(after.precision - before.precision)[..., 0], pull])
    solved = jnp.linalg.solve(prior + after.precision[..., 0], gaps)
    stiffening, shift = solved[:, :-1], solved[:, -1:]
    return (jnp.sum(stiffening * stiffening.T) + jnp.sum(shift * pull)) / len(prior)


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


def _width(block: Block, sd: jax.Array, site: Site) -> jax.Array:
    width = jnp.minimum(sd, lax.rsqrt(_diagonal(site)))
    return width * _COLLINEAR_WIDTH if block.collinear else width


def _signs(blocks: list[Block], dtype: Any) -> dict[Block, jax.Array]:
    """Shaped (probe, member, group). The second half of the probes mirrors the first."""
    coupled = sum(len(block.members) for block in blocks if block.coupled_site)
    count = max(_SECANTS, 1 << max(coupled - 1, 0).bit_length())
    probes, signs, taken = jnp.arange(2 * count, dtype=np.int32)[:, None, None], {}, 0
    generator = np.random.default_rng(0)
    for block in blocks:
        length, groups = shape = block.members.shape
        if block.coupled_site:
            functions = taken + np.arange(length)[:, None] + length * np.arange(groups)
        else:
            functions = taken + generator.permutation(length * groups).reshape(shape)
        taken += length
        flips = generator.integers(2, size=shape, dtype=np.int32)
        parity = lax.population_count(probes & (functions % count + count).astype(np.int32)) + flips
        signs[block] = (1 - 2 * (parity & 1)).astype(dtype)
    return signs


def _forces(
    target: Hierarchical, x: jax.Array, z: jax.Array, displacements: dict[Block, jax.Array]
) -> dict[Block, jax.Array]:
    """The gradient, less that of each block's prior. Deeper blocks keep their mapped values."""
    blocks, depths = list(displacements), sorted({block.depth for block in displacements})
    count, levels = len(displacements[blocks[0]]), np.zeros(len(x), np.int32)
    for block in target.hierarchy.blocks:
        levels[block.members] = block.depth

    def probe(index: jax.Array) -> list[jax.Array]:
        depth = jnp.asarray(depths)[index // count] if len(depths) > 1 else depths[0]
        point = jnp.where(levels <= depth, x, z)
        for block in blocks:
            shift = displacements[block][index % count] * (block.depth == depth)
            point = with_values(point, block.members, pick(point, block.members) + shift)

        def logdensity(point: jax.Array) -> jax.Array:
            place, log_jacobian = target.forward(point, depth + 1)
            return target.plain.evaluate(place).logdensity + log_jacobian

        gradient = jax.grad(logdensity)(point)
        return [
            pick(gradient, block.members)
            - jax.grad(target.prior(point, block, normal=False))(pick(point, block.members))
            for block in blocks
        ]

    forces = lax.map(probe, np.arange(len(depths) * count, dtype=np.int32))
    return {
        block: force.reshape(-1, count, *block.members.shape)[depths.index(block.depth)]
        for block, force in zip(blocks, forces)
    }


def _regressed(block: Block, theta: Any, width: Any, signs: jax.Array, forces: jax.Array) -> Site:
    """Negative curvature counts as positive, which errs toward the centred form."""
    if block.coupled_site:
        scaled = -matmul((forces * width).transpose(2, 1, 0), signs.transpose(2, 0, 1)) / len(signs)
        values, vectors = jnp.linalg.eigh(scaled)
        precision = jnp.moveaxis(matmul(vectors * abs(values)[:, None], vectors.mT), 0, -1)
        precision /= width * width[:, None]
    else:
        precision = abs((forces * signs).mean(axis=0)) / width
    return Site(forces.mean(axis=0) - _force(Site(0, precision), theta), precision)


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


def _diagonal(site: Site) -> jax.Array:
    return site.precision if site.precision.ndim == 2 else jnp.diagonal(site.precision).T


def _force(site: Site, theta: jax.Array) -> jax.Array:
    pull = site.precision * theta
    return site.linear - (pull if pull.ndim == 2 else pull.sum(axis=1))
