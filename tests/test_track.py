import pytest
import torch

from flowkit.registration import track
from flowkit.spatial import CPAB, AffineExpm, displacement, warp


def moving(shape, count=8, scale=0.04):
    """Frames of a smooth texture, and the transforms that made them from the first."""
    mode = ("linear", "bicubic", "trilinear")[len(shape) - 1]
    noise = torch.rand(1, 2, *[n // 4 for n in shape])
    picture = torch.nn.functional.interpolate(noise, shape, mode=mode)
    family = CPAB([3] * len(shape), zero_boundary=False)
    t = family(family.prior(1.0, scale).sample((1,))) ** torch.linspace(0, 2, count)
    return warp(picture, t, mode="cubic"), t


def error(t, truth, shape):
    inner = (..., *[slice(n // 5, -n // 5) for n in shape])
    return (displacement(t, shape) - displacement(truth, shape))[inner].norm(dim=1).mean()


@pytest.mark.parametrize("shape", [(128,), (48, 64), (24, 24, 24)])
def test_it_finds_known_maps(shape):
    frames, truth = moving(shape)
    assert error(track(frames), truth, shape) < 0.15 < error(truth**0, truth, shape) / 3


def test_any_frame_may_be_the_reference_in_any_units():
    frames, truth = moving((48, 64))
    t = track(1000 * frames.double() + 5000, reference=-3)
    assert error(t, truth @ truth[-3].inv, (48, 64)) < 0.15


def test_a_subject_may_go_far_if_it_goes_gradually_and_in_parts():
    turn = AffineExpm()(torch.tensor([[0, -0.8, 0.2, 0.8, 0, 0]])) ** torch.linspace(0, 1, 20)
    frames = warp(moving((64, 64))[0][:1], turn, mode="cubic")
    later = track(frames[12:], frames[0], initial=track(frames[:12]))
    assert error(later, turn[12:], (64, 64)) < 0.2
    assert error(track(frames[-1:], frames[0]), turn[-1], (64, 64)) > 5


def test_what_covers_the_scene_does_not_drag_it():
    frames, truth = moving((64, 64))
    frames[1:, :, 20:32, 24:36] = 3
    assert error(track(frames), truth, (64, 64)) < 0.25


def test_a_mask_says_what_to_follow():
    frames, truth = moving((64, 64))
    mask = torch.zeros(1, 64, 64, dtype=torch.bool)
    mask[:, 16:48, 16:48] = True
    within = warp(mask[None], truth, mode="nearest")
    frames = frames.where(within, moving((64, 64))[0][:1])  # A background that stays.
    followed, torn = (track(frames, mask=m, smoothness=100) for m in (mask, None))
    assert error(followed, truth, (64, 64)) < error(torn, truth, (64, 64)) / 2


def test_a_small_subject_is_not_held_by_the_background():
    behind, subject = moving((128, 128))[0][:1], moving((128, 128))[0][:1]
    mask = torch.zeros(1, 1, 128, 128)
    mask[..., 50:78, 30:58] = 1
    t = AffineExpm()(torch.tensor([[0, 0, 0.5, 0, 0, 0]])) ** torch.linspace(0, 1, 20)
    frames = behind.lerp(warp(subject, t), warp(mask, t))
    middle = torch.tensor([[-0.31, 0.0]])
    assert (track(frames, mask=mask[0])[-1](middle) - t[-1](middle)).norm() < 0.02


def test_stillness_holds_a_blank_background():
    frames = torch.zeros(5, 1, 64, 64)
    patch = moving((24, 24))[0][0, 0]
    for i in range(5):
        frames[i, 0, 20:44, 10 + i : 34 + i] = patch
    held, free = (displacement(track(frames, stillness=s)[-1], (64, 64))[0, 0] for s in (1, 0))
    assert abs(held[32, 22] - 4) < 0.3
    assert held[2, 61].abs() < 1 < free[2, 61].abs()


@pytest.mark.parametrize("frames", [torch.full((3, 1, 20, 20), 0.3), torch.rand(3, 1, 2, 33)])
def test_blanks_and_noise_give_maps_with_exact_inverses(frames):
    t, points = track(frames), 2 * torch.rand(50, 2) - 1
    assert torch.allclose(t.inv(t(points)), points, atol=1e-4)
    assert torch.allclose(t[0](points), points, atol=1e-4)


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (torch.rand(8, 8), {}, "frames of shape"),
        (torch.rand(2, 1, 8, 8), {"reference": 2}, "among 2 frames"),
        (torch.rand(2, 1, 8, 8), {"reference": torch.rand(1, 4, 8)}, "like one frame"),
        (torch.full((2, 1, 8, 8), torch.nan), {}, "finite frames"),
        (torch.rand(2, 1, 8, 8), {"smoothness": 0}, "smoothness above 0"),
    ],
)
def test_bad_input_is_named(frames, options, message):
    with pytest.raises(ValueError, match=message):
        track(frames, **options)
