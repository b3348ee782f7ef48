"""Removing the funnels of hierarchical models, by an exact change of coordinates."""
