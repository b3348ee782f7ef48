"""Figures of a result. Each function returns a Matplotlib figure with a panel per scalar.

`names` picks leaves (`"beta"`) or elements (`"beta[2]"`). A figure shows at most `max_variables`
of them, and says so if there are more.
"""

from jaxmcmc.plots.chains import autocorrelation, rank, trace
from jaxmcmc.plots.distributions import density, pairs

__all__ = ["autocorrelation", "density", "pairs", "rank", "trace"]
