"""PyTensor graphs as functions: in JAX for densities, and in NumPy for random draws."""

import functools
import importlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
lazy import pymc
lazy import pytensor
lazy from pytensor.compile import SharedVariable
lazy from pytensor.graph import FunctionGraph, clone_replace, graph_inputs

type Variables = Mapping[str, Any]

_HARMLESS = "Skipping .* Op|Explicitly requested dtype"
"""PyTensor's warning that JAX checks no shapes, and JAX's that a float32 run has no float64."""


def in_jax(inputs: Variables, outputs: Variables) -> Callable[[Variables], dict[str, Any]]:
    """A function between dicts, at the precision of its caller. The graph must hold no data."""
    if any(isinstance(each, SharedVariable) for each in graph_inputs(outputs.values())):
        raise ValueError("The model's log density is random, as with a Minibatch or a Simulator.")
    graph = FunctionGraph(list(inputs.values()), list(outputs.values()), clone=True)
    convert = _converter()
    mode = pytensor.compile.get_mode("JAX").including("local_check_parameter_to_ninf_switch")
    mode.optimizer.rewrite(graph)

    @functools.cache
    def converted(x64: bool) -> Callable[..., Any]:
        with jax.ensure_compile_time_eval():
            return convert(graph)

    def function(values: Variables) -> dict[str, Any]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _HARMLESS)
            results = converted(jax.enable_x64.value)(*(values[name] for name in inputs))
        return dict(zip(outputs, results))

    return function


def in_numpy(inputs: list[Any], outputs: list[Any], seed: Any) -> Callable[..., list[np.ndarray]]:
    """It compiles nothing, which for most models would take longer than the draws do."""
    # Inner graphs, such as a scan's, would go to a C compiler whatever the mode.
    no_compiler = pytensor.config.change_flags(cxx="")
    mode = pytensor.compile.Mode("py", "minimum_compile")
    function = no_compiler(pymc.compile)(inputs, outputs, seed, mode, on_unused_input="ignore")
    return no_compiler(
        lambda *values: function(*map(np.asarray, values, (x.dtype for x in inputs)))
    )


def data_of(outputs: list[Any]) -> dict[Any, np.ndarray]:
    """A copy of what each `pm.Data`, and each dimension's length, holds now."""
    shared = (x for x in graph_inputs(outputs) if isinstance(x, SharedVariable))
    return {x: x.get_value() for x in shared if hasattr(x.type, "dtype")}


def frozen(outputs: Variables, data: Mapping[Any, Any], others: Any = ()) -> dict[str, Any]:
    """The graphs with constants in place of the data, and with any `others` replaced."""
    constants = {x: x.type.make_constant(x.type.filter(value)) for x, value in data.items()}
    replaced = clone_replace(list(outputs.values()), constants | dict(others))
    return dict(zip(outputs, replaced))


def _converter() -> Callable[..., Any]:
    """Importing it sets JAX's precision for the whole process, which is undone here.

    `pymc.sampling.jax` would also split the CPU into 100 devices.
    """
    before = jax.enable_x64.get_global()
    dispatch = importlib.import_module("pytensor.link.jax.dispatch")
    jax.config.update("jax_enable_x64", before)
    return dispatch.jax_funcify
