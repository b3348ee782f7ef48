"""The default sampler's search for other modes, and its jumps between them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxmcmc as mc
from jaxmcmc.core.arrays import take
from jaxmcmc.modes.mixture import Mixture
from jaxmcmc.results.problems.modes import mode_problems
from jaxmcmc.sampling.modes import Explorer

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")


def classic(x, far):
    near = np.log(0.3) + norm.logpdf(x, 3, 5**0.5)
    return jnp.logaddexp(near, np.log(0.7) + norm.logpdf(x, far, 1.5**0.5))


def kinds(result):
    return [problem.kind for problem in result.problems]


def test_the_classic_mixture_with_its_second_mode_anywhere(expect):
    for seed, far in enumerate([-100.0, -55.0, -25.0, 10.0, 16.0, 33.0, 70.0, 100.0]):
        result = mc.sample(jax.random.key(seed), classic, 0.0, data=far)
        expect(result.draws, 0.9 + 0.7 * far)
    assert "2 fitted modes with weights 0.70, 0.30" in result.method


def test_the_search_can_be_turned_off():
    result = mc.sample(KEY, classic, 0.0, mc.Auto(search=False), data=100.0)
    assert result.draws.max() < 20 and "jumps" not in result.method


def test_a_negligible_mode_is_left_and_needs_no_jumps(expect):
    def lopsided(x):
        return jnp.logaddexp(norm.logpdf(x) - 200, norm.logpdf(x, 60))

    result = mc.sample(KEY, lopsided, 0.0)
    assert "jumps" not in result.method
    expect(result.draws, 60)


def test_a_run_goes_on_jumping_from_a_file_and_a_checkpoint(tmp_path, expect):
    whole = mc.sample(KEY, classic, 0.0, data=40.0)
    for draws in 500, 1000:
        resumed = mc.sample(KEY, classic, 0.0, data=40.0, draws=draws, checkpoint=tmp_path / "a")
    np.testing.assert_array_equal(resumed.draws, whole.draws)
    expect(mc.sample(KEY, classic, mc.load(tmp_path / "a").state, data=40.0).draws > 20, 0.7)


def test_a_density_with_a_loop_or_a_callback_is_not_searched(monkeypatch):
    def solved(x):
        turns = jax.lax.while_loop(lambda n: n < jax.lax.stop_gradient(x) ** 8, lambda n: n + 1, 0)
        return norm.logpdf(x, 0, 0.1) + 0 * turns

    monkeypatch.setattr(Explorer, "look", lambda *_: pytest.fail("it might not have ended"))
    assert not mc.sample(KEY, solved, 0.0).problems


@pytest.mark.slow
def test_run_reports_a_mode_that_it_misses_and_no_other():
    def fit(far):
        return mc.run(KEY, classic, 0.0, data=far)

    result = jax.lax.map(fit, jnp.array([5.0, 10, -100, -47, 40, 66, 100]))
    assert [p.run for p in result.problems if p.kind == "modes"] == [2, 3, 4, 5, 6]
    assert not {0, 1} & {problem.run for problem in result.problems}


def test_rare_jumps_are_reported():
    visited, draws = np.repeat([[0], [1]], 1000, axis=1), np.zeros((2, 1000))
    [problem] = mode_problems(draws, visited, np.array([0.5, 0.5]), False)
    assert problem.kind == "jumps" and "Tempering" in problem
    assert not list(mode_problems(draws, visited.T.reshape(2, -1), np.array([0.5, 0.5]), False))


@pytest.mark.slow
def test_jumps_and_moves_are_exact_with_a_poor_mixture_and_a_wrong_choice_is_caught(monkeypatch):
    def exact(key):
        z, u = jax.random.normal(key), jax.random.uniform(jax.random.fold_in(key, 1))
        return jnp.where(u < 0.3, 3 + 5**0.5 * z, 9 + 1.5**0.5 * z)

    def report():  # fitted for modes at 3 and 20, and then moved, so that the two overlap
        return mc.testing.invariance(
            KEY, classic, exact, mc.Auto(), data=9.0, tuned=state, chains=8000, steps=2
        )

    state = mc.sample(KEY, classic, 0.0, data=20.0).state
    mixture = state.tuning.mixture
    modes = mixture.modes.replace(centre=mixture.modes.centre / 4 + 3)
    state = state.replace(tuning=state.tuning.replace(mixture=mixture.replace(modes=modes)))
    assert take(mixture.count, 0) == 2 and report()
    monkeypatch.setattr(Mixture, "draw_mode", lambda *_: jnp.int32(0))
    jax.clear_caches()
    assert not report()
    jax.clear_caches()


@pytest.mark.slow
def test_a_tilted_ridge_from_the_light_mode(expect):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 10)))[0]

    def ridge(x):
        wide = norm.logpdf((x - 10) @ turn, 0, np.r_[1e-3, 1e-3, np.ones(8)]).sum()
        return jnp.logaddexp(np.log(0.01) + norm.logpdf(x, 0, 1e-3).sum(), np.log(0.99) + wide)

    for key in map(jax.random.key, range(15)):
        expect(mc.sample(key, ridge, np.zeros(10)).draws.mean(axis=-1) > 5, 0.99)


@pytest.mark.slow
def test_a_frequency_with_aliases(expect):
    times = np.arange(60.0)
    y = np.sin(2 * np.pi * 0.23 * times) + np.random.default_rng(0).normal(0, 0.5, 60)

    def wave(p):
        fit = norm.logpdf(y, p["a"] * jnp.sin(2 * np.pi * p["f"] * times), 0.5).sum()
        return fit + norm.logpdf(p["a"]) + norm.logpdf(p["f"], 0.5, 0.6)

    aliases = np.add.outer([0.23, -0.23], np.arange(-4, 5))
    share = norm.pdf(0.23, 0.5, 0.6) / norm.pdf(aliases, 0.5, 0.6).sum()
    for key in jax.random.split(KEY, 5):
        expect(abs(mc.sample(key, wave, {"a": 1.0, "f": 0.2}).draws["f"] - 0.23) < 0.05, share)


@pytest.mark.slow
def test_label_switching_is_named():
    y = np.random.default_rng(0).normal(np.repeat([-2, 2], 60))

    def mixture(means):
        return jax.nn.logsumexp(norm.logpdf(y, means[:, None]), axis=0).sum() - means @ means / 50

    with pytest.warns(mc.SamplingWarning, match="ordered"):
        assert kinds(mc.sample(KEY, mixture, np.array([-1.0, 1]))) == ["label_switching"]


@pytest.mark.slow
def test_many_chains_on_an_accelerator(accelerator, expect):
    expect(mc.sample(KEY, classic, 0.0, data=50.0, chains=256, draws=100).draws > 25, 0.7)


def findings(monkeypatch, logdensity, init, keys, **options):
    """How many places the scouts offer as modes, for each key."""
    counts = []

    def count(self):
        counts.append(len(self.explorer.look(self._begun[0].chains.points).rows))
        raise InterruptedError

    monkeypatch.setattr("jaxmcmc.sampling.host.Host.for_all_modes", count)
    for seed in range(keys):
        with pytest.raises(InterruptedError):
            mc.sample(jax.random.key(seed), logdensity, init, **options)
    return counts


@pytest.mark.slow
def test_a_curved_ridge_is_one_mode(monkeypatch):
    y = np.random.default_rng(0).normal(size=6)

    def non_centred(x):
        return -jnp.sum(x**2) / 2 - jnp.sum((y - jnp.exp(x[0]) * x[1:]) ** 2) / 2 / 0.02**2

    assert set(findings(monkeypatch, non_centred, np.zeros(7), 20)) == {1}
    monkeypatch.setattr("jaxmcmc.modes.scouts._joined", lambda *_: False)
    assert max(findings(monkeypatch, non_centred, np.zeros(7), 20)) > 1


@pytest.mark.slow
def test_a_wider_mode_is_seen_in_many_dimensions(monkeypatch):
    def mixture(x):
        wide = -jnp.sum((x - np.cos(np.arange(30)) * 5) ** 2) / 8 - 30 * np.log(2)
        return jnp.logaddexp(-jnp.sum(x**2) / 2, wide)

    assert findings(monkeypatch, mixture, np.zeros(30), 20).count(1) < 6  # 1 in 10 misses it
