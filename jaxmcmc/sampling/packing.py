"""XLA compiles a kernel for each array that a program writes, so many like leaves leave as one."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.struct import Struct, static

_MANY = 8


class Packed(Struct):
    stacks: list[jax.Array]
    """The leaves of each shape and dtype, along a new last axis."""
    places: tuple[tuple[int, ...], ...] = static()
    structure: Any = static()


def pack(tree: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    kinds: dict[Hashable, list[int]] = {}
    for place, leaf in enumerate(leaves):
        kinds.setdefault((leaf.shape, leaf.dtype), []).append(place)
    if all(len(places) < _MANY for places in kinds.values()):
        return tree
    stacks = [jnp.stack([leaves[place] for place in places], -1) for places in kinds.values()]
    return Packed(stacks, tuple(map(tuple, kinds.values())), structure)


def unpack(tree: PyTree, xp: Any = np) -> PyTree:
    """Every `Packed` in `tree` as it was, with any leading axes that it has gained."""

    def one(node: Any) -> PyTree:
        if not isinstance(node, Packed):
            return node
        found: dict[int, Any] = {}
        for stack, places in zip(map(xp.asarray, node.stacks), node.places):
            found |= {place: stack[..., index] for index, place in enumerate(places)}
        return node.structure.unflatten(found[place] for place in sorted(found))

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, Packed))
