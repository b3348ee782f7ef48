"""A staged function computes what the user's does today, and shares programs where it can."""

import collections
import contextlib
import itertools
import random
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats

import jaxmcmc as mc
from jaxmcmc.core.inputs import as_data, stage_density
from jaxmcmc.tracing.batching import in_lanes

KEY = jax.random.key(0)
Y = np.arange(20.0)
CENTRE = 0.0


def staged(logdensity, data=None):
    return stage_density(logdensity, jax.ShapeDtypeStruct((), float), data, np.dtype(float))


value_and_slope = jax.jit(lambda density, x: jax.value_and_grad(density)(x))

GENERATOR, CALLS = np.random.default_rng(0), itertools.count()
NOISY = {
    "minibatch": lambda x, y: x * y[np.random.randint(20, size=5)].sum(),
    "slice": lambda x, y: x * y[(i := np.random.randint(10)) : i + 10].sum(),
    "coin": lambda x, y: x * y[random.randrange(2)],
    "generator": lambda x, y: x * (y + GENERATOR.normal(size=20)).sum(),
    "counter": lambda x, y: x / (1 + next(CALLS)),
    "scan": lambda x, y: lax.scan(lambda c, _: (c * GENERATOR.random(), None), x, y)[0],
    "jit": jax.jit(lambda x, y: x * GENERATOR.random()),
    "helper": lambda x, y: jittered(x),
}
jittered = jax.jit(lambda x: x + GENERATOR.random())


@pytest.mark.parametrize("kind", NOISY)
def test_hidden_randomness_is_refused(kind, x64):
    np.random.seed(0), random.seed(0)
    with pytest.raises(ValueError, match="logdensity changes from call to call"):
        staged(NOISY[kind], Y)


def test_a_proposal_that_also_uses_its_key_is_refused():
    def propose(key, x):
        return x + jax.random.normal(key) * np.random.random()

    with pytest.raises(ValueError, match=r"np\.random"):
        mc.sample(KEY, lambda x: -(x**2), 0.0, mc.MetropolisHastings(propose, symmetric=True))


def test_a_seeded_function_passes_and_is_then_traced_once_a_call(x64):
    calls = []

    def logdensity(x):
        calls.append(x)
        return x * np.random.default_rng(0).normal(size=3).sum() + jnp.searchsorted(Y, x)

    staged(logdensity)
    calls.clear()
    staged(logdensity)
    assert len(calls) == 1


def shifted(x):
    return (x - CENTRE) ** 2


def centre(x):
    return np.float64(CENTRE)


@jax.custom_jvp
def forward(x):
    return x**2


forward.defjvps(lambda dx, _, x: 2 * (x - CENTRE) * dx)


@jax.custom_vjp
def reverse(x):
    return x**2


reverse.defvjp(lambda x: (x**2, x), lambda x, dy: (2 * (x - CENTRE) * dy,))
wrapped = eqx.filter_custom_jvp(lambda x: x**2)
wrapped.def_jvp(lambda x, dx: (x[0] ** 2, 2 * (x[0] - CENTRE) * dx[0]))
UFUNC, JITTED = jnp.frompyfunc(shifted, 1, 1), jax.jit(forward)
READERS = {
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [shifted, 0.0]),
    "piecewise constant": lambda x: (x - jnp.piecewise(x, [x > 0], [centre, 0.0])) ** 2,
    "switch": lambda x: lax.switch((x > 0).astype(int), [jnp.sin, shifted], x),
    "ufunc": lambda x: UFUNC(x),
    "custom_jvp": lambda x: forward(x),
    "custom_jvp under jit": lambda x: JITTED(x),
    "custom_vjp": lambda x: reverse(x),
    "filter_custom_jvp": lambda x: wrapped(x),
}


@pytest.mark.parametrize("reader", READERS)
def test_an_edited_global_is_seen(reader, monkeypatch, x64):
    before = staged(READERS[reader])
    assert staged(READERS[reader]).trace == before.trace
    assert value_and_slope(before, 5.0)[1] == 10
    monkeypatch.setitem(globals(), "CENTRE", 4.0)
    assert value_and_slope(staged(READERS[reader]), 5.0)[1] == 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_refilled_array_is_seen_in_a_jitted_helper(dtype):
    y = np.ones(2)
    helper = jax.jit(lambda x: jnp.sum(x * y))
    with jax.enable_x64(dtype is np.float64):
        for value in 1, 2, 1:
            y[:] = value
            density = stage_density(
                lambda x: helper(x), jax.ShapeDtypeStruct((), dtype), None, dtype
            )
            assert value_and_slope(density, dtype(1))[0] == 2 * value


