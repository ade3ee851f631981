"""A linear probe."""

import numpy as np

from flowkit.metrics._arrays import (
    Values,
    as_codes,
    as_column,
    class_indices,
    held_out,
    is_continuous,
    standardized,
)


def probe_accuracy(
    codes: Values, labels: Values, *, groups: Values | None = None, seed: int = 0
) -> float:
    r"""Return the held-out accuracy of a logistic regression from codes to labels.

    The probe :math:`\operatorname{softmax}(W (z - \mu) / \sigma + b)` is fitted to a random 80%
    of the items, which also give :math:`\mu` and :math:`\sigma`, and scored on the rest. See
    Alain and Bengio, "Understanding Intermediate Layers Using Linear Classifier Probes", 2016.

    Args:
        codes: Shape ``(N, D)``.
        labels: Classes, shape ``(N,)``.
        groups: Shape ``(N,)``. Items of one group, such as the frames of a clip, stay on one side
            of the split, and a fifth of the groups is held out.
        seed: Fixes the split.

    Example:
        >>> probe_accuracy([[-1.0], [1.0]] * 20, [0, 1] * 20)
        1.0
    """
    from sklearn.linear_model import LogisticRegression

    matrix = as_codes(codes)
    items = len(matrix)
    column = as_column(labels, "labels", items)
    if is_continuous(column) and (fractions := column[column % 1 != 0]).size:
        raise ValueError(f"expected labels to be classes, got {fractions[0]}; bin them, or use dci")
    classes = class_indices(column)
    members = np.arange(items) if groups is None else as_column(groups, "groups", items)
    test = held_out(class_indices(members), seed)
    if test.all():
        unit = "items" if groups is None else "groups"
        raise ValueError(f"expected at least 2 {unit}, to hold one out, got 1")
    seen = np.unique(classes[~test])
    if len(seen) == 1:
        return float(np.mean(classes[test] == seen[0]))
    matrix = standardized(matrix, ~test)
    probe = LogisticRegression(max_iter=1000).fit(matrix[~test], classes[~test])
    return float(probe.score(matrix[test], classes[test]))
