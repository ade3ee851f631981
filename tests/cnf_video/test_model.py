import math

import pytest
import torch
from torch.distributions import Normal
from torch.testing import assert_close

from flowkit_examples import cnf_video
from flowkit_examples.cnf_video.codecs import ImageAutoencoder
from flowkit_examples.cnf_video.codes import StaticDynamicFlow
from flowkit_examples.cnf_video.recipe import Recipe
from flowkit_examples.cnf_video.rhythm import rhythm
from flowkit_examples.data import read_clips
from flowkit_examples.data.moving_sprites import MovingSprites, centres
from tests.randomness import randomize, seeded


@pytest.fixture(scope="module")
def model(run):
    return cnf_video.load(run)


@pytest.fixture(scope="module")
def clips(videos, model):
    return torch.stack([clip[:5] for clip in read_clips(videos, size=model.size)]) / 255


def test_small_frames_are_not_enlarged_and_are_reconstructed(model, clips):
    assert model.size == 16 and not model.training
    static, dynamic = model.encode(clips)
    assert (static.shape, dynamic.shape) == ((3, 2), (3, 5, 4))
    assert torch.equal(dynamic, model.encode(clips)[1])
    assert (model.decode(static, dynamic) - clips).abs().mean() < 0.04


def test_padding_changes_nothing(model, clips):
    lengths, padded = torch.tensor([3, 5, 1]), clips.clone()
    padded[0, 3:] = padded[2, 1:] = torch.nan
    static, dynamic = model.encode(padded, lengths=lengths)
    decoded = model.decode(static, dynamic, lengths=lengths)
    for row, length in enumerate(lengths):
        alone = model.encode(clips[None, row, :length])
        assert_close((static[None, row], dynamic[None, row, :length]), alone, atol=1e-4, rtol=0)
        assert_close(decoded[None, row, :length], model.decode(*alone), atol=1e-4, rtol=0)
        assert not decoded[row, length:].any()


def test_a_forecast_keeps_the_past(model, clips):
    static, dynamic = model.encode(clips)
    longer = model.decode(static, model.forecast(dynamic, 3))
    assert longer.shape[1] == 8
    assert_close(longer[:, :5], model.decode(static, dynamic))


@pytest.mark.parametrize("wrong", [torch.zeros(1, 2, 3, 16, 16).byte(), torch.zeros(1, 2, 3, 8, 8)])
def test_wrong_videos_get_a_clear_error(model, wrong):
    with pytest.raises(ValueError, match=r"floats of shape \(B, T, 3, 16, 16\)"):
        model.encode(wrong)


@pytest.mark.parametrize("size", [1, 7, 20, 48])
def test_the_autoencoder_takes_any_size(size):
    autoencoder, frames = ImageAutoencoder(1, size, 3), torch.rand(1, 1, size, size)
    assert autoencoder.decode(autoencoder.encode(frames)).shape == frames.shape


def test_one_flag_gives_the_papers_loss():
    codes = StaticDynamicFlow(
        4, Recipe(static=2, lstms=2, rhythm=True, paper_loss=True, noise=0, beta=0.25)
    ).double()
    x = torch.randn(3, 5, 4, dtype=torch.float64)
    loss = randomize(codes, 0.1).loss(x, None, progress=1.0, generator=seeded())
    generator, posterior = seeded(), codes.static_encoder(x)
    shuffled = posterior.rsample_shuffled(generator=generator)
    torch.randn(x.shape, dtype=x.dtype, generator=generator)
    q = Normal(posterior.aggregate.mean, posterior.aggregate.stddev)
    f = q.loc + q.scale * torch.randn(3, 2, dtype=x.dtype, generator=generator)
    divergence = q.log_prob(f).sum(1) - codes.prior.log_prob(f)
    assert_close(5 * loss.total, (0.25 * divergence - codes.flow.log_prob(x, shuffled)).mean())


def test_a_rhythm_marks_returns_whatever_the_look_or_the_padding():
    poses = torch.eye(7)[None, [0, 1, 2, 3, 4, 5, 6, 0]]
    other = 3 * poses @ torch.linalg.qr(torch.randn(7, 7)).Q + torch.randn(7)
    padded, real = torch.cat([other, torch.randn(1, 3, 7)], 1), torch.arange(11)[None] < 8
    expected = torch.full((1, 28), math.exp(-((28 / 27 / 0.4) ** 2)))
    expected[0, 6] = 1
    assert_close(rhythm(poses, real[:, :8], 0.4), expected)
    assert_close(rhythm(padded, real, 0.4), expected)


def test_the_density_given_a_rhythm_is_a_shifted_normal_through_the_flow():
    codes = randomize(
        StaticDynamicFlow(2, Recipe(static=2, lstms=2, rhythm=True, hidden=8)).double(), 0.1
    )
    x, f = torch.randn(1, 5, 2).double(), torch.randn(1, 2).double()
    found = codes._log_likelihood(x, f, torch.tensor([3]), seeded())
    x = x[:, :3]
    mean = codes.rhythm(x, torch.ones(1, 3, dtype=torch.bool), seeded())
    jacobian = torch.autograd.functional.jacobian(lambda x: codes.flow.encode(x, f), x)
    base = Normal(mean, 1).log_prob(codes.flow.encode(x, f)).sum()
    assert_close(found[0], base + jacobian.view(6, 6).slogdet()[1])


def test_the_autoencoder_follows_a_sprite_but_not_one_before_a_textured_wall():
    frames = MovingSprites(100, 1, 32, causal=False).frames(torch.arange(100))
    wall = torch.rand(3, 32, 32)
    for pictures, may, used in (frames.maximum(wall), 1, 0), (frames, 0, 0), (frames, 1, 1):
        autoencoder = ImageAutoencoder(3, 32, 4, may)
        autoencoder.initialize(pictures)
        assert autoencoder.centring.used == used
    centred = autoencoder.centring.moved(frames, -autoencoder.encode(frames)[:, :2])
    assert (centres(centred) - 0.5).abs().max() < 0.1 / 32
