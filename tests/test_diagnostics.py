import tracemalloc
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

from jaxmcmc import diagnostics
from jaxmcmc.diagnostics import arrays, batch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import arviz

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STATISTICS = {
    "rhat": diagnostics.rhat,
    "bulk": diagnostics.ess,
    "tail": partial(diagnostics.ess, method="tail"),
    "mean": partial(diagnostics.ess, method="mean"),
    "mcse": diagnostics.mcse,
}
ARVIZ = {
    "rhat": arviz.rhat,
    "bulk": partial(arviz.ess, method="bulk"),
    "tail": partial(arviz.ess, method="tail", prob=(0.05, 0.95)),
    "mean": partial(arviz.ess, method="mean"),
    "mcse": partial(arviz.mcse, method="mean"),
}
ARVIZ_1 = not arviz.__version__.startswith("0.")


def ar1(coefficient, shape, seed=0):
    return lfilter([1], [1, -coefficient], np.random.default_rng(seed).normal(size=shape), axis=1)


def with_repeats(x, seed=0):
    """As Metropolis leaves them: most steps repeat the last draw."""
    moves = np.where(np.random.default_rng(seed).random(x.shape) < 0.7, 0, np.arange(x.shape[1]))
    return np.take_along_axis(x, np.maximum.accumulate(moves, axis=1), axis=1)


def everything(x):
    return {name: statistic(x) for name, statistic in STATISTICS.items()}


def assert_all_close(actual, expected, rtol=1e-9):
    for name, value in expected.items():
        assert_allclose(actual[name], value, rtol=rtol, err_msg=name)


def from_arviz(x, names=tuple(ARVIZ)):
    with np.errstate(all="ignore"):
        return {name: float(ARVIZ[name](x.astype(float))) for name in names}


DRAWS = {
    "independent": ar1(0, (4, 500)),
    "sticky": ar1(0.99, (4, 500)),
    "antithetic": ar1(-0.9, (4, 500)),
    "odd length": ar1(0.5, (3, 333)),
    "apart": ar1(0.5, (4, 200)) + np.arange(4)[:, None],
    "repeats": with_repeats(ar1(0.5, (4, 500))),
    "heavy tails": ar1(0.5, (4, 500)) / ar1(0, (4, 500), seed=1),
    "many short chains": ar1(0.5, (300, 6)),
    "integers": np.round(ar1(0.7, (4, 500))).astype(np.int8),
    "unsigned": np.round(ar1(0.7, (4, 500)) + 10).astype(np.uint8),
    "booleans": ar1(0.7, (4, 500)) > 1,
    "two equally common values": np.random.default_rng(0).permutation(400).reshape(4, 100) % 2,
    "float32": ar1(0.5, (4, 500)).astype(np.float32),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_equals_arviz(kind):
    assert_all_close(everything(DRAWS[kind]), from_arviz(DRAWS[kind]))


@pytest.mark.parametrize("seed", range(40))
def test_equals_arviz_on_random_short_chains(seed):
    rng = np.random.default_rng(seed)
    x = ar1(rng.uniform(-0.9, 0.99), (rng.integers(2, 6), 4 + seed), seed)
    # ArviZ 0.x rounds a quantile that falls exactly on a draw to either side of it.
    names = [name for name in ARVIZ if ARVIZ_1 or name != "tail" or (x.size - 1) % 20]
    assert_all_close(everything(x), from_arviz(x, names))


@pytest.mark.parametrize("kind", DRAWS)
def test_long_variables_read_in_groups_give_the_same(kind, monkeypatch):
    x = DRAWS[kind]
    spoilt = [np.where(x > np.median(x), bad, x) for bad in (np.nan, np.inf)]
    expected = everything(x)
    monkeypatch.setattr(batch, "VALUES_IN_FLIGHT", 100)
    monkeypatch.setattr(batch, "GROUP_VALUES", 400)
    monkeypatch.setattr(diagnostics.ranks, "SEARCH_VALUES", 64)
    assert_all_close(everything(x), expected)
    assert np.isnan(diagnostics.convergence(np.dstack(spoilt))).all()


@pytest.mark.parametrize("values", [100, 500, 2000])
def test_each_variable_is_treated_alone_in_any_layout(values, monkeypatch):
    monkeypatch.setattr(arrays, "BATCH_VALUES", values)
    x = ar1(0.5, (2, 50, 3, 7))
    x[..., 1, 2] = x[..., 1, 2].round()
    x = x.swapaxes(2, 3)
    original, together = x.copy(), everything(x)
    for i, j in np.ndindex(7, 3):
        assert_all_close({k: v[i, j] for k, v in together.items()}, everything(x[:, :, i, j]))
    assert_array_equal(x, original)


def test_convergence_is_its_three_parts():
    x = ar1(0.5, (4, 101, 3))
    expected = [STATISTICS[name](x) for name in ("rhat", "bulk", "tail")]
    assert_allclose(diagnostics.convergence(x), expected, rtol=1e-12)


def test_shapes_and_types():
    assert isinstance(diagnostics.rhat(jnp.asarray(ar1(0, (2, 10)))), np.float64)
    assert diagnostics.convergence(np.zeros((2, 10, 0, 3))).rhat.shape == (0, 3)
    assert np.isfinite(diagnostics.ess(jnp.asarray(ar1(0, (2, 50)), jnp.bfloat16)))


@pytest.mark.parametrize("levels", [[0.1] * 4, [0.1, 0.2, 0.3, 1e6]])
def test_constant_chains_get_no_credit(levels):
    x = np.repeat(np.array(levels)[:, None], 101, axis=1)
    assert diagnostics.convergence(x) == (np.inf, 0, 0)
    assert diagnostics.ess(x, "mean") == 0
    assert diagnostics.nested_rhat(x, 2) == np.inf
    assert not np.isfinite(diagnostics.mcse(x))


def test_ties_share_a_rank():
    x = np.random.default_rng(0).integers(3, size=(4, 1000))
    assert diagnostics.rhat(x) < 1.01
    assert_allclose(diagnostics.convergence(x[[2, 0, 3, 1]]), diagnostics.convergence(x))


def test_antithetic_chains_beat_independent_draws():
    x = ar1(-0.5, (4, 20_000))
    assert diagnostics.ess(x) == pytest.approx(3 * x.size, rel=0.08)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-25), (0, 1e-200), (0, 1e200), (1e6, 0.01)])
