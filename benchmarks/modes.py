"""Ensemble against emcee, and smc against BlackJAX's adaptive tempered SMC.

Usage: python benchmarks/modes.py [ensemble] [smc] [PROBLEM ...]
"""

import sys
import warnings

import blackjax
import emcee
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.smc.resampling import systematic
from jax.scipy.stats import norm, t
from scipy.special import gammaln, logsumexp
from timing import geometric_mean, timed

import jaxmcmc as mc

jax.config.update("jax_enable_x64", True)
warnings.simplefilter("ignore", mc.SamplingWarning)

RNG = np.random.default_rng(0)
ROTATION = np.linalg.qr(RNG.normal(size=(10, 10)))[0] / np.geomspace(0.1, 10, 10)
FEATURES = RNG.normal(size=(200, 8))
SIGNS = np.sign(FEATURES @ RNG.normal(size=8) + RNG.logistic(size=200))
TIMES, ERRORS = np.sort(RNG.uniform(0, 10, 50)), RNG.uniform(0.1, 0.6, 50)
FLUXES = (4.3 - 0.96 * TIMES) * (1 + 0.5 * RNG.normal(size=50)) + ERRORS * RNG.normal(size=50)
TWIST = np.linalg.qr(RNG.normal(size=(30, 30)))[0] * np.geomspace(0.5, 3, 30)


# These take the array module and any leading axes, so that emcee gets all its walkers at once.
def correlated(x, xp=jnp):
    return -xp.sum((x @ ROTATION) ** 2, axis=-1) / 2


def line_fit(x, xp=jnp):
    model = x[..., :1] * TIMES + x[..., 1:2]
    variance = ERRORS**2 + model**2 * xp.exp(2 * x[..., 2:])
    fit = xp.sum((FLUXES - model) ** 2 / variance + xp.log(variance), axis=-1)
    return -fit / 2 - xp.sum(x**2, axis=-1) / 50


def bananas(x, xp=jnp):
    """Normalised."""
    u, v = x[..., ::2], x[..., 1::2]
    return xp.sum(-(u**2) / 2 - 2 * (v - u**2 / 2) ** 2 - np.log(np.pi), axis=-1)


def logistic(x, xp=jnp):
    fit = -xp.sum(xp.logaddexp(0, -SIGNS * (x @ FEATURES.T)), axis=-1)
    return fit - xp.sum(x**2, axis=-1) / 50


def two_modes(x):
    """Normalised."""
    first, second = norm.logpdf(x, -4, 0.7).sum(), norm.logpdf(x, 4, 1).sum()
    return jnp.logaddexp(np.log(0.3) + first, np.log(0.7) + second)


def skewed(x):
    """Rotated and scaled logs of gamma variables, normalised."""
    z = x @ TWIST
    return jnp.sum(1.5 * z - jnp.exp(z) - gammaln(1.5)) + np.linalg.slogdet(TWIST)[1]


def heavy(x):
    """Normalised."""
    return t.logpdf(x, 4, 1, np.geomspace(0.2, 1, len(x))).sum()


def funnel(x):
    """Neal's, normalised."""
    return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()


def chain(x):
    """A nonlinear autoregression, normalised."""
    return norm.logpdf(x[0]) + norm.logpdf(x[1:], 1.2 * jnp.sin(x[:-1]), 0.6).sum()


def wells(x):
    """Two overlapping humps in every coordinate, normalised."""
    return jnp.sum(jnp.logaddexp(norm.logpdf(x, -1, 0.6), norm.logpdf(x, 1, 0.9)) - np.log(2))


def ensemble(names, walkers=32, steps=6000, burn=1000):
    problems = {
        "correlated": (correlated, np.zeros(10)),
        "line_fit": (line_fit, np.array([-1.0, 4.0, -1.0])),
        "banana": (bananas, np.zeros(2)),
        "logistic": (logistic, np.zeros(8)),
    }
    print("ESS per second, warm-up included; emcee is vectorised")
    print(f"{'':12}{'Ensemble':>10}{'emcee':>10}{'with DE':>10}{'ratio':>8}{'to best':>9}")
    ratios = []
    for name in [name for name in names if name in problems] or problems:
        density, start = problems[name]

        def ours(density=density, start=start):
            options = {"chains": walkers, "draws": steps, "progress": False, "diagnose": False}
            return mc.sample(jax.random.key(0), density, start, mc.Ensemble(), **options).draws

        def peer(moves, density=density, start=start):
            sampler = emcee.EnsembleSampler(
                walkers, len(start), density, args=(np,), vectorize=True, moves=moves
            )
            sampler.random_state = np.random.RandomState(0).get_state()
            sampler.run_mcmc(start + 1e-2 * RNG.normal(size=(walkers, len(start))), burn + steps)
            return sampler.get_chain(discard=burn).swapaxes(0, 1)

        ours()
        runs = map(timed, (ours, lambda: peer(None), lambda: peer(emcee.moves.DEMove())))
        own, *peers = (mc.diagnostics.ess(draws).min() / seconds for seconds, draws in runs)
        ratios.append((own / peers[0], own / max(peers)))
        print(f"{name:12}{own:10,.0f}{peers[0]:10,.0f}{peers[1]:10,.0f}", end="")
        print(f"{ratios[-1][0]:8.0f}{ratios[-1][1]:9.0f}")
    print("geometric means:", *(f"{geometric_mean(each):.0f}x" for each in zip(*ratios)))


