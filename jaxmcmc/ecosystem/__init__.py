"""Adapters for NumPyro and BlackJAX. Neither package is imported until it is used."""
