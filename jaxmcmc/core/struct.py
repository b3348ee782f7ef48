"""Frozen dataclasses that are pytrees and check their own values."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcmc.core.arrays import is_traced

Requirements = Iterator[tuple[Any, str]]


def static(**options: Any) -> Any:
    """Mark a field as part of the compiled program (a flag, a size, a function), not an input."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Struct:
    """Subclasses become frozen dataclass pytrees. Fields are children unless marked `static()`."""

    def __init_subclass__(cls) -> None:
        inherited = cls.__replace__  # `dataclass` adds one that fails with a written __init__
        dataclasses.dataclass(cls, frozen=True, eq=False, init="__init__" not in vars(cls))
        cls.__replace__ = inherited  # type: ignore[method-assign]
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        moving = [field.name for field in fields if field.name not in fixed]
        keys = [jax.tree_util.GetAttrKey(name) for name in moving]
        read = operator.attrgetter(*moving, *fixed, "__class__", "__class__")  # always a tuple

        def flatten(self: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
            values = read(self)
            return values[: len(moving)], values[len(moving) : -2]

        def flatten_with_keys(self: Any) -> tuple[list[Any], tuple[Any, ...]]:
            children, aux = flatten(self)
            return list(zip(keys, children)), aux

        def unflatten(aux: tuple[Any, ...], children: Any) -> Any:
            # JAX rebuilds pytrees from placeholders, which the checks in __init__ would refuse.
            self = object.__new__(cls)
            vars(self).update(zip(fixed + moving, (*aux, *children)))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __post_init__(self) -> None:
        for holds, message in self.requirements():
            if not is_traced(holds) and not np.all(holds):
                raise ValueError(f"{type(self).__name__}: {message}")

    def requirements(self) -> Requirements:
        """Conditions on the fields, each with the message for when it fails."""
        return iter(())

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        if unknown := changes.keys() - vars(type(self))["__dataclass_fields__"].keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **changes)
        return changed

    def __replace__(self, /, **changes: Any) -> Self:
        """For `copy.replace`, which checks the new values as the constructor does."""
        changed = self.replace(**changes)
        changed.__post_init__()
        return changed


def is_valid(tree: Any) -> jax.Array:
    """Whether every Struct in `tree` meets its requirements; traced values cannot raise."""
    valid = jnp.asarray(True)
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Struct)):
        if isinstance(node, Struct):
            for holds, _ in node.requirements():
                valid &= jnp.all(holds)
            valid &= is_valid(list(vars(node).values()))
    return valid
