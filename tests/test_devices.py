"""`sample` on three CPU devices, and on two processes with two each."""

import os
import pickle
import re
import socket
import subprocess
import sys
from pathlib import Path

import device_runs
import jax
import numpy as np
import pytest

import jaxmcmc as mc

ROOT = Path(__file__).parents[1]


def launch(*commands):
    paths = os.pathsep.join([str(ROOT), str(ROOT / "examples")])
    environment = os.environ | {
        "PYTHONPATH": paths,
        "JAX_PLATFORMS": "cpu",
        "no_proxy": "127.0.0.1",
    }
    script = [sys.executable, device_runs.__file__]
    processes = [subprocess.Popen([*script, *map(str, each)], env=environment) for each in commands]
    try:
        assert not any(process.wait(240) for process in processes)
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def devices(tmp_path_factory):
    launch([folder := tmp_path_factory.mktemp("devices")])
    return pickle.loads((folder / "None.pickle").read_bytes())


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        folder, port = tmp_path_factory.mktemp("processes"), free.getsockname()[1]
    launch([folder, port, 0], [folder, port, 1])
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


@pytest.fixture(params=["devices", pytest.param("processes", marks=pytest.mark.slow)])
def found(request):
    found = request.getfixturevalue(request.param)
    return found[1] if request.param == "processes" else found


@pytest.fixture(scope="module")
def alone():
    return device_runs.walk()


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-9, strict=True)


@pytest.mark.slow
def test_the_layout_changes_no_chain(found, alone):
    expected = alone.draws, alone.warmup_draws, alone.acceptance_rate, alone.state.position
    jax.tree.map(close, found["fixed"], expected)
    close(found["one chain"], alone.draws[:1])


def test_tuning_pools_every_chain_and_no_padding(found):
    tuned = device_runs.walk(mc.RandomWalk())
    close(found["tuned warm-up"], tuned.warmup_draws)
    close(found["tuned"], tuned.draws)


def test_until_ess(found, alone):
    assert mc.diagnostics.ess(found["until"]).min() >= 3000
    close(found["until"], alone.draws[:, : found["until"].shape[1]])


def test_devices_step_without_talking(devices):
    assert len(devices["stepping"]) >= 5
    for text in devices["stepping"]:
        assert "num_partitions=3" in text
        assert not re.search("all-(reduce|gather|to-all)|collective-|reduce-scatter", text)


def test_the_example_agrees_with_quadrature(devices, expect):
    draws, data, problems = devices["example"]
    assert draws.shape == (257, 100, 3) and not problems
    axes = draws.mean(axis=(0, 1)) + np.linspace(-7, 7, 25)[:, None] * draws.std(axis=(0, 1))
    grid = np.stack(np.meshgrid(*axes.T), axis=-1).reshape(-1, 3)
    lp = -np.logaddexp(0, -data["sign"] * (grid @ data["x"].T)).sum(1) - (grid**2).sum(1) / 50
    for power in 1, 2:
        expect(draws**power, np.average(grid**power, axis=0, weights=np.exp(lp - lp.max())))


def test_a_checkpoint_on_several_devices(devices):
    np.testing.assert_array_equal(devices["resumed"], devices["tuned"])


def test_inside_a_mesh_of_the_callers(devices, alone):
    close(devices["own mesh"], alone.draws[:3])


def test_the_default_device_is_respected(devices, alone):
    assert devices["chosen devices"] == {1}
    np.testing.assert_array_equal(devices["chosen"], alone.draws)


@pytest.mark.slow
def test_every_process_has_the_whole_result(processes):
    for name in "fixed", "tuned", "one chain", "until":
        jax.tree.map(np.testing.assert_array_equal, *(each[name] for each in processes))


@pytest.mark.slow
def test_what_processes_cannot_share_is_refused(processes):
    for found in processes:
        assert "`data` differs" in found["other data"]
        assert "`draws` differs" in found["other draws"]
        assert "checkpoint" in found["checkpoint"]


@pytest.mark.slow
def test_a_process_can_sample_alone(processes, expect):
    for rank, found in enumerate(processes):
        expect(found["alone"], device_runs.DATA["mean"] + rank)
