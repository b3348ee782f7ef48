"""`run` and `step` under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxmcmc as mc
from jaxmcmc import constraints, dist

KEY = jax.random.key(0)
FIXED = mc.RandomWalk(scale=2.0)


def normal(x, data):
    return -(((x - data[0]) / data[1]) ** 2) / 2


@pytest.mark.slow
def test_fifty_posteriors_are_each_tuned_on_their_own(expect):
    means, sds = np.linspace(-5, 5, 50), np.logspace(-2, 3, 50)

    def fit(key, data):
        return mc.run(key, normal, 0.0, mc.RandomWalk(), data=data, draws=4000)

    result = jax.jit(jax.vmap(fit))(jax.random.split(KEY, 50), (means, sds))
    assert result.draws.shape == (50, 4, 4000) and result.draws.dtype == np.float32
    z = (np.moveaxis(np.asarray(result.draws), 0, -1) - means) / sds
    expect(z, 0), expect(z**2, 1)
    assert np.all(abs(np.asarray(result.acceptance_rate) - 0.3) < 0.1)
    assert not result.problems
    assert result.summary()["x"]["mean"].shape == (50,)
    assert "x" in str(jax.tree.map(lambda x: x[0], result).summary())


def test_bad_traced_values_set_flags():
    def fit(start, scale, centre):
        kernel, data = mc.RandomWalk(scale=scale), (centre, 1.0)
        return mc.run(
            KEY, normal, start, kernel, data=data, constraints=constraints.positive, draws=4000
        )

    rows = np.array([[1, 1.5, 0], [-1, 1.5, 0], [1, -1.5, 0], [1, 1.5, np.nan]])
    found = {(p[:5], p.kind) for p in jax.jit(jax.vmap(fit))(*rows.T).problems}
    assert found >= {("Run 1", "start"), ("Run 2", "setting"), ("Run 3", "start")}
    assert not any(run == "Run 0" for run, _ in found)


def test_a_wide_interval_is_not_called_improper():
    wide = constraints.interval(0, 1e12)
    assert not mc.run(KEY, lambda x: 0.0, 1.0, FIXED, constraints=wide, draws=4000).problems


@pytest.mark.slow
def test_run_goes_on_from_its_state_under_scan(expect):
    def stage(state, inputs):
        key, centre = inputs
        result = mc.run(key, normal, state, FIXED, data=(centre, 1.0), warmup=100)
        return result.state, result.draws

    state = mc.run(KEY, normal, 0.0, FIXED, data=(0.0, 1.0)).state
    _, draws = jax.lax.scan(stage, state, (jax.random.split(KEY, 3), jnp.arange(3.0)))
    expect(np.moveaxis(np.asarray(draws), 0, -1), np.arange(3))


def mixed(p, centre):
    return -((p["x"] - centre) ** 2) / 2 + 2 * jnp.log(p["g"]) - p["g"]


MIXED = mc.Gibbs({"g": mc.Conditional(lambda p, centre: dist.Gamma(3, 1)), "x": mc.RandomWalk()})
START = {"g": 1, "x": 0}


@pytest.mark.slow
def test_run_under_shard_map(expect):
    def fit(key, centre):
        return mc.run(key, mixed, START, MIXED, data=centre, draws=2000)

    mesh, spec = Mesh(np.array(jax.devices()[:1]), ("runs",)), PartitionSpec("runs")
    sharded = jax.shard_map(jax.vmap(fit), mesh=mesh, in_specs=spec, out_specs=spec)
    result = jax.jit(sharded)(jax.random.split(KEY, 2), jnp.arange(2.0))
    expect(np.moveaxis(np.asarray(result.draws["x"]), 0, -1), np.arange(2))
    assert not result.problems


def test_step_under_scan_vmap_and_jit_with_traced_data(expect):
    def chain(key, centre):
        sampler, keys = MIXED.bind(mixed, centre), jax.random.split(key, 3000)
        state = sampler.warmup(keys[0], sampler.init(keys[1], START), 500)

        def step(state, key):
            state, info = sampler.step(key, state)
            return state, (state.position, info.blocks["x"].accepted)

        return jax.lax.scan(step, state, keys[2:])[1]

    with jax.debug_key_reuse(True), jax.checking_leaks():
        draws, accepted = jax.jit(jax.vmap(chain))(jax.random.split(KEY, 4), jnp.arange(4.0))
    expect(draws["x"] - np.arange(4.0)[:, None], 0), expect(draws["g"], 3)
    assert 0.15 < accepted.mean() < 0.5


def test_refresh_follows_new_data_without_compiling(compiling):
    sampler = FIXED.bind(normal, (0.0, 1.0), constraints.positive)
    state, _ = sampler.step(KEY, sampler.init(KEY, 1))
    with compiling() as compiled:
        rebound = FIXED.bind(normal, (5.0, 1.0), constraints.positive)
        fresh = rebound.refresh(state)
        rebound.step(KEY, fresh)
    assert not compiled
    assert fresh.position == state.position
    assert fresh.point.lp == pytest.approx(normal(float(state.position), (5, 1)))


def test_step_flags_bad_traced_values():
    def valid(start, scale):
        return mc.RandomWalk(scale=scale).bind(jnp.log).init(KEY, start).valid

    assert jax.vmap(valid)(jnp.array([1.0, -1, 1]), jnp.array([1.0, 1, -1])).tolist() == [1, 0, 0]


def test_a_float32_position_stays_float32_in_float64_mode(x64):
    start = jax.tree.map(np.float32, START)
    bounds = {"x": constraints.interval(-9, 9)}
    result = jax.eval_shape(lambda: mc.run(KEY, mixed, start, MIXED, data=1.0, constraints=bounds))
    assert {x.dtype for x in result.draws.values()} == {np.dtype(np.float32)}


def test_draws_have_no_derivative_but_functions_of_stopped_draws_do():
    def draws(centre):
        return mc.run(KEY, normal, 0.0, FIXED, data=(centre, 1.0), draws=4000).draws

    with pytest.raises(TypeError, match="stop_gradient"):
        jax.grad(lambda centre: draws(centre).mean())(1.0)
    assert np.isnan(jax.jvp(lambda centre: draws(centre).mean(), (1.0,), (1.0,))[1])

    def surrogate(centre):  # its gradient is the covariance of x and the score, which is 1
        x = jax.lax.stop_gradient(draws(centre))
        return jnp.mean((x - x.mean()) * normal(x, (centre, 1.0)))

    assert jax.grad(surrogate)(1.0) == pytest.approx(1, abs=0.1)


SHIFT = 0.0


def test_a_global_in_a_users_kernel_is_seen(monkeypatch):
    class Drift(mc.Kernel):
        def move(self, target, key, point, tuning):
            return target.evaluate(point.x + SHIFT), mc.Info(None, {}, {})

    for shift in 1.0, 4.0:
        monkeypatch.setitem(globals(), "SHIFT", shift)
        assert np.all(mc.run(KEY, jnp.sin, 0.0, Drift(), warmup=0, draws=1).draws == shift)
        sampler = Drift().bind(jnp.sin)
        assert sampler.step(KEY, sampler.init(KEY, 0.0))[0].position == shift
