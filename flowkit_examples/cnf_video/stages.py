"""Training, stage by stage: the frame codec, the static/dynamic flow and the motion prior."""

import torch
from torch import Tensor, nn

from flowkit_examples.cnf_video.baselines import CDSVAE, restyled
from flowkit_examples.cnf_video.codecs import Codec, ImageAutoencoder, NoisyAutoencoder
from flowkit_examples.cnf_video.codes import StaticDynamicFlow
from flowkit_examples.cnf_video.dataset import Dataset, Sequences, spread
from flowkit_examples.cnf_video.model import VideoModel
from flowkit_examples.cnf_video.padding import real_frames
from flowkit_examples.training.loop import Stage, fit
from flowkit_examples.training.run import Run

_CLIPS_AT_ONCE = 256
_MOST_MOTION_STEPS = 1800


def train_model(model: VideoModel, data: Dataset, clips: Tensor, run: Run) -> None:
    """Train on these clips of the data, and leave the model on the CPU."""
    latents = train_codec(model.codec, data, clips, run)
    if isinstance(model.codes, CDSVAE):
        latents = with_restyled(latents, model.codec, data, clips, run)
    train_codes(model, latents, run)
    if isinstance(model.codes, StaticDynamicFlow):
        train_motion_prior(model, latents, run)
    model.cpu().eval()


def train_codec(codec: Codec, data: Dataset, clips: Tensor, run: Run) -> Sequences:
    """Fit the codec to these clips' frames, and give their latents."""
    options = run.options
    codec.initialize(data.some_frames(clips))
    if isinstance(codec, NoisyAutoencoder):
        frames = data.frame_indices(clips)
        rate, batch_size = options.learning_rate / 4, options.autoencoder_batch_size
        most = 1500 if _centred(codec) else 6500
        steps = options.autoencoder_steps or min(max(5 * len(frames), 1500), most)
        stage = Stage("autoencoder", steps, batch_size, rate)
        fit(codec, lambda rows, _: (data.frames(frames[rows]),), len(frames), stage, run)
    codec.to(run.device)
    with torch.no_grad():
        return data.map_frames(lambda x: codec.encode(x.to(run.device)).cpu(), clips)


@torch.no_grad()
def with_restyled(
    latents: Sequences, codec: Codec, data: Dataset, clips: Tensor, run: Run
) -> Sequences:
    """Put beside each latent that of a copy of its clip with another look."""
    generator, copies = torch.Generator().manual_seed(run.seed_for("restyle")), []
    for x, lengths in map(data.batch, data.in_groups(clips)):
        frames = restyled(x, generator)[real_frames(x, lengths)]
        copies.append(codec.encode(frames.to(run.device)).cpu())
    return Sequences(torch.cat([latents.values, torch.cat(copies)], 1), latents.lengths)


def train_codes(model: VideoModel, latents: Sequences, run: Run) -> None:
    some = latents.batch(spread(len(latents), _CLIPS_AT_ONCE))
    model.codes.initialize(*some, torch.Generator().manual_seed(run.seed_for("start")))
    _fit_sequences("flow", model.codes, latents, _flow_steps(model, latents, run), run)


def train_motion_prior(model: VideoModel, latents: Sequences, run: Run) -> None:
    with torch.no_grad():
        batches = map(latents.batch, torch.arange(len(latents)).split(_CLIPS_AT_ONCE))
        values = [model.codes.cpu().encode(*batch)[1][real_frames(*batch)] for batch in batches]
    motions = Sequences(torch.cat(values), latents.lengths)
    steps = min(_flow_steps(model, latents, run), _MOST_MOTION_STEPS)
    _fit_sequences("motion", model.motion_prior, motions, steps, run)


def _flow_steps(model: VideoModel, latents: Sequences, run: Run) -> int:
    # A flow soon learns a few clips by heart, and then takes any other for an outlier.
    most = 2400 if _centred(model.codec) else 4800
    return run.options.steps or min(max(round(55 * len(latents) ** 0.5), 900), most)


def _centred(codec: Codec) -> bool:
    """With its place taken out, a subject is far quicker to learn."""
    return isinstance(codec, ImageAutoencoder) and bool(codec.centring.used)


def _fit_sequences(name: str, part: nn.Module, items: Sequences, steps: int, run: Run) -> None:
    options = run.options
    lengths = items.lengths if items.lengths.min() < items.lengths.max() else None
    stage = Stage(
        name, steps, options.batch_size, options.learning_rate, max_gradient_norm=5, lengths=lengths
    )
    fit(part, lambda rows, _: items.batch(rows), len(items), stage, run)
