"""Gibbs sampling: the sweep, its blocks, and the proofs that derive conditionals."""
