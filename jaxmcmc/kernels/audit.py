"""Checking each `Conditional` against the joint density.

Between two values of a block, the conditional and the joint must give the same log ratio.
"""

import jax
import jax.numpy as jnp

from jaxmcmc.core.arrays import PyTree, is_float, take
from jaxmcmc.core.kernel import Kernel, cast
from jaxmcmc.core.noise import Seed, Stream
from jaxmcmc.core.target import Target, nudged
from jaxmcmc.kernels.exact import Conditional
from jaxmcmc.kernels.gibbs import innermost

_SWEEPS = 16
# A disagreement this small changes no probability by more than a tenth of a percent.
_HARMLESS = 1e-3


def has_conditionals(kernel: Kernel, target: Target) -> bool:
    kernels = (inner for inner, _ in innermost(kernel, target))
    return target.density is not None and any(isinstance(k, Conditional) for k in kernels)


def audit(
    kernel: Kernel, target: Target, tuning: PyTree, seed: Seed, position: PyTree
) -> dict[str, jax.Array]:
    """Each conditional's worst error over a few sweeps from `position`; zero if within rounding."""

    def sweep(position: PyTree, step: jax.Array) -> tuple[PyTree, dict[str, jax.Array]]:
        stream = Stream(seed, step, target.dtype)
        errors: dict[str, jax.Array] = {}
        for inner, block in innermost(kernel, target):
            if isinstance(inner, Conditional):
                error = _error(inner, block.replace(context=target.spread(position)), stream)
                errors[block.label] = jnp.maximum(error, errors.get(block.label, 0))
        noise = kernel.noise(target, stream, tuning)
        return kernel.move(target, noise, kernel.locate(target, position), tuning)[0].x, errors

    return jax.tree.map(jnp.max, jax.lax.scan(sweep, position, jnp.arange(_SWEEPS))[1])


def _error(conditional: Conditional, block: Target, stream: Stream) -> jax.Array:
    assert block.context is not None
    current = block.moving.gather(block.context)
    law = conditional.fn(block.position(current))
    drawn = cast(law.draw(law.noise(stream)), block)

    def both(value: PyTree, ulps: jax.Array) -> tuple[jax.Array, jax.Array]:
        assert block.density is not None
        joint = block.density(nudged(block.position(value), ulps))
        return jnp.where(block.contains(value), joint, -jnp.inf), law.log_prob(nudged(value, ulps))

    # Neighbouring floats show how much rounding there is inside the two densities.
    pair = jax.tree.map(lambda *values: jnp.stack(values), current, drawn)
    cases = jnp.arange(8)
    joint, own = jax.lax.map(lambda i: both(take(pair, i // 4), i % 4), cases)
    joint, own = joint.reshape(2, 4), own.reshape(2, 4)
    jitter = sum(jnp.abs(x - x[:, :1]) for x in (joint, own))
    rounding = jnp.max(jnp.where(jnp.isfinite(jitter), jitter, 0))
    rounding += jnp.finfo(block.dtype).eps * jnp.sum(jnp.abs(joint[:, 0]) + jnp.abs(own[:, 0]))
    ratio = joint[1, 0] - joint[0, 0]
    error = jnp.abs(ratio - (own[1, 0] - own[0, 0]))
    wrong = error > _HARMLESS + 1e-5 * jnp.abs(ratio) + 16 * rounding

    impossible = ~(joint[1, 0] > -jnp.inf) | (own[0, 0] == -jnp.inf)
    comparable = jnp.isfinite(joint[0, 0]) & _is_moderate(block.position(current)) & _is_moderate(drawn)
    return jnp.where(comparable, jnp.where(impossible, jnp.inf, jnp.where(wrong, error, 0)), 0)


def _is_moderate(value: PyTree) -> jax.Array:
    """Whether no element is so extreme that a density could overflow on it."""
    moderate = jnp.asarray(True)
    for leaf in jax.tree.leaves(value):
        if is_float(leaf.dtype):
            limit = jnp.finfo(leaf.dtype).max ** 0.4
            size = jnp.abs(leaf)
            moderate &= jnp.all((size == 0) | ((size > 1 / limit) & (size < limit)))
    return moderate
