"""Containers of data that JAX can trace, and that reach a user's function as they were given."""

import collections
from collections.abc import Iterator
from typing import Any

import jax

from jaxmcmc.core.arrays import namespace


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

    def to_numpy(self) -> Any:
        columns = list(self._columns.values())
        return namespace(columns).column_stack(columns)

    values = property(to_numpy)

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[Any, ...]]:
        return [(jax.tree_util.DictKey(name), self[name]) for name in self], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[Any, ...], columns: Any) -> Frame:
        return cls(dict(zip(names, columns)))


@jax.tree_util.register_pytree_with_keys_class
class _Ordered(dict[Any, Any]):
    """A dict that JAX does not sort. Its keys need not be comparable.

    Its leaves are in one order all the same, so that the order of the keys compiles nothing.
    """

    factory: Any = None
    """A `defaultdict`'s."""

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        children = [(jax.tree_util.DictKey(key), self[key]) for key in sorted(self, key=str)]
        return children, (tuple(self), self.factory)

    @classmethod
    def tree_unflatten(cls, layout: Any, children: Any) -> _Ordered:
        keys, factory = layout
        ordered = cls(dict.fromkeys(keys))
        ordered.update(zip(sorted(keys, key=str), children))
        ordered.factory = factory
        return ordered


def keep_order(tree: Any) -> Any:
    """The tree with each dict replaced by a pytree that keeps its order. See `plain_dicts`."""

    def is_dict(node: Any) -> bool:
        return type(node) in (dict, collections.defaultdict)

    def replace(node: Any) -> Any:
        if not is_dict(node):
            return node
        ordered = _Ordered({key: keep_order(value) for key, value in node.items()})
        ordered.factory = None if type(node) is dict else node.default_factory
        return ordered

    return jax.tree.map(replace, tree, is_leaf=is_dict)


def plain_dicts(tree: Any) -> Any:
    """Undoes `keep_order`."""

    def restore(node: Any) -> Any:
        if not isinstance(node, _Ordered):
            return node
        items = {key: plain_dicts(value) for key, value in node.items()}
        return collections.defaultdict(node.factory, items) if node.factory else items

    return jax.tree.map(restore, tree, is_leaf=lambda node: isinstance(node, _Ordered))
