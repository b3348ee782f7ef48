"""Two modes that an ordinary chain never crosses between, by tempering and by SMC."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmcmc as mc


def logdensity(x):
    """Normalised, so the log evidence is 0. P(x > 0) is 0.7, and the variance is 85."""
    return jnp.logaddexp(jnp.log(0.3) + norm.logpdf(x, -10), jnp.log(0.7) + norm.logpdf(x, 10))


def main():
    key = jax.random.key(0)
    results = {
        # Every chain stays in the mode that it starts in, so they agree, and nothing warns.
        "small steps": mc.sample(key, logdensity, -10.0, mc.RandomWalk(scale=2.0), thin=3),
        "Tempering": mc.sample(key, logdensity, -10.0, mc.Tempering()),
        "smc": mc.smc(
            key, logdensity, mc.dist.Normal(0, 20), particles=4000, kernel=mc.RandomWalk()
        ),
    }
    print(f"{'':12}{'P(x > 0)':>10}{'variance':>10}{'log evidence':>14}")
    for name, result in results.items():
        evidence = f"{result.log_evidence:14.3f}" if hasattr(result, "log_evidence") else ""
        print(f"{name:12}{np.mean(result.draws > 0):10.3f}{np.var(result.draws):10.1f}{evidence}")
    print("Round trips of each tempered chain:", results["Tempering"].round_trips)
    return results


if __name__ == "__main__":
    main()
