"""Diffeomorphisms of [-1, 1] on one, two or three axes, and the warps that they make.

A :class:`Family` turns parameters into a batch of transforms, a :class:`Diffeomorphism` moves
points, and :func:`warp` moves images. Points are ordered (x, y, z), with ±1 at the centres of the
corner pixels and y pointing down.
"""

from flowkit.spatial.affine import Affine, AffineDecomposed, AffineExpm, AffineMatrix
from flowkit.spatial.base import Diffeomorphism, Family
from flowkit.spatial.cpab.family import CPAB
from flowkit.spatial.custom import CustomFamily
from flowkit.spatial.pixels import displacement, from_kornia, from_pixels, to_kornia, to_pixels
from flowkit.spatial.projective import Homography
from flowkit.spatial.warping import SpatialTransformer, warp

__all__ = [
    "CPAB",
    "Affine",
    "AffineDecomposed",
    "AffineExpm",
    "AffineMatrix",
    "CustomFamily",
    "Diffeomorphism",
    "Family",
    "Homography",
    "SpatialTransformer",
    "displacement",
    "from_kornia",
    "from_pixels",
    "to_kornia",
    "to_pixels",
    "warp",
]
