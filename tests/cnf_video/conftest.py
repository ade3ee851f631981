import numpy as np
import pytest

from tests.cnf_video.clips import TINY, command, moving_bar, write_video


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """Files of mixed lengths, one with a name that is both markup and a formula."""
    folder = tmp_path_factory.mktemp("videos")
    for seed, (name, frames) in enumerate([("<b>=1+1.mp4", 24), ("=a.mp4", 40), ("é 2.MP4", 5)]):
        write_video(folder / name, moving_bar(frames, np.eye(3)[seed], seed))
    return folder


@pytest.fixture(scope="session")
def run(tmp_path_factory, videos):
    out = tmp_path_factory.mktemp("run")
    steps = ["--steps", 120, "--autoencoder-steps", 200, "--batch-size", 8]
    command("train", "--data", videos, "--out", out, *TINY, *steps)
    return out
