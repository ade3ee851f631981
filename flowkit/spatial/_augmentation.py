"""Random CPAB warps, for Kornia's pipelines."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from kornia.augmentation import GeometricAugmentationBase2D
from kornia.constants import Resample
from kornia.geometry.boxes import Boxes
from kornia.geometry.keypoints import Keypoints
from torch import Tensor
from torch.utils.data import get_worker_info

from flowkit.spatial._checks import check_sizes, working_dtype
from flowkit.spatial._cpab.family import CPAB
from flowkit.spatial._pixels import from_pixels, to_pixels
from flowkit.spatial._warping import warp

Params = dict[str, Tensor]
Marks = TypeVar("Marks", Boxes, Keypoints)

_MODES: dict[Resample, Any] = {
    Resample.NEAREST: "nearest",
    Resample.BILINEAR: "linear",
    Resample.BICUBIC: "cubic",
}
_POINTS_ON_A_SIDE = 32


class RandomCPAB(GeometricAugmentationBase2D):
    """An elastic warp that never folds, and that moves images, masks, boxes and keypoints together.

    It works alone or inside Kornia's ``AugmentationSequential``, whose ``inverse`` undoes it. The
    border stays in place, so nothing leaves the frame. A box becomes the upright box around its
    warped outline, and a keypoint that is not finite is left as it is. No matrix describes the
    warp, so ``transform_matrix`` is NaN for the rows that it changed.

    Args:
        cells: The number of cells along x and y.
        scale: About how far the centre moves along each axis, where the image is 2 wide.
        p: The chance that an image is warped.
        length_scale: The distance over which points move alike; see :meth:`CPAB.prior`.
        resample: ``"bilinear"``, ``"bicubic"`` or ``"nearest"``. Masks take the nearest.
        same_on_batch: Whether one warp serves the whole batch.
        keepdim: Whether an image without a batch axis comes back without one.
        generator: A CPU generator, for the warps. Kornia tosses its coins with the global one. In a
            DataLoader's worker, the worker's seed counts too.

    Example:
        >>> from kornia.augmentation import AugmentationSequential
        >>> augment = AugmentationSequential(RandomCPAB(p=1), data_keys=["input", "keypoints"])
        >>> images, points = augment(torch.rand(1, 3, 32, 32), torch.tensor([[[10.0, 20]]]))
        >>> augment.inverse(images, points)[1].round(decimals=3)
        tensor([[[10., 20.]]])
    """

    def __init__(
        self,
        cells: Sequence[int] = (4, 4),
        scale: float = 0.1,
        *,
        p: float = 0.5,
        length_scale: float = 0.5,
        resample: str | Resample = "bilinear",
        same_on_batch: bool = False,
        keepdim: bool = False,
        generator: torch.Generator | None = None,
    ) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"expected a chance p from 0 to 1, got {p}")
        if not 0 <= scale < math.inf:
            raise ValueError(f"expected a finite scale of at least 0, got {scale}")
        super().__init__(p=p, same_on_batch=same_on_batch, keepdim=keepdim)
        self.family = CPAB(check_sizes("cells", cells, 2, least=1))
        self.scale, self.generator = scale, generator
        self.flags = {"resample": Resample.get(resample)}
        self._prior = self.family.prior(length_scale, 1.0)

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Params:
        draws = 1 if self.same_on_batch else batch_shape[0]
        generator = self.generator
        if generator is not None and (worker := get_worker_info()):
            # Every worker of every epoch gets the same copy of the generator, but its own seed.
            seed = int(torch.randint(2**62, (), generator=generator)) ^ worker.seed
            generator = torch.Generator().manual_seed(seed)
        theta = self.scale * self._prior.sample((draws,), generator=generator)
        return {"theta": theta.expand(batch_shape[0], -1)}

    def compute_transformation(self, input: Tensor, params: Params, flags: Any) -> Tensor:
        return input.new_full((input.shape[0], 3, 3), math.nan)

    def compute_inverse_transformation(self, transform: Tensor) -> Tensor:
        return transform

    def apply_transform(
        self, input: Tensor, params: Params, flags: Any, transform: Tensor | None = None
    ) -> Tensor:
        t = self.family(params["theta"].to(input.device))
        return warp(input, t, mode=_MODES[Resample.get(flags["resample"])])

    def inverse_inputs(
        self, input: Tensor, params: Params, flags: Any, *_: Any, **overrides: Any
    ) -> Tensor:
        input, theta = self.transform_tensor(input), -_every_theta(params)
        undone = self.apply_transform(input, {"theta": theta}, flags | overrides)
        return torch.where(theta.any(1).to(input.device)[:, None, None, None], undone, input)

    def transform_boxes(self, input: Marks, params: Params, *_: Any, **__: Any) -> Marks:
        return self._moved(input, params, 1)

    def inverse_boxes(self, input: Marks, params: Params, *_: Any, **__: Any) -> Marks:
        return self._moved(input, params, -1)

    transform_keypoints, inverse_keypoints = transform_boxes, inverse_boxes

    def _moved(self, marks: Marks, params: Params, direction: int) -> Marks:
        data, shape = marks.data, params["forward_input_shape"].tolist()[-2:]
        theta = direction * _every_theta(params).to(data.device)
        is_box = isinstance(marks, Boxes)
        batch = data.shape[0] if data.ndim == 3 + is_box else 1
        if batch != len(theta):
            raise ValueError(
                f"expected boxes or keypoints for each of {len(theta)} images, got {batch}; "
                "the batch comes first"
            )
        points = data.to(working_dtype(data.dtype))
        points = _outlines(points) if is_box else points
        finite = points.isfinite().all(-1, keepdim=True)
        rows = from_pixels(torch.where(finite, points, 0), shape).flatten(0, -2)
        moved = self.family(theta)(rows.unflatten(0, (batch, len(rows) // max(batch, 1))))
        moved = torch.where(finite, to_pixels(moved, shape).view_as(points), points)
        moved = _upright_boxes(moved) if is_box else moved
        result, changed = marks.clone(), theta.any(1).view(-1, *[1] * (data.ndim - 1))
        result._data = torch.where(changed, moved.to(data.dtype), data)
        return result


def _every_theta(params: Params) -> Tensor:
    """A row for each image, of zeros if it is skipped."""
    return params["theta"] * (params["batch_prob"] > 0.5).to(params["theta"].device)[:, None]


def _outlines(corners: Tensor) -> Tensor:
    """Points along the sides of quadrilaterals ``(..., 4, 2)``."""
    shares = torch.arange(_POINTS_ON_A_SIDE).to(corners)[:, None] / _POINTS_ON_A_SIDE
    return corners[..., None, :].lerp(corners.roll(-1, -2)[..., None, :], shares).flatten(-3, -2)


def _upright_boxes(points: Tensor) -> Tensor:
    """The corners, clockwise from the top left, around points ``(..., N, 2)``."""
    (left, top), (right, bottom) = points.amin(-2).unbind(-1), points.amax(-2).unbind(-1)
    corners = [left, top, right, top, right, bottom, left, bottom]
    return torch.stack(corners, -1).unflatten(-1, (4, 2))
