"""JAX's program format, and the one evaluator of it.

Every analysis or rewriting of a trace is a *rule* for `evaluate`: a function from an equation and
the values of its inputs to those of its results. The values may be arrays, or facts about them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params

from jaxmcmc.core.arrays import PyTree, is_float

__all__ = ["Jaxpr", "Primitive"]

type Values = list[Any]
type Rule = Callable[[Equation, Values], Sequence[Any]]
type Run = Callable[[Jaxpr, Values], Values]
type Source = tuple[str | None, int | None]
"""The file and line where a function is defined."""

_KINDS = {
    **dict.fromkeys(("jit", "eval_jaxpr"), "call"),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", "call_hi_primitive"), "custom"),
    "remat2": "checkpoint",
    "cond": "cond",
    "scan": "scan",
    "while": "while",
}
CALLS = ("call", "checkpoint", "custom")
"""The kinds of equation that only run their `body`, unless they are differentiated."""


class Equation:
    """One application of a primitive."""

    def __init__(self, raw: JaxprEqn) -> None:
        self._raw, self.primitive, self.params = raw, raw.primitive, raw.params
        self.name = raw.primitive.name

    def __hash__(self) -> int:
        return id(self._raw)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Equation) and self._raw is other._raw

    @property
    def inputs(self) -> list[Any]:
        """Their types."""
        return [atom.aval for atom in self._raw.invars]

    @property
    def outputs(self) -> list[Any]:
        return [variable.aval for variable in self._raw.outvars]

    @property
    def kind(self) -> str | None:
        """One of `CALLS`, or "cond", "scan" or "while" if `jax.lax` could write it; else None."""
        kind, params = _KINDS.get(self.name), self.params
        if kind is None or kind in CALLS:
            return kind
        batched = kind == "while" and params["cond_jaxpr"].out_avals[0].shape
        plain = all(isinstance(each, jax.core.ShapedArray) for each in self.inputs)
        return kind if plain and not batched and not params.get("branches_platforms") else None

    @property
    def inner(self) -> list[Jaxpr]:
        """Every trace that it runs."""
        return [self.body] if self.kind == "custom" else list(jaxprs_in_params(self.params))

    @functools.cached_property
    def body(self) -> Jaxpr:
        """What a call runs, or a loop at each turn."""
        for key in "jaxpr", "call_jaxpr", "body_jaxpr":
            if key in self.params:
                return self.params[key]
        return jax.make_jaxpr(lambda *x: self.primitive.to_lojax(*x, **self.params))(*self.inputs)

    @property
    def test(self) -> Jaxpr:
        """Of a `while`."""
        return self.params["cond_jaxpr"]

    @property
    def branches(self) -> Sequence[Jaxpr]:
        return self.params["branches"]

    @property
    def rule_sources(self) -> set[Source]:
        """Where a function with a custom derivative is defined, and that derivative."""
        rules = (self.params[key] for key in ("jvp_jaxpr_fun", "bwd") if key in self.params)
        calls = (each.body for each in equations(self.body) if each.name == "eval_jaxpr")
        return set(map(source_of, (self.body, *rules, *calls)))

    @property
    def callers(self) -> list[str]:
        """The files on the stack when it was traced, innermost first."""
        traceback = self._raw.source_info.traceback
        return [code.co_filename for code in traceback.raw_frames()[0]] if traceback else []

    def split(self, values: Values) -> tuple[Values, Values, Values]:
        """The inputs of a loop.

        For `while`, the test's constants, the body's, and the carry. For `scan`, the constants,
        the carry, and the scanned arrays.
        """
        if self.name == "while":
            first = self.params["cond_nconsts"]
            second = first + self.params["body_nconsts"]
        else:
            scanned = sum(a.ndim > b.ndim for a, b in zip(self.inputs, self.body.in_avals))
            carried = sum(a.ndim == b.ndim for a, b in zip(self.outputs, self.body.out_avals))
            second = len(values) - scanned
            first = second - carried
        return values[:first], values[first:second], values[second:]

    def bind(self, values: Sequence[Any], **changes: Any) -> Values:
        """Its results for these inputs, with some settings changed."""
        params = self.primitive.get_bind_params(self.params | changes)
        with source_info_util.user_context(self._raw.source_info.traceback), self._raw.ctx.manager:
            results = self.primitive.bind(*values, **params)
        return results if self.primitive.multiple_results else [results]

    def rebuild(
        self, values: Values, run: Run, array: Callable[[Any], Any] = lambda x: x
    ) -> Values:
        """Like `bind`, for an equation of some `kind`, with `run` evaluating the traces inside.

        `run` must return arrays. `array` makes one of a value that a loop or branch reads itself.
        """
        match self.kind:
            case "cond":
                calls = [functools.partial(run, each, values[1:]) for each in self.branches]
                return lax.switch(array(values[0]), calls)
            case "while":
                tested, fixed, carry = self.split(values)
                return lax.while_loop(
                    lambda carry: run(self.test, tested + carry)[0],
                    lambda carry: run(self.body, fixed + carry),
                    list(map(array, carry)),
                )
            case "scan":
                fixed, carry, scanned = self.split(values)

                def turn(carry: Values, row: Values) -> tuple[Values, Values]:
                    results = run(self.body, fixed + carry + row)
                    return results[: len(carry)], results[len(carry) :]

                settings = {key: self.params[key] for key in ("length", "reverse", "unroll")}
                carry, rows = lax.scan(turn, list(map(array, carry)), scanned, **settings)
                return carry + rows
            case "checkpoint":
                settings = {"policy": self.params["policy"]}
                settings["prevent_cse"] = bool(self.params["prevent_cse"])
                return jax.checkpoint(lambda: run(self.body, values), **settings)()
            case "custom":
                return self._with_derivative(run)(*map(array, values))
        return run(self.body, values)

    def _with_derivative(self, run: Run) -> Callable[..., Values]:
        """The function with its custom derivative, which `run` evaluates too."""

        def through(function: Callable[[], PyTree]) -> PyTree:
            jaxpr, output = jax.make_jaxpr(function, return_shape=True)()
            return jax.tree.unflatten(jax.tree.structure(output), run(jaxpr, []))

        def primal(*values: Any) -> Values:
            return run(self.body, list(values))

        if self.name == "custom_jvp_call":
            forward: Any = jax.custom_jvp(primal)
            forward.defjvp(lambda x, dx: through(lambda: jax.jvp(lambda *x: self.bind(x), x, dx)))
            return forward
        reverse: Any = jax.custom_vjp(primal)
        closed_over = (None,) * self.params.get("num_consts", 0)
        reverse.defvjp(
            lambda *values: through(lambda: self._vjp(values)),
            lambda pull, cotangents: closed_over + through(lambda: pull(cotangents)),
        )
        return reverse

    def _vjp(self, values: Sequence[Any]) -> tuple[Values, Callable[..., Any]]:
        """With respect to the arguments: JAX refuses to differentiate what a rule closes over."""
        first = self.params.get("num_consts", 0)
        return jax.vjp(lambda *free: self.bind([*values[:first], *free]), *values[first:])

    def derivative(self) -> Jaxpr | None:
        """The trace of a custom rule, which JAX would put off until it is needed; None if none."""

        def pull_back(*values: Any) -> PyTree:
            results, pull = self._vjp(values)
            return results, pull([_cotangent(x) for x in results])

        try:
            return jax.make_jaxpr(pull_back)(*self.inputs)
        except Exception:  # a rule may raise anything, and only a kernel that needs it should care
            return None


def _cotangent(x: jax.Array) -> Any:
    real = jnp.issubdtype(x.dtype, jnp.inexact)
    return x if real else jax.custom_derivatives.zero_from_primal(x)


def evaluate(
    jaxpr: Jaxpr,
    arguments: Sequence[Any],
    rule: Rule = Equation.bind,
    constant: Callable[[Any, Any], Any] = lambda value, kind: value,
) -> Values:
    """The results of a trace under `rule`. `constant(value, type)` stands for each of its own."""
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        known[variable] = constant(value, variable.aval)

    def read(atoms: Sequence[Any]) -> Values:
        return [constant(x.val, x.aval) if isinstance(x, Literal) else known[x] for x in atoms]

    for raw in jaxpr.eqns:
        known.update(zip(raw.outvars, rule(Equation(raw), read(raw.invars)), strict=True))
    return read(jaxpr.outvars)


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    return map(Equation, jaxpr.eqns)


def input_types(jaxpr: Jaxpr) -> list[Any]:
    return jaxpr.in_avals


def output_types(jaxpr: Jaxpr) -> list[Any]:
    return jaxpr.out_avals


def source_of(function: Any) -> Source:
    """Of a trace, or of a derivative rule."""
    return function.debug_info.func_filename, function.debug_info.func_lineno


def open_up(jaxpr: Jaxpr, order: Callable[[Any], Any] = lambda _: 0) -> tuple[Jaxpr, Values]:
    """The trace with its constants as leading inputs, and their values, sorted by `order`.

    A cache can keep such a trace without keeping any array or tracer.
    """
    pairs = sorted(zip(jaxpr.constvars, jaxpr.consts), key=lambda pair: order(pair[1]))
    inputs = [*(variable for variable, _ in pairs), *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=inputs), [value for _, value in pairs]


def index_arithmetic(jaxpr: Jaxpr) -> set[Equation]:
    """The equations whose integers may end up as an index, or steer a loop."""

    def integers(atoms: Sequence[Any]) -> set[Var]:
        variables = (x for x in atoms if isinstance(x, Var))
        return {x for x in variables if not is_float(getattr(x.aval, "dtype", float))}

    needed, found = integers(jaxpr.outvars), set()
    for raw in reversed(jaxpr.eqns):
        steers = raw.primitive.name.startswith(("gather", "scatter", "dynamic_", "scan", "while"))
        if steers or not needed.isdisjoint(raw.outvars):
            needed |= integers(raw.invars)
            found.add(Equation(raw))
    return found
