"""Every kernel, and every sampler without chains, against everything that is done with a result.

Each job compiles once, and its first result serves all its tests.
"""

import copy
import dataclasses
import functools
import pickle

import blackjax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxmcmc as mc
from jaxmcmc import dist

KEY = jax.random.key(0)
DRAWS = 24
PLOTS = mc.plots.trace, mc.plots.density, mc.plots.autocorrelation, mc.plots.pairs, mc.plots.rank
pytestmark = pytest.mark.filterwarnings("ignore::jaxmcmc.SamplingWarning")


def logdensity(p):
    return -sum(jnp.sum(x**2) for x in jax.tree.leaves(p)) / 2


class Box(mc.Kernel):
    """A user's kernel, with tuning of its own."""

    width: float = 1.0

    def init(self, target):
        return jnp.asarray(self.width, target.dtype)

    def noise(self, target, stream, width):
        return width * (stream.uniform((target.size,)) - 0.5), stream.log_uniform()

    def move(self, target, noise, point, width):
        return mc.accept(noise[1], point, target.evaluate(point.x + noise[0]))

    def adapt(self, target, width, window):
        return width * jnp.exp(jnp.mean(window.accepted, dtype=width.dtype) - 0.4)


def hop(key, p):
    return {"x": p["x"] + jax.random.normal(key, (2,))}


REAL = {"init": {"x": np.zeros(2)}}
TWO = {"init": {"x": np.zeros(2), "y": 0.0}}
WHOLE = {"init": {"x": np.zeros(2, int)}, "constraints": mc.constraints.integer(-3, 3)}
MIXED = {"init": {"x": np.zeros(2), "k": 0}, "constraints": {"k": mc.constraints.integer(-3, 3)}}
WIDE = {"x": dist.Normal(np.zeros(2), 1.5)}
EXACT = {
    "y": mc.Conditional(lambda p: dist.Normal()),
    "x": mc.Draw(lambda key, p: jax.random.normal(key, (2,))),
}

JOBS = {
    "Auto": (mc.Auto(), REAL),
    "NUTS": (mc.NUTS(), REAL),
    "HMC": (mc.HMC(), REAL),
    "MALA": (mc.MALA(), REAL),
    "tuned RandomWalk": (mc.RandomWalk(), REAL),
    "fixed RandomWalk": (mc.RandomWalk(1.0), REAL),
    "MetropolisHastings": (mc.MetropolisHastings(hop, symmetric=True), REAL),
    "Independence": (mc.Independence(WIDE), REAL),
    "Gibbs of Conditional and Draw": (mc.Gibbs(EXACT), TWO),
    "Gibbs with NUTS": (mc.Gibbs({"y": EXACT["y"], "x": mc.NUTS(0.2, max_depth=2)}), TWO),
    "plan": (mc.plan(logdensity, **MIXED), MIXED),
    "Conjugate": (mc.Conjugate(), REAL),
    "Enumerate": (mc.Enumerate(), WHOLE),
    "IntegerWalk": (mc.IntegerWalk(), WHOLE),
    "Slice": (mc.Slice(), REAL),
    "EllipticalSlice": (mc.EllipticalSlice(WIDE), REAL),
    "Tempering": (mc.Tempering(), REAL),
    "Ensemble": (mc.Ensemble(), REAL),
    "CrankNicolson": (mc.CrankNicolson(), REAL),
    "BlackJAX": (mc.BlackJAX(blackjax.mala, step_size=0.5), REAL),
    "a user's kernel": (Box(), REAL),
}
WITHOUT_CHAINS = {
    "rejection": functools.partial(mc.rejection, log_bound=3.0, draws=DRAWS),
    "sir": functools.partial(mc.sir, proposals=100, draws=DRAWS),
    "smc": functools.partial(mc.smc, particles=64, kernel=mc.RandomWalk(1.0)),
}


def sample(name, **changes):
    kernel, job = JOBS[name]
    usual = {"kernel": kernel, "chains": 2, "draws": DRAWS, "keep_warmup": True}
    return mc.sample(KEY, logdensity, **usual | job | changes)


@functools.cache
def first(name):
    return sample(name) if name in JOBS else WITHOUT_CHAINS[name](KEY, logdensity, WIDE)


def assert_same(a, b):
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), a, b)


def assert_alike(a, b):
    """In all that a user reads."""
    assert type(a) is type(b) and repr(a) == repr(b) and str(a.summary()) == str(b.summary())
    assert [(p.kind, p) for p in a.problems] == [(p.kind, p) for p in b.problems]
    assert_same(a.draws, b.draws)
    jax.tree.map(np.testing.assert_array_equal, a.figures, b.figures)
    if a.has_chains:
        for field in "stats", "warmup_draws", "acceptance_rate", "block_acceptance":
            assert_same(getattr(a, field), getattr(b, field))
        assert_same(a.state.position, b.state.position)
        assert (a.method, [*a.block_acceptance]) == (b.method, [*b.block_acceptance])


def check_printing(name, tmp_path):
    result = first(name)
    assert "x[1]" in str(result.summary()) and "<table" in result.summary()._repr_html_()
    assert repr(result).startswith("Result(" if result.has_chains else "Particles(")
    assert not result.has_chains or result.method in repr(result)
    for figure, value in result.figures.items():
        np.testing.assert_array_equal(getattr(result, figure), value)


def check_saving(name, tmp_path):
    result = first(name)
    result.save(tmp_path)
    for each in result, mc.load(tmp_path):
        for same in each, pickle.loads(pickle.dumps(each)), jax.tree.map(lambda x: x, each):
            assert_alike(same, result)


def check_arviz(name, tmp_path):
    result = first(name)
    exported = result.to_arviz()
    assert_same(exported.posterior["x"].values.ravel(), result.draws["x"].ravel())
    if "NUTS" in name:
        assert {"diverging", "reached_max_treedepth"} <= set(exported.sample_stats)


def check_plots(name, tmp_path):
    result = first(name)
    for plot in PLOTS if result.has_chains else PLOTS[:-1]:
        assert plot(result, names="x[0]").axes
    if name == "Gibbs with NUTS":
        assert "depth limit" in mc.plots.trace(result).axes[0].get_legend_handles_labels()[1]
    plt.close("all")


def check_checkpoint(name, tmp_path):
    sample(name, checkpoint=tmp_path, draws=9)
    for _ in "extended", "read again":
        assert_alike(sample(name, checkpoint=tmp_path), first(name))
        assert_alike(mc.load(tmp_path), first(name))


def check_going_on(name, tmp_path):
    first(name).save(tmp_path)
    own, loaded = (sample(name, init=each.state) for each in (first(name), mc.load(tmp_path)))
    assert_alike(own, loaded)
    assert_same(jax.tree.leaves(own.state.tuning), jax.tree.leaves(first(name).state.tuning))


def check_replace(name, tmp_path):
    kernel = JOBS[name][0]
    assert_same(sample(name, kernel=copy.replace(kernel)).draws, first(name).draws)
    for field in dataclasses.fields(kernel):
        if isinstance(value := getattr(kernel, field.name), float):
            assert getattr(copy.replace(kernel, **{field.name: value / 2}), field.name) == value / 2


FOR_ALL = check_printing, check_saving, check_arviz, check_plots
FOR_KERNELS = check_checkpoint, check_going_on, check_replace
MATRIX = [(name, check) for name in JOBS for check in FOR_ALL + FOR_KERNELS]
MATRIX += [(name, check) for name in WITHOUT_CHAINS for check in FOR_ALL]


@pytest.mark.parametrize(("name", "check"), MATRIX)
def test(name, check, tmp_path):
    check(name, tmp_path)
