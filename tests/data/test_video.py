import struct
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from flowkit_examples.data import limits, read_clips, read_images
from flowkit_examples.errors import InputError
from tests.data.recordings import (
    corners,
    counting,
    distance,
    noise,
    numbers,
    quadrants,
    sweep,
    write_sound,
    write_video,
)


def settings(**values):
    return lambda stream: [setattr(stream.codec_context, *item) for item in values.items()]


def write_gif(path, frames, **options):
    first, *rest = (Image.fromarray(frame) for frame in frames)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.avi", "a.webm", "a.mkv", "É t%d é.MP4"])
def test_every_container_gives_its_frames_in_order(tmp_path, name):
    clips = read_clips(write_video(tmp_path / name, counting(12), rate=30), size=16)
    assert (clips.names, clips[0].shape) == ([name], (12, 3, 16, 16))
    assert numbers(clips[0]) == list(range(12))
    assert clips.fps == pytest.approx(30, abs=0.1)
    assert numbers(read_clips(tmp_path, fps=30)[0]) == list(range(12))
    assert numbers(read_clips(tmp_path, fps=10)[0]) == [0, 3, 6, 9]
    assert numbers(read_clips(tmp_path, fps=60)[0]) == sorted([*range(12)] * 2)


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_b_frames_in_avi_keep_their_timing(tmp_path, codec):
    write_video(tmp_path / "a.avi", counting(14), codec=codec, prepare=settings(max_b_frames=2))
    assert read_clips(tmp_path).fps == 10
    assert numbers(read_clips(tmp_path, fps=10)[0]) == list(range(14))


@sweep(name=["a.mp4", "a.webm", "a.mkv", "a.gif"], start=[0, 3.05])
def test_variable_frame_rate(tmp_path, caplog, name, start):
    if name == "a.gif":
        write_gif(tmp_path / name, counting(5), duration=[100, 100, 400, 100, 100])
    else:
        write_video(
            tmp_path / name, counting(5), times=[start + t for t in (0, 0.1, 0.2, 0.6, 0.7)]
        )
    assert numbers(read_clips(tmp_path, fps=10)[0]) == [0, 1, 2, 2, 2, 2, 3, 4]
    assert not caplog.text
    own = read_clips(tmp_path)
    assert (numbers(own[0]), own.fps) == ([0, 1, 2, 3, 4], 10)
    assert "--fps" in caplog.text


def test_a_missing_duration(tmp_path):
    path = write_video(tmp_path / "a.webm", counting(9), live="1")
    with av.open(str(path)) as container:
        assert container.duration is None
    assert numbers(read_clips(path, fps=5)[0]) == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_the_display_matrix_is_applied(tmp_path, turns, mirrored):
    def prepare(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)  # Anticlockwise, then mirrored.

    shown = np.rot90(quadrants(), turns)[:, :: -1 if mirrored else 1]
    path = write_video(tmp_path / "a.mp4", [quadrants()] * 2, prepare=prepare)
    size = (2 * shown.shape[0], 2 * shown.shape[1])
    frame = read_clips(path, size=size, enlarge=False)[0][0]
    assert frame.shape[1:] == shown.shape[:2]
    assert distance(corners(frame), shown[::31, ::31]) <= 3


@pytest.mark.parametrize("turns", [0, 1])
def test_wide_pixels_are_shown_wide(tmp_path, turns):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90 * turns)

    write_video(tmp_path / "a.mp4", [np.full((32, 32, 3), 255, np.uint8)], prepare=prepare)
    expected = np.zeros((16, 16))
    expected[4:12] = 255
    frame = read_clips(tmp_path, size=16, crop="pad")[0][0, 0]
    assert distance(frame, np.rot90(expected, turns)) <= 2


