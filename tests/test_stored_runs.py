"""Run folders as released versions wrote them. They are never regenerated."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from flowkit_examples import align, cnf_video, launch, vitae
from flowkit_examples.training.folder import FORMAT_VERSION

RUNS = Path(__file__).with_name("stored_runs")


def video_outputs(folder, x):
    model = cnf_video.load(folder)
    static, dynamic = model.encode(x)
    return static, dynamic, model.decode(static.flip(0), dynamic), model.frame_log_prob(x)


def vitae_outputs(folder, x):
    model = vitae.load(folder)
    appearance, perspective = model.encode(x)
    return appearance, perspective, model.decode(appearance.flip(0), perspective)


def align_outputs(folder, x):
    return align.load(folder)(x)[:1]


OUTPUTS = {"video": video_outputs, "vitae": vitae_outputs, "align": align_outputs}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("application", OUTPUTS)
@torch.no_grad()
def test_a_stored_run_gives_the_codes_that_it_always_gave(application, version):
    folder = RUNS / f"{application}-{version}"
    inputs, *expected = np.load(folder / "expected.npz").values()
    outputs = OUTPUTS[application](folder, torch.from_numpy(inputs))
    for output, values in zip(outputs, expected, strict=True):
        assert output.numpy() == pytest.approx(values, abs=1e-4, rel=1e-4)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_resumes(version, tmp_path, capsys):
    """The applications share one kind of checkpoint, so only the smallest keeps its own."""
    folder = shutil.copytree(RUNS / f"align-{version}", tmp_path / "run")
    flags = ["--data", str(RUNS / "align.npy"), "--steps", "21", "--out", str(folder)]
    launch.align(["train", "--resume", *flags])
    assert " 20/21" in capsys.readouterr().err
    assert (folder / "report.html").exists()
