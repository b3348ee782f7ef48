"""The release, which files record."""

VERSION = "0.1.0"