def numbered(a, n):
    """A density with a float and an integer in every kind of place."""
    helper = jax.jit(lambda x: a * x - Y[:2] * a)

    def logdensity(x):
        lp = stats.norm.logpdf(x, a - 1, n) + stats.gamma.logpdf(x, a, scale=a) + helper(x).sum()
        lp += stats.beta.logpdf(x / 9, a, n) + jnp.where(jnp.arange(4) < n, x, a).sum() + a**x
        lp += lax.scan(lambda total, y: (total / n + a * x * y, None), a, Y[:3])[0]
        lp += lax.cond(x > a, lambda: x * a, lambda: x / n) + jax.checkpoint(lambda x: x / a)(x)
        count = lax.while_loop(lambda z: z < 3 * a, lambda z: z + a / 2, lax.stop_gradient(x))
        return lp + count + jnp.logaddexp(a, x) + jnp.clip(x, 0, n)

    return logdensity


@pytest.mark.slow
def test_numbers_are_arguments(x64):
    first = staged(numbered(1.0, 1))
    for numbers in (1.0, 1), (2.0, 2), (0.5, 3):
        density = staged(numbered(*numbers))
        assert density.trace == first.trace
        expected = jax.jit(jax.value_and_grad(numbered(*numbers)))(1.5)
        np.testing.assert_allclose(value_and_slope(density, 1.5), expected, rtol=1e-12)


@pytest.mark.parametrize(
    "function",
    [
        special.betaln,
        lambda a, b: special.gammaln(a) + special.log_ndtr(b) + special.gammaln(-b),
        lambda a, b: jnp.tanh(a) * (a // b) + jnp.round(b) + jnp.asarray(7) // 2,
    ],
)
def test_arithmetic_on_numbers_is_done_on_the_host(function, x64):
    numbers = np.array([(5.0, 5.0), (20.0, 1.5), (0.01, 1e6 + 0.25), (-2.5, 0.75)])
    for (a, b), expected in zip(numbers.tolist(), jax.jit(function)(*numbers.T).tolist()):
        density = staged(lambda x, a=a, b=b: x + function(a, b))
        assert density.trace.work == 1
        np.testing.assert_allclose(density.numbers, [[expected]], rtol=1e-12)


def test_an_exponent_stays_in_the_program(x64):
    assert staged(lambda x: x**1.5).trace != staged(lambda x: x**2.5).trace


def gamma_with(shape, rate, shift):
    return lambda x: (shape - 1) * jnp.log(x + shift) - rate * x


@pytest.mark.exhaustive
def test_a_conjugate_block_shares_its_program_as_far_as_its_proof_holds(compiling, expect):
    def draws(*numbers):
        options = {"constraints": mc.constraints.positive, "warmup": 200, "draws": 2000}
        kernel = mc.Conjugate(mc.dist.Gamma)
        return mc.sample(KEY, gamma_with(*numbers), 1.0, kernel, **options).draws

    expect(draws(2.0, 1.0, 0.0), 2)
    with compiling() as done:
        expect(draws(3.0, 2.0, 0.0), 1.5)
    assert not done
    expect(draws(2.0, 1.0, 1.0), 1.5)  # (x + 1) exp(-x) is no gamma density


def test_a_checkpoint_sees_the_numbers(tmp_path):
    def run(scale):
        options = {"draws": 10, "warmup": 0, "diagnose": False, "checkpoint": tmp_path / "run"}
        mc.sample(KEY, lambda x: -((x / scale) ** 2), 0.0, mc.RandomWalk(1.0), **options)

    run(1.0)
    with pytest.raises(ValueError, match="checkpoint"):
        run(2.0)


def test_a_dict_of_data_keeps_its_order(x64):
    seen = []

    def logdensity(x, data):
        seen.append(data)
        return x * jnp.stack(list(data["columns"].values()))[0] + jax.random.normal(data[0])

    columns = collections.defaultdict(float, weight=2.0, age=3.0)
    density = staged(logdensity, as_data({"columns": columns, 0: KEY}, np.dtype(float)))
    assert value_and_slope(density, 1.0)[1] == 2
    assert type(seen[0]) is dict and list(seen[0]) == ["columns", 0]
    assert seen[0]["columns"]["missing"] == 0


SEEN = []


def on_host(x):
    SEEN.append(x.dtype)
    return -(np.asarray(x) ** 2) / 2


def called(x):
    return jax.pure_callback(on_host, x, x)


@jax.custom_jvp
def called_forward(x):
    return called(x)


called_forward.defjvps(lambda dx, _, x: jax.pure_callback(np.negative, x, x) * dx)


@jax.custom_vjp
def called_reverse(x):
    return called(x)


called_reverse.defvjp(
    lambda x: (called(x), x), lambda x, dy: (jax.pure_callback(np.negative, x, x) * dy,)
)


def watched(x):
    jax.debug.callback(on_host, x)
    return -(x**2) / 2


CALLERS = {
    "pure": called,
    "io": lambda x: jax.experimental.io_callback(on_host, x, x),
    "scan": lambda x: lax.map(jax.jit(called), x[None])[0],
    "vectorised": lambda x: jax.pure_callback(on_host, x, x, vmap_method="expand_dims"),
    "debug": watched,
    "custom_jvp": called_forward,
    "custom_vjp": called_reverse,
}


@pytest.mark.parametrize("caller", CALLERS)
def test_a_callback_gets_and_returns_float64_in_any_thread(caller):
    x, found = np.array([1e8 + 1, 0.1]), []
    has_slope = caller in ("debug", "custom_jvp", "custom_vjp")
    with jax.enable_x64(True):
        density = staged(CALLERS[caller]).__call__
        if not has_slope:
            with pytest.raises(ValueError, match="no derivative"):
                jax.eval_shape(jax.grad(density), 1.0)
        batch = in_lanes(jax.value_and_grad(density) if has_slope else density)
        program, given = jax.jit(batch).lower(x).compile(), jnp.asarray(x)
    SEEN.clear()
    thread = threading.Thread(target=lambda: found.append(jax.device_get(program(given))))
    thread.start(), thread.join(), jax.effects_barrier()
    np.testing.assert_array_equal(found[0], (-(x**2) / 2, -x) if has_slope else -(x**2) / 2)
    assert set(SEEN) == {np.dtype(float)}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "logdensity",
    [
        pytest.param(called, marks=pytest.mark.slow),
        pytest.param(called_forward, marks=pytest.mark.slow),
        pytest.param(
            lambda x: -(eqx.error_if(x, x > 1e300, "far") ** 2) / 2, marks=pytest.mark.slow
        ),
    ],
)
def test_sample_takes_a_callback(logdensity, expect):
    result = mc.sample(KEY, logdensity, 0.0, draws=300, warmup=200, diagnose=False)
    expect(result.draws**2, 1)


