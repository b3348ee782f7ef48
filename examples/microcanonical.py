"""A new gradient kernel with the full warm-up: Metropolis-adjusted microcanonical sampling.

The particle keeps a constant speed, and the gradient only turns it (Robnik, Cohn-Gordon and
Seljak 2025). It needs two dimensions or more.
"""

import jax
import jax.numpy as jnp

import jaxmcmc as mc


def turn(direction, force, distance):
    """The direction after going so far under a constant force, and the gain in kinetic energy."""
    freedom, strength = len(force) - 1, jnp.linalg.norm(force) + 1e-30
    along, angle = direction @ force / strength, distance * strength / freedom
    fade = jnp.exp(-angle)
    turned = 2 * fade * direction + (1 - fade) * (1 + fade + along * (1 - fade)) * force / strength
    gain = freedom * (angle + jnp.log((1 + along + (1 - along) * fade**2) / 2))
    return turned / jnp.linalg.norm(turned), gain


class Microcanonical(mc.GradientKernel):
    def noise(self, target, stream, tuning):
        return stream.normal((target.size,)), stream.uniform(), stream.log_uniform()

    def transition(self, target, noise, point, tuning):
        normal, jitter, log_uniform = noise
        steps = jnp.ceil(tuning.duration(jitter) / tuning.step_size).astype(jnp.int32)
        distance = tuning.step_size * target.size**0.5  # HMC's speed is about √d
        whiten, unwhiten = tuning.metric.whiten_gradient, tuning.metric.unwhiten

        def step(_, state):
            here, direction, kinetic = state
            direction, first = turn(direction, whiten(here.gradient), distance / 2)
            there = target.evaluate(here.x + unwhiten(distance * direction), gradient=True)
            direction, second = turn(direction, whiten(there.gradient), distance / 2)
            return there, direction, kinetic + first + second

        start = point, normal / jnp.linalg.norm(normal), jnp.zeros((), target.dtype)
        end, _, kinetic = jax.lax.fori_loop(0, steps, step, start)
        point, info = mc.accept(log_uniform, point, end, -kinetic)
        return point, mc.Info(info.accepted, info.faults, {"n_steps": steps})


def logdensity(x):
    """A Gaussian random walk whose steps shrink from sd 100 to sd 0.01."""
    return -jnp.sum((jnp.diff(x, prepend=0) / jnp.geomspace(100, 0.01, len(x))) ** 2) / 2


def main():
    result = mc.sample(jax.random.key(0), logdensity, jnp.zeros(10), Microcanonical())
    print(result.method, result.summary(), sep="\n")
    return result


if __name__ == "__main__":
    main()
