"""Samplers that weigh independent proposals, and run no chain."""
