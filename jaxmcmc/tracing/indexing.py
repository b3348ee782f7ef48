"""Catching an index past the end of an array, where JAX silently reads the last element."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxmcmc.constraints import Constraint, Integer
from jaxmcmc.core.arrays import PyTree, is_float, is_traced
from jaxmcmc.tracing.staging import Staged


def looks_up(density: Staged) -> bool:
    """Whether it computes an index, outside its loops and jitted helpers."""
    return any(map(_is_lookup, density.trace.jaxpr.eqns))


def require_indices_in_range(
    density: Staged, position: PyTree, constraints: Sequence[Constraint] = ()
) -> None:
    """Raise if the density depends on such a read. One that is masked is harmless.

    `position` is one position, and `constraints` has an entry for each of its leaves, or none.
    """
    if not looks_up(density) or is_traced((density, position, constraints, jax.device_put(0))):
        return

    def highest(constraint: Constraint, x: Any) -> Any:
        if isinstance(constraint, Integer) and constraint.high is not None:
            return np.broadcast_to(constraint.high, x.shape).astype(x.dtype)
        return x

    leaves, structure = jax.tree.flatten(position)
    _require_at(density, position)
    if constraints:
        _require_at(density, jax.tree.unflatten(structure, map(highest, constraints, leaves)))


def _require_at(density: Staged, position: PyTree) -> None:
    for low, high, length in np.reshape(np.asarray(_ranges(density, position)), (-1, 3)):
        if low < 0 or high >= length:
            plain, spoilt = (np.asarray(_lp(density, position, spoil)) for spoil in (False, True))
            if np.isfinite(plain) and plain != spoilt:
                raise ValueError(
                    f"logdensity reads index {high if high >= length else low - length} of an axis "
                    f"of length {length}, where JAX would silently use the nearest element. "
                    "Indices count from 0, and integer(low, high) includes high. To clip on "
                    "purpose, write x.at[i].get(mode='clip')."
                )
            return


@jax.jit
def _ranges(density: Staged, position: PyTree) -> jax.Array:
    """The lowest and highest index, and the length, of every axis that is looked up."""
    axes = _evaluate(density, position, False)[1]
    return jnp.array([[i.min(initial=0), i.max(initial=0), length] for i, length in axes], int)


@jax.jit
def _lp(density: Staged, position: PyTree, spoil: Any) -> jax.Array:
    return _evaluate(density, position, spoil)[0]


def _evaluate(density: Staged, position: PyTree, spoil: Any) -> tuple[jax.Array, list[Any]]:
    """The density, and each lookup's indices and length. `spoil` changes what is read outside."""
    jaxpr, axes = density.trace.jaxpr, []
    values = dict(
        zip(jaxpr.invars, (*density.constants, *jax.tree.leaves(position), *density.data))
    )

    def read(atom: Any) -> Any:
        return jnp.asarray(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs = [atom for atom in equation.invars if not isinstance(atom, Literal)]
        alone = jaxpr.replace(invars=inputs, outvars=equation.outvars, eqns=[equation])
        results = jax.core.eval_jaxpr(alone, (), *map(read, inputs))
        if _is_lookup(equation):
            own, inside = _lookup(equation, *map(read, equation.invars))
            axes += own
            results = [jnp.where(spoil & ~inside, _other(results[0]), results[0])]
        values.update(zip(equation.outvars, results))
    return read(jaxpr.outvars[0]), axes


def _is_lookup(equation: JaxprEqn) -> bool:
    """Plain indexing of numbers. Any other mode says what to do out of range."""
    plain = equation.params.get("mode") == jax.lax.GatherScatterMode.PROMISE_IN_BOUNDS
    name = equation.primitive.name
    if not (name == "dynamic_slice" or (name == "gather" and plain)):
        return False
    dtype = equation.outvars[0].aval.dtype  # type: ignore[attr-defined]
    return not jnp.issubdtype(dtype, jax.dtypes.extended)


def _lookup(equation: JaxprEqn, array: Any, *indices: Any) -> tuple[list[Any], Any]:
    """The indices and length of each axis that gives one element, and which reads are inside."""
    sizes = equation.params["slice_sizes"]
    if equation.primitive.name == "gather":
        numbers, ones = equation.params["dimension_numbers"], jnp.ones(array.shape, bool)
        inside = jax.lax.gather(ones, indices[0], numbers, sizes, mode="fill", fill_value=False)
        starts = dict(zip(numbers.start_index_map, jnp.unstack(indices[0], axis=-1)))
    else:
        starts = {axis: i.astype(int) for axis, i in enumerate(indices)}
        inside = jnp.all(jnp.stack([(i >= 0) & (i < array.shape[a]) for a, i in starts.items()]))
    return [(i.astype(int), array.shape[a]) for a, i in starts.items() if sizes[a] == 1], inside


def _other(x: jax.Array) -> jax.Array:
    return ~x if x.dtype == bool else x + (0.37 if is_float(x.dtype) else 1)
