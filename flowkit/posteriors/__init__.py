"""Per-frame Gaussian posteriors, their product over a sequence, and the shuffle."""

from flowkit._random import sample_gaussian
from flowkit.posteriors._encoder import AggregatedEncoder, AggregatedPosterior
from flowkit.posteriors._product import product_of_gaussians

__all__ = ["AggregatedEncoder", "AggregatedPosterior", "product_of_gaussians", "sample_gaussian"]
