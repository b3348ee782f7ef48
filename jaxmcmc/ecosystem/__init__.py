"""Adapters for ArviZ, NumPyro and BlackJAX. Each imports its package only when it is used."""
