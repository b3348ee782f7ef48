"""Finding separated modes, jumping between them, and bridging from them to the evidence."""
