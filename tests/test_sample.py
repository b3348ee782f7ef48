"""What `sample` promises: the same bits, no needless compiling, and every form of input."""

import dataclasses
import gc
import os
import pickle
import subprocess
import sys
import tracemalloc
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmcmc as mc
from jaxmcmc.core import backend
from jaxmcmc.core.arrays import template_of
from jaxmcmc.sampling import threads
from jaxmcmc.tracing.staging import stage

KEY = jax.random.key(0)
WALK, FIXED = mc.RandomWalk(), mc.RandomWalk(scale=1.5)
pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")


def normal(x, centre):
    return -jnp.sum((x - centre) ** 2) / 2


def sample(kernel=WALK, init=None, key=KEY, **settings):
    init = np.zeros(2) if init is None else init
    return mc.sample(
        key, normal, init, kernel, **{"data": np.ones(2), "diagnose": False} | settings
    )


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.mark.slow
@pytest.mark.parametrize("chains", [4, 35])
def test_threads_and_the_progress_bar_change_no_bit(chains, monkeypatch, capsys):
    monkeypatch.setattr(threads, "cores", lambda: 1)
    quiet = sample(chains=chains, draws=3000, progress=False)
    assert not capsys.readouterr().err
    monkeypatch.setattr(threads, "cores", lambda: 3)
    assert_same(quiet, sample(chains=chains, draws=3000, progress=True))
    assert "100%" in capsys.readouterr().err
    assert len(np.unique(quiet.draws[:, -1, 0])) == chains


@pytest.mark.parametrize("kernel", [WALK, FIXED], ids=["tuned", "fixed"])
def test_a_shorter_run_is_a_prefix(kernel):
    long = sample(kernel, draws=300_001)
    for draws in 1, 777:
        assert_same(sample(kernel, draws=draws).draws, long.draws[:, :draws])
    assert not np.any(sample(kernel, key=jax.random.key(1)).draws[:, -1] == long.draws[:, 999])


@pytest.mark.parametrize(("kernel", "thin"), [(WALK, 7), (FIXED, 1001)])
def test_thinning_is_slicing(kernel, thin):
    settings = {"warmup": 2500, "keep_warmup": True}
    whole = sample(kernel, draws=200 * thin, **settings)
    thinned = sample(kernel, draws=200, thin=thin, **settings)
    assert whole.warmup_draws.shape == (4, 2500, 2)
    kept = jax.tree.map(lambda x: x[:, thin - 1 :: thin], (whole.draws, whole.warmup_draws))
    assert_same((thinned.draws, thinned.warmup_draws), kept)
    assert_same(thinned.stats["lp"], whole.stats["lp"][:, thin - 1 :: thin])
    assert_same(thinned.acceptance_rate, whole.acceptance_rate)
    moved = np.any(np.diff(whole.draws, axis=1, prepend=whole.warmup_draws[:, -1:]), axis=-1)
    np.testing.assert_allclose(whole.acceptance_rate, moved.mean(axis=1))
    assert_same(whole.draws[:, :10], sample(kernel, draws=10, warmup=2500).draws)


def test_a_chain_does_not_depend_on_the_other_chains():
    four = sample(FIXED).draws
    assert_same(sample(FIXED, chains=1).draws, four[:1])
    np.testing.assert_allclose(sample(FIXED, chains=35).draws[:4], four, atol=1e-10)


@pytest.mark.parametrize("kernel", [WALK, FIXED], ids=["tuned", "fixed"])
def test_run_agrees_with_sample(kernel, x64):
    settings = {"data": np.ones(2), "warmup": 333, "draws": 123, "thin": 7}
    pure, host = mc.run(KEY, normal, np.zeros(2), kernel, **settings), sample(kernel, **settings)
    assert isinstance(pure.draws, jax.Array) and type(host.draws) is np.ndarray
    np.testing.assert_allclose(pure.draws, host.draws, atol=1e-6)
    np.testing.assert_allclose(pure.acceptance_rate, host.acceptance_rate)


def test_new_data_kernels_lambdas_and_settings_compile_nothing(compiling, expect):
    def fit(i):
        kernel = mc.Gibbs(
            {
                "a": mc.RandomWalk(scale=2.0 + i / 50),
                "b": mc.Conditional(lambda p, d: mc.dist.Normal(d["centre"], 1)),
            }
        )
        return mc.sample(
            jax.random.key(i),
            lambda p, d: normal(p["a"], d["centre"]) + normal(p["b"], d["centre"]),
            {"a": i, "b": 0.0},
            kernel,
            data={"centre": i, "label": "text"},
            constraints={"a": mc.constraints.interval(-20 - i, 70)},
            draws=20_000 + i,
            warmup=500 + i,
            diagnose=False,
        )

    with compiling() as first:
        fit(0)
    keys = len(jax.live_arrays())
    with compiling() as later:
        for i in range(1, 50):
            result = fit(i)
    assert first and not later
    expect(result.draws["b"], 49)
    gc.collect()
    assert len(jax.live_arrays()) <= keys + 2


