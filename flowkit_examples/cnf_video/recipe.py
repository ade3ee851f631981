"""What a run settles of its model and its training, and the presets that name such choices."""

from dataclasses import dataclass
from typing import Literal

Model = Literal["flow", "dsvae", "c-dsvae", "spyl"]
Preset = Literal["recordings", "sprites", "characters", "paper"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A run stores all of it. Each default is what a run of format 1 meant, so none may change.

    The fields that have a flag are described there, in :mod:`flowkit_examples.cnf_video.flags`.
    """

    model: Model = "flow"
    # The frame codec.
    latents: int = 16
    centre: bool = True
    warp: Literal["centroid", "learned"] = "centroid"
    """What follows the subject, if ``centre`` is set."""
    sound_autoencoder: bool = True
    # The static code.
    static: int = 16
    look: Literal["shuffle", "contrast"] = "shuffle"
    """Whether f is trained with the flow, by the paper's shuffle, or before it, by contrast."""
    beta: float = 0.05
    agreement: float = 2.0
    rhythm: bool = False
    paper_loss: bool = False
    blur: float = 0.0
    evenness: float = 0.0
    cycle: float = 0.0
    # The flow.
    shift: bool = True
    """Begin with a shift and a scale that f alone gives."""
    layers: int = 4
    lstms: int = 0
    blind_lstms: bool = False
    hidden: int = 256
    memory: int = 8
    noise: float = 0.1
    motion_prior: bool = True
    """Fit a density to the finished λ. Without one they are sampled as white noise."""
    # The baselines.
    static_kl: float = 1.0
    dynamic_kl: float = 1.0
    # The training.
    most_steps: int | None = None
    most_autoencoder_steps: int | None = None
    augment: bool = False
    """Change the place and gain of the autoencoder's frames at random."""
    take: int = 1
    """How many consecutive clips of a recording are joined, to share one f and give windows."""
    validation: float = 0.0
    """The share of the training data that is set aside, to choose each stage's best weights."""


PRESETS: dict[Preset, Recipe] = {
    # In a recording the action is as constant as the person, so f must not be trained to explain
    # the frames, or it takes both.
    "recordings": Recipe(
        latents=32,
        warp="learned",
        sound_autoencoder=False,
        look="contrast",
        blur=2.25,
        evenness=0.25,
        cycle=2.0,
        layers=2,
        hidden=128,
        most_steps=1500,
        most_autoencoder_steps=5000,
        augment=True,
        take=16,
        validation=0.1,
    ),
    # In drawn clips every frame shows the whole look, and a shape's motion is mostly its place.
    "sprites": Recipe(
        latents=16,
        warp="learned",
        lstms=4,
        blind_lstms=True,
        most_steps=2400,
        most_autoencoder_steps=1500,
        validation=0.1,
    ),
    # Drawn figures stay in place, and one action seen from two sides shares only its rhythm.
    "characters": Recipe(
        latents=32,
        centre=False,
        warp="learned",
        rhythm=True,
        layers=6,
        most_steps=3600,
        most_autoencoder_steps=6500,
        validation=0.1,
    ),
    "paper": Recipe(
        latents=32,
        centre=False,
        warp="learned",
        beta=0.01,
        paper_loss=True,
        agreement=0.0,
        shift=False,
        lstms=4,
        memory=64,
        noise=0.0,
        motion_prior=False,
        most_steps=2400,
        most_autoencoder_steps=5000,
        validation=0.1,
    ),
}
