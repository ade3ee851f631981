"""Opening a video or sound file with FFmpeg, which is given that file and nothing else."""

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any

import av
from av.container import InputContainer

from flowkit_examples.data.damage import Damaged, check_start, unrecognised

_OPTIONS = {
    # FFmpeg goes by content: a playlist named x.mp4 would lead it to other files or the network.
    "format_whitelist": "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf,flv,ogg,yuv4mpegpipe,h264,hevc,"
    "wav,w64,aiff,flac,mp3",
    "protocol_whitelist": "none",
}
# Before version 19, PyAV refuses a title that is not UTF-8 unless it is told otherwise.
_LENIENT: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}
_LOG_SETTINGS = threading.RLock()


@contextmanager
def open_media(
    file: IO[bytes], what: str, suffixes: Collection[str], **options: str
) -> Iterator[InputContainer]:
    """The container in ``file``. FFmpeg would play what there is of a broken one; this raises."""
    size = file.seek(0, os.SEEK_END)
    check_start(file)
    with _listening() as messages:
        try:
            container = av.open(file, "r", container_options=_OPTIONS | options, **_LENIENT)
        except (av.FFmpegError, OSError) as error:
            raise unrecognised(file, what, suffixes) from error
        with container:
            for stream in (*container.streams.video, *container.streams.audio):
                if (index := stream.index_entries) and index[-1].pos + index[-1].size > size:
                    raise Damaged(f"the file is cut short, at {size:,} bytes")
            name = container.format.name
            yield container
    # Matroska has no index of every frame, and its reader only logs a gap before it goes on.
    if "matroska" in name and (av.logging.ERROR, name) in (message[:2] for message in messages):
        raise Damaged("the file is cut short, or a part of it is missing")


@contextmanager
def _listening() -> Iterator[list[tuple[int, str, str]]]:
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