CENTRE = 0.0


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_edited_globals_and_refilled_arrays_are_seen(wrap, monkeypatch, expect):
    closed, given = np.zeros(3), np.zeros(3)
    logdensity = wrap(lambda x, data: normal(x, CENTRE + closed + data))

    def draws():
        return mc.sample(KEY, logdensity, 0.0, FIXED, data=given).draws

    expect(draws(), 0)
    given[:] = 1
    expect(draws(), 1)
    closed[:] = 2
    expect(draws(), 3)
    monkeypatch.setitem(globals(), "CENTRE", 4.0)
    expect(draws(), 7)


def shift(x):
    return x - CENTRE


def body(_, x):
    return shift(x)


def scanned(x, _):
    return shift(x), None


JITTED = jax.jit(shift)
HELPERS = {
    "jit": JITTED,
    "scan": lambda x: jax.lax.scan(scanned, x, length=1)[0],
    "fori_loop": lambda x: jax.lax.fori_loop(0, 1, body, x),
    "cond": lambda x: jax.lax.cond(x > 0, shift, shift, x),
    "checkpoint": jax.checkpoint(shift),
    "jit under map": lambda x: jax.lax.map(lambda y: JITTED(y), x[None])[0],
    "jit under vmap": lambda x: jax.vmap(JITTED)(x[None])[0],
}


@pytest.mark.parametrize("helper", HELPERS)
def test_a_global_is_seen_in_helpers_whose_trace_jax_remembers(helper, monkeypatch):
    def staged():
        return stage(lambda x: HELPERS[helper](x), template_of(np.float32(0)), name="logdensity")

    before = staged()
    assert staged().trace == before.trace  # so nothing compiles again
    monkeypatch.setitem(globals(), "CENTRE", 4.0)
    assert staged()(np.float32(5)) == 1


def test_a_density_with_no_helper_that_outlives_it_is_traced_once():
    calls = []

    def logdensity(x):
        calls.append(x)
        x = jax.lax.scan(lambda carry, _: (2 * carry, None), x, length=2)[0]
        spread = jnp.searchsorted(x, x).sum() + jnp.linalg.slogdet(jnp.diag(x))[1]
        return mc.targets.mixture(x.at[jnp.arange(2)].add(1)).sum() + jnp.cumsum(x)[1] + spread

    for _ in range(2):  # at first sight, a second trace shows that it has no state
        calls.clear()
        stage(logdensity, template_of(np.ones(3, "f")), name="logdensity")
    assert len(calls) == 1


def test_a_global_in_a_users_kernel_is_seen(monkeypatch):
    class Drift(mc.Kernel):
        def move(self, target, key, point, tuning):
            return target.evaluate(point.x + CENTRE), mc.Info(None, {}, {})

    assert np.all(sample(Drift(), warmup=0, draws=1).draws == 0)
    monkeypatch.setitem(globals(), "CENTRE", 4.0)
    assert np.all(sample(Drift(), warmup=0, draws=1).draws == 4)


def test_compiled_programs_do_not_keep_arrays_alive():
    def fit():
        closed, given = np.zeros(5), np.zeros(5)
        mc.sample(KEY, lambda x, data: normal(x, data + closed), 0.0, FIXED, data=given)
        return weakref.ref(closed), weakref.ref(given)

    references = fit()
    gc.collect()
    assert all(reference() is None for reference in references)


