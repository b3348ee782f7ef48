"""A float32 program that holds a NumPy array does not round that array for `sample`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc.tracing import staging

KEY = jax.random.key(0)
BRIEF = {"draws": 1, "warmup": 0, "diagnose": False}


def first_lp(logdensity, init=1e8, data=None):
    return mc.sample(KEY, logdensity, init, mc.RandomWalk(1e-12), data=data, **BRIEF).stats["lp"]


def misfit(x, y):
    return -jnp.sum((x - jnp.asarray(y)) ** 2)


@pytest.fixture
def nothing_forgotten(monkeypatch):
    monkeypatch.setattr(staging, "forget_conversions", pytest.fail)


def test_arguments_keep_their_digits(nothing_forgotten):
    y = np.array([1e8 + 1, 1e8])
    held = jax.make_jaxpr(lambda x: misfit(x, y))(0.0)
    assert np.all(first_lp(misfit, data=y) == -1)
    assert np.all(first_lp(misfit, mc.per_chain(y), np.full(2, 1e8)) == [[-2], [0]])
    assert held.consts[0].dtype == np.float32


@pytest.mark.parametrize("density", [misfit, lambda x, y: -jnp.sum(jax.lax.sub(x, y) ** 2)])
def test_closed_over_arrays_keep_their_digits_and_the_user_their_programs(density, compiling):
    y = np.array([1e8 + 1, 1e8])
    own = jax.jit(lambda x: density(x, y))
    own(0.0)
    assert np.all(first_lp(lambda x: density(x, y)) == -1)
    with compiling() as done:
        assert float(own(1e8)) == 0
    assert not done


def test_the_users_own_float32_arrays_are_not_taken_for_copies(nothing_forgotten):
    y = np.float32([1, 0, 5])[:2]
    held = jax.make_jaxpr(lambda x: misfit(x, y))(0.0)
    np.testing.assert_allclose(first_lp(lambda x: misfit(x, y) + misfit(x, 2 * y), 0.0), -5)
    assert held.consts[0].dtype == np.float32


@pytest.mark.slow
def test_a_jitted_helper_that_indexes_with_an_array():
    index, y = np.array([0, 0]), np.array([1e8 + 1, 1e8])
    helper = jax.jit(lambda x: x[index] - y)
    helper(np.zeros(1))
    for _ in range(2):
        assert np.all(first_lp(lambda x: -jnp.sum(helper(x) ** 2), np.full(1, 1e8)) == -1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (mc.RandomWalk(1.0), mc.constraints.interval(0, 1)),
        lambda: (mc.RandomWalk(np.ones(2)), mc.constraints.interval(np.zeros(2), None)),
        lambda: (mc.Independence(mc.dist.Normal(np.full(2, 0.5), 0.1)), None),
    ],
)
def test_one_object_serves_both_precisions(make):
    kernel, constraints = make()
    arguments = KEY, lambda x: -x @ x, np.full(2, 0.5), kernel
    options = {"constraints": constraints, "draws": 2, "warmup": 0}

    def single():
        return jax.make_jaxpr(lambda: mc.run(*arguments, **options).draws)()

    held = single()
    assert mc.sample(*arguments, **options, diagnose=False).draws.dtype == np.float64
    assert held.out_avals == single().out_avals
