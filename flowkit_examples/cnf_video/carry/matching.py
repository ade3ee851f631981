"""Laying one subject over another by DINOv2's features, which agree from person to person."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flowkit.registration import register, track
from flowkit.spatial import AffineMatrix, Diffeomorphism, warp
from flowkit_examples.cnf_video.carry.palette import Palette
from flowkit_examples.cnf_video.carry.parts import Parts, figures, posed_apart
from flowkit_examples.cnf_video.carry.pixels import (
    blurred,
    grid,
    ramp,
    read_at,
    resized,
    shrunk,
    sources_in,
    table,
)
from flowkit_examples.cnf_video.carry.repair import explanation
from flowkit_examples.pretrained import patch_features

# The sides at which DINOv2 sees a detail, a whole picture, and the pair to be registered.
_DETAIL, _WHOLE, _FINE = 112, 224, 336
_COMPONENTS, _PROPOSERS, _CHANGED = 16, 40, 3
# Subjects are of one kind if the cosine of their features passes this in a tenth of the picture.
_RELATED = 0.57


def described(pictures: Tensor, side: int = _WHOLE) -> Tensor:
    """Unit vectors ``(N, D, rows, columns)``. A picture's mean says who it is, and is removed."""
    features = patch_features(pictures, min(side, 3 * max(pictures.shape[2:])))
    return F.normalize(features - features.mean((2, 3), keepdim=True))


def likeness(features: Tensor, others: Tensor) -> Tensor:
    """Each patch's cosine with the most like patch of the other picture, ``(N, patches)``."""
    return (features.flatten(2).mT @ others.flatten(2)).amax(2)


def most_alike(frames: Tensor, looks: list[Tensor]) -> tuple[int, int]:
    """By their features, the frame and the look whose subjects agree best, as if both stand."""

    def agreement(features: Tensor, others: Tensor) -> Tensor:
        return (likeness(features, others) * F.normalize(figures(features).flatten(1), 1)).sum(1)

    scores = torch.stack([agreement(frames, x) + agreement(x, frames) for x in looks], 1)
    return divmod(int(scores.argmax()), len(looks))


def placed(frame: Tensor, features: Tensor, look: Tensor, look_features: Tensor) -> Diffeomorphism:
    """The shift, turn and zoom from a frame to the look that most matching patches agree on."""
    scores = 20 * features[0].flatten(1).T @ look_features[0].flatten(1)
    weights, partners = (scores.softmax(0) * scores.softmax(1)).max(1)
    # Blank patches match by their place in the picture, which says nothing of the subject's.
    texture = (frame - blurred(frame, 2)).abs().mean(1, keepdim=True) + 1e-6
    texture = F.interpolate(texture, features.shape[2:], mode="area").flatten()
    weights = weights * (texture / texture.mean()).clamp(max=1)
    p, q = _centres(frame, features), _centres(look, look_features)[partners]

    def agreeing(scale: Tensor, shift: Tensor) -> Tensor:
        misses = (scale * p + shift - q).abs() / (max(look.shape[2:]) / 16)
        return weights / (1 + misses**4)

    i, j = torch.combinations(weights.topk(min(_PROPOSERS, len(p))).indices).T[..., None]
    scales = ((q[i] - q[j]) / (p[i] - p[j])).abs()
    votes = agreeing(scales, (q[i] + q[j] - scales * (p[i] + p[j])) / 2)
    shares = votes[votes.sum(1).argmax()]
    for _ in range(5):
        shares = shares / shares.sum()
        here, there = (shares * p).sum(), (shares * q).sum()
        # One more vote, for the pictures' own proportion, keeps the map from collapsing.
        usual, spread = max(look.shape[2:]) / max(frame.shape[2:]), (p - here).abs().square()
        scale = ((shares * (q - there) * (p - here).conj()).sum() + usual) / (
            (shares * spread).sum() + 1
        )
        shift = there - scale * here
        shares = agreeing(scale, shift)
    rows = torch.view_as_real(torch.stack([scale, 1j * scale, shift])).T
    rows = rows * torch.tensor([*frame.shape[:1:-1], 2]) / torch.tensor(look.shape[:1:-1])[:, None]
    return AffineMatrix()((rows - torch.eye(2, 3)).reshape(1, 6))


def _centres(picture: Tensor, features: Tensor) -> Tensor:
    """Those of the patches, as complex numbers, in pixels from the picture's middle."""
    halves = torch.tensor(picture.shape[:1:-1]) * (1 - 1 / torch.tensor(features.shape[:1:-1])) / 2
    return torch.view_as_complex((grid(features.shape[2:])[0].flatten(1).T * halves).contiguous())


