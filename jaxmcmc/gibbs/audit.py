"""Checking each `Conditional` against the joint density.

Between two values of a block, the conditional and the joint must give the same log ratio.
"""

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, is_float, select, take
from jaxmcmc.core.random import Seed, Stream
from jaxmcmc.core.target import Target, nudged
from jaxmcmc.core.transition import Transition, cast
from jaxmcmc.gibbs.conditionals import Conditional

_SWEEPS = 24
_NUDGES = (0, 1, 2, 3, 7, 19, 53, 151)
# A disagreement this small changes no probability by more than a tenth of a percent.
_HARMLESS = 1e-3


def has_conditionals(kernel: Transition, target: Target) -> bool:
    kernels = (inner for inner, _ in kernel.innermost(target))
    return target.density is not None and any(isinstance(k, Conditional) for k in kernels)


def audit(
    kernel: Transition, target: Target, tuning: PyTree, seed: Seed, position: PyTree
) -> dict[str, jax.Array]:
    """Each conditional's worst error over a few sweeps from `position`; zero if within rounding."""

    def sweep(position: PyTree, step: jax.Array) -> tuple[PyTree, dict[str, jax.Array]]:
        stream = Stream(seed, step, target.dtype)
        errors: dict[str, jax.Array] = {}
        for inner, block in kernel.innermost(target):
            if isinstance(inner, Conditional):
                error = _error(inner, block.replace(context=target.spread(position)), stream, step)
                errors[block.label] = jnp.maximum(error, errors.get(block.label, 0))
        noise = kernel.noise(target, stream, tuning)
        return kernel.move(target, noise, kernel.locate(target, position), tuning)[0].x, errors

    return jax.tree.map(jnp.max, jax.lax.scan(sweep, position, jnp.arange(_SWEEPS))[1])


def _error(conditional: Conditional, block: Target, stream: Stream, step: jax.Array) -> jax.Array:
    assert block.context is not None
    context = block.context
    block = block.replace(context=_moderated(context))
    current = _moderated(block.moving.gather(context))
    law = conditional.fn(block.position(current))
    drawn = cast(law.draw(law.noise(stream)), block)
    # A discrete conditional that is far too sure of itself only ever draws the current value.
    guessed = (step % 2 == 1) & any(not is_float(leaf.dtype) for leaf, _ in block.moving_leaves)
    other = select(
        guessed, jax.tree.map(lambda x: _neighbour(x, stream), current), _moderated(drawn)
    )

    def both(value: PyTree, ulps: jax.Array) -> tuple[jax.Array, jax.Array]:
        density, fn, here, there = nudged((block.density, conditional.fn, current, value), ulps)
        near = block.replace(density=density, context=nudged(block.context, ulps))
        joint = near.lp(there)
        # One more ulp on one side stands for the rounding of the conditional's location.
        own = fn(near.position(here)).log_prob(nudged(there, ulps % 2))
        return jnp.where(block.contains(value), joint, -jnp.inf), own.astype(block.dtype)

    # Neighbouring floats show how much rounding there is inside the two densities.
    pair = jax.tree.map(lambda *values: jnp.stack(values), current, other)
    cases = jnp.arange(2 * len(_NUDGES))
    nudges = jnp.asarray(_NUDGES, block.dtype)
    densities = jax.lax.map(lambda i: both(take(pair, i % 2), nudges[i // 2]), cases)
    joint, own = (x.reshape(-1, 2) for x in densities)
    ratios = jnp.stack([x[:, 1] - x[:, 0] for x in (joint, own)])
    gaps = ratios[0] - ratios[1]
    jitter = jnp.abs(gaps - gaps[0])
    rounding = jnp.max(jnp.where(jnp.isfinite(jitter), jitter, 0))
    rounding += jnp.finfo(block.dtype).eps * jnp.sum(jnp.abs(joint[0]) + jnp.abs(own[0]))
    for count in jax.tree.leaves(pair):
        if not is_float(count.dtype):  # an integer cannot be nudged, but its log factorial rounds
            size = jnp.abs(count.astype(block.dtype))
            rounding += jnp.finfo(block.dtype).eps * jnp.sum(size * jnp.log1p(size))
    error = jnp.abs(gaps[0])
    # A guess that both densities call unlikely matters only as much as it is likely.
    weight = jnp.where(guessed, jnp.exp(jnp.minimum(jnp.max(ratios[:, 0]), 0)), 1)
    wrong = weight * (error - 1e-5 * jnp.abs(ratios[0, 0]) - 8 * rounding) > _HARMLESS

    # A block's start is never used, so it may lie anywhere.
    impossible = (~guessed & ~(joint[0, 1] > -jnp.inf)) | ((step > 0) & (own[0, 0] == -jnp.inf))
    for x in jax.tree.leaves((context, drawn)):
        impossible &= jnp.all(x == _moderated(x))
    error = jnp.where(impossible, jnp.inf, jnp.where(wrong & jnp.isfinite(error), error, 0))
    return jnp.where(jnp.isfinite(joint[0, 0]), error, 0)


def _neighbour(x: jax.Array, stream: Stream) -> jax.Array:
    """A discrete leaf with one element moved up or down by one."""
    if is_float(x.dtype):
        return x
    where, way = stream.uniform((2,))
    chosen = (jnp.arange(x.size) == (where * x.size).astype(int)).reshape(x.shape)
    return jnp.where(chosen, ~x if x.dtype == bool else jnp.where(way < 0.5, x + 1, x - 1), x)


def _moderated(value: PyTree) -> PyTree:
    """Any point serves for the comparison, so avoid sizes at which a density could overflow."""

    def moderate(x: jax.Array) -> jax.Array:
        if not is_float(x.dtype):
            return x
        limit = jnp.finfo(x.dtype).max ** 0.4
        return jnp.sign(x) * jnp.clip(jnp.abs(x), 1 / limit, limit)

    return jax.tree.map(moderate, value)
