"""`Tempering` and `smc`, which follow one path from a reference to the target."""
