"""Keys, loops, recording and devices: the code that runs kernels."""
