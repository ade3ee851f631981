"""Training, stage by stage: the frame codec, the static/dynamic flow and the motion prior."""

import torch
from torch import Tensor

from flowkit_examples.cnf_video.codecs import NoisyAutoencoder
from flowkit_examples.cnf_video.dataset import Dataset, Sequences, spread
from flowkit_examples.cnf_video.model import VideoModel, real_frames
from flowkit_examples.training.loop import Stage, fit
from flowkit_examples.training.run import Run

_CLIPS_AT_ONCE = 256


def train_model(model: VideoModel, data: Dataset, clips: Tensor, run: Run) -> None:
    """Train on these clips of the data, and leave the model on the CPU."""
    options, codes = run.options, model.codes
    model.codec.initialize(data.some_frames(clips))
    if isinstance(model.codec, NoisyAutoencoder):
        frames = data.frame_indices(clips)
        rate, batch_size = options.learning_rate / 4, options.autoencoder_batch_size
        steps = options.autoencoder_steps or min(max(5 * len(frames), 1500), 6500)
        stage = Stage("autoencoder", steps, batch_size, rate)
        fit(model.codec, lambda rows, _: (data.frames(frames[rows]),), len(frames), stage, run)
    model.codec.to(run.device)
    with torch.no_grad():
        latents = data.map_frames(lambda x: model.codec.encode(x.to(run.device)).cpu(), clips)

    def fit_sequences(name: str, part: torch.nn.Module, items: Sequences, steps: int) -> None:
        stage = Stage(name, steps, options.batch_size, options.learning_rate, max_gradient_norm=5)
        fit(part, lambda rows, _: items.batch(rows), len(items), stage, run)

    some = spread(len(latents), _CLIPS_AT_ONCE)
    codes.initialize(*latents.batch(some), torch.Generator().manual_seed(run.seed_for("start")))
    # A flow soon learns a few clips by heart, and then takes any other for an outlier.
    steps = options.steps or min(max(25 * len(clips), 900), 3600)
    fit_sequences("flow", codes, latents, steps)
    motions = _dynamic_codes(model.cpu(), latents)
    fit_sequences("motion", model.motion_prior, motions, max(2 * steps // 3, 1))
    model.cpu().eval()


@torch.no_grad()
def _dynamic_codes(model: VideoModel, latents: Sequences) -> Sequences:
    batches = map(latents.batch, torch.arange(len(latents)).split(_CLIPS_AT_ONCE))
    values = [model.codes.encode(*batch)[1][real_frames(*batch)] for batch in batches]
    return Sequences(torch.cat(values), latents.lengths)
