"""A table of data that JAX can trace."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_pytree_with_keys_class
class Frame:
    """What a user's function sees of a data frame or a record array.

    It reads as a data frame does. A dict would not: its length is the number of columns.
    """

    def __init__(self, columns: dict[Any, Any]) -> None:
        self._columns = columns

    def __getitem__(self, name: Any) -> Any:
        if isinstance(name, list):
            return Frame({each: self[each] for each in name})
        return self._columns[name]

    def __getattr__(self, name: str) -> Any:
        columns = vars(self).get("_columns", {})
        return columns[name] if name in columns else object.__getattribute__(self, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(next(iter(self._columns.values()), ()))

    @property
    def columns(self) -> list[Any]:
        return list(self)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self._columns)

    def to_numpy(self) -> jax.Array:
        return jnp.column_stack(list(self._columns.values()))

    values = property(to_numpy)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        return [(jax.tree_util.DictKey(name), self[name]) for name in self], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, ...], columns: Any) -> Frame:
        return cls(dict(zip(names, columns)))
