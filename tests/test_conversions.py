"""A float32 program that holds a NumPy array does not round that array for `sample`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc


@pytest.fixture
def cleared(monkeypatch):
    """Stands in for `jax.clear_caches`, which would slow every later test."""
    held, calls = [], []
    monkeypatch.setattr(jax, "clear_caches", lambda: calls.append(held.clear()))
    return held, calls


def first_lp(logdensity, init=1e8, data=None):
    kernel, options = mc.RandomWalk(1e-12), {"draws": 1, "warmup": 0, "diagnose": False}
    return mc.sample(jax.random.key(0), logdensity, init, kernel, data=data, **options).stats["lp"]


def misfit(x, y):
    return -jnp.sum((x - jnp.asarray(y)) ** 2)


def test_arguments_keep_their_digits(cleared):
    y = np.array([1e8 + 1, 1e8])
    cleared[0].append(jax.make_jaxpr(lambda x: misfit(x, y))(0.0))
    assert np.all(first_lp(misfit, data=y) == -1)
    assert np.all(first_lp(misfit, mc.per_chain(y), np.full(2, 1e8)) == [[-2], [0]])
    assert not cleared[1]


def test_closed_over_arrays_keep_their_digits(cleared):
    y = np.array([1e8 + 1, 1e8])
    cleared[0].append(jax.make_jaxpr(lambda x: misfit(x, y))(0.0))
    assert np.all(first_lp(lambda x: misfit(x, y)) == -1)


def test_a_copy_that_stays_in_use_is_refused(cleared):
    y = np.array([1e8 + 1, 1e8])
    trace = jax.make_jaxpr(lambda x: misfit(x, y))(0.0)
    with pytest.raises(ValueError, match="closes over a NumPy array"):
        first_lp(lambda x: misfit(x, y))
    assert trace.consts[0].dtype == np.float32


def test_the_users_own_float32_arrays_clear_nothing(cleared):
    y = np.float32([1, 0, 5])[:2]
    cleared[0].append(jax.make_jaxpr(lambda x: misfit(x, y))(0.0))
    np.testing.assert_allclose(first_lp(lambda x: misfit(x, y) + misfit(x, 2 * y), 0.0), -5)
    assert not cleared[1]


@pytest.mark.slow
def test_a_jitted_helper_that_indexes_with_an_array():
    index, y = np.array([0, 0]), np.array([1e8 + 1, 1e8])
    helper = jax.jit(lambda x: x[index] - y)
    helper(np.zeros(1))
    assert np.all(first_lp(lambda x: -jnp.sum(helper(x) ** 2), np.full(1, 1e8)) == -1)
