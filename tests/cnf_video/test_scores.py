"""The evaluation itself, on models whose answer is known."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.video_scores import prior_scores, track_scores
from flowkit_examples.cnf_video.data import Dataset, open_dataset
from flowkit_examples.cnf_video.recipe import Train
from flowkit_examples.cnf_video.scoring.evaluation import swap_scores
from flowkit_examples.cnf_video.scoring.judge import judge_for
from flowkit_examples.cnf_video.scoring.naive import naive_swaps
from flowkit_examples.cnf_video.scoring.tables import score_tables
from flowkit_examples.data.sets import sprites
from flowkit_examples.data.sets.moving_sprites import COLOURS, MovingSprites, centres
from flowkit_examples.training.report import format_tables

COUNT, FRAMES, SIZE = 300, 3, 32


def sprite_data(causal=False):
    clips = MovingSprites(COUNT, FRAMES, SIZE, causal)
    return Dataset(clips, "video", {"colour": clips.factors["colour"]})


class Cheat:
    """Its codes are the nearest clip's number, and it draws from the true factors."""

    def __init__(self, data, looks, tracks):
        self.data, self.looks, self.tracks = data, looks, tracks
        self.everything = data.batch(torch.arange(COUNT))[0].flatten(1)

    def encode(self, videos, lengths):
        static = torch.cdist(videos.flatten(1), self.everything).argmin(1, keepdim=True).float()
        return static, static[:, None].expand(-1, FRAMES, 1)

    def decode(self, static, dynamic, lengths):
        donors = {"static": static[:, 0].long(), "dynamic": dynamic[:, 0, 0].long()}
        looks = donors[self.looks].repeat_interleave(FRAMES)
        colour, shape, size = (values[looks] for values in self.data.clips.factors.values())
        x, y = self.data.clips.positions[donors[self.tracks]].flatten(0, 1).T
        cover = sprites.render(shape, size, 0.0 * x, x, y, SIZE)
        return (cover[:, None] * COLOURS[colour, :, None, None]).unflatten(0, (-1, FRAMES))

    def sample_static(self, n, generator):
        return torch.randint(COUNT, (n, 1), generator=generator).float()

    def sample_dynamic(self, n, frames, generator):
        return self.sample_static(n, generator)[:, None].expand(-1, frames, 1)


def colour_judge(videos, lengths):
    return [100 * F.normalize(videos.sum((1, 3, 4))) @ F.normalize(COLOURS.float()).T]


@pytest.mark.parametrize("looks", ["static", "dynamic"])
@pytest.mark.parametrize("tracks", ["static", "dynamic"])
def test_copying_a_donor_wins_one_side_and_only_an_oracle_wins_both(looks, tracks):
    data = sprite_data()
    scored = Cheat(data, looks, tracks), data, torch.arange(COUNT)
    scores = swap_scores(*scored, colour_judge) | {"tracks": track_scores(*scored)}
    scores["factors"]["colour"] |= prior_scores(*scored, colour_judge)["colour"]
    colour, other = scores["factors"]["colour"], "dynamic" if looks == "static" else "static"
    assert colour[f"follows_{looks}"] == colour["real"] == colour["reconstructed"] == 1
    assert colour[f"follows_{other}"] == pytest.approx(1 / 6, abs=0.07)
    assert colour["changed"] == 1 and scores["tracks"]["naive"]["first frames"] > 0.1
    assert colour["chance"] == pytest.approx(1 / 6, abs=0.01)
    assert colour["kept"] == pytest.approx(1 if looks == "static" else 1 / 6, abs=0.07)
    assert colour["inception_score"] == pytest.approx(6, abs=0.15)
    assert scores["tracks"]["motion"] == pytest.approx(float(tracks == "static"), abs=0.01)


def test_c_dsprites_scores_motion_within_a_size_and_range_across_sizes():
    data = sprite_data(causal=True)
    copier = track_scores(Cheat(data, "static", "static"), data, torch.arange(COUNT))
    blind = track_scores(Cheat(data, "static", "dynamic"), data, torch.arange(COUNT))
    assert (copier["motion"], copier["inside_range"]) == pytest.approx((1, 1), abs=0.01)
    assert blind["motion"] < 0.01 and 0.5 < blind["inside_range"] < 0.8


