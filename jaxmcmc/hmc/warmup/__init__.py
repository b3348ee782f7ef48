"""The warm-up of the gradient kernels. What pools the chains runs in NumPy as well as in JAX."""