def test_memory_follows_the_kept_draws():
    def fit(warmup):
        return sample(FIXED, np.zeros(1000), data=0.0, chains=1, draws=200, thin=100, warmup=warmup)

    fit(1)
    tracemalloc.start()
    result = fit(20_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * result.draws.nbytes + 2**22


def test_a_compiled_run_holds_no_step_that_it_discards():
    def fit(key):
        settings = {"draws": 1000, "thin": 100, "warmup": 1_000_000, "chains": 1, "data": 0.0}
        return mc.run(key, normal, jnp.zeros(1000), FIXED, **settings).draws

    memory = jax.jit(fit).lower(KEY).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * memory.output_size_in_bytes == 8 * 10**6


STILL = mc.RandomWalk(scale=1e-12)


def starts(init, **settings):
    return sample(STILL, init, draws=1, warmup=0, **settings).draws[:, 0]


def test_every_form_of_init():
    stacked = np.arange(6.0).reshape(3, 2)
    np.testing.assert_allclose(starts(jnp.array([1, 2])), [[1, 2]] * 4)
    np.testing.assert_allclose(starts(mc.per_chain(stacked)), stacked, atol=1e-9)
    drawn = starts(lambda key: jax.random.normal(key, (2,)))
    assert len(np.unique(drawn.round(6))) == 8
    assert_same(starts(lambda key: jax.random.normal(key, (2,)), chains=2), drawn[:2])
    assert starts(np.zeros((4, 2))).shape == (4, 4, 2)


def test_a_state_keeps_its_place_and_tuning():
    first = pickle.loads(pickle.dumps(sample(chains=3)))
    assert_same(first.state.position, first.draws[:, -1])
    second = sample(init=first.state, key=jax.random.key(1))
    assert_same(second.state.tuning, first.state.tuning)
    refused = ~second.stats["accepted"][:, 0]
    assert refused.any()
    assert_same(second.draws[refused, 0], first.draws[refused, -1])
    np.testing.assert_allclose(starts(first.state), first.draws[:, -1])
    retuned = sample(init=sample(FIXED).state)
    assert retuned.state.tuning.learnt.all()


def test_keep_stores_a_function_of_the_position():
    result = sample(FIXED, keep=lambda x: {"sum": x.sum(), "up": x[0] > 1}, keep_warmup=True)
    x = sample(FIXED).draws
    assert_same(result.draws, {"sum": x.sum(axis=-1), "up": x[..., 0] > 1})
    assert_same(result.state.position, x[:, -1])
    assert result.warmup_draws["up"].shape[0] == 4


def test_precision_is_chosen_without_touching_jax():
    before = dict(jax.config.values)
    assert sample(FIXED, dtype=jnp.float32).draws.dtype == np.float32
    seen = []

    def logdensity(x, data):
        seen.extend(
            [x.dtype, data["floats"].dtype, data["counts"].mean().dtype, data["rows"].dtype]
        )
        assert data["bytes"].dtype == np.int64  # or 2 * y - 1 would wrap around
        return normal(x, data["rows"])

    data = {"floats": jnp.ones(2), "counts": jnp.arange(3), "rows": [[1.0, 2], [3, 4]]}
    data["bytes"] = np.arange(2, dtype=np.uint8)
    assert mc.sample(KEY, logdensity, jnp.zeros(2), FIXED, data=data).draws.dtype == np.float64
    assert set(seen) == {np.dtype(np.float64)}
    assert dict(jax.config.values) == before


def test_a_table_reads_as_a_data_frame_does(expect):
    def logdensity(x, d):
        assert len(d) == 2 and d.shape == (2, 3) and list(d.columns) == ["y", "name", "w"]
        assert "w" in d and d.y is d["y"] and d[["w", "y"]].values.shape == (2, 2)
        return normal(x, d[["w", "y"]].to_numpy()[:, 1] + len(d))

    table = pd.DataFrame({"y": [1.0, 2.0], "name": ["a", "b"], "w": [7, 9]})
    for data in table, table.to_records(index=False):
        expect(mc.sample(KEY, logdensity, 0.0, FIXED, data=data).draws, 3.5)


def test_import_changes_no_setting_and_loads_no_matplotlib():
    script = (
        "import os, sys, jax; before = dict(jax.config.values), dict(os.environ); import jaxmcmc;"
        "assert all(jax.config.values[name] == value for name, value in before[0].items());"
        "assert dict(os.environ) == before[1] and 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_legacy_and_rbg_keys(expect):
    assert_same(sample(FIXED, key=jax.random.PRNGKey(0)).draws, sample(FIXED).draws)
    expect(sample(FIXED, key=jax.random.key(0, impl="rbg")).draws, 1)


class Pair(NamedTuple):
    low: Any
    high: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Model:
    pair: Pair
    rest: dict


@pytest.mark.slow
def test_nested_positions_with_dotted_names(expect):
    def logdensity(m):
        terms = normal(m.pair.low, -1) + normal(m.pair.high, 2) + normal(m.rest["v"][0], 3)
        return terms - m.rest["scale"]

    kernel = mc.Gibbs(
        {
            "pair.low": mc.Conditional(lambda m: mc.dist.Normal(-1, 1)),
            ("pair.high", "rest.scale"): FIXED,
            "rest.v": mc.Independence([mc.dist.StudentT(5, 3)]),
        }
    )
    init = Model(Pair(np.zeros((2, 3)), 0), {"scale": 1, "v": [np.zeros(2)]})
    constraints = {"rest": {"scale": mc.constraints.positive}}
    result = mc.sample(KEY, logdensity, init, kernel, constraints=constraints, draws=4000)
    x = result.draws
    assert x.pair.low.shape == (4, 4000, 2, 3) and not result.problems
    expect(x.pair.low, -1), expect(x.pair.high, 2)
    expect(x.rest["v"][0], 3), expect(x.rest["scale"], 1)
    assert set(result.block_acceptance) == {"pair.low", "pair.high,rest.scale", "rest.v"}
    assert "pair.low[1, 2]" in str(result.summary())


@pytest.mark.parametrize("chains", [128, 1000, 4096])
@pytest.mark.parametrize("ragged", [False, True])
def test_a_large_machine_has_work_for_every_core(chains, ragged, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    width = backend.group_width(backend.Cost(10, 10, 300, ragged, True), chains)
    assert 64 <= -(-chains // width) <= 128
