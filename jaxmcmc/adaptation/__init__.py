"""What kernels learn during warm-up."""