UPGRADES = ("jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3", "jax_remat_barrier_no_cotangents")


@contextlib.contextmanager
def upgraded(*flags):
    before = {flag: getattr(jax.config, flag) for flag in flags}
    try:
        for flag in flags:
            jax.config.update(flag, True)
        yield
    finally:
        for flag, value in before.items():
            jax.config.update(flag, value)


def test_traces_are_recognised_under_the_upgrade_flags(monkeypatch, x64):
    def logdensity(x):
        lp = jax.checkpoint(jnp.sin)(x) + jnp.logaddexp(x, 0) + jax.nn.relu(x)
        return lp + forward(x) + reverse(x)

    def scanned(x):
        return lax.scan(lambda total, y: (total + x * y, None), 0.0, Y)[0]

    with upgraded("jax_scan3"):
        assert staged(scanned).trace == staged(scanned).trace
    with upgraded(*UPGRADES):
        before = staged(logdensity)
        assert staged(logdensity).trace == before.trace
        monkeypatch.setitem(globals(), "CENTRE", 4.0)
        slopes = [value_and_slope(each, 5.0)[1] for each in (before, staged(logdensity))]
    assert slopes[1] == pytest.approx(4 + np.cos(5) + 1 / (1 + np.exp(-5)) + 1)


def test_a_plan_keeps_its_blocks_and_its_program_under_the_upgrade_flags(compiling, expect):
    def logdensity(p):
        return stats.gamma.logpdf(p["rate"], 3, scale=0.5) + stats.beta.logpdf(p["p"], 2, 3)

    init = {"rate": 1.0, "p": 0.5}
    constraints = {"rate": mc.constraints.positive, "p": mc.constraints.interval(0, 1)}
    with upgraded(*UPGRADES, "jax_enable_custom_prng"):
        plan = mc.plan(logdensity, init, constraints=constraints)
        mc.sample(KEY, logdensity, init, plan, constraints=constraints)
        with compiling() as done:
            result = mc.sample(KEY, logdensity, init, plan, constraints=constraints)
    assert sorted(map(repr, plan.kernels)) == ["Conjugate(Beta)", "Conjugate(Gamma)"] and not done
    expect(result.draws["rate"], 1.5)
    expect(result.draws["p"], 0.4)
