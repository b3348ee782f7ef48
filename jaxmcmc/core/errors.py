"""Errors in the user's terms, for a wrong call and for a function that fails as it is traced."""

import contextlib
import difflib
import functools
import inspect
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxmcmc.core.arrays import PyTree
from jaxmcmc.core.frame import keep_order
from jaxmcmc.core.names import named_leaves

# What NumPyro, PyMC, Stan, BlackJAX and emcee call our arguments.
_THEIR_WORDS = {
    "key": "rng_key rng seed random_seed",
    "logdensity": "logdensity_fn log_prob_fn log_prob logp",
    "init": "init_params initvals inits initial_position initial_state start x0",
    "kernel": "step sampler algorithm method moves",
    "data": "args kwargs observed",
    "constraints": "bounds transforms",
    "chains": "num_chains n_chains nwalkers",
    "draws": "num_samples n_samples samples iter iter_sampling nsteps num_steps",
    "warmup": "num_warmup iter_warmup tune burn burnin burn_in discard",
    "thin": "thinning thin_by",
    "keep": "var_names",
    "keep_warmup": "save_warmup collect_warmup",
    "progress": "progress_bar progressbar show_progress",
}
_KERNEL_WORDS = {
    "target_acceptance": "target_acceptance target_accept target_accept_prob adapt_delta",
    "max_depth": "max_depth max_tree_depth max_treedepth",
    "step_size": "step_size",
}

_NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
_SHAPES = "Numbers that set a shape or a loop's length belong in a closure, not in `data`."
_BLACKBOX = " To keep the function as it is, in NumPy or SciPy, pass mc.blackbox(logdensity)."
_LISTS = "A list or tuple stays one. For a vector, start from an array: jnp.array([0.0, 0.0])."

_SOLVER = "EquinoxRuntimeError"  # what Diffrax, Lineax and Optimistix raise
_FAILED_SOLVE = (
    "A sampler tries extreme parameters, and a solve that fails there must reject the proposal. "
    "With Diffrax, pass throw=False, and return "
    "jnp.where(solution.result == diffrax.RESULTS.successful, lp, -jnp.inf)."
)

_carried: dict[int, BaseException] = {}
_numbers = itertools.count()

# A phrase in the error of JAX or Python, and what it usually means.
_CAUSES = {
    "list": _LISTS,
    "tuple": _LISTS,
    "Shapes must be": _SHAPES,
    "Indexer must have integer": "A parameter is a real number unless `constraints` declares it "
    "mc.constraints.integer(low, high), and data that indexes needs an integer dtype.",
    "float32": "mc.sample computes in float64, but a JAX array that was made outside it is "
    "float32. Pass that array in `data`, or make it with NumPy.",
}


def checked_call[**Arguments, Returned](
    sampler: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    """Explain a wrong order or keyword in a call of `sampler(key, logdensity, ...)`."""
    parameters = inspect.signature(sampler).parameters
    leading = ", ".join(name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY)
    usage = f"The call is mc.{sampler.__name__}({leading}, ...)."

    @functools.wraps(sampler)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if unknown := kwargs.keys() - parameters.keys():
            hint = _keyword_hint(min(unknown), list(parameters))
            raise TypeError(f"mc.{sampler.__name__} has no argument {min(unknown)!r}. {hint}")
        if args and callable(args[0]):
            raise TypeError(f"A random key, such as jax.random.key(0), comes first. {usage}")
        if args[1:] and args[1] is not None and not callable(args[1]):
            raise TypeError(f"logdensity must be a function, not {type(args[1]).__name__}. {usage}")
        with callback_errors():
            return sampler(*args, **kwargs)

    return call


def carrier_of(error: BaseException) -> RuntimeError:
    """What a callback raises in its place. XLA passes on only an error's text."""
    _carried[number := next(_numbers)] = error
    text = "".join(traceback.format_exception(error))
    return RuntimeError(f"jaxmcmc callback error {number}:\n{text}")


@contextlib.contextmanager
def callback_errors() -> Iterator[None]:
    """Raise a callback's own error in place of XLA's report of it, and explain a solver's."""
    try:
        yield
    except Exception as report:
        number = re.search(r"jaxmcmc callback error (\d+)", str(report))
        if error := _carried.pop(int(number[1]), None) if number else None:
            raise error from error.__cause__
        if _SOLVER in str(report) and _FAILED_SOLVE not in getattr(report, "__notes__", ()):
            report.add_note(_FAILED_SOLVE)
        raise


def shown(position: PyTree, exactly: bool = False) -> str:
    """On one line, for a message."""
    with np.printoptions(threshold=1000 if exactly else 8, precision=17 if exactly else 6):
        return " ".join(str(jax.tree.map(lambda x: x if x.ndim else x.item(), position)).split())


def _keyword_hint(word: str, known: list[str]) -> str:
    for ours, theirs in _KERNEL_WORDS.items():
        if word in theirs.split() and "kernel" in known:
            return f"That is a setting of the kernel: kernel=mc.NUTS({ours}=...)."
    meant = [ours for ours in known if word in _THEIR_WORDS.get(ours, "").split()]
    meant += difflib.get_close_matches(word, known, cutoff=0.7)
    return f"Did you mean {meant[0]!r}?" if meant else f"It takes {', '.join(known)}."


@contextlib.contextmanager
def explained(
    function: Callable[..., Any], name: str, arguments: Sequence[PyTree], has_data: bool
) -> Iterator[None]:
    """Add the likely cause to an error in `function(*arguments)`, and what it was given."""
    try:
        yield
    except _NOT_TRACEABLE as error:
        raise TypeError(
            f"JAX cannot trace {name}. Use jax.numpy in place of numpy, math and scipy, and "
            "jnp.where in place of `if` or a boolean mask. Pass NumPy arrays and pandas objects "
            f"in `data`. {_SHAPES}{_BLACKBOX * (name == 'logdensity')}\n\n{error}"
        ) from error
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        _check_signature(function, name, len(arguments), has_data)
        given = ", and then ".join(map(_describe, arguments))
        error.add_note(f"{name} was given {given}{', which is `data`' * has_data}.")
        for cause in dict.fromkeys(why for sign, why in _CAUSES.items() if sign in str(error)):
            if "float32" not in cause or "float64" in str(error):
                error.add_note(cause)
        raise


def _check_signature(function: Callable[..., Any], name: str, count: int, has_data: bool) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(*range(count))
    except TypeError:
        hint = "`data` is given, so it comes last." if has_data else "no `data` is given."
        hint = "it is never given `data`." if name in ("init", "keep") else hint
        raise TypeError(
            f"{name} must take {count} argument{'s' * (count > 1)}, not "
            f"({', '.join(signature.parameters)}): {hint}"
            + " Gather several parameters in one position, such as a dict, and likewise the data."
            * (len(signature.parameters) > count)
        ) from None


def _describe(tree: PyTree) -> str:
    def kind(leaf: Any) -> str:
        if isinstance(leaf, jax.Array):
            return f"{leaf.dtype}{list(leaf.shape)}"
        return f"{type(leaf).__name__}{f' of {leaf.dtype}' if hasattr(leaf, 'dtype') else ''}"

    if jax.tree_util.all_leaves([ordered := keep_order(tree)]):
        return kind(tree)
    leaves = [f"{name}: {kind(leaf)}" for name, leaf in named_leaves(ordered)]
    return f"a {type(tree).__name__} ({', '.join(leaves[:12])}{', ...' * (len(leaves) > 12)})"
