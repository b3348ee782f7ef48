"""Checkpoints and saves on a real file system, and the files of release 0.1."""

import errno
import fcntl
import json
import os
import stat
from collections import OrderedDict
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc.results.particles import Particles

KEY = jax.random.key(0)
RELEASED = Path(__file__).with_name("release-0.1")
REPORTED = json.loads((RELEASED / "reported.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")


def normal(position):
    return -sum(jnp.sum(x**2) for x in jax.tree.leaves(position)) / 2


def sample(key=KEY, init=0.0, kernel=None, **settings):
    return mc.sample(key, normal, init, kernel or mc.RandomWalk(0.1), **{"draws": 50} | settings)


def assert_same(a, b):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), a, b)


def test_a_finished_checkpoint_keeps_its_problems(tmp_path):
    assert not sample(checkpoint=tmp_path, diagnose=False).problems
    problems = sample(checkpoint=tmp_path).problems
    before = (tmp_path / "run.mcmc").read_bytes()
    for draws in 50, 20:
        sample(checkpoint=tmp_path, diagnose=False, draws=draws)
        assert (tmp_path / "run.mcmc").read_bytes() == before
    assert problems and mc.load(tmp_path).problems == problems


def test_saving_where_a_checkpoint_lives_loses_no_draws(tmp_path):
    whole = sample(checkpoint=tmp_path)
    before = (tmp_path / "run.mcmc").read_bytes()
    for same_run in whole, mc.load(tmp_path), sample(checkpoint=tmp_path, draws=20):
        same_run.save(tmp_path)
    with pytest.raises(ValueError, match="would lose its 50 draws"):
        sample(jax.random.key(1)).save(tmp_path)
    assert (tmp_path / "run.mcmc").read_bytes() == before
    assert_same(sample(checkpoint=tmp_path, draws=80).draws, sample(draws=80).draws)


def test_a_checkpoint_of_an_ordered_dict_continues(tmp_path):
    init = OrderedDict(z=np.zeros(2), a=OrderedDict(y=0.0, b=1.0))
    job = {"init": init, "kernel": mc.RandomWalk(), "keep_warmup": True}
    sample(checkpoint=tmp_path, draws=20, **job)
    unbroken = sample(**job)
    assert_same(sample(checkpoint=tmp_path, **job), unbroken)
    more = (sample(**job | {"init": each.state}) for each in (unbroken, mc.load(tmp_path)))
    assert_same(*(each.draws for each in more))


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_saving_again_keeps_the_mode(mode, tmp_path):
    sample().save(path := tmp_path / "fit.mcmc")
    path.chmod(mode)
    sample(draws=9).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode and mc.load(path).draws.shape == (4, 9)


def test_a_path_that_ends_in_a_slash_is_a_folder(tmp_path):
    sample(checkpoint=f"{tmp_path}/runs/first/").save(f"{tmp_path}/fits/")
    assert (tmp_path / "runs/first/run.mcmc").is_file() and (tmp_path / "fits/run.mcmc").is_file()
    with pytest.raises(FileNotFoundError, match="no folder"):
        mc.load(f"{tmp_path}/missing/")
    assert not (tmp_path / "missing").exists()


def test_locks_that_need_a_writable_file(tmp_path, monkeypatch):
    flock = fcntl.flock

    def as_on_nfs(stream, operation):
        if operation & fcntl.LOCK_EX and not stream.writable():
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(stream, operation)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    for _ in range(2):
        sample(checkpoint=tmp_path).save(tmp_path / "fit.mcmc")


def test_a_new_name_is_synced(tmp_path, monkeypatch):
    seen = []

    def fsync(descriptor):
        if os.path.samestat(os.fstat(descriptor), tmp_path.stat()):
            seen.append(sorted(os.listdir(tmp_path)))

    monkeypatch.setattr(os, "fsync", fsync)
    sample(checkpoint=tmp_path).save(tmp_path / "fit.mcmc")
    assert seen == [["run.mcmc"], ["fit.mcmc", "run.mcmc"]]


@pytest.mark.parametrize("name", REPORTED)
def test_every_kind_of_file_from_release_0_1_opens_whole(name, tmp_path):
    """`reported.json` is what that release said of each. Never write these files again."""

    def lists(tree):
        return [np.asarray(x).tolist() for x in jax.tree.leaves(tree)]

    first = mc.load(RELEASED / f"{name}.mcmc")
    first.save(tmp_path)
    for result in first, mc.load(tmp_path):
        found = {"draws": lists(result.draws), "figures": lists(result.figures)}
        found["problems"] = [[problem.kind, problem] for problem in result.problems]
        if result.has_chains:
            for field in "stats", "warmup_draws", "acceptance_rate", "block_acceptance":
                found[field] = lists(getattr(result, field))
            found["position"], found["blocks"] = (
                lists(result.state.position),
                [*result.block_acceptance],
            )
            found["method"], found["interrupted"] = result.method, result.interrupted
        if name == "unfinished":  # whose mixing is judged on loading, in today's words
            found["problems"] = [
                [kind, old]
                for (kind, _), (_, old) in zip(
                    found["problems"], REPORTED[name]["problems"], strict=True
                )
            ]
        assert found == REPORTED[name] and repr(result)
        assert type(result) is (mc.Result if result.has_chains else Particles)
    run = jax.tree.map(lambda x: x[0], first) if name == "batch" else first
    assert str(run.summary()) and run.to_arviz()
    plt.close(mc.plots.trace(run))


def test_a_checkpoint_from_release_0_1_serves_as_an_init(tmp_path):
    (path := tmp_path / "run.mcmc").write_bytes((RELEASED / "checkpoint.mcmc").read_bytes())
    with pytest.raises(ValueError, match=r"jaxmcmc 0\.1.* wrote it"):
        sample(checkpoint=path)
    assert sample(init=mc.load(path).state).draws.shape == (2, 50)
