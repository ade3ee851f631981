"""A picture at its file's own resolution, moved by a transform of the model's frame."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flowkit.spatial import AffineMatrix, Diffeomorphism, from_pixels, to_pixels, warp
from flowkit_examples.vitae.data import ImageSet


class Original(NamedTuple):
    pixels: Tensor
    """Floats ``(B, C, H, W)``: one picture, or several that were framed alike."""
    box: Tensor
    """The left, top, right and bottom edge, in those pixels, of what the model saw."""
    frame: tuple[int, ...]
    """The height and width at which it saw that."""

    @classmethod
    def of(cls, data: ImageSet, row: int, device: torch.device) -> "Original":
        if data.images is None:
            return cls.filling(data.read(torch.tensor([row])).to(device), data.shape[1:])
        pixels, box = data.images.original(row)
        return cls(pixels[None].to(device) / 255, torch.tensor(box).to(device), data.shape[1:])

    @classmethod
    def filling(cls, pixels: Tensor, frame: tuple[int, ...]) -> "Original":
        """A picture that the model saw all of."""
        return cls(pixels, pixels.new_tensor([0, 0, *pixels.shape[:1:-1]]), frame)

    @property
    def detail(self) -> float:
        """Its pixels to one of the model's, along a side."""
        return float(self.box[2] - self.box[0]) / self.frame[1]

    def shrunk(self, detail: float) -> "Original":
        """The same with no more detail than this, so that a smaller warp of it does not alias."""
        if (factor := detail / self.detail) >= 1:
            return self
        size = [max(2, round(side * factor)) for side in self.pixels.shape[2:]]
        pixels = F.interpolate(self.pixels, size, mode="bilinear", antialias=True)
        ratios = pixels.new_tensor(size[::-1]) / pixels.new_tensor(self.pixels.shape[:1:-1])
        return Original(pixels, self.box * ratios.repeat(2), self.frame)

    def moved(
        self,
        transform: Diffeomorphism,
        onto: "Original | None" = None,
        mode: Literal["linear", "cubic"] = "cubic",
    ) -> Tensor:
        """Sample the picture once, on its own grid of pixels or on another's: ``(B, C, H, W)``."""
        onto = onto or self
        in_files = onto._placement() @ transform @ self._placement().inv
        return warp(self.pixels, in_files, size=onto.pixels.shape[2:], mode=mode).clamp(0, 1)

    def matrices(self, transform: Diffeomorphism) -> tuple[Tensor, Tensor]:
        """The nearest affine maps of pixels ``(B, 2, 3)``, and their largest errors ``(B,)``."""
        axis = torch.linspace(-1, 1, 17, device=self.pixels.device)
        grid = torch.cartesian_prod(axis, axis)
        before, after = (
            to_pixels(self._placement()(points), self.pixels.shape[2:]).cpu().double()
            for points in (grid, transform(grid))
        )
        before = F.pad(before, (0, 1), value=1)
        matrix = torch.linalg.pinv(before) @ after
        return matrix.mT, (before @ matrix - after).norm(dim=2).amax(1)

    def _placement(self) -> Diffeomorphism:
        """From the frame's coordinates to the picture's. Each has ±1 at its own corner pixels."""
        start, end = self.box.float().view(2, 2)
        inset = (end - start) / start.new_tensor(self.frame[::-1]) / 2
        corners = torch.stack([start + inset, end - inset]) - 0.5
        low, high = from_pixels(corners, [max(2, side) for side in self.pixels.shape[2:]])
        rows = torch.cat([((high - low) / 2 - 1).diag(), (high + low)[:, None] / 2], dim=1)
        return AffineMatrix()(rows.view(1, 6))
