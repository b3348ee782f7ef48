"""The survey's pairs: each function gives our kernel for a model, and the peer's chain.

A chain is `chain(key, data, draws)`, which returns its draws and, for NUTS, each one's gradients.
"""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.base import get_filter_adapt_info_fn
from blackjax.mcmc.random_walk import normal
from blackjax.mcmc.slice import stepping_out
from jax.scipy.linalg import cho_solve, solve_triangular
from survey_models import blur_likelihood, level_terms, smooth_covariance
from timing import nested_scan

import jaxmcmc as mc
from jaxmcmc.dist import Gamma, MultivariateNormal, Normal

PEER_WARMUP = 300
RUNGS = 8


def of_blackjax(model, algorithm):
    """`algorithm(logdensity, data)` is a BlackJAX sampler."""

    def chain(key, data, draws):
        sampler = algorithm(model.given(data), data)
        return _steps(sampler, key, sampler.init(jnp.asarray(model.init)), draws)

    return chain


def _steps(sampler, key, state, draws):
    def step(key, state):
        state, info = sampler.step(key, state)
        is_nuts = hasattr(info, "num_trajectory_expansions")
        return state, (state.position, info.num_integration_steps if is_nuts else None)

    return nested_scan(step, key, state, draws)


def of_sweep(model, sweep, prepare=lambda data: data):
    """`sweep(key, position, prepare(data))` is the next position, in plain JAX."""

    def chain(key, data, draws):
        def step(key, position):
            position = sweep(key, position, prepared)
            return position, (model.keep(position) if model.keep else position, None)

        prepared = prepare(data)
        return nested_scan(step, key, jax.tree.map(jnp.asarray, model.init), draws)

    return chain


def _walk_scale(model):
    return 2.38 * model.width / np.size(model.init) ** 0.5


def _leap_size(model):
    return model.width / np.size(model.init) ** 0.25


def _blackjax_walk(logdensity, scale):
    return blackjax.additive_step_random_walk(logdensity, normal(jnp.asarray(scale)))


def walk(model):
    scale = _walk_scale(model)
    return mc.RandomWalk(scale), of_blackjax(model, lambda f, _: _blackjax_walk(f, scale))


def tuned_walk(model):
    """The peer is told a good scale, and needs no warm-up."""
    return mc.RandomWalk(), walk(model)[1]


def hastings(model):
    scale = _walk_scale(model)

    def propose(key, x, data=None):
        return 0.9 * x + scale * jax.random.normal(key, x.shape)

    def log_proposal(to, start, data=None):
        return -jnp.sum((to - 0.9 * start) ** 2) / (2 * scale**2)

    def peer(logdensity, _):
        return blackjax.rmh(logdensity, propose, lambda a, b: log_proposal(b.position, a.position))

    return mc.MetropolisHastings(propose, log_proposal), of_blackjax(model, peer)


def independence(model):
    def peer(logdensity, _):
        return blackjax.irmh(
            logdensity,
            lambda key: jax.random.normal(key, model.init.shape),
            lambda start, to: -jnp.sum(to.position**2) / 2,
        )

    return mc.Independence(Normal(0, 1)), of_blackjax(model, peer)


def mala(model):
    size = _leap_size(model)
    return mc.MALA(size), of_blackjax(model, lambda f, _: blackjax.mala(f, size**2 / 2))


def hmc(model):
    size, ones = _leap_size(model), np.ones_like(model.init)
    return mc.HMC(size, steps=8), of_blackjax(model, lambda f, _: blackjax.hmc(f, size, ones, 8))


def nuts(model):
    size, ones = _leap_size(model), np.ones_like(model.init)
    return mc.NUTS(size), of_blackjax(model, lambda f, _: blackjax.nuts(f, size, ones))


def borrowed(model):
    size = _leap_size(model) ** 2 / 2
    return mc.BlackJAX(blackjax.mala, step_size=size), mala(model)[1]


def tuned(kernel):
    """Against BlackJAX's NUTS after a short warm-up."""

    def pair(model):
        def chain(key, data, draws):
            logdensity, (first, second) = model.given(data), jax.random.split(key)
            warmup = blackjax.window_adaptation(
                blackjax.nuts, logdensity, adaptation_info_fn=get_filter_adapt_info_fn()
            )
            (state, tuning), _ = warmup.run(first, jnp.asarray(model.init), PEER_WARMUP)
            return _steps(blackjax.nuts(logdensity, **tuning), second, state, draws)

        return kernel, chain

    return pair


def slice_sampler(model):
    """The peer is told a good width, and needs no warm-up."""

    def peer(f, _):
        return blackjax.coordinate_slice(f, initial_widths=4 * model.width, interval=stepping_out)

    return mc.Slice(), of_blackjax(model, peer)


def elliptical(model):
    def peer(_, y):
        prior = {"mean": jnp.zeros_like(y), "cov": jnp.ones_like(y)}
        return blackjax.elliptical_slice(lambda x: blur_likelihood(x, y), **prior)

    return mc.EllipticalSlice(Normal(0, 1)), of_blackjax(model, peer)


def dense_elliptical(model):
    """The peer is given the likelihood alone, and so never evaluates the prior."""
    covariance = smooth_covariance(len(model.init))

    def peer(_, y):
        prior = {"mean": jnp.zeros_like(y), "cov": covariance}
        return blackjax.elliptical_slice(lambda x: blur_likelihood(x, y), **prior)

    return mc.EllipticalSlice(MultivariateNormal(0.0, covariance)), of_blackjax(model, peer)


