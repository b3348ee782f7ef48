"""Labels that the default sampler sums out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy import stats as exact

import jaxmcmc as mc
from jaxmcmc.core.arrays import template_of
from jaxmcmc.engine.job import make_job
from jaxmcmc.sampling.default import or_default

KEY, UNIT = jax.random.key(0), mc.constraints.interval(0, 1)
CAUGHT = np.repeat([0, 1, 2, 3], [40, 12, 6, 2])
pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")


def capture(p, y):
    members = stats.bernoulli.logpmf(p["z"], p["omega"]).sum()
    return members + stats.binom.logpmf(y, 5, p["z"] * p["p"]).sum()


CAPTURE = {
    "logdensity": capture,
    "init": {"omega": 0.5, "p": 0.5, "z": np.ones(len(CAUGHT), int)},
    "data": CAUGHT,
    "constraints": {"omega": UNIT, "p": UNIT, "z": mc.constraints.integer(0, 1)},
}


def capture_answers():
    omega, p = np.meshgrid(*[(np.arange(400) + 0.5) / 400] * 2)
    present = omega[..., None] * exact.binom.pmf(CAUGHT, 5, p[..., None])
    each = present + (1 - omega[..., None]) * (CAUGHT == 0)
    values = [omega, p, (present / each).sum(axis=-1)]
    return [np.average(x, weights=each.prod(axis=-1)) for x in values]


def check_capture(result, expect):
    draws = result.draws
    assert "z summed out" in result.method and not result.problems
    assert draws["z"].dtype.kind == "i" and np.all(draws["z"][..., CAUGHT > 0] == 1)
    expect(np.stack([draws["omega"], draws["p"], draws["z"].sum(axis=-1)], -1), capture_answers())


def test_the_bugs_idiom_is_right_and_goes_on_from_a_file(expect, tmp_path):
    result = mc.sample(KEY, **CAPTURE, keep_warmup=True, checkpoint=tmp_path / "run")
    check_capture(result, expect)
    assert result.warmup_draws["z"].shape[2:] == CAUGHT.shape
    check_capture(mc.sample(KEY, **CAPTURE | {"init": mc.load(tmp_path / "run").state}), expect)


@pytest.mark.exhaustive
def test_under_run_in_float32(expect):
    result = jax.jit(lambda y: mc.run(KEY, **CAPTURE | {"data": y}))(CAUGHT)
    check_capture(jax.device_get(result), expect)


def test_the_plan_says_what_is_summed_out():
    assert "Summed out, and drawn exactly for each kept draw: z" in repr(mc.plan(**CAPTURE))
    assert "Summed" not in repr(mc.plan(**CAPTURE, sum_out=False))

    def chain(p, y):
        return capture(p, y) + jnp.sum(p["z"][1:] * p["z"][:-1])

    assert "Summed" not in repr(mc.plan(**CAPTURE | {"logdensity": chain}))


Y = np.array([0.3, -1.2, 2.0])
SUMS = {
    "mixture": lambda x, z, k: (stats.norm.logpdf(Y, x[z], jnp.exp(x)[z]) - x[z] ** 2).sum() + k,
    "two leaves": lambda x, z, k: -jnp.sum((Y - x[0] * z) ** 2) - (k - x[1]) ** 2 - x @ x,
    "counts": lambda x, z, k: jax.nn.one_hot(z, 3).sum(axis=0) @ jax.nn.log_softmax(x) + k * x[0],
    "shared": lambda x, z, k: jnp.sum(jnp.cos(z[np.array([0, 0, 2, 1])] * x[1])) + jnp.sin(x[k]),
}


@pytest.mark.parametrize("name", SUMS)
def test_the_marginal_and_its_gradient_are_those_of_the_whole_sum(name, x64):
    init = {"x": np.zeros(3), "z": np.zeros(3, int), "k": np.array(1)}
    bounds = {
        "z": mc.constraints.integer(0, np.array([2, 1, 2])),
        "k": mc.constraints.integer(1, 2),
    }
    job = make_job(lambda p: SUMS[name](**p), template_of(init), or_default(None), None, bounds)
    every = np.array(list(np.ndindex(3, 2, 3, 2)))

    def summed(x):
        return jax.nn.logsumexp(jax.vmap(lambda v: SUMS[name](x, v[:3], v[3] + 1))(every))

    x = np.array([0.4, -0.7, 1.1])
    point = jax.jit(lambda x: job.target.evaluate(x, gradient=True))(x)
    value, gradient = jax.jit(jax.value_and_grad(summed))(x)
    np.testing.assert_allclose([point.lp, *point.gradient], [value, *gradient], rtol=1e-10)


@pytest.mark.slow
def test_labels_beside_a_hierarchy_keep_the_joint_law():
    def draw(key):
        v, a, u = map(jax.random.normal, jax.random.split(key, 3), [(), (4,), (4,)])
        a = jnp.exp(v) * a
        return {"v": v, "a": a, "z": (stats.norm.cdf(u) < jax.nn.sigmoid(a)).astype(int)}

    def joint(p):
        prior = stats.norm.logpdf(p["v"]) + stats.norm.logpdf(p["a"], 0, jnp.exp(p["v"])).sum()
        return prior + jax.nn.log_sigmoid((2 * p["z"] - 1) * p["a"]).sum()

    model = {"constraints": {"z": mc.constraints.integer(0, 1)}}
    first = mc.sample(KEY, joint, draw(KEY), **model)
    assert first.method.endswith("for the scales v; z summed out")
    kernel = mc.plan(joint, draw(KEY), **model)
    assert mc.testing.invariance(KEY, joint, draw, kernel, **model, tuned=first.state, chains=4000)


@pytest.mark.slow
def test_a_label_whose_density_is_nan_is_reported():
    def careless(p):
        return -(p["x"] ** 2) + jnp.log(p["z"] - 0.5)

    with pytest.warns(mc.SamplingWarning, match="NaN log density"):
        bounds = {"z": mc.constraints.integer(0, 2)}
        assert (
            mc.sample(KEY, careless, {"x": 0.0, "z": 1}, constraints=bounds).draws["z"].min() == 1
        )
