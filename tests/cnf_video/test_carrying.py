import json
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from flowkit.spatial import AffineExpm, AffineMatrix
from flowkit_examples import cnf_video, pretrained
from flowkit_examples.cnf_video.carry import matching
from flowkit_examples.cnf_video.carry.carrier import Carrier
from flowkit_examples.cnf_video.carry.footage import Footage, looks_in, recordings_in
from flowkit_examples.cnf_video.carry.pairing import Pairing
from flowkit_examples.cnf_video.carry.parts import Parts
from flowkit_examples.cnf_video.carry.retoucher import Retoucher
from flowkit_examples.data import read_frames
from flowkit_examples.errors import InputError
from flowkit_examples.training.animation import write_animation
from tests.cnf_video.clips import command
from tests.training.test_animation import samples, with_sound

ANN = ("#203060", "#d04030", "#f0c0a0")
BEN = ("#e8e8d0", "#208040", "#704020")
SAME = AffineExpm()(torch.zeros(1, 6))


def figure(colours, shift=0.0, raised=False, size=(48, 48)):
    """A wall, a shirt and skin, as bytes. An arm hangs, or lies before the body."""
    wall, shirt, skin = colours
    picture = Image.new("RGB", (192, 192), wall)
    draw, x = ImageDraw.Draw(picture), 96 + 4 * shift
    draw.rectangle((x - 32, 72, x + 32, 176), shirt)
    draw.ellipse((x - 24, 16, x + 24, 72), skin)
    draw.rectangle((x - 56, 104, x + 16, 128) if raised else (x - 56, 80, x - 34, 160), skin)
    return np.asarray(picture.resize(size, Image.Resampling.BOX))


def floats(*frames):
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2) / 255


def share_left(made, truth, still):
    return (made - truth).abs().mean() / (still - truth).abs().mean()


@pytest.mark.parametrize("pose", [{"shift": 2}, {"raised": True}, {"shift": -2, "raised": True}])
def test_the_look_takes_the_pose_in_its_own_colours_and_size(pose):
    look, truth = (floats(figure(BEN, size=(96, 96), **p)) for p in ({}, pose))
    made = Carrier(Pairing(floats(figure(ANN)), look, SAME))(floats(figure(ANN, **pose)))
    assert share_left(made, truth, look) < 0.35


def test_a_look_in_another_pose_first_takes_the_references():
    look, truth = floats(figure(BEN, raised=True)), floats(figure(BEN))
    still, apart = floats(figure(ANN)), torch.zeros(1, 1, 48, 48)
    apart[..., 19:42, 8:30] = 1
    made = Carrier(Pairing(still, look, SAME, Parts(apart=apart)))(still)
    assert share_left(made, truth, look) < 0.35