def most_like(frames: Tensor, look: Tensor, g: Diffeomorphism, figure: Tensor) -> int:
    """Which frame agrees best with the look where the frames differ most, as in a mouth.

    ``g`` lays the first frame roughly over the look, and ``figure`` is the subject in it.
    """
    if len(frames) == 1:
        return 0
    figure = resized(figure, frames.shape[2:]) * _seen(g, frames) + 1e-3
    figure = figure / figure.max()
    mask = shrunk(figure, 96)[0].clamp(0, 1)
    steady = warp(frames, track(shrunk(frames, 96), mask=mask, smoothness=100, cell_size=8).inv)
    busy = steady.var(0, correction=0, keepdim=True).sum(1, keepdim=True)
    busy = blurred(busy * ramp(blurred(figure, 6), 0.7, 1), 8) + 1e-12
    shares, places = F.normalize((busy / busy.max()).flatten() ** 4, 1, 0), grid(frames.shape[2:])
    middle = places.flatten(2) @ shares
    reach = 2 * ((places.flatten(2) - middle[..., None]).square() @ shares).sqrt()
    window = middle[..., None, None] + reach.max().clamp(0.25, 1) * places
    both = read_at(torch.cat([steady, warp(look, g.inv, size=frames.shape[2:])]), window)
    features = F.normalize(patch_features(both, _DETAIL))
    # The few patches that change most must decide, since the others differ by who it is.
    weights = features[:-1].var(0, correction=0).sum(0).flatten() ** 4
    return int((likeness(features[:-1], features[-1:]) @ weights).argmax())


def changes_from(reference: Tensor, features: Tensor, frames: Tensor) -> Tensor:
    """How the features of a few frames differ from the reference's, where no warp explains them."""
    distances = (frames - reference).abs().mean((1, 2, 3))
    frames = frames[distances.argsort(descending=True)[: 2 * _CHANGED : 2]]
    sources, shape = sources_in(reference, frames)[0], features.shape[2:]
    changed = ramp(explanation(frames, read_at(reference, sources))[1], 0, 0.1)
    changed = F.interpolate(changed, shape, mode="area")
    if changed.max() < 0.5:  # Lips and eyes are too small to count, which saves the features.
        return torch.zeros_like(features)
    return (described(frames) - read_at(features, resized(sources, shape))) * changed


def matched(
    frame: Tensor, look: Tensor, g: Diffeomorphism, changes: Tensor
) -> tuple[Diffeomorphism, Parts]:
    """Bend a rough map from a frame to the look until their parts and outlines meet."""
    shape = frame.shape[2:]
    features = described(torch.cat([frame, warp(look, g.inv, size=shape, antialias=True)]), _FINE)
    patches = features.movedim(1, -1).flatten(0, 2)
    main = torch.linalg.eigh(patches.T @ patches)[1][:, -_COMPONENTS:]
    pair = F.interpolate(
        (features.movedim(1, -1) @ main).movedim(-1, 1), scale_factor=3, mode="bicubic"
    )
    seen = _seen(g, pair) + 1e-3
    bend = register(
        pair[:1], pair[1:], similarity="squared", smoothness=2, mask=seen, min_agreement=0
    )
    g, everywhere = g @ bend, torch.ones(shape, dtype=torch.bool)
    cosines = F.cosine_similarity(pair[:1], warp(pair[1:], bend.inv)) * _seen(g, pair)
    features = torch.cat([features[:1], F.normalize(warp(features[1:], bend.inv))])
    shown, inner = figures(features), blurred(_seen(g, features), 0, least=1) > 0.9
    apart = resized(posed_apart(features, shown * inner, changes), shape)
    # Patches are coarse. In the look's colours, the frame can be compared with it pixel by pixel.
    for _ in range(2):
        laid, alike = warp(look, g.inv, size=shape, antialias=True)[0], (1 - apart[0]).clamp(0, 1)
        translated = Palette(frame[0], laid, alike).translated(frame[0], everywhere)[None, :3]
        g = g @ track(translated, laid, mask=alike, smoothness=3, cell_size=6).inv
    related = bool(blurred(cosines, 6).quantile(0.9) > _RELATED)
    return g, Parts(resized(shown, shape), apart, related)


def _seen(g: Diffeomorphism, pictures: Tensor) -> Tensor:
    """1 at the pixels that g takes into the look."""
    return (table(g, pictures.shape[2:]).abs().amax(1, keepdim=True) <= 1).float()
