"""Checking the metrics' arguments, and the arithmetic that they share."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike

Values = ArrayLike | torch.Tensor
Factors = Values | Mapping[str, Values]


def as_array(values: Values, name: str) -> np.ndarray:
    """Return finite values on the CPU, with floats of any precision as float64."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    array = np.asarray(values)
    if array.dtype.kind != "f":
        return array
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0, 0]
        raise ValueError(f"expected finite {name}, got NaN or infinity in row {row}; drop that row")
    return array.astype(np.float64)


def as_matrix(values: Values, name: str, shape: str) -> np.ndarray:
    array = as_array(values, name)
    if array.ndim != 2 or array.size == 0:
        raise ValueError(f"expected {name} of shape {shape}, not empty, got {array.shape}")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected {name} to be real numbers, got {array.dtype}")
    return array.astype(np.float64)


def as_codes(codes: Values) -> np.ndarray:
    array = as_array(codes, "codes")
    return as_matrix(array[:, None] if array.ndim == 1 else array, "codes", "(items, codes)")


def as_column(values: Values, name: str, items: int) -> np.ndarray:
    array = as_array(values, name)
    if array.shape not in ((items,), (items, 1)):
        raise ValueError(
            f"expected {name} of shape ({items},), one for each row of codes, got {array.shape}"
        )
    return array.reshape(items)


def as_factors(factors: Factors, items: int) -> list[np.ndarray]:
    """Return one column for each factor: floats if it is continuous, or else class indices."""
    if not isinstance(factors, Mapping):
        array = as_array(factors, "factors")
        if array.ndim not in (1, 2) or len(array) != items:
            raise ValueError(
                f"expected factors of shape ({items}, factors), got {array.shape}; items come first"
            )
        factors = {str(index): column for index, column in enumerate(array.reshape(items, -1).T)}
    if not factors:
        raise ValueError("expected at least one factor, got none")
    columns = []
    for name, values in factors.items():
        column = as_column(values, f"factor {name}", items)
        if (column == column[0]).all():
            raise ValueError(f"expected factor {name} to vary, got only {column[0]}; leave it out")
        columns.append(column if is_continuous(column) else class_indices(column))
    return columns


def is_continuous(column: np.ndarray) -> bool:
    return column.dtype.kind == "f"


def class_indices(column: np.ndarray) -> np.ndarray:
    return np.unique(column, return_inverse=True)[1]


def entropy(weights: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the entropy in nats of weights normalised along an axis, and 0 where all are 0."""
    total = weights.sum(axis, keepdims=True)
    p = weights / np.where(total > 0, total, 1)
    return 0.0 - (p * np.log(np.where(p > 0, p, 1))).sum(axis)


def held_out(groups: np.ndarray, seed: int) -> np.ndarray:
    """Mark the items of a random fifth of the groups, which are numbered from 0."""
    count = groups.max() + 1
    return np.random.default_rng(seed).permutation(count)[groups] < max(1, round(count / 5))


def standardized(values: np.ndarray, train: np.ndarray) -> np.ndarray:
    """Centre and scale each column by its training rows. A constant column keeps its scale."""
    seen = values[train]
    return (values - seen.mean(0)) / np.where(np.ptp(seen, axis=0) > 0, seen.std(0), 1)
