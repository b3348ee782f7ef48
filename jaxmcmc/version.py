"""The release, which files record."""

VERSION = "0.2.0"