def test_units_do_not_matter(offset, scale):
    x = ar1(0.5, (4, 500))
    expected = everything(x)
    expected["mcse"] *= scale
    moved = offset + scale * x
    assert_all_close(everything(moved), expected, rtol=1e-5)
    assert_allclose(diagnostics.autocorrelation(moved), diagnostics.autocorrelation(x), atol=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_bulk_and_tail_ess_ignore_increasing_transforms(seed):
    x = with_repeats(ar1(0.6, (3, 200), seed), seed)
    assert_allclose(diagnostics.convergence(np.exp(3 * x))[1:], diagnostics.convergence(x)[1:])


def test_rhat_sees_a_narrow_chain():
    assert diagnostics.rhat(ar1(0, (4, 1000)) * np.array([1, 1, 1, 0.3])[:, None]) > 1.05


def test_one_chain_is_split():
    x = ar1(0, (1, 1000))
    assert diagnostics.rhat(x) < 1.01
    assert diagnostics.rhat(x + np.linspace(0, 3, 1000)) > 1.1


def test_an_odd_length_drops_the_middle_draw():
    x = ar1(0.5, (4, 101))
    assert diagnostics.rhat(x) == diagnostics.rhat(np.delete(x, 50, axis=1))


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize("draws", [1, 3])
def test_too_few_draws_give_nan_and_one_warning(name, draws):
    x = ar1(0, (4, draws, 5))
    with pytest.warns(UserWarning, match="at least 4 draws") as caught:
        assert_array_equal(STATISTICS[name](x), np.full(5, np.nan))
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_array_equal(diagnostics.convergence(x), np.full((3, 5), np.nan))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("draw", [7, 50])
def test_a_bad_draw_spoils_only_its_variable(bad, draw):
    x = ar1(0.5, (4, 101, 2))
    x[1, draw, 0] = bad
    expected = {name: [np.nan, value] for name, value in everything(x[..., 1]).items()}
    assert_all_close(everything(x), expected)
    assert_array_equal(np.isnan(diagnostics.nested_rhat(x, 2)), [True, False])


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_under_jit_and_vmap(x64):
    base = ar1(0.5, (4, 101))
    columns = [base, with_repeats(base), 1e-25 * base, base.round(), 0 * base, np.nan * base]
    x = np.stack(columns).astype(float if x64 else np.float32)

    def measure(x):
        return everything(x) | {
            "nested": diagnostics.nested_rhat(x, 2),
            "lags": diagnostics.autocorrelation(x, 2),
        }

    with jax.enable_x64(x64):
        traced = jax.jit(jax.vmap(measure, out_axes=-1))(x)
    assert_all_close(traced, measure(np.moveaxis(x, 0, -1)), rtol=1e-9 if x64 else 1e-3)


def test_booleans_under_jit():
    x = DRAWS["booleans"]
    assert_allclose(jax.jit(diagnostics.convergence)(x), diagnostics.convergence(x), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "multiple"), [((4, 1000, 1000), 0.5), ((1000, 4000), 1.7)])
