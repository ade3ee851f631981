import warnings

import av
import numpy as np
import pytest
from PIL import Image

from flowkit_examples.data import read_clips, read_frames
from flowkit_examples.errors import InputError
from tests.data.recordings import (
    counting,
    distance,
    noise,
    quadrants,
    read_picture,
    sweep,
    write_video,
)


def test_a_video_comes_upright_at_its_own_size_and_times(tmp_path):
    def prepare(stream):
        stream.set_display_rotation(90)

    stamps = [0, 0.1, 0.2, 0.6]
    path = write_video(tmp_path / "a.mp4", [quadrants()] * 4, times=stamps, prepare=prepare)
    times, _, frames = zip(*read_frames(path), strict=True)
    assert times == pytest.approx(stamps)
    assert (frames[0].shape, frames[0].dtype) == ((48, 32, 3), np.uint8)
    assert distance(frames[3][::31, ::31], np.rot90(quadrants())[::31, ::31]) <= 3


def test_a_folder_a_gif_and_a_photograph(tmp_path):
    for i, frame in enumerate(counting(3), 9):
        Image.fromarray(frame[..., 0]).save(tmp_path / f"{i}.png")
    times, _, frames = zip(*read_frames(tmp_path, fps=10), strict=True)
    assert times == pytest.approx([0, 0.1, 0.2]) and distance(frames, counting(3)) == 0
    first, *rest = map(Image.fromarray, counting(3))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=[50, 200, 50])
    times, _, frames = zip(*read_frames(tmp_path / "a.gif"), strict=True)
    assert times == pytest.approx([0, 0.05, 0.25]) and distance(frames, counting(3)) == 0
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(noise(8, 12, 3)).save(tmp_path / "b.png", exif=exif)
    assert np.array_equal(read_picture(tmp_path / "b.png"), np.rot90(noise(8, 12, 3), -1))
    (tmp_path / "c.jpg").write_text("no picture")
    with pytest.raises(InputError, match=r"cannot read .*c\.jpg"):
        read_picture(tmp_path / "c.jpg")


def test_a_folder_that_holds_one_array(tmp_path):
    np.save(tmp_path / "a.npy", noise(5, 8, 12, 3))
    assert np.array_equal([frame for *_, frame in read_frames(tmp_path)], noise(5, 8, 12, 3))


def test_two_streams_at_once_leave_no_settings_behind(tmp_path):
    first, *rest = map(Image.fromarray, counting(3))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest)
    write_video(tmp_path / "b.mkv", counting(3))

    def settings():
        return Image.MAX_IMAGE_PIXELS, av.logging.get_level(), list(warnings.filters)

    before = settings()
    for (*_, a), (*_, b) in zip(*map(read_frames, sorted(tmp_path.iterdir())), strict=True):
        assert distance(a, b) <= 1 and settings() == before
    with pytest.raises(InputError, match="expected one recording"):
        read_picture(tmp_path)


def hdr_frame(colour, transfer, height, width, pixels):
    """What BT.2100 stores for a colour that is under half as bright as paper (203 nits)."""
    to_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    weights = np.array([0.2627, 0.678, 0.0593])
    nits = 203 * np.array(to_2020) @ (np.array(colour) / 255) ** 2.2
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (weights @ nits / 1000) ** (-0.2 / 1.2)
        bright = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    y = weights @ signal
    levels = [64 + 876 * y, *(512 + 896 * (signal[[2, 0]] - y) / [1.8814, 1.4746])]
    frame = av.VideoFrame(width, height, pixels)
    for plane, level in zip(frame.planes, levels, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(level), "<u2").tobytes())
    frame.colorspace, frame.color_range = 9, 1
    return frame


@sweep(transfer=[18, 16], shape=[(360, 640), (34, 50)], pixels=["yuv420p10le", "yuv422p10le"])
def test_hdr_keeps_its_colour_at_every_size(tmp_path, transfer, shape, pixels):
    def prepare(stream):
        context = stream.codec_context
        context.color_trc, context.color_primaries, context.colorspace = transfer, 9, 9
        stream.pix_fmt, context.color_range = pixels, 1

    frame = hdr_frame(colour := (180, 120, 90), transfer, *shape, pixels)
    path = write_video(tmp_path / "a.mkv", [frame], prepare=prepare)
    assert distance(read_picture(path), colour) <= 2
    for size in (8, 64, 128):
        assert distance(read_clips(path, size=size)[0][0].permute(1, 2, 0), colour) <= 2