def test_a_signer_who_is_photographed_in_mid_sign_lowers_his_hands(dino, real_data):
    """The motion is the same man in other colours, so its true swap is known."""
    first, second = sorted((real_data / "lsf_signs").glob("s01a*"))[:2]
    look, truth = (torch.cat([x for _, x in Footage(path)]) for path in (first, second))
    look, motion = look[len(look) // 2, None], truth[::8].flip(1)
    changes = matching.changes_from(rest := motion[:1], matching.described(rest), motion)
    made = Carrier(Pairing(rest, look, *matching.matched(rest, look, SAME, changes)))(rest)
    sides, chest = np.s_[..., 125:165, 42:58], np.s_[..., 70:110, 75:110]
    for part in sides, chest:
        assert share_left(made[part], truth[:1][part], look[part]) < 0.6


def test_another_haircut_is_no_other_pose(dino, real_data):
    look, motion = (Footage(path) for path in sorted((real_data / "grid_faces").iterdir())[:2])
    parts = motion.paired_with(look.some(1, lambda x: x)).parts
    assert not parts.apart.any()
    assert parts.figures[..., 70:130, 70:120].min() > 0.9 > 0.1 > parts.figures[..., :20, :10].max()


def test_a_light_on_the_motions_wall_leaves_the_looks_wall_alone():
    motion, look = floats(figure(ANN), figure(ANN)), floats(figure(BEN))
    wall = (look - look[..., :1, :1]).abs().sum(1, keepdim=True) < 0.01
    motion[1, :, 10:30, 41:] *= 1.6
    look = look - 0.2 * wall * (torch.arange(48)[:, None] % 2)  # Paint would wipe these lines.
    parts = Parts((~wall).float().repeat(2, 1, 1, 1))
    made = Carrier(Pairing(motion[:1], look, SAME, parts))(motion)
    assert (made - look)[..., 41:].abs().max() < 0.03


def test_the_retoucher_leaves_small_repairs_alone():
    retoucher, look = Retoucher((3, 48, 48)).eval(), floats(figure(BEN, size=(192, 192)))
    torch.nn.init.normal_(retoucher.last.weight)
    motion = floats(*(figure(ANN, raised=raised, size=(192, 192)) for raised in (0, 0, 1)))
    motion[1, :, 56:60, 88:104] = 0  # A mouth opens.
    plain, retouched = (
        Carrier(Pairing(motion[:1], look, SAME), used)(motion) for used in (None, retoucher)
    )
    assert (plain[1] - look).abs().max() > 0.1
    assert torch.equal(plain[1], retouched[1]) and not torch.allclose(plain[2], retouched[2])


def test_a_grey_photograph_takes_no_hue_from_the_motion():
    look = floats(figure(BEN)).mean(1, keepdim=True).repeat(1, 3, 1, 1)
    motion = floats(figure(ANN), figure((*ANN[:2], "#ff80c0"), raised=True))
    made = Carrier(Pairing(motion[:1], look, SAME))(motion)
    assert made.shape == motion.shape and not made.diff(dim=1).any()


def test_a_look_may_match_a_few_pixels_of_a_small_motion(dino, monkeypatch):
    zooms, placed = [AffineMatrix()(7 * torch.eye(2, 3).view(1, 6))], matching.placed
    monkeypatch.setattr(matching, "placed", lambda *x: zooms.pop() if zooms else placed(*x))
    look, motion = (floats(figure(colours, size=(32, 32))) for colours in (BEN, ANN))
    assert Pairing.of(motion, [look]).reference.shape == motion.shape


def test_a_still_motion_gives_the_looks_own_pixels_whatever_the_retoucher():
    retoucher, look = Retoucher((3, 48, 48)), torch.rand(1, 3, 60, 80)
    torch.nn.init.normal_(retoucher.last.weight)
    still = floats(figure(ANN))
    assert torch.allclose(Carrier(Pairing(still, look, SAME), retoucher)(still), look, atol=1e-3)


def test_an_unrelated_subject_is_not_painted_over_the_look():
    look, motion = floats(figure(BEN)), floats(figure(ANN), figure(ANN, raised=True))
    made = Carrier(Pairing(motion[:1], look, SAME, Parts(related=False)))(motion)
    assert (made - look)[..., 27:31, 20:27].abs().max() < 0.02


@pytest.mark.parametrize(
    "shape", [(20, 24), (20, 24, 3), (3, 20, 24), (1, 20, 24, 1), (1, 3, 20, 24)]
)
def test_arrays_may_have_their_channels_anywhere(shape, tmp_path):
    np.save(tmp_path / "a.npy", array := np.full(shape, 51, np.uint8))
    for x in array, torch.full(shape, 0.2, dtype=torch.float64), tmp_path / "a.npy":
        [(_, frame)] = Footage(x)
        assert frame.shape[2:] == (20, 24) and torch.allclose(frame, torch.tensor(0.2))


@pytest.mark.parametrize("mode", ["RGBA", "P", "CMYK"])
def test_a_picture_in_memory_is_the_same_as_its_file(mode, tmp_path):
    picture = Image.fromarray(figure(BEN)).convert(mode)
    if mode == "RGBA":
        picture.putalpha(100)
    picture.save(path := tmp_path / ("a.tif" if mode == "CMYK" else "a.png"))
    for x in picture, *([np.array(picture)] if mode == "RGBA" else []):
        assert torch.allclose(looks_in(x)[0], looks_in(path)[0], atol=1 / 255)


@pytest.mark.parametrize("name", ["a.gif", "a.mp4"])
@pytest.mark.parametrize("ends", [(0.1, 0.2, 2), (2, 2.1), (0.5,)])
def test_a_held_frame_lasts_as_long(name, ends, tmp_path):
    write_animation(tmp_path / name, [(end, figure(ANN, end)) for end in ends])
    assert [end for end, _ in Footage(tmp_path / name)] == pytest.approx(ends)


def test_landmarks_beside_the_frames_are_no_look_and_no_motion(tmp_path):
    for i in range(3):
        Image.fromarray(figure(ANN, i)).save(tmp_path / f"{i}.png")
    np.save(tmp_path / "landmarks.npy", np.ones((30, 68, 2)))
    assert not recordings_in(tmp_path)
    assert len(looks_in(tmp_path)) == len(list(Footage(tmp_path))) == 3


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (255 * torch.ones(3, 20, 20), "floats in"),
        (torch.full((3, 20, 20), torch.nan), "floats in"),
        (torch.ones(2, 2, 3, 20, 20), "one clip"),
        (torch.ones(3, 8, 8), "16 pixels"),
    ],
)
def test_other_arrays_are_named(x, message):
    with pytest.raises(InputError, match=message):
        list(Footage(x))


def test_a_folder_may_hold_videos_and_folders_of_frames(tmp_path):
    for name in "a.mp4", "cover.png", "b/1.png", "b/2.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert recordings_in(tmp_path) == [tmp_path / "a.mp4", tmp_path / "b"]
    assert recordings_in(tmp_path / "b") == []


@pytest.mark.parametrize("cut_short", [False, True])
def test_a_missing_model_says_what_to_fetch(cut_short, tmp_path, monkeypatch):
    if cut_short:
        (tmp_path / "config.json").write_text('{"model_type": "dinov2", "num_hidden_layers": 1}')
        (tmp_path / "model.safetensors").write_bytes(b"\x40" + bytes(12))
    monkeypatch.setenv("FLOWKIT_DINO", str(tmp_path))
    with pytest.raises(InputError, match=r"model\.safetensors from huggingface\.co/facebook"):
        pretrained.dino()


