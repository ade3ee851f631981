"""A training step asks for no value of a tensor, for which a GPU would make it wait."""

import contextlib
import copy

import pytest
import torch

from flowkit_examples import launch
from flowkit_examples.training import loop

VIDEO = ["video", "--size", "8", "--frames", "3", "--autoencoder-steps", "2", "--hidden", "8"]
RUNS = [
    VIDEO,
    *([*VIDEO, "--preset", name] for name in ("sprites", "characters", "paper")),
    *([*VIDEO, "--model", name] for name in ("dsvae", "c-dsvae", "spyl")),
    ["vitae"],
    ["vitae", "--preset", "paper"],
    ["align"],
]


class Trained(Exception):
    """Scores and pictures may wait."""


def train(monkeypatch, folder, application, *flags):
    def stop(history):
        raise Trained

    monkeypatch.setattr("flowkit_examples.training.pictures.plot_history", stop)
    monkeypatch.setattr("flowkit_examples.cnf_video.data._PROCEDURAL_CLIPS", 60)
    with pytest.raises(Trained):
        getattr(launch, application)(["train", "--out", str(folder), "--steps", "2", *flags])


@pytest.mark.parametrize("words", RUNS, ids=lambda words: f"{words[0]} {words[-1]}")
def test_every_loss_runs_on_tensors_that_have_no_values(monkeypatch, tmp_path, words):
    checked, step = [], loop._Step.__call__

    def also_on_meta(self, number, indices, stop):
        if self.stage.name not in checked:
            batch = self.load_batch(indices, torch.Generator())
            batch = [part if part is None else part.to("meta") for part in batch]
            model = copy.deepcopy(self.objective.model).to("meta")
            with monkeypatch.context() as patch:  # The meta device has no autocast to turn off.
                patch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
                patch.setattr(torch, "is_autocast_enabled", lambda *_: False)
                model.loss(*batch, progress=0.9, generator=torch.Generator()).total.backward()
            # Under torchrun, a step would wait for ever for the gradient of an unused weight.
            assert not [
                n for n, p in model.named_parameters() if p.requires_grad and p.grad is None
            ]
            checked.append(self.stage.name)
        return step(self, number, indices, stop)

    monkeypatch.setattr(loop._Step, "__call__", also_on_meta)
    train(monkeypatch, tmp_path, *words)
    assert checked


@pytest.mark.cuda
@pytest.mark.parametrize("words", RUNS, ids=lambda words: f"{words[0]} {words[-1]}")
def test_no_step_after_the_first_waits_for_the_gpu(monkeypatch, tmp_path, words):
    step = loop._Step.__call__

    def strictly(self, number, indices, stop):
        torch.cuda.set_sync_debug_mode("error" if number > 1 else "default")
        try:
            return step(self, number, indices, stop)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(loop._Step, "__call__", strictly)
    train(monkeypatch, tmp_path, *words, "--device", "cuda")
