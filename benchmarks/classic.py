"""Metropolis and Gibbs against BlackJAX and plain JAX: time per step, and the tuned walk's gain."""

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from timing import best_seconds, geometric_mean, peer_chains

import jaxmcmc as mc
from jaxmcmc.targets import mean_conditional, mixture, normal_statistics, variance_conditional

jax.config.update("jax_enable_x64", True)

KEY = jax.random.key(0)
QUIET = {"progress": False, "diagnose": False}
DATA = normal_statistics(np.random.default_rng(1).normal(3, np.sqrt(2), 10_000))
START = {"mu": jnp.array(0.0), "sigma2": jnp.array(1.0)}
GIBBS = mc.Gibbs(
    {"mu": mc.Conditional(mean_conditional), "sigma2": mc.Conditional(variance_conditional)}
)


def blackjax_walk(chains, draws):
    steps = blackjax.mcmc.random_walk.normal(jnp.array(5.0))
    walk = blackjax.additive_step_random_walk(mixture, steps)
    start = walk.init(jnp.array(0.0))
    return peer_chains(lambda *a: walk.step(*a)[0], start, lambda s: s.position, chains, draws)


def plain_gibbs(chains, draws):
    def sweep(key, position):
        keys, normal = jax.random.split(key), mean_conditional(position, DATA)
        mu = normal.loc + normal.scale * jax.random.normal(keys[0])
        gamma = variance_conditional({"mu": mu}, DATA)
        return {"mu": mu, "sigma2": gamma.scale / jax.random.gamma(keys[1], gamma.concentration)}

    return peer_chains(sweep, START, lambda position: position, chains, draws)


def per_step():
    print("ns a step    chains     peer   sample      run   peer / sample")
    jobs = {
        "mixture": (blackjax_walk, (mixture, 0.0, mc.RandomWalk(scale=5.0)), None),
        "normal": (plain_gibbs, (None, START, GIBBS), DATA),
    }
    ratios = []
    for name, (peer, job, data) in jobs.items():
        for chains, draws in ((1, 1_000_000), (4, 500_000), (1024, 4_000)):
            size = {"chains": chains, "draws": draws, "warmup": 0, "data": data}
            seconds = best_seconds(
                peer(chains, draws),
                lambda job=job, size=size: mc.sample(KEY, *job, **size, **QUIET).draws,
                lambda job=job, size=size: mc.run(KEY, *job, **size).draws,
            )
            ratios.append(seconds[0] / seconds[1])
            times = "".join(f"{s / chains / draws * 1e9:9.1f}" for s in seconds)
            print(f"{name:12}{chains:7}{times}{ratios[-1]:10.1f}")
    print(f"geometric mean {geometric_mean(ratios):.1f}, worst {min(ratios):.1f}\n")


def tuned_on_mixture(chains=4):
    for draws in (10_000, 100_000, 500_000):
        peer = blackjax_walk(chains, draws)

        def ours(draws=draws):
            return mc.sample(KEY, mixture, 0.0, mc.RandomWalk(), draws=draws, **QUIET).draws

        ess = [
            mc.diagnostics.ess(np.concatenate(peer()).reshape(chains, -1)),
            mc.diagnostics.ess(ours()),
        ]
        theirs, mine = ess / best_seconds(peer, ours)
        print(
            f"mixture, {chains} x {draws:,} draws, ESS/s: BlackJAX with sd 5 {theirs:,.0f}, "
            f"tuned with its warm-up {mine:,.0f} ({mine / theirs:.1f}x)"
        )


def tuned_on_ill_conditioned_gaussian(size=20):
    ratios = []
    for seed in range(5):
        rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]
        covariance = rotation * np.logspace(-2, 2, size) @ rotation.T
        ess = []
        for kernel in (mc.RandomWalk(covariance=covariance * 2.38**2 / size), mc.RandomWalk()):
            result = mc.sample(
                jax.random.key(seed),
                lambda x, precision: -x @ precision @ x / 2,
                np.zeros(size),
                kernel,
                data=np.linalg.inv(covariance),
                draws=20_000,
                thin=10,
                **QUIET,
            )
            ess.append(mc.diagnostics.ess(result.draws @ rotation).min())
        ratios.append(ess[0] / ess[1])
    print(f"lowest ESS with the true covariance over tuned, condition 1e4: {np.round(ratios, 2)}")


if __name__ == "__main__":
    per_step()
    tuned_on_mixture()
    tuned_on_ill_conditioned_gaussian()
