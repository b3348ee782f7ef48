"""Checkpoints, `until_ess` and Ctrl-C: however a run is cut up, it ends on the same bits."""

import itertools
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc.core import inputs
from jaxmcmc.results.storage import checkpoint, file, tables
from jaxmcmc.sampling import compiling, goal, stepper, stores, threads

KEY = jax.random.key(0)
WALK, FIXED = mc.RandomWalk(), mc.RandomWalk(scale=1.5)
pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")


def normal(x, centre):
    return -jnp.sum((x - centre) ** 2) / 2


def sample(key=KEY, logdensity=normal, init=None, kernel=WALK, **settings):
    usual = {"data": np.ones(2), "draws": 300, "warmup": 200, "keep_warmup": True}
    return mc.sample(
        key, logdensity, np.zeros(2) if init is None else init, kernel, **usual | settings
    )


def assert_same(a, b):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), a, b)


class Killed(BaseException):
    pass


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.mcmc"


@pytest.fixture
def save_often(monkeypatch):
    """Segments and buffers of a few rows, each of which is saved."""
    monkeypatch.setattr(checkpoint, "_LONGEST_WAIT", 0)
    monkeypatch.setattr(stores, "BUFFER_BYTES", 3700)
    monkeypatch.setattr(compiling, "CHUNK_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def fail_at(monkeypatch, number, error):
    """Tear the write with this number, unless it is the header's, which a disk does at once."""
    writes, write = itertools.count(), file.File._write

    def torn(self, offset, content):
        if next(writes) == number:
            if offset:
                write(self, offset, bytes(content)[: len(bytes(content)) // 2])
            raise error
        write(self, offset, content)

    monkeypatch.setattr(file.File, "_write", torn)


class Shares(mc.Kernel):
    """Reports acceptance as a share, whose sum must not depend on where the run is cut."""

    def move(self, target, key, point, tuning):
        step, toss = jax.random.normal(key, (2, target.size), target.dtype)
        proposal = target.evaluate(point.x + step)
        after, info = mc.accept(jax.scipy.stats.norm.logcdf(toss[0]), point, proposal)
        return after, info.replace(accepted=jnp.exp(jnp.minimum(proposal.lp - point.lp, 0)))


JOBS = {
    "tuned": {},
    "fixed, thinned, float32": {"kernel": Shares(), "thin": 7, "dtype": np.float32},
    "tuned in padded groups": {"chains": 37, "draws": 12, "data": np.ones((2000, 2)), "thin": 3},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("settings", JOBS.values(), ids=JOBS)
def test_dying_in_any_write_loses_nothing(settings, path, save_often, monkeypatch):
    unbroken, stages = sample(**settings), set()
    for life in range(200):
        with monkeypatch.context() as patch:
            fail_at(patch, life % 11, Killed)
            try:
                result = sample(checkpoint=path, **settings)
                break
            except Killed:
                pass
        if life > 2:
            partial = mc.load(path)
            assert_same(partial.draws, unbroken.draws[:, : partial.draws.shape[1]])
            assert partial.interrupted and partial.problems[0].kind == "unfinished"
            stages.add((partial.warmup_draws.shape[1] > 0, partial.draws.shape[1] > 0))
    assert stages >= {(True, False), (True, True)}
    assert_same(result, unbroken)
    loaded = mc.load(path)
    assert_same((loaded.draws, loaded.stats), (unbroken.draws, unbroken.stats))
    assert loaded.problems == unbroken.problems


@pytest.mark.exhaustive
def test_real_kills_in_warm_up_in_sampling_and_in_a_save(path, tmp_path):
    """Each life is a new process with its own hash seed, so the job's identity is tested too."""
    script = Path(__file__).with_name("killed_run.py")
    seen = []
    for life, moment in enumerate(["warm-up", "sampling", "save"]):
        environment = os.environ | {
            "PYTHONHASHSEED": str(life),
            "PYTHONPATH": str(script.parents[1]),
        }
        command = [sys.executable, script, path, moment, tmp_path / "cache"]
        assert subprocess.run(command, env=environment).returncode == -signal.SIGKILL
        partial = mc.load(path)
        seen.append((len(partial.warmup_draws["x"][0]), len(partial.draws["x"][0])))
    assert 0 < seen[0][0] < 400 and seen[0][1] == 0 < seen[1][1] < seen[2][1]
    from killed_run import fit

    assert_same(fit(path), fit(None))


def test_a_finished_run_is_reread_extended_or_cut(path, compiling):
    assert_same(sample(checkpoint=path), sample())
    before = path.read_bytes()
    assert_same(sample(checkpoint=path), sample())
    assert_same(sample(checkpoint=path, draws=77).draws, sample(draws=77).draws)
    assert path.read_bytes() == before
    with compiling() as compiled:
        assert_same(sample(checkpoint=path, draws=5001), sample(draws=5001))
    assert not compiled and mc.load(path).draws.shape == (4, 5001, 2)


def test_a_save_costs_the_new_draws_only(path, monkeypatch):
    sample(checkpoint=path, draws=100_000, diagnose=False)
    written, write = [], file.File._write
    monkeypatch.setattr(
        file.File, "_write", lambda *call: (written.append(len(bytes(call[2]))), write(*call))
    )
    sample(checkpoint=path, draws=100_010, diagnose=False)
    assert 0 < sum(written) < path.stat().st_size / 200


OFFSET = np.zeros(2)


def shifted(x, centre):
    return normal(x, centre + OFFSET)


CHANGES = {
    "key": {"key": jax.random.key(1)},
    "data": {"data": np.array([1, np.nextafter(1, 2)])},
    "init": {"init": np.ones(2)},
    "kernel": {"kernel": mc.RandomWalk(scale=1.5000001)},
    "logdensity": {"logdensity": lambda x, centre: jnp.where(x[0] < 9, shifted(x, centre), 0)},
    "chains": {"chains": 1},
    "thin": {"thin": 2},
    "warmup": {"warmup": 201},
    "keep": {"keep": jnp.sin},
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_job_is_refused(name, path):
    job = {"kernel": FIXED, "logdensity": shifted, "checkpoint": path}
    sample(**job)
    before = path.read_bytes(), path.stat().st_mtime_ns
    with pytest.raises(ValueError, match=f"different `{name}`"):
        sample(**job | CHANGES[name])
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    sample(**job | {"logdensity": lambda x, centre: shifted(x, centre), "progress": False})


def test_a_changed_closure_or_host_callback_is_refused(path, tmp_path, monkeypatch):
    def on_host(x, centre):
        like = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(lambda x: -np.sum((np.asarray(x) - OFFSET) ** 2), like, x)

    for logdensity in shifted, on_host:
        job = {"kernel": FIXED, "logdensity": logdensity, "draws": 2, "warmup": 0}
        job |= {"checkpoint": tmp_path / logdensity.__name__, "dtype": np.float32}
        sample(**job), sample(**job)
        monkeypatch.setitem(globals(), "OFFSET", OFFSET + 1)
        with pytest.raises(ValueError, match="different `logdensity`"):
            sample(**job)


def test_files_that_cannot_be_continued_are_left_alone(path, monkeypatch):
    def refused(match):
        before = path.read_bytes()
        with pytest.raises(ValueError, match=match):
            sample(checkpoint=path, draws=400)
        assert path.read_bytes() == before

    result, whole = sample(checkpoint=path), path.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", "99")
        refused("wrote it, and this is 99")
    for content, match in {
        whole[: len(whole) // 2]: "truncated",
        whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:]: "checksum",
        b"x,y\n1,2\n": "not a jaxmcmc file",
    }.items():
        path.write_bytes(content)
        refused(match)
    result.save(path)
    refused("saved result")


def test_the_lock_dies_with_its_process(path):
    result, before = sample(checkpoint=path), path.read_bytes()
    hold = "import fcntl, sys; f = open(sys.argv[1]); fcntl.flock(f, 2); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, path], **pipes) as other:
        other.stdout.readline()
        for attempt in lambda: sample(checkpoint=path, draws=400), lambda: result.save(path):
            with pytest.raises(ValueError, match="in use"):
                attempt()
        assert path.read_bytes() == before and mc.load(path).draws.shape[1] == 300
        other.kill()
    assert sample(checkpoint=path, draws=400).draws.shape[1] == 400


def test_a_run_holds_the_lock(path, monkeypatch):
    def second_run(*arguments):
        monkeypatch.undo()
        sample(checkpoint=path)

    monkeypatch.setattr(checkpoint.Checkpoint, "append", second_run)
    with pytest.raises(ValueError, match="in use"):
        sample(checkpoint=path)


@pytest.mark.slow
def test_a_full_disk_spoils_no_earlier_save(path, save_often):
    resource = pytest.importorskip("resource")
    sample(checkpoint=path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="still holds its last save"):
            sample(checkpoint=path, draws=2000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 300 < mc.load(path).draws.shape[1] < 2000
    assert_same(sample(checkpoint=path, draws=2000), sample(draws=2000))
    with pytest.raises(ValueError, match=r"disk.*thin.*keep"):
        sample(checkpoint=path, draws=10**9, init=np.zeros(10**5), data=0.0)


@pytest.mark.slow
def test_draws_larger_than_memory(path, monkeypatch):
    job = {"kernel": FIXED, "init": np.zeros(200), "data": 0.0, "draws": 10_000, "warmup": 0}
    expected = sample(**job)
    size = expected.draws.nbytes
    monkeypatch.setattr(inputs, "total_memory", lambda: size // 2)
    for module in stores, tables:
        monkeypatch.setattr(module, "BUFFER_BYTES", 2**20)
    monkeypatch.setattr(tables, "_MAPPED_BYTES", 2**20)
    with pytest.raises(ValueError, match="checkpoint"):
        sample(**job)
    tracemalloc.start()
    result = sample(checkpoint=path, **job)
    loaded = mc.load(path)
    summary = loaded.summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 2 and result.problems == expected.problems
    assert_same((result.draws, loaded.draws), (expected.draws,) * 2)
    assert_same(summary["x[7]"]["mean"], expected.summary()["x[7]"]["mean"])
    sample(checkpoint=path, diagnose=False, **job | {"draws": 10_001})  # the maps hold no lock


@pytest.mark.parametrize("thin", [1, 7])
def test_until_ess_stops_once_there_is_enough(thin, path):
    job = {"until_ess": 3000, "draws": 50, "thin": thin}
    result = sample(**job)
    rhat, bulk, tail = mc.diagnostics.convergence(result.draws)
    assert not result.problems and rhat.max() < 1.012 and 3000 <= min(*bulk, *tail) < 5000
    assert_same(result, sample(draws=result.draws.shape[1], thin=thin))
    sample(checkpoint=path, draws=333, thin=thin)
    assert_same(sample(checkpoint=path, **job), result)
    assert sample(until_ess=10, thin=thin, draws=3000).draws.shape[1] == 3000


@pytest.mark.parametrize("limit", ["cap", "hold"])
def test_until_ess_reports_its_cap(limit, monkeypatch):
    if limit == "cap":
        monkeypatch.setattr(goal, "MOST_DRAWS", 2000)
    else:
        monkeypatch.setattr(stores, "total_memory", lambda: 500_000)
    with pytest.warns(mc.SamplingWarning, match=f"until_ess=5000 was not reached.*{limit}"):
        result = sample(until_ess=5000, diagnose=False)
    assert result.draws.shape[1] == 2000 and result.problems[0].kind == "until_ess"


def test_until_ess_waits_for_rhat(monkeypatch):
    monkeypatch.setattr(goal, "MOST_DRAWS", 2000)
    apart = mc.per_chain(np.array([[-9.0, -9], [9, 9]] * 2))
    result = sample(
        logdensity=lambda x, _: normal(abs(x), 9), init=apart, kernel=FIXED, until_ess=2
    )
    assert "R-hat is too high" in result.problems[0]


@pytest.mark.parametrize(
    "settings",
    [{"until_ess": x} for x in (0, -1, np.nan, np.inf, "400", True)] + [{"checkpoint": True}],
)
def test_bad_options(settings):
    with pytest.raises((TypeError, ValueError), match=r"until_ess must|Expected a path"):
        sample(**settings)


def press_ctrl_c(monkeypatch, after):
    calls, chunk = itertools.count(), stepper.Stepper.chunk
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    def pressed(*arguments):
        if next(calls) == after:
            os.kill(os.getpid(), signal.SIGINT)
        return chunk(*arguments)

    monkeypatch.setattr(compiling, "CHUNK_SECONDS", 0)  # a step at a time
    monkeypatch.setattr(stepper.Stepper, "chunk", pressed)


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("saved", [False, True])
def test_ctrl_c_returns_the_draws_so_far(cores, saved, path, monkeypatch):
    job = {"draws": 20_000, "checkpoint": path if saved else None}
    with monkeypatch.context() as patch:
        patch.setattr(threads, "cores", lambda: cores)
        press_ctrl_c(patch, after=100)
        with pytest.warns(mc.SamplingWarning, match="interrupted"):
            result = sample(**job)
    draws = result.draws.shape[1]
    assert result.interrupted and result.problems[0].kind == "interrupted" and 20 < draws < 20_000
    assert_same(result.replace(shortfall=None), sample(draws=draws))
    if saved:
        assert_same(mc.load(path).draws, result.draws)
        assert_same(sample(**job), sample(draws=20_000))
    result.save(path)
    assert mc.load(path).interrupted


def test_ctrl_c_before_the_first_draw_is_an_interrupt(path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        press_ctrl_c(patch, after=50)
        sample(kernel=FIXED, warmup=5000, checkpoint=path)
    assert mc.load(path).warmup_draws.shape[1] > 0
    assert_same(*(sample(kernel=FIXED, warmup=5000, checkpoint=each) for each in (path, None)))


@pytest.mark.slow
def test_a_dict_of_scalars_takes_the_steps_and_the_work_of_one_vector():
    def one_step(position):
        sampler = mc.RandomWalk(0.01).bind(lambda p: normal(jnp.hstack(jax.tree.leaves(p)), 0))
        state = sampler.init(KEY, position)
        step = jax.jit(sampler.step).lower(KEY, state).compile()
        return np.hstack(jax.tree.leaves(step(KEY, state)[0].position)), step.cost_analysis()

    vector, scalars = one_step(np.zeros(200)), one_step({f"x{i}": 0.0 for i in range(200)})
    np.testing.assert_allclose(vector[0], scalars[0], rtol=1e-6)
    assert vector[0].all() and scalars[1]["flops"] < 1.5 * vector[1]["flops"]