def test_memory_is_bounded(shape, multiple, monkeypatch):
    monkeypatch.setattr(arrays, "cores", lambda: 1)
    x = np.random.default_rng(0).random(shape)
    tracemalloc.start()
    diagnostics.convergence(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < multiple * x.nbytes


def test_autocorrelation_matches_its_definition():
    x = ar1(0.7, (3, 40, 2))
    centred = x - x.mean(axis=1, keepdims=True)
    sums = np.stack([(centred[:, k:] * centred[:, : 40 - k]).sum(1) for k in range(40)], axis=1)
    for max_lag, count in (None, 40), (0, 1), (5, 6), (1000, 40):
        expected = sums[:, :count] / sums[:, :1]
        assert_allclose(diagnostics.autocorrelation(x, max_lag), expected, atol=1e-12)
    assert np.isnan(diagnostics.autocorrelation(np.full((1, 10), 0.1))).all()


@pytest.mark.skipif(not ARVIZ_1, reason="ArviZ has nested R-hat from version 1")
@pytest.mark.parametrize("labels", [[0, 0, 0, 1, 1, 1], [2, 0, 1, 1, 0, 2], list(range(6))])
def test_nested_rhat_equals_arviz(labels):
    x = ar1(0.8, (6, 21))
    expected = arviz.rhat_nested(x, superchain_ids=labels)
    assert_allclose(diagnostics.nested_rhat(x, labels), expected, rtol=1e-12)


@pytest.mark.parametrize("draws", [1, 3, 10])
def test_nested_rhat_sees_starting_points_in_short_chains(draws):
    x = ar1(0.9, (2048, draws))
    labels = np.repeat(np.arange(8), 256)
    assert diagnostics.nested_rhat(x, 8) == diagnostics.nested_rhat(x, labels) < 1.01
    assert diagnostics.nested_rhat(x + labels[:, None], 8) > 1.1


def pareto_log_weights(k, size=10_000):
    return k * np.random.default_rng(0).exponential(size=size)


@pytest.mark.parametrize("k", [0.2, 0.7, 1.5])
def test_pareto_k_equals_arviz_and_the_truth(k):
    log_weights = pareto_log_weights(k)
    if ARVIZ_1:
        from arviz_stats.base import array_stats

        expected = array_stats.psislw(-log_weights)[1]
    else:
        expected = arviz.psislw(log_weights.copy())[1]
    assert_allclose(diagnostics.pareto_k(log_weights), expected, rtol=1e-9)
    assert_allclose(diagnostics.pareto_k(log_weights - 1000), expected, rtol=1e-9)
    assert_allclose(jax.jit(diagnostics.pareto_k)(log_weights), expected, rtol=1e-3)
    assert expected == pytest.approx(k, abs=3 * (1 + k) / 300**0.5)


@pytest.mark.parametrize("nothing", [-np.inf, np.nan])
def test_pareto_k_ignores_zero_weights(nothing):
    log_weights = pareto_log_weights(0.7)
    zeroed = np.where(log_weights < 0.5, nothing, log_weights)
    assert diagnostics.pareto_k(zeroed) == diagnostics.pareto_k(log_weights)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["host", "jit"])
def test_pareto_k_at_the_extremes(transform):
    pareto_k = transform(diagnostics.pareto_k)
    u = np.random.default_rng(0).random(1200)
    harmless = [0 * u, np.log(u), 1e-9 / u, 1e-7 * (u > 0.998), 1.0 * (u > 0.95)]
    harmless += [np.where(u > share, 0, -np.inf) for share in (0.5, 0.95)]
    for log_weights in harmless:
        assert -np.inf < pareto_k(log_weights) < 0.5
    for log_weights in 1e5 * u, np.where(u == u.max(), 0, -np.inf), u - np.inf:
        assert pareto_k(log_weights) > 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: diagnostics.rhat(x[0]), ValueError, r"\(chain, draw"),
        (lambda x: diagnostics.rhat(x[:0]), ValueError, "no draws"),
        (lambda x: diagnostics.rhat({"a": x}), TypeError, "not dict"),
        (lambda x: diagnostics.mcse(x + 1j), TypeError, "real numbers"),
        (lambda x: diagnostics.ess(x, "median"), ValueError, "'bulk', 'tail' or 'mean'"),
        (lambda x: diagnostics.autocorrelation(x, -1), ValueError, "max_lag"),
        (lambda x: diagnostics.autocorrelation(x, 2.5), TypeError, "max_lag"),
        (lambda x: diagnostics.nested_rhat(x, 3), ValueError, "divide the 4 chains"),
        (lambda x: diagnostics.nested_rhat(x, [0, 1]), ValueError, "one label for each"),
        (lambda x: diagnostics.nested_rhat(x, [0, 0, 0, 1]), ValueError, "equal size"),
        (lambda x: diagnostics.nested_rhat(x[:, :1], 4), ValueError, "more than one"),
        (lambda x: diagnostics.pareto_k(x), ValueError, "1-D"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(ar1(0, (4, 10)))
