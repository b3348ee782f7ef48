"""`save` and `load`, and the promises of the file format."""

import collections
import dataclasses
import json
import pickle
import struct
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc.core.names import named_leaves
from jaxmcmc.core.report import Reporter
from jaxmcmc.results import load
from jaxmcmc.results.storage import tables

KEY = jax.random.key(0)
FIXTURE = Path(__file__).with_name("format1.mcmc")
pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")


class Pair(NamedTuple):
    low: Any
    high: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    pair: Pair
    rest: dict


START = Box(Pair(0.0, np.zeros(2)), {"$a_b": 0.0})


def normal(position):
    return -sum(jnp.sum(x**2) for x in jax.tree.leaves(position)) / 2


def fit(init=START, **settings):
    return mc.sample(KEY, normal, init, mc.RandomWalk(), draws=30, keep_warmup=True, **settings)


@pytest.fixture(scope="module")
def result():
    return fit(warmup=200)


def assert_same(a, b):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), a, b)


def reloaded(result, folder, **options):
    result.save(folder / "fit.mcmc")
    return mc.load(folder / "fit.mcmc", **options)


def test_a_result_comes_back_whole(result, tmp_path):
    loaded = reloaded(result, tmp_path, like=START)
    for name in "draws", "stats", "warmup_draws", "acceptance_rate", "block_acceptance":
        assert_same(getattr(loaded, name), getattr(result, name))
    assert result.problems and loaded.problems == result.problems
    assert [p.kind for p in loaded.problems] == [p.kind for p in result.problems]
    assert str(loaded.summary()) == str(result.summary()) and repr(loaded) == repr(result)
    assert not loaded.interrupted and [p.name for p in tmp_path.iterdir()] == ["fit.mcmc"]
    again = reloaded(loaded, tmp_path, like=START)
    assert_same(fit(again.state).draws, fit(result.state).draws)


class Counted(Reporter):
    def describe(self, tuning):
        return "A walk."

    def figures(self, points):
        return {"twice": 2 * points.lp}

    def problems(self, points):
        yield "own", "A problem of its own."


def test_what_warm_up_chose_is_kept(result, tmp_path):
    described = result.replace(flags=result.flags.replace(reporter=Counted()))
    assert reloaded(described, tmp_path).method == "A walk."


def test_classes_come_back_as_records(result, tmp_path):
    draws = pickle.loads(pickle.dumps(reloaded(result, tmp_path))).draws
    low, high = draws.pair
    assert_same((low, high), tuple(result.draws.pair))
    assert draws["pair"].high is draws.pair[1] and repr(draws).startswith("Box(pair=Pair(low=")
    assert dict(named_leaves(draws)).keys() == dict(named_leaves(result.draws)).keys()
    with pytest.raises(ValueError, match=r"pair\.low"):
        mc.load(tmp_path / "fit.mcmc", like={"other": 0.0})


def test_a_loaded_state_can_be_stepped(result, tmp_path, x64):
    sampler = mc.RandomWalk().bind(normal)
    own, loaded = (
        sampler.step(KEY, sampler.refresh(jax.tree.map(lambda x: x[0], each.state)))[0]
        for each in (result, reloaded(result, tmp_path, like=START))
    )
    assert_same(own, loaded)


NAMES = ["$a_b", "평균", "a/b", "../x", "a.b", "Mu", "mu", "", 'say "\\"\n', "\ud800", "keys"]
DTYPES = [bool, np.int8, np.uint16, np.int64, jnp.bfloat16, np.float32, np.float64, np.complex64]


def random_tree(rng, leading, depth=3):
    kind = rng.integers(7) if depth else 0
    if kind < 2:
        shape = (*leading, *rng.integers(0, 4, rng.integers(3)))
        return rng.normal(50, 9, shape).astype(DTYPES[rng.integers(len(DTYPES))])
    children = [random_tree(rng, leading, depth - 1) for _ in range(rng.integers(4))]
    keys = [rng.permutation(NAMES).tolist(), [3, 1, 2], [(1, "a"), (0, "b"), (2, "c")]]
    return [None, children, tuple(children), *[dict(zip(keys[rng.integers(3)], children))] * 2][
        kind - 2
    ]


@pytest.mark.parametrize("mapped", [False, True])
def test_any_tree_names_and_dtypes_survive(result, tmp_path, monkeypatch, mapped):
    monkeypatch.setattr(tables, "BUFFER_BYTES", 100)
    monkeypatch.setattr(tables, "_MAPPED_BYTES", 0 if mapped else 2**20)
    rng = np.random.default_rng(0)
    for _ in range(25):
        draws = {"tree": random_tree(rng, (4, 30))} | dict.fromkeys(NAMES, result.stats["lp"])
        loaded = reloaded(result.replace(draws=draws), tmp_path)
        assert_same(loaded.draws, draws)
        assert loaded.draws["mu"].flags.writeable != mapped
    ordered = collections.OrderedDict(b=result.stats["lp"], a=result.stats["accepted"])
    assert_same(reloaded(result.replace(draws=ordered), tmp_path).draws, ordered)


def test_a_batch_of_runs_and_a_kernels_own_figures(tmp_path):
    batch = jax.vmap(lambda k: mc.run(k, normal, 0.0, mc.RandomWalk(1.0), draws=9))(
        jax.random.split(KEY, 3)
    )
    batch = batch.replace(flags=batch.flags.replace(reporter=Counted()))
    loaded = reloaded(batch, tmp_path)
    assert_same((loaded.draws, loaded.twice), (batch.draws, batch.twice))
    assert loaded.problems == batch.problems and loaded.problems[-1].kind == "own"
    assert "x" in str(jax.tree.map(lambda x: x[1], loaded).summary())


