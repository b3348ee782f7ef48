"""What `Tempering` and `smc` share: the tempered path, the known modes, and the evidence."""
