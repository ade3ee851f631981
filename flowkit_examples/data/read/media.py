"""Opening a video or sound file with FFmpeg, which is given that file and nothing else."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import av
from av.container import InputContainer

from flowkit_examples.data.read.damage import Damaged, check_complete

# FFmpeg goes by content, so a playlist named x.mp4 would lead it to other files or to the network.
_OPTIONS = {
    "format_whitelist": "mov,avi,matroska,mpeg,mpegvideo,mpegts,asf,flv,ogg,yuv4mpegpipe,h264,hevc,"
    "wav,w64,flac",
    "protocol_whitelist": "none",
}
# Before version 19, PyAV refuses a title that is not UTF-8 unless it is told otherwise.
_LENIENT: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__ < "19" else {}


@contextmanager
def open_media(file: IO[bytes], kind: str, **options: str) -> Iterator[InputContainer]:
    """The container in ``file``; ``kind`` is what to call it if it is none."""
    check_complete(file)
    try:
        container = av.open(file, "r", container_options=_OPTIONS | options, **_LENIENT)
    except (av.FFmpegError, OSError) as error:
        raise Damaged(f"not {kind}, or its header is damaged") from error
    with container:
        yield container