def dense_independence(model):
    covariance = smooth_covariance(len(model.init))
    root, precision = np.linalg.cholesky(covariance), np.linalg.inv(covariance)

    def peer(logdensity, _):
        return blackjax.irmh(
            logdensity,
            lambda key: root @ jax.random.normal(key, model.init.shape),
            lambda start, to: -to.position @ precision @ to.position / 2,
        )

    return mc.Independence(MultivariateNormal(0.0, covariance)), of_blackjax(model, peer)


def tempering(model):
    """The peer is the bare algorithm on a fixed ladder: no evidence, and no search for modes."""
    scale, heat = _walk_scale(model), np.linspace(1, 0, RUNGS) ** 2

    def chain(key, y, draws):
        def step(key, state):
            (x, fit, turn), keys, rung = state, jax.random.split(key, 3), jnp.arange(RUNGS)
            to = x + scale * jax.random.normal(keys[0], x.shape)
            new = jax.vmap(blur_likelihood, (0, None))(to, y)
            gain = heat * (new - fit) + jnp.sum(x**2 - to**2, axis=1) / 2
            taken = jnp.log(jax.random.uniform(keys[1], (RUNGS,))) < gain
            x, fit = jnp.where(taken[:, None], to, x), jnp.where(taken, new, fit)
            other = jnp.clip(rung + 1 - 2 * ((rung + turn) % 2), 0, RUNGS - 1)
            gain = (heat - jnp.asarray(heat)[other]) * (fit[other] - fit)
            luck = jnp.log(jax.random.uniform(keys[2], (RUNGS,)))[jnp.minimum(rung, other)]
            source = jnp.where(luck < gain, other, rung)
            return (x[source], fit[source], 1 - turn), (x[source[0]], None)

        x, fit = jnp.tile(model.init, (RUNGS, 1)), blur_likelihood(model.init, y)
        return nested_scan(step, key, (x, jnp.full(RUNGS, fit), 0), draws)

    return mc.Tempering(mc.RandomWalk(scale), reference=Normal(0, 1), rungs=RUNGS), chain


def _w_given(p, data):
    return 2.5, 2 + p["tau"] * (data["y"] - data["x"] @ p["beta"]) ** 2 / 2


def _tau_given(p, data):
    return 1 + p["w"].size / 2, 1 + p["w"] @ (data["y"] - data["x"] @ p["beta"]) ** 2 / 2


def _beta_given(p, data):
    weighted = data["x"].T * (p["tau"] * p["w"])
    precision = weighted @ data["x"] + jnp.eye(3)
    root = jnp.linalg.cholesky(precision)
    return cho_solve((root, True), weighted @ data["y"]), precision, root


def _draw_gamma(key, shape, rate):
    return jax.random.gamma(key, shape, jnp.shape(rate)) / rate


def _draw_beta(key, p, data):
    mean, _, root = _beta_given(p, data)
    return mean + solve_triangular(root.T, jax.random.normal(key, (3,)))


_OUTLIER_DRAWS = {
    "w": lambda key, p, data: _draw_gamma(key, *_w_given(p, data)),
    "tau": lambda key, p, data: _draw_gamma(key, *_tau_given(p, data)),
    "beta": _draw_beta,
}


def draws(model):
    def sweep(key, p, data):
        for own, (name, draw) in zip(jax.random.split(key, 3), _OUTLIER_DRAWS.items()):
            p = p | {name: draw(own, p, data)}
        return p

    blocks = {name: mc.Draw(draw) for name, draw in _OUTLIER_DRAWS.items()}
    return mc.Gibbs(blocks), of_sweep(model, sweep)


def conditionals(model):
    def beta(p, data):
        mean, precision, _ = _beta_given(p, data)
        return MultivariateNormal(mean, precision=precision)

    blocks = {
        "w": mc.Conditional(lambda p, data: Gamma(*_w_given(p, data))),
        "tau": mc.Conditional(lambda p, data: Gamma(*_tau_given(p, data))),
        "beta": mc.Conditional(beta),
    }
    return mc.Gibbs(blocks), draws(model)[1]


def conjugate(model):
    return mc.Gibbs({name: mc.Conjugate() for name in model.init}), draws(model)[1]


def conjugate_sums(model):
    """The peer adds up the rows once, before its first sweep."""

    def sums(data):
        return [jax.ops.segment_sum(data[name], data["group"], 10) for name in ("y", "hours")]

    def sweep(key, p, sums):
        first, second = jax.random.split(key)
        b = _draw_gamma(first, 21.0, 1 + p["rate"].sum())
        return {"b": b, "rate": _draw_gamma(second, 2 + sums[0], b + sums[1])}

    return conjugate(model)[0], of_sweep(model, sweep, sums)


def _with_gap(model, kernel, move_levels):
    scale = 2.38 * model.width

    def sweep(key, p, y):
        first, second = jax.random.split(key)
        z = move_levels(first, p["z"], lambda z: level_terms(z, p["gap"], y))
        gap = _blackjax_walk(lambda gap: model.logdensity({"gap": gap, "z": z}, y), scale)
        return {"gap": gap.step(second, gap.init(p["gap"]))[0].position, "z": z}

    return mc.Gibbs({"z": kernel, "gap": mc.RandomWalk(scale)}), of_sweep(model, sweep)


def enumeration(model):
    def move(key, z, terms):
        return jax.random.categorical(key, terms(jnp.arange(6)[:, None]), axis=0)

    return _with_gap(model, mc.Enumerate(), move)


def integer_walk(model):
    def move(key, z, terms):
        way, luck = jax.random.uniform(key, (2, *z.shape))
        to = jnp.clip(z + jnp.where(way < 0.5, -1, 1), 0, 5)
        return jnp.where(jnp.log(luck) < terms(to) - terms(z), to, z)

    return _with_gap(model, mc.IntegerWalk(), move)
