"""What a run settles of its model and its training, the presets, and the flags of ``train``."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from flowkit_examples.data.flags import Crop
from flowkit_examples.errors import InputError
from flowkit_examples.training.options import TrainOptions, flag, require_at_most, require_positive

BUILT_IN = ("s-dsprites", "c-dsprites")
MAX_WIDTH = 2048

Model = Literal["flow", "dsvae", "c-dsvae", "spyl"]
Preset = Literal["recordings", "sprites", "characters", "paper"]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A run stores all of it. Each default is what a run of format 1 meant, so none may change.

    The fields that have a flag are described there, in :class:`RecipeFlags`.
    """

    model: Model = "flow"
    # The frame codec.
    latents: int = 16
    centre: bool = True
    warp: Literal["centroid", "learned"] = "centroid"
    """What follows the subject, if ``centre`` is set."""
    sound_autoencoder: bool = True
    true_colours: bool = False
    """Charge the autoencoder for a wrong hue, beside its likelihood."""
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
    whiten: bool = False
    """End with a shift and a scale by f that are fitted to clean latents."""
    motion_prior: bool = True
    """Fit a density to the finished λ. Without one they are sampled as white noise."""
    # The baselines.
    static_kl: float = 1.0
    dynamic_kl: float = 1.0
    # The training.
    most_steps: int | None = None
    most_autoencoder_steps: int | None = None
    autoencoder_rate: float = 0.25
    """As a share of the flows' learning rate."""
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
        static=32,
        look="contrast",
        blur=2.25,
        evenness=1.0,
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
        whiten=True,
        most_steps=2400,
        most_autoencoder_steps=1500,
        validation=0.1,
    ),
    # Drawn figures stay in place, and one action seen from two sides shares only its rhythm.
    "characters": Recipe(
        latents=48,
        centre=False,
        warp="learned",
        true_colours=True,
        autoencoder_rate=0.5,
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

# Another clip's f cannot carry this one's action, so there is little to hide.
_GROUPED_BLUR = 1.0
_OF_SHUFFLE = ("beta", "agreement", "rhythm", "paper_loss")
_OF_BASELINES = ("static_kl", "dynamic_kl")
_OF_CONTRAST = ("blur", "evenness", "cycle")
_LIMITS = {
    **dict.fromkeys(("latents", "static", "hidden"), MAX_WIDTH),
    **dict.fromkeys(("frames", "batch_size", "autoencoder_batch_size"), 4096),
    "layers": 64,
    "size": 512,
}


@dataclass(frozen=True, kw_only=True)
class RecipeFlags:
    preset: Preset = "recordings"
    """The recipe: for real recordings, drawn shapes that move about, drawn figures that act, or the
    paper's model. It gives the value of each flag below that is left at None."""
    model: Model = "flow"
    """The flow, or a baseline. The baselines use only --latents, --static, --hidden and the next
    two."""
    static_kl: float = 1.0
    """Multiplies the published weight of a baseline's static KL."""
    dynamic_kl: float = 1.0
    """Multiplies that of its dynamic KL. More moves the look from λ to f, and then the motion."""
    latents: int | None = None
    """The width of a frame's latent, and so of its dynamic code. Vectors keep their own, and so do
    sounds in the default preset, unless this is given."""
    static: int | None = None
    """The width of the static code."""
    layers: int | None = None
    """The number of couplings."""
    lstms: int | None = None
    """How many of the last couplings have an LSTM."""
    blind_lstms: bool | None = None
    """Keep the static code out of the LSTMs."""
    hidden: int | None = None
    """The width of each coupling's MLP."""
    memory: int | None = None
    """The width of each LSTM."""
    noise: float | None = None
    """The noise on the latents that the flow is fitted to."""
    blur: float | None = None
    """The noise on f in training, in units of how much the frames of one clip disagree about it.
    More keeps the motion better, and less the look."""
    evenness: float | None = None
    """The weight of the penalty on a swap that changes a clip's frames unequally."""
    cycle: float | None = None
    """The weight of the penalty on a swap whose frames do not have the donor's look."""
    beta: float | None = None
    """The weight of the static KL: the paper's beta / alpha. Like the next three flags, it trains f
    by the paper's shuffle."""
    agreement: float | None = None
    """The weight of the penalty on frames that disagree about f."""
    rhythm: bool | None = None
    """Match motions across looks by their rhythm. It needs some hundreds of recordings."""
    paper_loss: bool = False
    """Train the preset's networks with the paper's loss alone; --preset paper is its model."""
    centre: bool = True
    """Learn where the subject stands and how large it is, as a warp, if the preset does."""

    def recipe(self, grouped: bool = False) -> Recipe:
        """The preset, with every flag that was given."""
        given: dict[str, Any] = {
            field.name: value
            for field in fields(RecipeFlags)
            if (value := getattr(self, field.name)) != field.default and field.name != "preset"
        }
        recipe = replace(PRESETS[self.preset], **given)
        if grouped and self.blur is None:
            recipe = replace(recipe, blur=_GROUPED_BLUR)
        if self.latents is not None:
            recipe = replace(recipe, sound_autoencoder=True)
        if any(name in given for name in _OF_SHUFFLE):
            recipe = replace(recipe, look="shuffle")
        if recipe.look == "shuffle" and (idle := [n for n in _OF_CONTRAST if n in given]):
            raise InputError(
                f"expected {flag(idle[0])} only with --preset recordings, and without "
                f"{', '.join(map(flag, _OF_SHUFFLE))}, which train f in another way; leave one out"
            )
        if self.model == "flow" and (idle := [n for n in _OF_BASELINES if n in given]):
            raise InputError(
                f"expected {flag(idle[0])} only with a baseline's --model; leave it out"
            )
        return recipe


@dataclass(frozen=True, kw_only=True)
class Train(RecipeFlags, TrainOptions):
    """Train a model, score it on held-out clips and write report.html.

    Example: flowkit-video train --data my_videos --size 64 --frames 8 --out runs/mine
    """

    built_in = BUILT_IN
    paths = (*TrainOptions.paths, "groups")
    changeable = (*TrainOptions.changeable, "dynamic")

    data: str = "s-dsprites"
    """s-dsprites, c-dsprites, or a path: videos, frames, arrays, sounds or tables."""
    labels: str | None = None
    """A table of file names and classes, or folders. They train the judge, never the model."""
    dynamic: tuple[str, ...] = ()
    """The columns of --labels that describe the motion. The others are static."""
    size: int | None = None
    """The side of a frame: by default 64, or 32 for a built-in set. Frames are never enlarged."""
    frames: int | None = None
    """The length of a clip. By default videos of over 32 frames are cut into clips of 8, and
    other sequences of over 256 frames into clips of 64."""
    fps: float | None = None
    """The frame rate to read video at; by default each file's own."""
    crop: Crop = "center"
    """How a picture is made square: keep its middle, add black bars, or distort it. With none it
    keeps its shape, and --size is its longer side."""
    layout: str | None = None
    """The axes of an array, such as NTHWC or TNHW; by default they are inferred."""
    groups: str | None = None
    """Which recordings show the same person or thing: folders, for their top folder, or a table of
    file names and groups. f then comes from another recording of the group."""
    autoencoder: Path | None = None
    """A finished run whose autoencoder is reused, with its frame size."""
    steps: int | None = None
    """The flow's steps: by default from 900 up to the preset's limit, growing with the clips. The
    look takes as many, up to 1000, and the motion prior up to 1800."""
    batch_size: int = 48
    """The clips in a step of either flow, over all processes."""
    autoencoder_steps: int | None = None
    """The frame autoencoder's steps: by default 5 for each training frame, from 1500 up to the
    preset's limit."""
    autoencoder_batch_size: int = 32
    """The frames in one of them."""
    learning_rate: float = 1e-2
    """Adam's top rate for the flows. The autoencoder's is a quarter of it, or half in --preset
    characters."""

    def check(self) -> None:
        require_positive(self, "steps", "autoencoder_steps", "learning_rate", "fps", *_LIMITS)
        require_at_most(self, _LIMITS | {"memory": MAX_WIDTH})
        require_positive(self, "memory", "lstms", "noise", *_OF_SHUFFLE[:2], or_zero=True)
        require_positive(self, *_OF_CONTRAST, *_OF_BASELINES, or_zero=True)
