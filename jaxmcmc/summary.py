"""`summarize`: the table of `result.summary()`, for any pytree of draws."""

from jaxmcmc.results.summary import Summary, summarize

__all__ = ["Summary", "summarize"]
