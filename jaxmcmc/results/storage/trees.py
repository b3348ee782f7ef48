"""Pytrees as JSON and back, by their names alone: no class is looked up and no code is run."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.names import named_leaves

type Node = dict[str, Any] | None


@jax.tree_util.register_pytree_with_keys_class
class Record:
    """Stands in for a NamedTuple, dataclass or module that was read from a file.

    A field is `record.name`, `record["name"]` or `record[0]`, and `vars(record)` has them all.
    """

    __slots__ = ("__dict__", "__kind")

    def __init__(self, kind: str, fields: Mapping[Any, Any]) -> None:
        self.__kind = kind
        vars(self).update(fields)

    def __getitem__(self, key: Any) -> Any:
        by_place = isinstance(key, int) and key not in vars(self)
        return list(self)[key] if by_place else vars(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())

    def __reduce__(self) -> tuple[Any, ...]:
        return Record, (self.__kind, vars(self))

    def __repr__(self) -> str:
        return f"{self.__kind}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        children = [(DictKey(key), child) for key, child in vars(self).items()]
        return children, (self.__kind, *vars(self))

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return list(self), (self.__kind, *vars(self))

    @classmethod
    def tree_unflatten(cls, names: Any, children: Any) -> Record:
        return cls(names[0], dict(zip(names[1:], children)))


def describe(tree: PyTree, leaf: Callable[[Any], dict[str, Any]]) -> Node:
    """`tree` as JSON, with `leaf(x)` for each leaf, called in JAX's order."""
    if tree is None:
        return None
    found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    if found and not found[0][0]:
        return leaf(tree)
    children = [[_key(entry), describe(child, leaf)] for (entry,), child in found]
    if type(tree) in (list, tuple):
        return {"node": type(tree).__name__, "children": children}
    if isinstance(tree, OrderedDict):  # JAX sorts the keys of any other dict
        return {"node": "dict", "ordered": True, "children": children}
    if isinstance(tree, Mapping):
        return {"node": "dict", "children": children}
    kind = tree.tree_flatten()[1][0] if isinstance(tree, Record) else type(tree).__name__
    return {"node": "record", "type": kind, "children": children}


def build(node: Node, leaf: Callable[[dict[str, Any]], Any]) -> PyTree:
    """The tree that `describe` described, with a `Record` for each class."""
    if node is None:
        return None
    if "node" not in node:
        return leaf(node)
    children = {_hashable(key): build(child, leaf) for key, child in node["children"]}
    if node["node"] == "record":
        return Record(node["type"], children)
    if node["node"] == "dict":
        return OrderedDict(children) if node.get("ordered") else children
    return {"list": list, "tuple": tuple}[node["node"]](children.values())


def recast(tree: PyTree, like: PyTree) -> PyTree:
    """The leaves of `tree` in the classes of `like`, matched by name."""
    leaves: dict[str, list[Any]] = {}
    for name, leaf in named_leaves(tree):
        leaves.setdefault(name, []).append(leaf)
    names = [name for name, _ in named_leaves(like)]
    if sorted(names) != sorted(name for name, each in leaves.items() for _ in each):
        raise ValueError(f"Expected the leaves {list(leaves)[:12]}; got {names[:12]}.")
    return jax.tree.unflatten(jax.tree.structure(like), [leaves[name].pop(0) for name in names])


def has_records(tree: PyTree) -> bool:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Record))
    return any(isinstance(node, Record) for node in nodes)


def same_layout(a: PyTree, b: PyTree) -> bool:
    """Whether two trees have the same names, shapes and classes, or records of those classes."""
    return describe(a, _shape) == describe(b, _shape)


def _shape(leaf: Any) -> dict[str, Any]:
    return {"shape": np.shape(leaf)}


def _key(entry: Any) -> Any:
    def plain(key: Any) -> Any:
        if isinstance(key, tuple):
            return list(map(plain, key))
        if isinstance(key, np.generic):
            return plain(key.item())
        return key if type(key) in (int, float, bool, type(None)) else str(key)

    match entry:
        case DictKey(key=key) | FlattenedIndexKey(key=key):
            return plain(key)
        case GetAttrKey(name=key) | SequenceKey(idx=key):
            return key
    return plain(entry)


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key