@pytest.fixture(scope="module")
def people(tmp_path_factory):
    folder, sound = tmp_path_factory.mktemp("people"), tmp_path_factory.mktemp("sound") / "a.mp4"
    poses = [{}, {"shift": 1}, {"shift": 2}, {"shift": 2, "raised": True}]
    for name, colours in ("ann", ANN), ("ben", BEN):
        frames = [figure(colours, **pose) for pose in poses]
        timed = zip((0.25, 0.5, 1.25, 2), frames, strict=True)
        write_animation(folder / f"{name}.mp4", timed, with_sound(sound, "aac"))
    return folder


def test_a_photograph_in_another_framing_gets_the_motion_and_its_sound(dino, people, tmp_path):
    def framed(**pose):
        return np.pad(figure(BEN, size=(64, 64), **pose), [(6, 0), (30, 4), (0, 0)], "edge")

    look, out = tmp_path / "look.png", tmp_path / "swap.mp4"
    Image.fromarray(framed()).save(look)
    command("swap", "--static", look, "--dynamic", people / "ann.mp4", "--out", out)
    times, _, frames = zip(*read_frames(out), strict=True)
    assert times == pytest.approx((0, 0.25, 0.5, 1.25))
    assert np.array_equal(samples(out), samples(people / "ann.mp4"))
    write_animation(out, [(1, framed()), (2, framed(shift=2, raised=True))])  # As H.264 has them.
    still, truth = (floats(frame) for *_, frame in read_frames(out))
    assert share_left(floats(frames[-1]), truth, still) < 0.5


def test_a_folder_of_motions_gives_a_folder(dino, people, tmp_path):
    cnf_video.swap(figure(BEN), people, out=tmp_path / "out", bare=False, frames=2)
    for name in "ann.mp4", "ben.mp4":
        with av.open(tmp_path / "out" / name) as container:
            assert [f.width for f in container.decode(video=0)] == [3 * 48] * 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--static", "ann.mp4"], "--dynamic MOTION"),
        (["--static", "ann.mp4", "--dynamic", ".", "--out", "a.mp4"], "name a folder"),
        (["--static", "ann.mp4", "--dynamic", "ben.mp4", "--out", "a.txt"], ".gif or .mp4"),
        (["--static", "ann.mp4", "--dynamic", "ben.mp4", "--count", "2"], "--count only for"),
        (
            ["--static", "ann.mp4", "--dynamic", "ben.mp4", "--out", "ben.mp4", "--overwrite"],
            "inputs",
        ),
    ],
)
def test_mistakes_are_named_before_any_work(words, message, people, monkeypatch, capsys):
    monkeypatch.chdir(people)
    with pytest.raises(SystemExit):
        command("swap", *words)
    assert message in capsys.readouterr().err


def test_a_run_that_redraws_says_how_to_swap_a_photograph(people, tmp_path, capsys):
    run, look = Path(__file__).parents[1] / "stored_runs/video-2", tmp_path / "look.jpg"
    Image.fromarray(figure(BEN)).save(look)
    words = "--static", look, "--dynamic", people / "ann.mp4", "--out", tmp_path / "a.mp4"
    with pytest.raises(SystemExit):
        command("swap", run, *words)
    assert "leave out the run folder" in capsys.readouterr().err


def test_a_run_carries_pixels_in_swaps_samples_and_its_report(dino, people, tmp_path):
    steps = {"steps": 2, "autoencoder_steps": 2, "latents": 6, "size": 32}
    model = cnf_video.train(people, run := tmp_path / "run", **steps)
    error = json.loads((run / "metrics.json").read_text())["carried"]["error"]
    assert 0 < abs(error["trained"] - error["untrained"]) < 0.1
    assert "the swap that needs no training" in (run / "report.html").read_text(encoding="utf-8")

    ann, ben = people / "ann.mp4", people / "ben.mp4"
    np.save(photograph := tmp_path / "ben.npy", figure(BEN))
    command("swap", run, "--static", photograph, "--dynamic", ann, "--out", tmp_path / "swap.npy")
    command("sample", run, "--data", ben, "--frames", 2, "--out", tmp_path / "more.npy")
    assert np.load(tmp_path / "swap.npy").shape == (4, 48, 48, 3)
    assert np.load(tmp_path / "more.npy").shape == (6, 48, 48, 3)

    look = floats(figure(BEN, size=(40, 32)))
    static, dynamic = model.encode(look[None, ..., 4:36].expand(1, 2, -1, -1, -1))
    carried = model.decode(static, dynamic, look=look, lengths=torch.tensor([1]))
    assert (carried[:, 0] - look).abs().max() < 0.02
    assert not carried[:, 1].any()
    with pytest.raises(ValueError, match="expected a look of shape"):
        model.decode(static, dynamic, look=look[:, None][:, :0])
    with pytest.raises(ValueError, match="floats in"):
        model.decode(static, dynamic, look=(255 * look).byte())
