"""The mean and variance of normal data, by Gibbs sampling.

x_i ~ Normal(mu, sigma2), with the priors mu ~ Normal(0, tau2), sigma2 ~ InverseGamma(alpha, beta).
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmcmc as mc


def statistics(x, tau2=2.0, alpha=1.0, beta=1.0):
    """All that the model needs of the observations, so a sweep costs the same for any number."""
    sufficient = {"n": len(x), "mean": x.mean(), "squares": np.sum((x - x.mean()) ** 2)}
    return sufficient | {"tau2": tau2, "alpha": alpha, "beta": beta}


def shape_and_scale(mu, data):
    squares = data["squares"] + data["n"] * (mu - data["mean"]) ** 2
    return data["alpha"] + data["n"] / 2, data["beta"] + squares / 2


def mu_given_sigma2(position, data):
    precision = data["n"] / position["sigma2"]
    v = 1 / (precision + 1 / data["tau2"])
    return mc.dist.Normal(v * precision * data["mean"], jnp.sqrt(v))


def sigma2_given_mu(position, data):
    return mc.dist.InverseGamma(*shape_and_scale(position["mu"], data))


def joint(position, data):
    """Gibbs can do without it, but `sample` then checks both conditionals against it."""
    prior = mc.dist.Normal(0.0, jnp.sqrt(data["tau2"])).log_prob(position["mu"])
    shape, scale = shape_and_scale(position["mu"], data)
    return prior - (shape + 1) * jnp.log(position["sigma2"]) - scale / position["sigma2"]


def fit(data, sweeps):
    kernel = mc.Gibbs(
        {"mu": mc.Conditional(mu_given_sigma2), "sigma2": mc.Conditional(sigma2_given_mu)}
    )
    return mc.sample(
        jax.random.key(1),
        joint,
        {"mu": 0.0, "sigma2": 1.0},
        kernel,
        data=data,
        constraints={"sigma2": mc.constraints.positive},
        warmup=sweeps // 2,
        draws=sweeps // 2,
    )


def exact(data):
    """Each parameter's posterior mean and sd: sigma2 integrates out, and mu by quadrature."""
    # Points crowd around the prior's mean and the data's, since the posterior may be near either.
    error = np.sqrt(shape_and_scale(data["mean"], data)[1]) / data["n"]
    offsets = np.sinh(np.linspace(-25, 25, 100_001))
    mu = np.union1d(np.sqrt(data["tau2"]) * offsets, data["mean"] + error * offsets)
    shape, scale = shape_and_scale(mu, data)
    log_density = -(mu**2) / (2 * data["tau2"]) - shape * np.log(scale)
    weights = np.exp(log_density - log_density.max()) * np.gradient(mu)

    def mean_and_sd(mean, variance):
        overall = np.average(mean, weights=weights)
        return overall, np.sqrt(np.average(variance + (mean - overall) ** 2, weights=weights))

    mean = scale / (shape - 1)
    return {"mu": mean_and_sd(mu, 0), "sigma2": mean_and_sd(mean, mean**2 / (shape - 2))}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tau2", type=float, default=2.0, help="the prior variance of mu")
    parser.add_argument("--beta", type=float, default=1.0, help="the prior scale of sigma2")
    parser.add_argument("--sweeps", type=int, default=10_000, help="the first half is discarded")
    parser.add_argument("--plots", type=Path, default=Path("plots"), help="a folder")
    options = parser.parse_args(arguments)

    x = np.random.default_rng(0).normal(3, np.sqrt(2), 10_000)
    tau2, beta = options.tau2, options.beta
    data = statistics(x, tau2=tau2, beta=beta)

    result = fit(data, options.sweeps)
    summary = result.summary()
    print(f"Normal model by Gibbs, {len(x):,} observations")
    print(f"Priors: mu ~ Normal(0, variance {tau2:.4g}), sigma2 ~ InverseGamma(1, {beta:.4g})")
    print(f"{summary}\n\n{'':8}{'mean':>12}{'exact':>12}{'sd':>12}{'exact':>12}")
    for name, (mean, sd) in exact(data).items():
        row = summary[name]
        print(f"{name:8}{row['mean']:12.6g}{mean:12.6g}{row['sd']:12.4g}{sd:12.4g}")

    options.plots.mkdir(parents=True, exist_ok=True)
    for plot in mc.plots.trace, mc.plots.density, mc.plots.autocorrelation, mc.plots.pairs:
        figure = plot(result)
        figure.savefig(options.plots / f"normal_{plot.__name__}.png")
        plt.close(figure)
    print(f"\nThe plots are in {options.plots.resolve()}")
    return result, data


if __name__ == "__main__":
    main()
