import numpy as np
import pytest
import torch

from flowkit_examples.cnf_video.carry.footage import Footage
from flowkit_examples.cnf_video.carry.pixels import blurred, resized
from flowkit_examples.cnf_video.carry.replay import chosen_frames, replayed
from flowkit_examples.cnf_video.models.motion_prior import MotionPrior
from flowkit_examples.data import read_clips
from flowkit_examples.training.animation import write_animation
from tests.cnf_video.test_carrying import ANN, BEN, figure, floats, share_left


def poses(*each, colours=BEN, side=96):
    return floats(*(figure(colours, shift, raised, (side, side)) for shift, raised in each))


def redraw(frames):
    """A model that draws the right thing, small and blurred."""
    return blurred(resized(frames, (48, 48)), 4)


def test_a_clips_own_drawing_gives_back_its_frames():
    look = poses((0, False), (1, False), (1, True), (2, True), (4, False))
    assert (replayed(redraw(look), look, redraw) - look).abs().max() < 0.01


def test_an_arm_comes_from_a_real_frame_and_a_new_place_from_a_warp():
    look = poses(*[(0, False)] * 3, *[(0, True)] * 3)
    truth = poses(*[(2, True)] * 8, *[(2, False)] * 8)
    made = replayed(redraw(truth), look, redraw)
    assert share_left(made[:8], truth[:8], look[-1:]) < 0.3
    assert share_left(made[8:], truth[8:], look[:1]) < 0.3


def test_a_picture_follows_a_drawing_that_goes_far():
    truth = poses(*((shift, False) for shift in range(9)))
    assert share_left(replayed(redraw(truth), truth[:1], redraw), truth, truth[:1]) < 0.2


def test_a_jump_of_the_drawing_is_spread_out():
    truth = poses(*[(0, False)] * 4, *[(1, False)] * 20)
    made = replayed(redraw(truth), truth[:1], redraw)
    steps, jump = (x.diff(dim=0).abs().mean((1, 2, 3)).max() for x in (made, truth))
    assert steps < 0.4 * jump and share_left(made[-1], truth[-1], truth[0]) < 0.3


@pytest.mark.parametrize("fault", ["noise", "a stranger"])
def test_what_the_model_cannot_draw_bends_nobody(fault, caplog):
    look, strangers = poses((0, False)), redraw(poses((0, False), (3, False), colours=ANN))
    if fault == "noise":
        made = replayed(blurred(torch.rand(4, 3, 48, 48), 8), look, redraw)
    else:
        made = replayed(strangers, look, lambda _: strangers[:1])
    assert (made - look).abs().max() < 1e-3
    assert "give a clip" in caplog.text


def test_a_drawing_that_shakes_gives_no_cuts():
    real = redraw(poses(*((shift / 2, False) for shift in range(16))))
    drawn = real[torch.tensor([2, 13] * 10)] + 0.3 * torch.randn(20, 3, 48, 48)
    assert chosen_frames(drawn, real, real).diff().abs().max() == 1


@pytest.mark.parametrize("fps", [None, 10, 40])
def test_a_look_is_read_at_the_rate_of_training(fps, tmp_path):
    frames = ((i / 25, np.full((16, 16, 3), 20 * i, np.uint8)) for i in range(1, 11))
    write_animation(path := tmp_path / "a.mp4", frames)
    truth = read_clips(path, size=16, fps=fps)[0] / 255
    made = torch.cat([*Footage(path).at_rate(fps)])
    assert made.shape == truth.shape and torch.allclose(made, truth, atol=0.01)


def test_long_samples_of_a_drifting_prior_stay_where_codes_lie():
    prior = MotionPrior(16)
    for weight in prior.parameters():
        weight.data.normal_(0, 0.05)
    prior.flow.get_parameter("transform.transforms.0.shift").data += 8
    assert prior.flow.sample(100, num_samples=4).square().mean(-1).min() > 9
    assert prior.extend(torch.zeros(4, 0, 16), 100, None).square().mean(2).max() < 3
    far = prior.extend(torch.full((4, 2, 16), 3.0), 100, None)[:, 2:]
    assert 3 < far.square().mean(2).max() < 9.01
