"""The code that only an accelerator takes: it lowers for CUDA, and it is right on a CPU."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import laws
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc import dist
from jaxmcmc.core import backend, linalg
from jaxmcmc.engine.job import Job
from jaxmcmc.hmc.metric import DENSE_LIMIT
from jaxmcmc.sampling import programs
from jaxmcmc.sampling.host import Host

KEY = jax.random.key(0)
PRECISION = np.float32([[2, -1, 0], [-1, 2, -1], [0, -1, 2]])
CPU, SMALL_JOB = jax.devices("cpu")[0], backend._SMALL_JOB
pytestmark = pytest.mark.usefixtures("accelerator")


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


@pytest.mark.slow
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
    monkeypatch.setattr(Host, "for_all_modes", stop)  # every program has been built by then
    with pytest.raises(StopIteration):
        mc.sample(KEY, **JOBS[name], chains=4096, dtype=np.float32)
    assert len(texts) >= 2 and any("dot_general" in text for text in texts)
    assert not [flaw for text in texts for flaw in flaws(text)]


@pytest.mark.slow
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


def test_a_large_product_is_exact_unless_another_precision_is_chosen():
    def lowered():
        job = lambda x: -jnp.sum((np.ones((2000, 3), "f") @ x) ** 2), VECTOR["init"]
        return for_cuda(lambda key: mc.run(key, *job, mc.RandomWalk(1.0)), KEY)

    assert "[HIGHEST, HIGHEST]" in lowered()
    with jax.default_matmul_precision("high"):
        assert "[HIGH, HIGH]" in lowered()


@pytest.mark.slow
def test_steps_that_fill_up_a_block_leave_nothing_behind():
    def walk():
        sizes = {"chains": 3, "draws": 45, "thin": 3, "warmup": 21, "diagnose": False}
        result = mc.sample(KEY, **VECTOR, kernel=mc.RandomWalk(1.0), **sizes)
        return result.draws, result.acceptance_rate, result.state.position

    unrolled = walk()
    with jax.default_device(CPU):
        jax.tree.map(np.testing.assert_allclose, unrolled, walk())


@pytest.mark.exhaustive
def test_variates_that_are_made_in_bulk_are_the_same():
    kernel = mc.Gibbs(
        {
            "a": mc.Conditional(lambda p: dist.Gamma(1.5, 1 + p["b"])),
            "b": mc.Draw(lambda key, p: jax.random.exponential(key) / (1 + p["a"])),
            "n": mc.Conditional(lambda p: dist.Poisson(20 * p["a"])),  # its loop reads the chain
        }
    )

    def sweeps():
        return mc.sample(KEY, None, {"a": 1.0, "b": 1.0, "n": 0}, kernel, diagnose=False).draws

    bulk = sweeps()
    with jax.default_device(CPU):
        jax.tree.map(np.testing.assert_allclose, bulk, sweeps())


def loops(kernel):
    def draws(key):
        return mc.run(key, **VECTOR, kernel=kernel, chains=256, warmup=0).draws

    return len(re.findall(r"stablehlo\.(while|case|if)", for_cuda(draws, KEY)))


def test_the_default_and_nuts_are_one_loop():
    assert loops(mc.Auto()) == loops(mc.NUTS()) == 1


def funnel_run(kernel, **sizes):
    """From a unit metric, under which the neck needs refinement and long trees."""
    starts = mc.per_chain(jax.vmap(laws.draw_funnel)(jax.random.split(KEY, 40)))
    result = mc.sample(KEY, laws.funnel, starts, kernel, warmup=0, diagnose=False, **sizes)
    return result.draws, result.stats, result.acceptance_rate


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")
@pytest.mark.parametrize("kernel", [mc.Auto(), mc.NUTS(0.4, max_depth=5)], ids=["Auto", "NUTS"])
def test_the_flat_loop_gives_the_draws_of_the_nested_ones(kernel, monkeypatch, unmapped):
    flat = funnel_run(kernel, draws=6)
    assert np.ptp(flat[1]["n_steps"]) > 8, "the chains should differ in pace"
    if isinstance(kernel, mc.NUTS):  # a CPU joins the subtrees in another way, too
        elsewhere = jax.default_device(CPU)
    else:
        monkeypatch.setattr(Job, "flat", False)
        monkeypatch.setattr(programs, "_cache", collections.OrderedDict())
        elsewhere = jax.make_user_context()(True)
    with elsewhere:
        nested = funnel_run(kernel, draws=6)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), flat, nested)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")
def test_the_flat_loop_does_not_depend_on_where_a_run_is_cut(unmapped):
    whole, short = (funnel_run(mc.Auto(), draws=draws)[0] for draws in (60, 7))
    np.testing.assert_array_equal(whole[:, :7], short)
    thinned = funnel_run(mc.Auto(), draws=20, thin=3)[0]
    np.testing.assert_allclose(whole[:, 2::3], thinned, atol=1e-6)


@pytest.mark.slow
def test_a_small_job_runs_on_the_cpu_unless_a_device_is_named(monkeypatch):
    def method(chains):
        sizes = {"chains": chains, "draws": 50, "diagnose": False}
        return mc.sample(KEY, normal, np.zeros(3), mc.RandomWalk(1.0), **sizes).method

    monkeypatch.setattr(backend, "_SMALL_JOB", SMALL_JOB)
    assert method(4) == "Ran on the CPU"
    assert method(4096) == f"Ran on {jax.devices()[0].device_kind}"
    with jax.default_device(CPU):
        assert method(4096) == "Ran on the CPU"
    with jax.default_device("gpu"):
        assert backend.better_device(backend.Cost(3, 3, 10, False, True), 4) is None


def test_arrays_that_are_committed_to_the_cpu_get_its_loops():
    result = mc.run(jax.device_put(KEY, CPU), **VECTOR, kernel=mc.RandomWalk(1.0), draws=8)
    assert result.method == "Ran on the CPU"


@pytest.mark.slow
def test_diagnostics_on_the_device_are_those_of_the_host(compiling):
    x = np.random.default_rng(0).normal(size=(1024, 65, 3, 2)).cumsum(axis=1)
    x[..., 0, 0], x[..., 0, 1], x[5, 5, 1, 0] = 2.0, x[..., 0, 1].round(), np.nan

    def figures():
        return *mc.diagnostics.convergence(x), mc.diagnostics.nested_rhat(x, 32)

    with compiling() as compiled:
        on_device = figures()
    with jax.default_device(CPU):
        np.testing.assert_allclose(on_device, figures(), rtol=1e-9)
    assert compiled


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")
@pytest.mark.parametrize("name", ["NUTS", "RandomWalk"])
def test_draws_are_right(name, expect):
    x = mc.sample(KEY, **JOBS[name], chains=8, draws=2500, dtype=np.float32).draws
    expect(x, 0)
    expect(x[..., None] * x[..., None, :], np.linalg.inv(PRECISION))


@pytest.mark.exhaustive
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


@pytest.mark.parametrize("size", [1, 2, 6])
def test_small_factorisations_are_written_out(size, x64):
    rng = np.random.default_rng(size)
    rows, vector = rng.normal(size=(5, 9, size)), rng.normal(size=size)
    root = linalg.cholesky(jnp.asarray(matrix := rows.mT @ rows))
    np.testing.assert_allclose(root, np.linalg.cholesky(matrix), atol=1e-12)
    for triangle, lower in (root, True), (root.mT, False):
        solved = linalg.solve_triangular(triangle, vector, lower)
        np.testing.assert_allclose(np.matvec(triangle, solved) - vector, 0, atol=1e-10)
    matrix[0, 0, 0] = -1
    assert np.isnan(linalg.cholesky(matrix)).all(axis=(1, 2)).tolist() == [True] + [False] * 4


@pytest.mark.parametrize("kernel", [SWEEP.kernels[0], mc.RandomWalk(covariance=np.eye(3))])
def test_no_step_calls_a_factorisation(kernel):
    def draws(key):
        sweep = mc.Gibbs({"x": kernel})
        return mc.run(key, lambda p: normal(p["x"]), {"x": VECTOR["init"]}, sweep, warmup=0).draws

    assert not re.findall("cholesky|triangular_solve|cusolver|cublas", for_cuda(draws, KEY))
