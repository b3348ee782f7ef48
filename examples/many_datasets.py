"""One posterior for each of many data sets, each tuned on its own, in one compiled program."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as mc


def logdensity(rate, counts):
    """Poisson counts, with a Gamma(2, 1) prior on their rate."""
    return (1 + counts.sum()) * jnp.log(rate) - (1 + len(counts)) * rate


def fit(key, counts):
    positive = mc.constraints.positive
    return mc.run(
        key, logdensity, 1.0, mc.RandomWalk(), data=counts, constraints=positive, draws=2000
    )


def main(datasets=50):
    rates = np.geomspace(0.5, 500, datasets)
    counts = np.random.default_rng(0).poisson(rates[:, None], (datasets, 20))
    keys = jax.random.split(jax.random.key(0), datasets)

    # On a GPU, use jax.vmap(fit) instead. Either way draws are shaped (data set, chain, draw).
    results = jax.lax.map(lambda each: fit(*each), (keys, counts))

    means = np.mean(results.draws, axis=(1, 2))
    exact = (2 + counts.sum(axis=1)) / (1 + counts.shape[1])
    print("data set  posterior mean     exact")
    for index in range(0, datasets, max(1, datasets // 5)):
        print(f"{index:8}{means[index]:16.3f}{exact[index]:10.3f}")
    print("Problems:", *results.problems or ["none"])  # run never warns, so look
    return results, counts


if __name__ == "__main__":
    main()
