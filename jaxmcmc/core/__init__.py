"""What every sampler is made of: targets, the kernel protocol, noise and staged functions."""
