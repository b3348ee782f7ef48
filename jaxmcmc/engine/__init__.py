"""Chains as pure functions: starts, the stepping loop and warm-up. It knows no one kernel."""