@pytest.mark.parametrize(("matrix", "red", "blue"), [(6, 0.299, 0.114), (1, 0.2126, 0.0722)])
@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("side", [16, 128])
def test_colour_matrix_and_range(tmp_path, matrix, red, blue, full, side):
    r, g, b = rgb = np.array([200, 40, 90]) / 255
    y = red * r + (1 - red - blue) * g + blue * b
    u, v = (b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)
    luma, chroma = (255 * y, 255) if full else (16 + 219 * y, 224)
    levels = np.rint([luma, 128 + chroma * u, 128 + chroma * v]).astype(np.uint8)
    planes = levels.repeat([side**2, side**2 // 4, side**2 // 4]).reshape(-1, side)
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
    frame.colorspace, frame.color_range = matrix, 1 + full
    prepare = settings(colorspace=matrix, color_range=1 + full)
    write_video(tmp_path / "a.mp4", [frame], prepare=prepare)
    assert distance(read_clips(tmp_path, size=16)[0][0, :, 8, 8], 255 * rgb) <= 1.5


@pytest.mark.parametrize("pixels", ["gray", "gray16le", "yuv422p10le", "yuv444p", "bgra"])
def test_pixel_formats(tmp_path, pixels):
    write_video(tmp_path / "a.mkv", counting(4), prepare=settings(pix_fmt=pixels))
    assert distance(read_clips(tmp_path, size=32)[0].permute(0, 2, 3, 1), counting(4)) <= 1


@pytest.mark.parametrize(
    ("transfer", "signal", "light"),
    # A grey card (26 nits) is at 0.38 in both, and paper (203 nits) at 0.58 in PQ, 0.75 in HLG.
    [(16, 0.38, 26 / 203), (18, 0.38, 26 / 203), (16, 0.58, 0.75), (18, 0.75, 0.75), (16, 0, 0)],
)
def test_hdr_is_mapped_to_an_ordinary_screen(tmp_path, transfer, signal, light):
    planes = np.array([round(16 + 219 * signal), 128], np.uint8).repeat([1024, 512]).reshape(-1, 32)
    tags = settings(color_trc=transfer, color_primaries=9, colorspace=9)
    write_video(tmp_path / "a.mp4", [av.VideoFrame.from_ndarray(planes, "yuv420p")], prepare=tags)
    assert distance(read_clips(tmp_path)[0], 255 * light ** (1 / 2.2)) <= 2


def test_alpha_is_laid_over_black(tmp_path):
    rgba = np.full((16, 16, 4), 200, np.uint8)
    rgba[:8, :, 3], rgba[8:, :, 3] = 0, 255
    frame = av.VideoFrame.from_ndarray(rgba, "rgba")
    write_video(tmp_path / "a.mov", [frame], codec="png", prepare=settings(pix_fmt="rgba"))
    write_gif(tmp_path / "b.gif", [rgba, rgba[::-1]], disposal=2)
    mov, gif = read_clips(tmp_path, size=16)
    assert mov[0, 0, :, 0].tolist() == gif[0, 0, :, 0].tolist() == [0] * 8 + [200] * 8
    assert gif[1, 0, :, 0].tolist() == [200] * 8 + [0] * 8


def test_a_gif_that_stores_only_changes(tmp_path):
    frames = [quadrants(16, 16) for _ in range(4)]
    for i, frame in enumerate(frames):
        frame[i, i] = 255
    write_gif(tmp_path / "a.gif", frames, duration=0, optimize=True)
    clips = read_clips(tmp_path, size=16)
    assert distance(clips[0].permute(0, 2, 3, 1), frames) == 0
    assert clips.fps == 10  # Browsers show a frame without a delay for 0.1 s.


def test_content_counts_for_more_than_the_suffix(tmp_path):
    write_video(tmp_path / "a.mp4", counting(3)).rename(tmp_path / "a.gif")
    write_gif(tmp_path / "b.gif", counting(3)).rename(tmp_path / "b.mp4")
    assert [numbers(clip) for clip in read_clips(tmp_path)] == [[0, 1, 2]] * 2


def test_a_change_of_size_within_a_stream(tmp_path):
    parts = [write_video(tmp_path / f"{s}.ts", counting(3, s), codec="libx264") for s in (32, 64)]
    (tmp_path / "a.mts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert numbers(read_clips(tmp_path / "a.mts", fps=10)[0]) == [0, 1, 2] * 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_every_frame+empty_moov"}),
        ("a.avi", {}),
        ("a.webm", {}),
        ("a.webm", {"live": "1"}),
        ("a.y4m", {"codec": "wrapped_avframe"}),
        ("a.ogv", {"codec": "libvpx"}),
        ("a.flv", {"codec": "flv"}),
        ("a.wmv", {"codec": "wmv2"}),
        ("a.gif", None),
        ("a.tif", None),
    ],
)
@pytest.mark.parametrize("step", [0.31, pytest.param(0.07, marks=pytest.mark.slow)])
def test_a_truncated_file_is_damaged(tmp_path, name, options, step):
    path, frames = tmp_path / name, list(noise(8, 32, 32, 3))
    write_gif(path, frames) if options is None else write_video(path, frames, **options)
    whole = path.read_bytes()
    if options != {"live": "1"} and name not in ("a.y4m", "a.flv"):  # These are read to the end.
        path.write_bytes(whole + b"a phone's own trailer")
    assert read_clips(path).lengths == [8]
    for share in np.arange(0, 0.95, step):
        path.write_bytes(whole[: int(share * len(whole))])
        with pytest.raises(InputError, match=f"^cannot read .*{name}.*$"):
            read_clips(path)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.avi", None), ("a.flv", "flv"), ("a.wmv", "wmv2"), ("a.ogv", "libvpx")]
)
def test_a_cut_between_two_frames(tmp_path, name, codec):
    path = write_video(tmp_path / name, list(noise(8, 64, 64, 3)), codec=codec, page_duration="1")
    with av.open(str(path)) as container:
        starts = sorted({packet.pos for packet in container.demux() if packet.pos})
    path.write_bytes(path.read_bytes()[: starts[-1]])
    with pytest.raises(InputError, match="cut short"):
        read_clips(path)


