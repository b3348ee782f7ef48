"""The file format behind `save`, `load` and `checkpoint`. docs/long-runs.md specifies it."""
