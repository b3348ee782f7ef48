"""Hamiltonian dynamics, shared by the gradient kernels and their warm-up."""
