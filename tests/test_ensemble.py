import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmcmc as mc

pytestmark = pytest.mark.filterwarnings("error::jaxmcmc.SamplingWarning")

KEY = jax.random.key(0)


class Uncorrected(mc.Ensemble):
    def noise(self, target, stream, tuning):
        return super().noise(target, stream, tuning)._replace(log_correction=0.0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [mc.Ensemble, Uncorrected])
def test_invariance(kind):
    def exact(key):
        return jax.random.exponential(key, (3,))

    options = {"constraints": mc.constraints.positive, "warmup": 240}
    report = mc.testing.invariance(KEY, lambda x: -x.sum(), exact, kind(stretch=0.5), **options)
    assert bool(report) == (kind is mc.Ensemble), report


def skewed(x, data):
    return -jnp.sum(((x - data["mean"]) @ data["whitener"]) ** 2) / 2


def whitened_draws(seed, condition, kernel, **options):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]
    whitener = rotation * np.geomspace(condition**-0.5, condition**0.5, 6)
    data = {"mean": np.full(6, 30.0), "whitener": whitener}
    result = mc.sample(jax.random.key(seed), skewed, np.zeros(6), kernel, data=data, **options)
    return (result.draws - 30) @ whitener


@pytest.mark.slow
@pytest.mark.parametrize("stretch", [0.0, 0.1, 1.0])
def test_fewer_walkers_than_dimensions_mix_at_any_conditioning(stretch, expect):
    sizes = []
    for condition in 1, 1e5:
        z = whitened_draws(0, condition, mc.Ensemble(stretch=stretch), draws=30_000)
        assert z.shape == (4, 30_000, 6)
        expect(z, 0)
        expect(z**2, 1)
        sizes.append(mc.diagnostics.ess(z).mean())
    assert sizes[1] > 0.7 * sizes[0]


def test_scales_from_a_millionth_to_a_million_and_a_tight_ball(expect):
    rng, scales = np.random.default_rng(0), np.geomspace(1e-6, 1e6, 6)
    mixing = np.linalg.qr(rng.normal(size=(6, 6)))[0] * np.geomspace(1, 1e3, 6)
    data = {"mean": 3 * scales, "whitener": mixing / scales[:, None]}
    ball = mc.per_chain(3.1 * scales + 1e-9 * rng.normal(size=(4, 6)))
    result = mc.sample(KEY, skewed, ball, mc.Ensemble(), data=data, draws=30_000)
    z = (result.draws - data["mean"]) @ data["whitener"]
    expect(z, 0)
    expect(z**2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_walkers_with_no_warmup_still_move_at_any_scale(scale, expect):
    data = {"mean": np.full(6, 30.0), "whitener": np.eye(6) / scale}
    options = {"data": data, "warmup": 0, "draws": 30_000, "thin": 10, "diagnose": False}
    result = mc.sample(KEY, skewed, data["mean"], mc.Ensemble(), **options)
    expect(((result.draws - 30) / scale) ** 2, 1)


@pytest.mark.slow
def test_starts_that_cover_the_target_serve_as_partners_with_no_warmup(expect):
    mixing = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0] * np.geomspace(1, 1e4, 6)
    data, white = {"mean": np.zeros(6), "whitener": mixing}, np.random.default_rng(1).normal
    starts = mc.per_chain(white(size=(32, 6)) @ np.linalg.inv(mixing))
    result = mc.sample(KEY, skewed, starts, mc.Ensemble(), data=data, warmup=0, draws=8000)
    expect((result.draws @ mixing) ** 2, 1)


def test_the_reported_error_matches_the_spread_over_runs():
    options = {"draws": 3000, "diagnose": False}
    runs = [whitened_draws(seed, 10, mc.Ensemble(stretch=0.5), **options) for seed in range(60)]
    scores = np.ravel([z.mean((0, 1)) / mc.diagnostics.mcse(z) for z in runs])
    assert np.mean(scores**2) == pytest.approx(1, abs=4 * (2 / scores.size) ** 0.5)


@pytest.mark.exhaustive
def test_many_walkers_hop_between_the_modes_that_they_start_in(expect):
    def logdensity(x):
        return jnp.logaddexp(np.log(0.2) - (x + 50) ** 2 / 2, np.log(0.8) - (x - 50) ** 2 / 2)

    starts = mc.per_chain(np.repeat([-50.0, 50.0], 16))
    with jax.numpy_dtype_promotion("strict"):
        result = mc.run(KEY, logdensity, starts, mc.Ensemble(), draws=30_000)
    assert result.draws.shape == (32, 30_000) and not result.problems
    expect(result.draws > 0, 0.8)


@pytest.mark.parametrize("stretch", [-0.1, 2, np.nan, [0.1, 0.2]])
def test_stretch_is_a_share(stretch):
    with pytest.raises(ValueError, match="from 0 to 1"):
        mc.Ensemble(stretch=stretch)