@pytest.mark.parametrize("causal", [False, True])
def test_sprites_follow_their_recipe(causal):
    clips = MovingSprites(3000, 16, 32, causal)
    for size, speed in enumerate([5, 5, 4, 4, 3, 3] if causal else [4] * 6):
        positions, margin = clips.positions[clips.factors["size"] == size], 2 * size * causal
        assert (positions.min(), positions.max()) == (margin, 31 - margin)
        assert positions.diff(dim=1).abs().max() == speed
    found = centres(clips.frames(torch.arange(320)))
    assert (found - sprites.centre(clips.positions[:20].flatten(0, 1))).abs().max() < 0.2 / 32


def test_a_judge_learns_the_order_of_frames_and_is_kept(tmp_path, capsys):
    class Ramps:
        shape, lengths = (1,), [4, 6] * 20
        values = torch.cat(
            [torch.linspace(-1, 1, n) * (-1) ** (i // 2) for i, n in enumerate(lengths)]
        )

        def frames(self, indices):
            return self.values[indices, None]

    falling = torch.arange(40) // 2 % 2
    data = Dataset(Ramps(), "vectors", {"falling": falling}, ("falling",))
    data.split = data.split._replace(train=torch.arange(32))
    for _ in range(2):
        judge = judge_for(data, 40, tmp_path, "cpu")
        assert torch.equal(judge(*data.batch(torch.arange(32, 40)))[0].argmax(1), falling[32:])
    assert capsys.readouterr().err.count(" 0/40") == 1


def test_a_judge_near_chance_gets_a_warning_in_place_of_scores():
    data = sprite_data()
    cheat = Cheat(data, "static", "dynamic")
    scores = swap_scores(cheat, data, torch.arange(COUNT), lambda x, _: [torch.randn(len(x), 6)])
    colour = scores["factors"]["colour"]
    assert colour["follows_static"] is colour["naive"] is None
    scores |= {"elbo_per_frame": 0, "round_trip": 0, "held_out": False, "redraws": False}
    printed = format_tables(score_tables(scores))
    assert "clips drawn from the codes do not move" in printed
    assert "Warning" in printed and "follows f" not in printed


def test_naive_swaps_exchange_a_summary_of_the_real_frames():
    looks = torch.tensor([[[10.0], [20], [90], [0]]]), torch.tensor([3])
    motions = torch.tensor([[[1.0], [2], [6]]]), None
    swaps = {name: x.flatten().tolist() for name, x in naive_swaps(looks, motions).items()}
    assert swaps == {"first frames": [10, 11, 15], "means": [38, 39, 43], "medians": [19, 20, 24]}


def test_a_judge_does_not_know_a_skeleton_by_where_it_stood(tmp_path):
    """In training, the place gives the person away more plainly than the width does."""
    rng, who = np.random.default_rng(0), np.arange(64) % 2
    body = np.array([[-1.0, 0, 0], [1, 0, 0], [0, 2, 0], [0, -2, 0]])
    points = body * np.stack([1 + 0.15 * who, 1 + 0 * who, 0 * who], 1)[:, None]
    points[..., 2] += 0.2 * who[:, None]
    steps = points.repeat(4, 0) + rng.normal(0, 0.02, (256, 4, 3))
    np.savez(tmp_path / "a.npz", points=steps, offsets=np.arange(65) * 4)
    data = open_dataset(Train(data=str(tmp_path / "a.npz")))
    data.factors["who"] = torch.from_numpy(who)
    data.split = data.split._replace(train=torch.arange(48))
    judge, x = judge_for(data, 150, tmp_path, "cpu"), data.batch(torch.arange(48, 64))[0]
    x[..., 2::3] = 0.2 - x[..., 2::3]
    assert judge(x, None)[0].argmax(1).tolist() == who[48:].tolist()
