"""The rate of logistic growth, through an ODE that Diffrax solves.

A sampler tries extreme parameters, where a solver can run out of steps. That must reject the
proposal and not end the run. It removes those parameters from the prior, so allow steps enough
for all that are plausible.
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import jaxmcmc as mc

TIMES = np.linspace(0.5, 10, 20)
Y = np.random.default_rng(0).normal(1 / (1 + 19 * np.exp(-0.8 * TIMES)), 0.05)


def solve(rate, throw):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, rate: rate * y * (1 - y)),
        diffrax.Tsit5(),
        t0=0.0,
        t1=TIMES[-1],
        dt0=0.1,
        y0=0.05,
        args=rate,
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-8),
        max_steps=128,
        throw=throw,
    )


def logdensity(rate, y):
    solution = solve(rate, throw=False)
    lp = -jnp.sum(((y - solution.ys) / 0.05) ** 2) / 2 - rate
    return jnp.where(solution.result == diffrax.RESULTS.successful, lp, -jnp.inf)


def main():
    positive = mc.constraints.positive
    result = mc.sample(jax.random.key(0), logdensity, 1.0, data=Y, constraints=positive)
    print(result.summary())
    return result


if __name__ == "__main__":
    main()
