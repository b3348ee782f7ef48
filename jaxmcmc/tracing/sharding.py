"""Running inside `shard_map`, which types each value by the mesh axes that it varies over.

Every loop's carry would have to start with the right type, in users' kernels too. Instead, a
driver hides those types on the way in and marks all that it returns as varying.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.promotion import usual_promotion

Axes = frozenset[Any]


def _retyped(aval: Any, axes: Axes) -> Any:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    kind = aval.manual_axis_type.update(varying=axes)
    return aval.update(sharding=sharding, manual_axis_type=kind)


_retype = Primitive("jaxmcmc_retype")
_retype.def_abstract_eval(_retyped)
mlir.register_lowering(_retype, lambda context, x, axes: [x])
batching.defvectorized(_retype)
ad.deflinear2(_retype, lambda cotangent, x, axes: [retype(cotangent, varying(x.aval))])


def varying(aval: Any) -> Axes:
    return aval.manual_axis_type.varying


def retype(tree: PyTree, axes: Axes) -> PyTree:
    """The same values on each shard, typed as varying over `axes`. Only for use under `jit`."""

    def one(x: Any) -> Any:
        return x if varying(jax.typeof(x)) == axes else _retype.bind(x, axes=axes)

    return jax.tree.map(one, tree)


def shardwise(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Let a function run on each shard as it would alone. Put this directly beneath `jax.jit`."""

    @functools.wraps(function)
    @usual_promotion()
    def call(*arguments: PyTree) -> PyTree:
        def is_typed(leaf: Any) -> bool:
            return isinstance(leaf, jax.Array) and bool(varying(jax.typeof(leaf)))

        typed = list(filter(is_typed, jax.tree.leaves(arguments)))
        if not typed:
            return function(*arguments)
        axes = frozenset().union(*(varying(jax.typeof(leaf)) for leaf in typed))
        hidden = jax.tree.map(lambda x: retype(x, frozenset()) if is_typed(x) else x, arguments)
        return retype(function(*hidden), axes)

    return call
