"""A whole trace on a batch, with its calls, branches and loops.

A value is batched if it has one axis more than its variable in the trace.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from jaxmcmc.tracing import jaxpr as dataflow
from jaxmcmc.tracing.batching.primitives import apply_lanewise, in_lane, widen
from jaxmcmc.tracing.jaxpr import has_extra_axis, reached


class Lanes(NamedTuple):
    width: int
    stragglers: int
    """How many lanes a loop may leave to be finished one by one."""

    def evaluate(self, closed: Any, values: list[Any], flags: Sequence[bool] = ()) -> list[Any]:
        """The results, batched where they have to be and where `flags` asks."""
        jaxpr = dataflow.opened(closed)
        known = dict(zip(jaxpr.constvars, getattr(closed, "consts", ())))
        known.update(zip(jaxpr.invars, values, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                known.update(zip(equation.outvars, self._apply(equation, read(equation.invars))))
        results = read(jaxpr.outvars)
        return self._widen(results, jaxpr.outvars, flags) if flags else results

    def _widen(self, values: list[Any], variables: Any, flags: Sequence[bool]) -> list[Any]:
        each = zip(values, variables, flags)
        return [widen(x, v.aval.ndim, self.width) if flag else x for x, v, flag in each]

    def _apply(self, equation: Any, values: list[Any]) -> list[Any]:
        name, flags = equation.primitive.name, has_extra_axis(values, equation.invars)
        if any(flags) and name == "jit" and equation.params["name"] == "with_padding":
            return values  # the lanes fill the vectors, so `core.noise` need not pad
        if any(flags) and name in dataflow.CALLS:
            return self.evaluate(dataflow.callee(equation), values)
        if any(flags) and name in ("cond", "scan", "while"):
            return getattr(self, f"_{name}")(equation, values, reached(equation, flags))
        return apply_lanewise(equation, values, flags, self.width)

    def _choose(self, which: jax.Array, cases: Sequence[list[Any]], variables: Any) -> list[Any]:
        def choose(variable: Any, *options: Any) -> Any:
            widened = (widen(x, variable.aval.ndim, self.width) for x in options)
            return lax.select_n(widen(which, 0, self.width, variable.aval.shape), *widened)

        return list(map(choose, variables, *cases))

    def _cond(self, equation: Any, values: list[Any], made: list[bool]) -> list[Any]:
        branches, (which, *operands) = equation.params["branches"], values
        if jnp.ndim(which):
            cases = [self.evaluate(each, operands) for each in branches]
            return self._choose(which, cases, equation.outvars)
        calls = [functools.partial(self.evaluate, each, operands, made) for each in branches]
        return lax.switch(which, calls)

    def _scan(self, equation: Any, values: list[Any], made: list[bool]) -> list[Any]:
        fixed, carry, scanned = dataflow.scan_parts(equation, values)

        def body(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.evaluate(equation.params["jaxpr"], fixed + carry + row, made)
            return results[: len(carry)], results[len(carry) :]

        settings = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        carry, rows = lax.scan(
            body, self._widen(carry, equation.outvars, made), scanned, **settings
        )
        return carry + rows

    def _while(self, equation: Any, values: list[Any], made: list[bool]) -> list[Any]:
        test, body = equation.params["cond_jaxpr"], equation.params["body_jaxpr"]
        tested, fixed, carry = dataflow.while_parts(equation, values)
        carry = self._widen(carry, equation.outvars, made)

        def going(carry: list[Any]) -> jax.Array:
            return self.evaluate(test, tested + carry)[0]

        if not jnp.ndim(active := going(carry)):
            return lax.while_loop(going, lambda old: self.evaluate(body, fixed + old, made), carry)

        stragglers = self.stragglers if dataflow.has_loop(body) else 0

        def crowded(state: tuple[jax.Array, list[Any]]) -> jax.Array:
            return jnp.sum(state[0], dtype=jnp.int32) > stragglers

        def turn(state: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
            active, old = state
            new = self._replace(stragglers=0).evaluate(body, fixed + old)
            carry = self._choose(active, (old, new), equation.outvars)
            return going(carry), carry

        active, carry = lax.while_loop(crowded, turn, (active, carry))
        return self._finish(equation, tested + fixed, carry, active) if stragglers else carry

    def _finish(
        self, loop: Any, fixed: list[Any], carry: list[Any], active: jax.Array
    ) -> list[Any]:
        """Run `loop` to its end in each active lane, unbatched."""
        numbers = jnp.arange(self.width, dtype=jnp.int32)

        def after(lane: Any) -> jax.Array:
            return jnp.min(jnp.where(active & (numbers > lane), numbers, self.width))

        def finish(state: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
            lane, carry = state
            own = in_lane(fixed + carry, has_extra_axis(fixed + carry, loop.invars), lane)
            ends = zip(carry, loop.primitive.bind(*own, **loop.params))
            return after(lane), [
                lax.dynamic_update_index_in_dim(x, y, lane, y.ndim) for x, y in ends
            ]

        return lax.while_loop(lambda state: state[0] < self.width, finish, (after(-1), carry))[1]
