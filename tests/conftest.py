import collections
import contextlib

import jax
import numpy as np
import numpyro  # noqa: F401  (before ArviZ, whose lazy import of it loses a submodule)
import pytest

import jaxmcmc as mc
from jaxmcmc.core import backend
from jaxmcmc.sampling import programs

_compilations = []
_pretending = jax.make_user_context(False)  # keeps these traces apart in jit's caches


def _record(event, duration, **details):
    if event == "/jax/core/compile/backend_compile_duration":
        _compilations.append(details)


jax.monitoring.register_event_duration_secs_listener(_record)


@pytest.fixture
def compiling():
    """`with compiling() as done:` lists what XLA compiled inside the block."""

    @contextlib.contextmanager
    def watch():
        before, done = len(_compilations), []
        yield done
        done.extend(_compilations[before:])

    return watch


@pytest.fixture
def accelerator(monkeypatch):
    """Every job takes an accelerator's code: on the GPU if there is one, and else on the CPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(backend, "_SMALL_JOB", 0)
    monkeypatch.setattr(programs, "_cache", collections.OrderedDict())
    with _pretending(True):
        yield


@pytest.fixture
def unmapped(monkeypatch):
    """Hierarchies keep their funnels, for tests of how the kernels themselves cope."""
    monkeypatch.setattr("jaxmcmc.hmc.base.mapped", lambda target, recentre: target)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def expect():
    """Assert that the mean of a (chain, draw, ...) array is within 4 standard errors of a value."""

    def check(values, mean):
        values = np.asarray(values, float)
        error, standard = values.mean(axis=(0, 1)) - mean, mc.diagnostics.mcse(values)
        assert np.all(standard < 0.1 * values.std(axis=(0, 1))), "too few draws to tell"
        assert np.all(np.abs(error) < 4 * standard), f"off by {error}, standard error {standard}"

    return check
