"""What `Tempering` and `smc` share: the tempered path, the modes that are known, and the evidence."""