def test_damage_is_refused_or_harmless(tmp_path):
    whole, path = FIXTURE.read_bytes(), tmp_path / "damaged"
    expected, harmless = jax.tree.leaves(mc.load(FIXTURE)), 0
    for place in [*range(48), *range(48, len(whole), 37)]:
        path.write_bytes(whole[:place])
        with pytest.raises(ValueError, match=r"damaged|empty"):
            mc.load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            assert_same(jax.tree.leaves(mc.load(path)), expected)
            harmless += 1  # padding
        except ValueError as error:
            assert "damaged" in str(error)
    assert harmless < 3
    path.write_bytes(pickle.dumps({"draws": 1}))
    with pytest.raises(ValueError, match="not a jaxmcmc file"):
        mc.load(path)


def test_a_failed_save_leaves_the_earlier_file(result, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "fit.mcmc").write_bytes(FIXTURE.read_bytes())
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        result.save(path)
    assert path.read_bytes() == FIXTURE.read_bytes() and list(tmp_path.iterdir()) == [path]


def test_another_release_learns_the_tuning_again(result, tmp_path, monkeypatch):
    result.save(tmp_path)
    monkeypatch.setattr(load, "VERSION", "99")
    later = mc.load(tmp_path, like=START)
    assert_same((later.draws, later.state.position), (result.draws, result.state.position))
    assert later.state.tuning is None and fit(later.state).warmup_draws.pair.low.shape[1] > 0


def test_a_file_from_the_first_release_still_opens():
    """Never write this file again: a new format gets a new file, beside it."""
    loaded = mc.load(FIXTURE)
    assert loaded.draws["평균"].shape == (2, 12) and loaded.draws["pair"].high.shape == (2, 12, 2)
    assert loaded.draws["k"].dtype == np.int64 and loaded.warmup_draws["k"].shape == (2, 8)
    assert loaded.draws["평균"][1, -1] == loaded.state.position["평균"][1] == -0.1881127098169403
    assert loaded.summary()["pair.high[1]"]["mean"] == pytest.approx(0.45175749342083243)
    assert sorted(loaded.stats) == ["평균,pair.accepted"]
    assert loaded.acceptance_rate.tolist() == [
        0.08333333333333333,
        0.3333333333333333,
    ] and loaded.block_acceptance["k"].tolist() == [1, 1]
    assert [problem.kind for problem in loaded.problems] == ["rhat", "ess"]


def test_the_manual_is_enough_to_read_a_file():
    raw = FIXTURE.read_bytes()
    _, _, _, start, _ = struct.unpack_from("<8sIIQQ", raw)
    (length,) = struct.unpack_from("<Q", raw, start)
    table = json.loads(raw[start + 8 : start + 8 + length])["tables"]["draws"]
    leaf = dict(table["tree"]["children"][0][1]["children"])["평균"]
    rows = [
        np.frombuffer(
            raw, leaf["dtype"], 2, table["offset"] + i * table["row_bytes"] + leaf["offset"]
        )
        for i in range(table["rows"])
    ]
    assert_same(np.transpose(rows), mc.load(FIXTURE).draws["평균"])


@pytest.fixture(scope="module")
def resampled():
    proposal = Pair(mc.dist.Normal(0, 2), mc.dist.Normal(np.zeros(2), 2))
    return mc.sir(KEY, normal, proposal, proposals=500, draws=400)


def test_a_result_without_chains_comes_back_whole(resampled, tmp_path):
    resampled.save(tmp_path / "first.mcmc")
    loaded = reloaded(mc.load(tmp_path / "first.mcmc"), tmp_path, like=Pair(0.0, np.zeros(2)))
    assert_same(loaded.draws, resampled.draws)
    for name in "log_evidence", "ess", "pareto_k", "log_weights":
        assert_same(getattr(loaded, name), getattr(resampled, name))
    assert loaded.problems == resampled.problems and loaded.problems[0].kind == "ess"
    assert loaded.summary().to_dict() == resampled.summary().to_dict()
    for each in resampled, loaded:
        assert_same(each.to_arviz().posterior["high"].values, resampled.draws.high[None])
    plt.close(mc.plots.density(loaded))


def test_a_batch_of_results_without_chains(resampled, tmp_path):
    batch = jax.tree.map(lambda x: np.stack([x, x]), resampled)
    batch.save(tmp_path / "fit.mcmc")
    loaded = mc.load(tmp_path / "fit.mcmc")
    assert_same(loaded.draws.high, batch.draws.high)
    assert loaded.to_arviz().posterior["high"].dims[:3] == ("run", "chain", "draw")
    with pytest.raises(ValueError, match="batch of runs"):
        mc.plots.density(loaded)


def test_degenerate_variables_and_odd_names_leave_the_others_alone(result, tmp_path):
    x = result.draws.pair.low
    odd = {"평균": 0 * x, "nan": np.nan * x, "inf": np.inf * x}
    alone = result.replace(draws={"$a_b": x})
    beside = reloaded(result.replace(draws={"$a_b": x} | odd), tmp_path)
    assert beside.summary()["$a_b"] == alone.summary()["$a_b"]
    assert all(f"\n{name} " in str(beside.summary()) for name in beside.draws)
    for plot in mc.plots.trace, mc.plots.density, mc.plots.autocorrelation, mc.plots.rank:
        first, second = (plot(each).axes[0] for each in (alone, beside))
        assert first.dataLim.bounds == second.dataLim.bounds
        assert "$a_b" in second.get_title() + second.get_title("left")
        plt.close("all")
