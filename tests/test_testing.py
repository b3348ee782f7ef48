"""Each check in `mc.testing` passes a right sampler and catches planted faults."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc import dist

KEY = jax.random.key(0)

# rate ~ Gamma(2, 1), and y given rate is the sum of three Exponential(rate) values.
Y = 1.5


def joint(rate, y):
    return 4 * jnp.log(rate) - rate * (1 + y)


def prior(key):
    return jnp.sum(jax.random.exponential(key, (2,)))


def simulate(key, rate):
    return jnp.sum(jax.random.exponential(key, (3,))) / rate


def posterior(key):
    return jnp.sum(jax.random.exponential(key, (5,))) / (1 + Y)


def scaling(hastings):
    """Steps that multiply, whose Hastings term is counted `hastings` times."""
    return mc.MetropolisHastings(
        lambda key, x, y: x * jnp.exp(jax.random.normal(key)),
        lambda to, start, y: -hastings * jnp.log(to),
    )


class Walk(mc.Kernel):
    size: Any = 1.0
    jacobian: Any = 1.0

    def noise(self, target, stream, tuning):
        return stream.normal((target.size,)), stream.log_uniform()

    def move(self, target, noise, point, tuning):
        proposal = target.evaluate(point.x + self.size * noise[0])
        dropped = (self.jacobian - 1) * (proposal.log_jacobian - point.log_jacobian)
        return mc.accept(noise[1], point, proposal, dropped)


RIGHT = {
    "Hastings term": scaling(1),
    "conditional": mc.Conditional(lambda rate, y: dist.Gamma(5.0, 1 + y)),
}
WRONG = {
    "no Hastings term": scaling(0),
    "flipped Hastings term": scaling(-1),
    "no Jacobian": Walk(jacobian=0.0),
    "wrong conditional": mc.Conditional(lambda rate, y: dist.Gamma(4.0, 1 + y)),
    "never moves": Walk(size=0.0),
}
MODEL = {"constraints": mc.constraints.positive}
CHECKS = {
    "invariance": lambda kernel: mc.testing.invariance(
        KEY, joint, posterior, kernel, data=Y, chains=10_000, warmup=0, **MODEL
    ),
    "geweke": lambda kernel: mc.testing.geweke(
        KEY, joint, prior, simulate, kernel, chains=4000, warmup=0, **MODEL
    ),
    "calibration": lambda kernel: mc.testing.calibration(
        KEY, joint, prior, simulate, kernel, warmup=0, **MODEL
    ),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", RIGHT)
def test_passes_a_right_kernel(check, name):
    report = CHECKS[check](RIGHT[name])
    assert report
    assert repr(report).startswith("Passed")


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", WRONG)
def test_catches_a_planted_fault(check, name):
    report = CHECKS[check](WRONG[name])
    assert not report
    if name == "never moves" and check != "calibration":
        assert "x" in report.stuck
    else:
        assert max(map(abs, report.scores.values())) > 2 * report.limit


@pytest.mark.exhaustive
@pytest.mark.parametrize("check", [mc.testing.geweke, mc.testing.calibration])
def test_joint_checks_pass_a_tuned_kernel_and_catch_one_that_ignores_the_data(check):
    assert check(KEY, joint, prior, simulate, mc.RandomWalk(), **MODEL)
    report = check(KEY, joint, prior, simulate, mc.Draw(lambda key, rate, y: prior(key)))
    assert "log density" in repr(report) and not report


def test_invariance_catches_right_margins_with_a_wrong_correlation():
    def exact(key):
        a, b = jax.random.normal(key, (2,))
        return jnp.stack([a, (a + b) / 2**0.5])

    kernel = mc.Draw(lambda key, x: jax.random.normal(key, (2,)))
    report = mc.testing.invariance(KEY, None, exact, kernel, chains=2000)
    assert [f.split(" is off")[0] for f in report.failures] == ["the correlation of x[0] and x[1]"]


@pytest.mark.slow
def test_invariance_takes_the_tuning_of_an_earlier_run():
    model = {"data": Y, **MODEL}
    state = mc.sample(KEY, joint, 1.0, mc.RandomWalk(), diagnose=False, **model).state
    frozen = state.replace(tuning=jax.tree.map(np.zeros_like, state.tuning))
    report = mc.testing.invariance(KEY, joint, posterior, mc.RandomWalk(), tuned=frozen, **model)
    assert "x" in report.stuck


@pytest.mark.slow
def test_exact_draws_outside_the_support_are_refused():
    with pytest.raises(ValueError, match="exact draws"):
        mc.testing.invariance(KEY, joint, jax.random.normal, Walk(), data=Y, chains=1000, **MODEL)
