"""Fast, reproducible Markov chain Monte Carlo on JAX."""
