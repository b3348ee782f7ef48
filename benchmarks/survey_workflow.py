"""The survey of the workflow after a fit, and of densities in NumPy."""

import arviz
import blackbox
import jax
import numpy as np
import numpyro
import numpyro.distributions as nd
from jax.scipy.stats import norm
from numpyro.infer import Predictive, log_likelihood
from survey_models import Race, sweep
from survey_results import result_of

import jaxmcmc as mc

KEY, SLOPES, ROWS = jax.random.key(0), 5, (100, 10_000)


def regression(rows):
    random = np.random.default_rng(0)
    return random.normal(size=(rows, SLOPES)), random.normal(size=rows)


def model(x, y=None):
    beta = numpyro.sample("beta", nd.Normal().expand([SLOPES]).to_event())
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", nd.Normal(x @ beta), obs=y)


def fitted():
    result = result_of(4, 1000, SLOPES)
    return result.replace(draws={"beta": result.draws})


def apply(rows):
    """The baseline holds every intermediate array for all the draws at once."""

    def pointwise(p, data):
        return norm.logpdf(data[1], data[0] @ p["beta"])

    result, data = fitted(), regression(rows)
    plain = jax.jit(jax.vmap(jax.vmap(pointwise, (0, None)), (0, None)))
    ours = {"": lambda: result.apply(pointwise, data=data)}
    return Race(ours, lambda: plain(result.draws, data), np.size)


def predict(rows):
    result, (x, y) = fitted(), regression(rows)
    posterior, peer = mc.from_numpyro(model, x, y), Predictive(model, result.draws, batch_ndims=2)
    ours = {"": lambda: posterior.predict(KEY, result, x)}
    return Race(ours, lambda: peer(KEY, x), lambda draws: draws["y"].size)


def to_arviz(rows):
    result, (x, y) = fitted(), regression(rows)
    posterior = mc.from_numpyro(model, x, y)

    def by_hand():
        prior = Predictive(model, num_samples=1000)(KEY, x)
        groups = {
            "posterior": result.draws,
            "prior": {"beta": prior["beta"][None]},
            "prior_predictive": {"y": prior["y"][None]},
            "posterior_predictive": Predictive(model, result.draws, batch_ndims=2)(KEY, x),
            "log_likelihood": log_likelihood(model, result.draws, x, y, batch_ndims=2),
        }
        return arviz.from_dict(jax.device_get(groups) | {"observed_data": {"y": y}})

    return Race({"": lambda: posterior.to_arviz(KEY, result)}, by_hand)


def batch_summary(runs):
    batch = jax.tree.map(lambda x: np.stack([x] * runs), result_of(4, 1000, SLOPES))
    converted = arviz.from_dict({"posterior": {"x": np.moveaxis(batch.draws, 0, 2)}})
    return Race({"": lambda: str(batch.summary())}, lambda: str(arviz.summary(converted)))


def lkj(size):
    ours, peer = mc.dist.LKJCholesky(size, 2.0), nd.LKJCholesky(size, 2.0)
    draw = jax.jit(lambda key: ours.log_prob(ours.sample(key, (10_000, size, size))))
    theirs = jax.jit(lambda key: peer.log_prob(peer.sample(key, (10_000,))))
    return Race({"": lambda: draw(KEY)}, lambda: theirs(KEY), np.size)


def numpy_density(size):
    """emcee runs for as many steps as it needs to be judged, and discards a third of them."""

    def logdensity(x):
        return -np.sum(np.diff(x, prepend=0) ** 2) / 2

    def peer():
        sampler, start = blackbox.ensemble(logdensity, size, 0)
        sampler.run_mcmc(start, 600 * size)
        return sampler.get_chain(discard=200 * size, thin=size).swapaxes(0, 1)

    density = mc.blackbox(logdensity)
    return Race(
        {"": lambda: mc.sample(KEY, density, np.zeros(size)).draws}, peer, blackbox.lowest_ess
    )


CASES = [
    *sweep("apply rows", "plain JAX", "term", apply, ROWS, [""]),
    *sweep("predict rows", "NumPyro", "value", predict, ROWS, [""]),
    *sweep("posterior.to_arviz rows", "NumPyro", "call", to_arviz, ROWS, [""]),
    *sweep("batch summary runs", "ArviZ", "call", batch_summary, (10, 100), [""]),
    *sweep("LKJCholesky size", "NumPyro", "draw", lkj, (3, 20), [""]),
    *sweep("blackbox dims", "emcee", "ESS", numpy_density, (2, 8), [""]),
]
