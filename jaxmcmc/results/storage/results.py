"""Where `jaxmcmc/__init__.py` finds `load`."""

from jaxmcmc.results.load import load

__all__ = ["load"]
