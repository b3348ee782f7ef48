"""The slope and curvature of all but a block's own prior, from secants across the draws' bulk.

Unlike a Hessian, they average over a likelihood that is far from normal, and need no second
derivative of the user's code. All coordinates are displaced at once, with the signs of orthogonal
Walsh functions. Arrays of probes are shaped (probe, member, group).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcmc.core.arrays import matmul
from jaxmcmc.hierarchy.blocks import Block
from jaxmcmc.hierarchy.factors import Site, inverse_root
from jaxmcmc.hierarchy.target import Hierarchical, pick, with_values

_SECANTS = 32
"""Coordinates that share a Walsh function confuse each other, by about its inverse square root."""

_TOO_WIDE, _NARROWER = 16.0, 1 / 32
"""If whitened secants meet that many times the curvature expected, narrower ones are used."""


class Axial(NamedTuple):
    """Secants along the members."""

    before: Site
    theta: jax.Array
    spread: jax.Array
    width: jax.Array

    def displace(self, signs: jax.Array, narrowing: Any) -> jax.Array:
        return signs * self.width

    def regress(self, signs: jax.Array, forces: jax.Array, narrowing: Any) -> jax.Array:
        """The precision. Negative curvature counts as positive, which errs toward centring."""
        width = self.width
        if self.before.precision.ndim == 2:
            return abs((forces * signs).mean(axis=0)) / width
        scaled = -matmul((forces * width).transpose(2, 1, 0), signs.transpose(2, 0, 1)) / len(signs)
        values, vectors = jnp.linalg.eigh(scaled)
        precision = jnp.moveaxis(matmul(vectors * abs(values)[:, None], vectors.mT), 0, -1)
        return precision / (width * width[:, None])

    def change(self, after: Site) -> jax.Array:
        """A mean square, on the scale of the draws."""
        before, theta, spread, _ = self
        precision = jnp.maximum(after.diagonal, before.diagonal) + spread**-2
        shift = (after.force(theta) - before.force(theta)) / precision / spread
        return jnp.mean(shift**2 + ((after.diagonal - before.diagonal) / precision) ** 2)


class Whitened(NamedTuple):
    """Secants for collinear members. Axial ones would leave the likelihood's ridge far behind."""

    before: Site
    theta: jax.Array
    precision: jax.Array
    """A guess at the members' own."""
    whiten: jax.Array

    @classmethod
    def of(cls, before: Site, theta: jax.Array, spread: jax.Array, prior: jax.Array) -> Whitened:
        precision = prior + before.precision[..., 0] + jnp.diag(spread[:, 0] ** -2)
        return cls(before, theta, precision, inverse_root(precision))

    def displace(self, signs: jax.Array, narrowing: Any) -> jax.Array:
        return narrowing * matmul(signs[..., 0], self.whiten)[..., None]

    def regress(self, signs: jax.Array, forces: jax.Array, narrowing: Any) -> jax.Array:
        """Forces have no part along a flat direction, so U S U' of their SVD leaves it flat."""
        scaled = matmul(self.whiten, matmul(forces[..., 0].T, signs[..., 0])) / len(signs)
        left, values, _ = jnp.linalg.svd(scaled / narrowing)
        left = matmul(matmul(self.precision, self.whiten.T), left)
        return matmul(left * values, left.T)[..., None]

    def change(self, after: Site) -> jax.Array:
        gap = (after.precision - self.before.precision)[..., 0]
        shift = matmul(self.whiten, after.force(self.theta) - self.before.force(self.theta))
        stiffening = matmul(matmul(self.whiten, gap), self.whiten.T)
        return (jnp.sum(stiffening**2) + jnp.sum(shift**2)) / len(gap)


def measure(
    target: Hierarchical, x: jax.Array, z: jax.Array, secants: dict[Block, Axial | Whitened]
) -> dict[Block, Site]:
    """About the point that is `x` before the map and `z` after it."""
    signs, whitened = _signs(list(secants), x.dtype), [each for each in secants if each.collinear]
    factors = (1.0, _NARROWER) if whitened else (1.0,)
    displacements = {
        block: jnp.concatenate([each.displace(signs[block], factor) for factor in factors])
        for block, each in secants.items()
    }
    forces, count = _forces(target, x, z, displacements), len(next(iter(signs.values())))
    wide: Any = True
    for block in whitened:  # a NaN fails too
        wide &= abs(jnp.mean((forces[block] * displacements[block])[:count])) < _TOO_WIDE

    def site(block: Block, each: Axial | Whitened) -> Site:
        own = jnp.where(wide, forces[block][:count], forces[block][-count:])
        precision = each.regress(signs[block], own, jnp.where(wide, 1, _NARROWER))
        return Site(own.mean(axis=0) - Site(0, precision).force(each.theta), precision)

    return {block: site(block, each) for block, each in secants.items()}


def _signs(blocks: list[Block], dtype: Any) -> dict[Block, jax.Array]:
    """The second half of the probes mirrors the first."""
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
