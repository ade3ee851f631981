"""Opening a video or sound file with FFmpeg, which is given that file and nothing else."""

import os
import threading
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any

import av
from av.container import InputContainer

from flowkit_examples.data.damage import CUT_SHORT, Damaged, check_start, unrecognised

_OPTIONS = {
    # FFmpeg goes by content: a playlist named x.mp4 would lead it to other files or the network.
    "format_whitelist": "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf,flv,ogg,yuv4mpegpipe,h264,hevc,"
    "wav,w64,aiff,flac,mp3",
    "protocol_whitelist": "none",
    "flv_full_metadata": "1",
}
# Before version 19, PyAV refuses a title that is not UTF-8 unless it is told otherwise.
_LENIENT: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
_LOG_SETTINGS = threading.RLock()
_ASF_PROPERTIES = uuid.UUID("8cabdca1-a947-11cf-8ee4-00c00c205365").bytes_le
_LONGEST_OGG_PAGE = 65_307

UNKNOWN_FRAMES = 2**30
"""What an AVI that was written to a pipe gives for its length."""


@contextmanager
def open_media(
    file: IO[bytes], what: str, suffixes: Collection[str], **options: str
) -> Iterator[InputContainer]:
    """The container in ``file``, unless its header shows that it is cut short.

    Where the header states no length, its ``metadata`` has the key ``estimated``.
    """
    check_start(file)
    with listening() as messages:
        try:
            container = av.open(file, "r", container_options=_OPTIONS | options, **_LENIENT)
        except (av.FFmpegError, OSError) as error:
            raise unrecognised(file, what, suffixes) from error
    with container:
        if any(text.startswith("Estimating duration") for _, _, text in messages):
            container.metadata["estimated"] = "duration"
        position, size = file.tell(), file.seek(0, os.SEEK_END)
        if _promises_more(container, file, size):
            raise Damaged(CUT_SHORT)
        file.seek(position)
        yield container


def packets(container: InputContainer, stream: Any, file: IO[bytes]) -> Iterator[av.Packet]:
    """A stream's packets. FFmpeg would play what there is of a broken file; this raises."""
    name, every, end = container.format.name, container.demux(), 0
    while True:
        with listening() as messages:
            packet = next(every, None)
        # Matroska has no index of every frame, and its reader only logs a gap before it goes on.
        if "matroska" in name and (av.logging.ERROR, name) in (m[:2] for m in messages):
            raise Damaged(CUT_SHORT)
        if packet is None:
            break
        end = max(end, (packet.pos or 0) + packet.size)
        if packet.stream is stream:
            yield packet
    # These two end in silence at half a frame, or at half the header of a fragment.
    left = file.seek(0, os.SEEK_END) - file.seek(end)
    rest = file.read(8)
    if (name == "yuv4mpegpipe" and left) or (
        rest[4:] == b"moof" and int.from_bytes(rest[:4]) + 8 >= left
    ):
        raise Damaged(CUT_SHORT)


def _promises_more(container: InputContainer, file: IO[bytes], size: int) -> bool:
    streams = (*container.streams.video, *container.streams.audio)
    match container.format.name:
        case "avi":  # FFmpeg shortens the duration of one that is cut, and not its count of frames.
            videos = container.streams.video
            return any((s.duration or 0) < s.frames < UNKNOWN_FRAMES for s in videos)
        case "flv":
            return float(container.metadata.get("filesize", 0)) > size
        case "asf":
            file.seek(0)
            return (
                int.from_bytes(file.read(2**16).partition(_ASF_PROPERTIES)[2][24:32], "little")
                > size
            )
        case "ogg":  # The last page is marked as such, and lists the sizes of its parts.
            file.seek(max(0, size - _LONGEST_OGG_PAGE))
            page = file.read().rpartition(b"OggS\0")[2]
            if len(page) < 22 or not page[0] & 4:
                return True
            return 22 + page[21] + sum(page[22 : 22 + page[21]]) > len(page)
    return any(
        (index := s.index_entries) and index[-1].pos + index[-1].size > size for s in streams
    )


@contextmanager
def listening() -> Iterator[list[tuple[int, str, str]]]:
    """Collect FFmpeg's log, which PyAV otherwise throws away."""
    with _LOG_SETTINGS, av.logging.Capture() as messages:
        level, skipping = av.logging.get_level(), av.logging.get_skip_repeated()
        av.logging.set_level(av.logging.INFO)
        av.logging.set_skip_repeated(False)
        try:
            yield messages
        finally:
            av.logging.set_level(level)
            av.logging.set_skip_repeated(skipping)
