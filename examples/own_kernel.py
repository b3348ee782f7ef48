"""A kernel of your own. It gains pytrees, constraints, warm-up and Gibbs blocks unasked."""

import jax
import jax.numpy as jnp

import jaxmcmc as mc


class BoxWalk(mc.Kernel):
    """Metropolis with steps drawn uniformly from a box, whose width warm-up tunes."""

    acceptance: float = 0.3

    def init(self, target):
        """The tuning before warm-up: here, the log of the box's half-width."""
        return jnp.zeros((), target.dtype)

    def move(self, target, key, point, log_width):
        """One step. `point.x` is one unconstrained vector, whatever the position is."""
        step_key, accept_key = jax.random.split(key)
        step = jnp.exp(log_width) * jax.random.uniform(step_key, point.x.shape, target.dtype, -1, 1)
        log_uniform = -jax.random.exponential(accept_key, dtype=target.dtype)
        return mc.accept(log_uniform, point, target.evaluate(point.x + step))

    def adapt(self, target, log_width, window):
        """After each round of warm-up, widen the box if all the chains accepted too often."""
        return log_width + 2 * (window.accepted.mean(dtype=target.dtype) - self.acceptance)


def logdensity(position):
    """mu ~ Normal(1, sd 0.05) and rate ~ Gamma(400, 200)."""
    mu, rate = position["mu"], position["rate"]
    return mc.dist.Normal(1.0, 0.05).log_prob(mu) + mc.dist.Gamma(400.0, 200.0).log_prob(rate)


def main(draws=5000):
    result = mc.sample(
        jax.random.key(0),
        logdensity,
        {"mu": 0.0, "rate": 1.0},
        BoxWalk(),
        constraints={"rate": mc.constraints.positive},
        draws=draws,
    )
    print(result.summary())
    width, accepted = jnp.exp(result.state.tuning[0]), result.acceptance_rate.mean()
    print(f"The half-width went from 1 to {width:.3f}, which accepts {accepted:.0%} of the steps.")
    return result


if __name__ == "__main__":
    main()
