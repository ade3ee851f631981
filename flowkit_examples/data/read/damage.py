"""Moved to `flowkit_examples.data.damage`."""

from flowkit_examples.data.damage import DECODING_ERRORS, Damaged, reason

__all__ = ["DECODING_ERRORS", "Damaged", "reason"]
