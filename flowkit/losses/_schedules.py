"""Weights that change as training goes on."""


def warmup(step: float, *, duration: float, start: float = 0, power: float = 1.0) -> float:
    r"""Rise from 0 to 1, to bring in a KL or a penalty gradually.

    .. math:: \mathrm{clamp}\Big(\frac{\mathrm{step} - \mathrm{start}}{\mathrm{duration}},
              0, 1\Big)^{\mathrm{power}}

    A ``duration`` of 0 switches on at ``start``. Any unit serves: steps, epochs or a share of the
    run.

    Example:
        >>> [warmup(step, start=10, duration=20, power=2) for step in (0, 20, 40)]
        [0.0, 0.25, 1.0]
    """
    if not (duration >= 0 and power > 0):
        raise ValueError(f"expected duration >= 0 and power > 0, got {duration} and {power}")
    if step >= start + duration:
        return 1.0
    return float(((step - start) / duration) ** power) if step > start else 0.0
