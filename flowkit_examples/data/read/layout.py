"""Moved to `flowkit_examples.data.read.array`."""

from flowkit_examples.data.read.array import arranged, check_axes, given_layout

__all__ = ["arranged", "check_axes", "given_layout"]
