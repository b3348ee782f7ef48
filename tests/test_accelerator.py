"""The code that only an accelerator takes: it lowers for CUDA, and it is right on a CPU."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc import dist
from jaxmcmc.hmc.metric import DENSE_LIMIT
from jaxmcmc.sampling import programs
from jaxmcmc.sampling.host import Host

KEY = jax.random.key(0)
PRECISION = np.float32([[2, -1, 0], [-1, 2, -1], [0, -1, 2]])
PRETENDING = jax.make_user_context(False)  # keeps these traces apart in jit's caches


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(programs, "_cache", collections.OrderedDict())
    with PRETENDING(True):
        yield


def normal(x):
    return -x @ PRECISION @ x / 2


def blocks(p):
    """k is 0 or 1 with equal chances, and the other three are independent of it."""
    return normal(p["x"]) - (p["y"] - p["x"][0]) ** 2 / 2 - p["z"] ** 2 / 2


def y_given_x(p):
    return dist.Normal(p["x"] @ np.float32([1, 0, 0]), 1.0)


VECTOR = {"logdensity": normal, "init": np.zeros(3, np.float32)}
BLOCKS = {
    "logdensity": blocks,
    "init": {"x": VECTOR["init"], "y": 0.0, "z": 0.0, "k": 0},
    "constraints": {"k": mc.constraints.integer(0, 1)},
}
SWEEP = mc.Gibbs(
    {
        "x": mc.Conjugate(dist.MultivariateNormal),
        "y": mc.Conditional(y_given_x),
        "z": mc.Slice(),
        "k": mc.Enumerate(),
    }
)
JOBS = {
    "Auto": VECTOR | {"kernel": mc.Auto()},
    "NUTS": VECTOR | {"kernel": mc.NUTS(0.5)},  # its tuner is Auto's
    "RandomWalk": VECTOR | {"kernel": mc.RandomWalk()},
    "Independence": VECTOR
    | {"kernel": mc.Independence(dist.MultivariateNormal(np.zeros(3), 2 * np.eye(3)))},
    "Ensemble": VECTOR | {"kernel": mc.Ensemble()},
    "Gibbs": BLOCKS | {"kernel": SWEEP},
    "Tempering": VECTOR | {"kernel": mc.Tempering(mc.RandomWalk(), reference=dist.Normal(0, 3))},
}


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def flaws(text):
    calls = re.findall(r"custom_call @(\w+)", text)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    on_host = [name for name in calls if re.search("callback|lapack", name)]
    return on_host + [line for line in products if "f32" in line and "HIGHEST" not in line]


def test_flaws_are_found():
    def on_host(x):
        return jax.pure_callback(np.sin, x, x)

    assert flaws(for_cuda(normal, VECTOR["init"]))
    assert flaws(jax.jit(on_host).lower(VECTOR["init"]).as_text())


@pytest.mark.parametrize("name", JOBS)
def test_sample_lowers_for_cuda(name, monkeypatch):
    texts, lower = [], jax.stages.Traced.lower

    def lower_for_cuda(traced):
        lowered = lower(traced, lowering_platforms=("cuda",))
        texts.append(lowered.as_text())
        return lowered

    def stop(*arguments):
        raise StopIteration

    monkeypatch.setattr(jax.stages.Traced, "lower", lower_for_cuda)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *arguments: None)
    monkeypatch.setattr(Host, "run", stop)  # every program has been built by then
    with pytest.raises(StopIteration):
        mc.sample(KEY, **JOBS[name], chains=4096, dtype=np.float32)
    assert len(texts) >= 2 and any("dot_general" in text for text in texts)
    assert not [flaw for text in texts for flaw in flaws(text)]


@pytest.mark.parametrize("name", ["Auto", "RandomWalk", "Gibbs"])
def test_run_lowers_for_cuda(name):
    assert not flaws(for_cuda(lambda key: mc.run(key, **JOBS[name], chains=256), KEY))


@pytest.mark.parametrize("name", ["Auto", "NUTS", "RandomWalk", "Gibbs"])
def test_step_lowers_for_cuda(name):
    job = JOBS[name]
    sampler = job["kernel"].bind(job["logdensity"], constraints=job.get("constraints"))

    def step(key):
        return sampler.step(key, sampler.init(key, job["init"]))

    assert not flaws(for_cuda(jax.vmap(step), jax.random.split(KEY, 256)))


def test_a_chosen_precision_is_kept():
    with jax.default_matmul_precision("high"):
        text = for_cuda(lambda key: mc.run(key, **VECTOR, kernel=mc.RandomWalk(1.0)), KEY)
    assert "[HIGH, HIGH]" in text


def test_steps_that_fill_up_a_stretch_leave_nothing_behind(monkeypatch):
    def walk():
        sizes = {"chains": 3, "draws": 45, "thin": 3, "warmup": 21, "diagnose": False}
        result = mc.sample(KEY, **VECTOR, kernel=mc.RandomWalk(1.0), **sizes)
        return result.draws, result.acceptance_rate, result.state.position

    stretched = walk()
    monkeypatch.undo()
    with PRETENDING(False):
        jax.tree.map(np.testing.assert_allclose, stretched, walk())


@pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")
@pytest.mark.parametrize("name", ["NUTS", "RandomWalk"])
def test_draws_are_right(name, expect):
    x = mc.sample(KEY, **JOBS[name], chains=8, draws=2500, dtype=np.float32).draws
    expect(x, 0)
    expect(x[..., None] * x[..., None, :], np.linalg.inv(PRECISION))


@pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")
def test_many_chains_are_right_with_a_low_rank_metric(expect):
    size = DENSE_LIMIT + 1

    def one_long_axis(x):
        """The variance is 100 along the diagonal, and 1 across it."""
        return -(x @ x - 0.99 * jnp.sum(x) ** 2 / size) / 2

    result = mc.sample(KEY, one_long_axis, np.zeros(size), chains=256, draws=50, dtype=np.float32)
    assert result.state.tuning.metric.stretch.max() > 3
    along = result.draws.sum(axis=-1) / size**0.5
    expect(along, 0)
    expect(along**2, 100)
    expect(np.sum(result.draws**2, axis=-1) - along**2, size - 1)