@pytest.mark.parametrize("read", [read_clips, read_images])
def test_a_gif_needs_its_trailer(tmp_path, read):
    path = write_gif(tmp_path / "a.gif", counting(3))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        read(path)


@pytest.mark.parametrize(
    ("form", "codec"), [("avi", "mpeg4"), ("flv", "flv"), ("asf", "wmv2"), ("ogg", "libvpx")]
)
def test_a_video_written_to_a_pipe_states_no_length(tmp_path, form, codec):
    with (
        (tmp_path / "a.avi").open("wb") as file,
        av.open(SimpleNamespace(write=file.write), "w", form) as container,
    ):
        stream = container.add_stream(codec, 10, width=32, height=32)
        for frame in [*map(av.VideoFrame.from_ndarray, counting(5)), None]:
            container.mux(stream.encode(frame))
    assert numbers(read_clips(tmp_path)[0]) == list(range(5))


@pytest.mark.parametrize(("matrix", "name"), [(8, "YCgCo"), (14, "ICtCp"), (12, "number 12")])
def test_other_colour_matrices_are_named(tmp_path, matrix, name):
    frame = av.VideoFrame.from_ndarray(np.full((48, 32), 128, np.uint8), "yuv420p")
    write_video(tmp_path / "a.mp4", [frame], prepare=settings(colorspace=matrix))
    with pytest.raises(InputError, match=f"{name}, is not supported"):
        read_clips(tmp_path)


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_the_alpha_plane_of_a_webm(tmp_path, codec):
    rgba = np.full((32, 32, 4), 200, np.uint8)
    rgba[:16, :, 3], rgba[16:, :, 3] = 0, 255

    def prepare(stream):
        stream.pix_fmt, stream.options = "yuva420p", {"auto-alt-ref": "0"}

    frames = [av.VideoFrame.from_ndarray(rgba, "rgba") for _ in range(3)]
    write_video(tmp_path / "a.webm", frames, codec=codec, prepare=prepare)
    clips = read_clips(tmp_path, size=32)
    assert (clips.lengths, clips.fps) == ([3], 10)
    assert distance(clips[0][:, :, [4, 28], 4], [0, 200]) <= 4


def test_the_fields_of_interlaced_video_are_blended(tmp_path):
    def prepare(stream):
        stream.options = {"crf": "4", "x264-params": "tff=1"}

    combed = np.tile(np.array([50, 150], np.uint8)[:, None, None], (16, 32, 3))
    path = write_video(tmp_path / "a.mts", [combed] * 2, codec="libx264", prepare=prepare)
    assert distance(read_clips(path, size=32)[0], 100) <= 3