def blackjax_smc(density, size, particles, step_size, moves):
    """With HMC under the particles' own variances, and a step size that follows the acceptance."""

    def prior(x):
        return norm.logpdf(x, 0, 5).sum()

    def advance(carry):
        key, state, step_size, log_evidence = carry
        key, own = jax.random.split(key)
        settings = {"step_size": step_size, "inverse_mass_matrix": state.particles.var(axis=0)}
        hmc = blackjax.hmc.build_kernel()
        sampler = blackjax.adaptive_tempered_smc(
            prior,
            lambda x: density(x) - prior(x),
            lambda *arguments: hmc(*arguments, **settings, num_integration_steps=6),
            blackjax.hmc.init,
            {},
            systematic,
            target_ess=0.6,
            num_mcmc_steps=moves,
        )
        state, info = sampler.step(own, state)
        step_size *= jnp.exp(2 * (info.update_info.acceptance_rate.mean() - 0.75))
        return key, state, step_size, log_evidence + info.log_likelihood_increment

    @jax.jit
    def run(key):
        key, own = jax.random.split(key)
        state = blackjax.smc.tempered.init(5 * jax.random.normal(own, (particles, size)))
        first = (key, state, jnp.asarray(step_size), jnp.zeros(()))
        return jax.lax.while_loop(lambda c: c[1].tempering_param < 1, advance, first)[-1]

    return run


def logistic_evidence():
    """By importance sampling from a widened Laplace approximation."""
    x = np.zeros(8)
    for _ in range(20):
        curvature = -np.asarray(jax.jit(jax.hessian(logistic))(x))
        x = x + np.linalg.solve(curvature, jax.jit(jax.grad(logistic))(x))
    root, z = 1.2 * np.linalg.cholesky(np.linalg.inv(curvature)), RNG.normal(size=(200_000, 8))
    log_q = norm.logpdf(z).sum(axis=1) - np.log(np.diag(root)).sum()
    return logsumexp(logistic(x + z @ root.T, np) - log_q) - np.log(len(z))


def smc(names, particles=1000, runs=64):
    problems = {
        "modes_5": (two_modes, 5, float),
        "modes_20": (two_modes, 20, float),
        "bananas_10": (bananas, 10, float),
        "bananas_40": (bananas, 40, float),
        "logistic": (logistic, 8, logistic_evidence),
        "skewed_30": (skewed, 30, float),
        "heavy_40": (heavy, 40, float),
        "funnel_10": (funnel, 10, float),
        "chain_50": (chain, 50, float),
        "wells_6": (wells, 6, float),
        "wells_60": (wells, 60, float),
    }
    print("Seconds and RMS error in the log evidence; BlackJAX with its best number of moves.")
    print("The ratio is of seconds times squared error: the time for equal error.")
    ratios = []
    for name in [name for name in names if name in problems] or problems:
        density, size, truth = problems[name]
        exact, proposal = truth(), mc.dist.Normal(np.zeros(size), 5.0)

        def cost(run, exact=exact):
            keys = jax.random.split(jax.random.key(0), runs + 1)
            seconds, estimates = np.array([timed(lambda k=k: run(k)) for k in keys])[1:].T
            square = np.mean((estimates - exact) ** 2)
            return np.median(seconds) * square, np.median(seconds), square**0.5

        def ours(key, density=density, proposal=proposal):
            return mc.smc(key, density, proposal, particles=particles).log_evidence

        own = cost(ours)
        peer = min(cost(blackjax_smc(density, size, particles, 0.3, moves)) for moves in (1, 3))
        ratios.append(peer[0] / own[0])
        print(f"{name:11} smc {own[1]:.3f} s ± {own[2]:.4f}", end="   ")
        print(f"BlackJAX {peer[1]:.3f} s ± {peer[2]:.4f}   {ratios[-1]:,.1f}x")
    print(f"geometric mean: {geometric_mean(ratios):,.0f}x")


if __name__ == "__main__":
    for benchmark in [b for b in (ensemble, smc) if b.__name__ in sys.argv] or (ensemble, smc):
        benchmark(sys.argv[1:])
