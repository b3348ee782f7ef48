"""What users call the leaves of a pytree, in messages, tables, plots and Gibbs blocks."""

import re
from collections.abc import Callable
from typing import Any

import jax

UNNAMED = "x"


def path_name(path: tuple[Any, ...]) -> str:
    """The dotted path of a leaf, or "x" for a position that is one bare array."""
    return jax.tree_util.keystr(path, simple=True, separator=".") if path else UNNAMED


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[str, Any]]:
    """Each leaf with its name, in JAX's order."""
    return [(path_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)]


def element_name(name: str, index: tuple[Any, ...]) -> str:
    """`beta[1, 2]` for one element of an array; the plain name for a scalar."""
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def of_run(run: tuple[int, ...], text: str) -> str:
    """The text, marked with its run if it belongs to one of a batch."""
    return f"Run {', '.join(map(str, run))}: {text}" if run else text


def split_run(marked: str) -> tuple[tuple[int, ...], str]:
    """Undoes `of_run`."""
    if match := re.match(r"Run (\d+(, \d+)*): ", marked):
        return tuple(map(int, match[1].split(","))), marked[match.end() :]
    return (), marked