def test_a_cut_in_the_header_of_a_fragment(tmp_path):
    path = write_video(tmp_path / "a.mp4", counting(4), movflags="frag_every_frame+empty_moov")
    whole = path.read_bytes()
    path.write_bytes(whole[: whole.rindex(b"moof") + 20])
    with pytest.raises(InputError, match="cut short"):
        read_clips(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {"movflags": "faststart"}), ("a.avi", {}), ("a.webm", {"cluster_size_limit": "99"})],
)
def test_a_hole_in_a_file_is_damage(tmp_path, name, options):
    path = write_video(tmp_path / name, list(noise(8, 64, 64, 3)), **options)
    content = bytearray(path.read_bytes())
    fifth = len(content) // 5
    content[2 * fifth : 3 * fifth] = bytes(fifth)
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        read_clips(path)


def test_a_playlist_leads_nowhere(tmp_path):
    write_video(tmp_path / "real.mp4", counting(3))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    with av.open(str(tmp_path / "list.mp4")) as container:
        assert len(list(container.decode(video=0))) == 3
    with pytest.raises(InputError, match=r"list\.mp4 \(not a video"):
        read_clips(tmp_path / "list.mp4")


def test_what_is_no_video_is_named(tmp_path):
    (tmp_path / "notes.txt").write_text("a few words\n" * 500)
    Image.new("RGB", (8, 8)).save(tmp_path / "still.png")
    write_sound(tmp_path / "sound.wav", np.zeros((1, 800)), 8000)
    (tmp_path / "empty").mkdir()
    for name in ("notes.txt", "still.png", "sound.wav", "empty", "missing.mp4"):
        with pytest.raises(InputError, match=f"^.*{name}.*$"):
            read_clips(tmp_path / name)


def test_limits_are_checked_before_decoding(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", counting(3), times=[0, 10_000, 20_000])
    monkeypatch.delattr("flowkit_examples.data.read.video.pages")
    with pytest.raises(InputError, match=r"a\.mp4: expected at most 10,000,000 frames.*--fps"):
        read_clips(path, fps=1000)
    monkeypatch.setattr(limits.PIXELS, "most", 1000)
    with pytest.raises(InputError, match=r"a\.mp4: expected at most 1,000 pixels"):
        read_clips(path)


def test_ordinary_videos_agree_with_a_plain_decode(real_data):
    folder = real_data / "video_samples"
    clips = read_clips(folder, size=32, crop="stretch")
    assert clips.lengths == [24, 120, 164, 36]
    for name, clip in zip(clips.names, clips, strict=True):
        with av.open(str(folder / name)) as container:
            first = next(container.decode(video=0)).to_image().resize((32, 32))
        assert np.abs(np.array(first, float) - clip[0].permute(1, 2, 0).numpy()).mean() < 2


@pytest.mark.parametrize("turns", [0, 1])
def test_the_clean_aperture_is_what_shows(tmp_path, turns):
    def prepare(stream):
        stream.pix_fmt = "yuv444p"  # Or the border's colour would bleed into the picture.
        stream.set_display_rotation(90 * turns)

    frame = np.pad(quadrants(), [(8, 8), (12, 4), (0, 0)], constant_values=255)
    path = write_video(tmp_path / "a.mov", [frame] * 2, prepare=prepare)
    # Width, height, and the centre's offset to the right and down, each as a fraction.
    aperture = struct.pack(">I4s8i", 40, b"clap", 48, 1, 32, 1, 4, 1, 0, 1)
    content = bytearray(path.read_bytes())
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = content.rindex(box) - 4
        content[at : at + 4] = (int.from_bytes(content[at : at + 4]) + 40).to_bytes(4)
    at = content.rindex(b"avcC") - 4
    path.write_bytes(content[:at] + aperture + content[at:])
    shown = read_clips(path, crop="none")[0][0].permute(1, 2, 0)
    assert shown.shape == (expected := np.rot90(quadrants(), turns)).shape
    assert distance(shown[::31, ::31], expected[::31, ::31]) <= 12


def test_a_rate_too_low_to_play(tmp_path, caplog):
    write_video(tmp_path / "a.mp4", counting(5))
    with pytest.raises(InputError, match=r"^expected --fps to be from 0\.002"):
        read_clips(tmp_path, fps=0.001)
    assert read_clips(tmp_path, fps=0.01).lengths == [1]
    assert "a.mp4: --fps 0.01 leaves only its first frame" in caplog.text
