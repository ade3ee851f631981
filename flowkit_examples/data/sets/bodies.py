"""Procedural 2-D bodies: a stand-in for the SMPL renders of Detlefsen and Hauberg (2019).

Both sets are frozen. Published scores depend on every constant here, and a test pins the pixels.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

__all__ = ["POSES", "make_bodies", "render_bodies"]

HEIGHT, WIDTH = 48, 40
COUNT = 10_000
POSES = ("down, tight", "down, wide", "up, tight", "up, wide")
ARM_DEGREES = (15.0, 45.0, 165.0, 135.0)  # From hanging straight down, in the order of POSES.
ARM_LENGTH = 13.0


@cache
def make_bodies(hard: bool = False, count: int = COUNT) -> tuple[Tensor, dict[str, Tensor]]:
    """The first of 10,000 bodies as uint8 ``(N, 1, 48, 40)``, and their factors, each ``(N,)``.

    Build and pose alone would trace four curves, which any code tells apart. So bodies also
    differ a little in stature and in where they stand, as people before a camera do. Hard bodies
    stray further, lean by up to 45°, and hold their arms up to 12° off the pose, so that the angles
    of two poses come within 6° of each other.
    """
    draws = torch.from_numpy(np.random.default_rng(0).random((7, COUNT))).float()[:, :count]
    factors = {
        "pose": (draws[0] * len(POSES)).long(),
        "build": draws[1],
        "stature": 0.8 + 0.2 * draws[2],
        "x": 4 * draws[3] - 2,
        "y": 4 * draws[4] - 2,
    }
    if hard:
        factors |= {name: 2 * factors[name] for name in "xy"}
        factors |= {"lean": 90 * draws[5] - 45, "arms": 24 * draws[6] - 12}
    # Small chunks stay in the processor's cache.
    chunks = zip(*(factor.split(50) for factor in factors.values()), strict=True)
    images = torch.cat([(255 * render_bodies(*chunk)).round().byte() for chunk in chunks])
    return images, factors


def render_bodies(
    pose: Tensor,
    build: Tensor,
    stature: Tensor,
    x: Tensor,
    y: Tensor,
    lean: Tensor | float = 0.0,
    arms: Tensor | float = 0.0,
) -> Tensor:
    """Draw smooth-edged white silhouettes on black, as floats ``(N, 1, 48, 40)``.

    Args:
        pose: Indices into ``POSES``. Like the others, of shape ``(N,)``.
        build: From 0 (thin) to 1 (thick).
        stature: The factor on the body's height.
        x: Pixels to the right of the centre.
        y: Pixels below the centre.
        lean: Degrees clockwise.
        arms: Degrees by which the arms are raised above the pose's.

    Example:
        >>> zeros, ones = torch.zeros(2), torch.ones(2)
        >>> thin, thick = render_bodies(zeros.long(), torch.tensor([0.0, 1.0]), ones, zeros, zeros)
        >>> bool(thick.sum() > 1.5 * thin.sum())
        True
    """
    pose, build, stature, x, y = (v.view(-1, 1, 1) for v in (pose, build, stature, x, y))
    lean, arms = (torch.as_tensor(degrees).view(-1, 1, 1).deg2rad() for degrees in (lean, arms))
    right = torch.arange(WIDTH) - (WIDTH - 1) / 2 - x
    below = torch.arange(HEIGHT).view(-1, 1) - (HEIGHT - 1) / 2 - y
    # The body is its own mirror image, so one half is enough.
    across = (right * lean.cos() + below * lean.sin()).abs()
    down = (below * lean.cos() - right * lean.sin()) / stature

    def limb(start: tuple, end: tuple, radius: Tensor) -> Tensor:
        """The signed distance from each pixel to a segment with round ends."""
        px, py = across - start[0], down - start[1]
        dx, dy = end[0] - start[0], end[1] - start[1]
        along = ((px * dx + py * dy) / (dx * dx + dy * dy)).clamp(0, 1)
        return ((px - along * dx).square() + (py - along * dy).square()).sqrt() - radius

    angle = torch.tensor(ARM_DEGREES)[pose] * (math.pi / 180) + arms
    shoulder = (3.2 + 2.4 * build, -6.5)
    hand = (shoulder[0] + ARM_LENGTH * angle.sin(), shoulder[1] + ARM_LENGTH * angle.cos())
    parts = [
        limb((0, -13.0), (0, -12.0), 2.1 + 0.4 * build),  # Head.
        limb((0, -12.0), (0, -7.0), 0.9 + 0.6 * build),  # Neck.
        limb((0, -6.5), shoulder, 1.3 + 0.6 * build),
        limb((0, -3.5), (0, 1.5), 2.4 + 2.8 * build),  # Trunk.
        limb(shoulder, hand, 0.9 + 0.7 * build),
        limb((1.4 + 1.3 * build, 3.0), (2.6 + 1.5 * build, 17.5), 1.1 + 1.2 * build),  # Leg.
    ]
    return (0.5 - torch.stack(parts).amin(0)).clamp(0, 1).unsqueeze(1)
