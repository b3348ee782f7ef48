"""Whether JAX can differentiate a target."""

import functools
from typing import Any

import jax

from jaxmcmc.core.arrays import template_of
from jaxmcmc.core.target import Leaf, Target


def why_no_gradient(target: Target) -> str | None:
    """JAX's reason, if it cannot differentiate the density with respect to the moving leaves."""
    leaves, structure = jax.tree.flatten(target.density)
    inputs = tuple(template_of(list(map(jax.typeof, leaves))))
    return _try_gradient(structure, inputs, target.leaves, target.moving.indices)


@functools.lru_cache(64)
def _try_gradient(
    structure: Any, inputs: tuple[Any, ...], leaves: tuple[Leaf, ...], moving: tuple[int, ...]
) -> str | None:
    def gradient(inputs: tuple[Any, ...], position: list[jax.Array]) -> Any:
        return jax.grad(structure.unflatten(inputs), moving)(*position)

    try:
        jax.eval_shape(gradient, inputs, [leaf.template for leaf in leaves])
    except (NotImplementedError, TypeError, ValueError) as error:
        return str(error)
    return None
