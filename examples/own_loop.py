"""A hand-written scan over `step`, which keeps running moments and stores no draws."""

import jax
import jax.numpy as jnp

import jaxmcmc as mc

sampler = mc.RandomWalk().bind(mc.targets.mixture)


def chain(key, steps):
    start_key, warmup_key, key = jax.random.split(key, 3)
    state = sampler.warmup(warmup_key, sampler.init(start_key, 0.0), 1000)

    def advance(carry, index):
        state, totals = carry
        state, info = sampler.step(jax.random.fold_in(key, index), state)
        return (state, totals + jnp.array([state.position, state.position**2, info.accepted])), None

    (_, totals), _ = jax.lax.scan(advance, (state, jnp.zeros(3)), jnp.arange(steps))
    return totals / steps


def main(chains=8, steps=20_000):
    keys = jax.random.split(jax.random.key(0), chains)
    mean, square, accepted = jax.jit(jax.vmap(lambda key: chain(key, steps)))(keys).mean(axis=0)
    variance = square - mean**2
    print(f"mean {mean:.3f}, variance {variance:.3f}, acceptance rate {accepted:.3f}")
    return mean, variance, accepted


if __name__ == "__main__":
    main()
