"""The release, which files record. A test holds it equal to the one in pyproject.toml."""

VERSION = "0.1.0"
