"""Resampling signals, images and volumes through a transform."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from flowkit.spatial._affine import AffineMatrix
from flowkit.spatial._base import Diffeomorphism, Family, Layout
from flowkit.spatial._checks import (
    check_sizes,
    check_tensor,
    is_readable,
    no_autocast,
    working_dtype,
)
from flowkit.spatial._pixels import check_stride, check_transform, moved_grid
from flowkit.spatial._sampling import (
    MODES,
    PADDINGS,
    blur_variances,
    blurred,
    sample,
    sample_labels,
)

# Beyond this, a coordinate could overflow on its way to pixels.
_MAX_COORDINATE = 1e30
_SHAPES = {1: "(B, C, L)", 2: "(B, C, H, W)", 3: "(B, C, D, H, W)"}


def warp(
    images: Tensor,
    t: Diffeomorphism,
    *,
    size: Sequence[int] | None = None,
    mode: Literal["linear", "nearest", "cubic"] = "linear",
    padding: Literal["border", "constant", "reflection"] = "border",
    fill: float = 0.0,
    antialias: bool = False,
    stride: int = 1,
) -> Tensor:
    r"""Move what is at each point p to t(p).

    .. math:: \mathrm{warp}(I, t)(q) = I(t^{-1}(q))

    This is the opposite direction to ``affine_grid``. Resampling loses detail, so compose the
    transforms first: ``warp(images, t2 @ t1)`` samples once. The coordinates are those of
    :mod:`flowkit.spatial`.

    Args:
        images: ``(B, C, L)``, ``(B, C, H, W)`` or ``(B, C, D, H, W)``. Integer and boolean label
            maps need ``mode="nearest"``.
        t: The transforms. A batch of 1, here or in ``images``, broadcasts.
        size: The result's spatial shape; by default, that of the images.
        mode: The interpolation. ``"cubic"`` is Keys' kernel with a = −½, which is exact for
            quadratics and has a continuous slope. It overshoots a little at sharp edges.
        padding: What lies outside the image. Warp logits with ``"border"``: a logit of 0 is grey.
        fill: The value outside, with ``padding="constant"``.
        antialias: Whether to blur first, wherever and along whichever of the image's axes ``t`` or
            ``size`` shrinks it. What does not shrink is not blurred.
        stride: Move only points this many of the result's pixels apart, and interpolate where the
            others go. The image is still read at every pixel. A place errs by at most stride²/8
            times the map's second derivatives, in pixels, summed over the axes.

    Returns:
        ``(B, C, *size)``, in the dtype of the images. A transform that is not finite gives NaN
        throughout its image, unless that holds labels.

    Example:
        >>> from flowkit.spatial import AffineExpm
        >>> one_sample_right = AffineExpm(ndim=1)(torch.tensor([[0.0, 0.5]]))
        >>> warp(torch.tensor([[[1.0, 2, 3, 4, 5]]]), one_sample_right)
        tensor([[[1., 1., 2., 3., 4.]]])
    """
    layout = _check_images(images, t, mode)
    _check_options(mode, padding, fill, antialias)
    check_stride(stride)
    shape = tuple(images.shape[2:])
    size = shape if size is None else check_sizes("size", size, t.ndim, least=1)
    dtype = working_dtype(layout.dtype)
    with no_autocast(images.device):
        sources, finite = _moved_grid(t.inv, size, dtype, stride)
        values = images.expand(layout.batch_size, *images.shape[1:])
        if not images.is_floating_point():
            return sample_labels(values, sources, padding, fill)
        values = values.to(dtype)
        if antialias:
            # Each of the image's pixels takes the blur that is needed where it lands.
            targets, _ = _moved_grid(t, shape, dtype, stride)
            variances = sample(blur_variances(sources, shape), targets, "linear", "border")
            values = blurred(values, variances)
        sources = sources.expand(layout.batch_size, *sources.shape[1:])
        warped = sample(values, sources, mode, padding, fill)
        if finite is not None:
            warped = warped + torch.where(finite, 0.0, math.nan)
    return warped.to(images.dtype)


def _moved_grid(
    t: Diffeomorphism, shape: tuple[int, ...], dtype: torch.dtype, stride: int
) -> tuple[Tensor, Tensor | None]:
    """Where the pixels go, ``(B, *shape, ndim)``, and which rows are finite, ``(B, 1, ...)``.

    The other rows hold zeros: at NaN, the backward pass of ``grid_sample`` crashes the process.
    None stands for rows that are all known to be finite.
    """
    moved = moved_grid(t, shape, dtype, stride)
    if is_readable(moved) and moved.numel():
        least, most = moved.detach().aminmax()
        if least >= -_MAX_COORDINATE and most <= _MAX_COORDINATE:
            return moved, None
    largest = moved.detach().abs().amax(tuple(range(1, moved.ndim)), keepdim=True)
    finite = largest <= _MAX_COORDINATE
    return torch.where(finite, moved, 0), finite


def _check_images(images: Tensor, t: Diffeomorphism, mode: str) -> Layout:
    check_tensor("images", images)
    check_transform(t)
    if images.ndim != t.ndim + 2 or 0 in images.shape[1:]:
        raise ValueError(
            f"expected images of shape {_SHAPES[t.ndim]} for a {t.ndim}-D transform, "
            f"got {tuple(images.shape)}"
        )
    if images.is_complex() or not (images.is_floating_point() or mode == "nearest"):
        raise TypeError(
            f"expected floating-point images, got {images.dtype}; "
            'call .float(), or pass mode="nearest" for a map of labels'
        )
    dtype = images.dtype if images.is_floating_point() else torch.float32
    return t._layout.joined(Layout(images.shape[0], t.ndim, dtype, images.device), "images")


def _check_options(mode: str, padding: str, fill: float, antialias: bool) -> None:
    for name, value, choices in ("mode", mode, MODES), ("padding", padding, PADDINGS):
        if value not in choices:
            raise ValueError(f"expected a {name} among {list(choices)}, got {value!r}")
    if not -math.inf < fill < math.inf:
        raise ValueError(f"expected a finite fill, got {fill}; warp a mask to mark the outside")
    if antialias and mode == "nearest":
        raise ValueError(
            'expected mode="linear" or "cubic" with antialias=True, got "nearest"; '
            "a blur would mix labels"
        )


class SpatialTransformer(nn.Module):
    """A layer that reads a transform from its input and warps the input by it.

    From Jaderberg et al., "Spatial Transformer Networks", NeurIPS 2015. The localizer is used as
    it is given: zero its last layer, and the transformer starts as the identity.

    Args:
        family: The transforms to choose from.
        localizer: Maps images to theta, of shape ``(B, family.num_params)``.
        **warp_options: The keyword arguments of :func:`warp`.

    Example:
        >>> from flowkit.spatial import AffineExpm
        >>> localizer = nn.Sequential(nn.Flatten(), nn.Linear(64, 6))
        >>> layer = SpatialTransformer(AffineExpm(), localizer, size=(4, 4))
        >>> warped, t = layer(torch.rand(5, 1, 8, 8))
        >>> warped.shape, t.matrix.shape
        (torch.Size([5, 1, 4, 4]), torch.Size([5, 3, 3]))
    """

    def __init__(
        self, family: Family, localizer: Callable[[Tensor], Tensor], **warp_options: Any
    ) -> None:
        super().__init__()
        if not isinstance(family, Family):
            raise TypeError(f"expected a family such as AffineExpm(), got {family!r}")
        # On an empty batch, so that a wrong option fails here and not in the first forward pass.
        affine = AffineMatrix(family.ndim)
        nothing = torch.empty(0, 1, *[1] * family.ndim), affine(torch.empty(0, affine.num_params))
        warp(*nothing, **warp_options)
        self.family, self.localizer, self.warp_options = family, localizer, warp_options

    def forward(self, images: Tensor) -> tuple[Tensor, Diffeomorphism]:
        """``warp(images, t)`` and ``t``."""
        t = self.family(self.localizer(images))
        return warp(images, t, **self.warp_options), t
