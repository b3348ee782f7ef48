"""Transitions that leave a target invariant."""
