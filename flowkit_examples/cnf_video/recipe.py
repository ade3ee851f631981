"""What a run settles of its model and its training, the presets, and the flags of ``train``."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

import pydantic

from flowkit_examples.cnf_video.codecs import (
    CodecSettings,
    autoencoder,
    base,
    sounds,
    spectrum,
    vectors,
)
from flowkit_examples.cnf_video.data import BUILT_IN
from flowkit_examples.cnf_video.models import baselines, contrastive, paper, shuffled
from flowkit_examples.data.flags import Crop
from flowkit_examples.data.read.kinds import Kind
from flowkit_examples.errors import InputError
from flowkit_examples.training import options
from flowkit_examples.training.options import Count, Rate, Weight, Whole, at_most, flag, given

MAX_WIDTH = 2048

Preset = Literal["recordings", "sprites", "characters", "paper"]
Width = Annotated[Count, at_most(MAX_WIDTH)]
Size = Annotated[Count, at_most(4096)]
ModelSettings = Annotated[
    paper.Settings | shuffled.Settings | contrastive.Settings | baselines.Settings,
    pydantic.Field(discriminator="name"),
]

# Another clip's f cannot carry this one's action, so there is little to hide.
_GROUPED_BLUR = 1.0


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A run stores all of it. A setting that has a flag is described there."""

    codec: CodecSettings
    model: ModelSettings
    most_steps: int
    segment: int = 1
    """How many consecutive clips of a recording are joined, to share one f and give windows."""
    retoucher_steps: int = 0
    """With any, swaps carry the look's own pixels, and a retoucher is trained to finish them."""
    validation: float = 0.1
    """The share of the training data that is set aside, to choose each stage's best weights."""


def _autoencoded(
    codec: autoencoder.Settings, model: ModelSettings, most_steps: int
) -> dict[Kind, Recipe]:
    """A recipe for each kind of frame, in which sound has an autoencoder as video has."""
    video = Recipe(codec=codec, model=model, most_steps=most_steps)
    sound = spectrum.Settings(latents=codec.latents, most_steps=codec.most_steps, rate=codec.rate)
    plain = replace(video, codec=base.Settings())
    return {"video": video, "audio": replace(video, codec=sound), "vectors": plain}


# In a recording the action is as constant as the person, so f must not be trained to explain the
# frames, or it takes both.
_RECORDED = Recipe(codec=base.Settings(), model=contrastive.Settings(), most_steps=1500, segment=16)

PRESETS: dict[Preset, dict[Kind, Recipe]] = {
    "recordings": {
        "video": replace(_RECORDED, codec=autoencoder.Settings(augment=True), retoucher_steps=1200),
        "audio": replace(_RECORDED, codec=sounds.Settings()),
        "vectors": replace(_RECORDED, codec=vectors.Settings()),
    },
    # In drawn clips every frame shows the whole look, and a shape's motion is mostly its place.
    "sprites": _autoencoded(
        autoencoder.Settings(latents=16, most_steps=1500),
        shuffled.Settings(lstms=4, blind_lstms=True, whiten=True),
        most_steps=2400,
    ),
    # Drawn figures stay in place, and one action seen from two sides shares only its rhythm.
    "characters": _autoencoded(
        autoencoder.Settings(
            latents=48, centre=False, true_colours=True, rate=0.5, most_steps=6500
        ),
        shuffled.Settings(layers=6, rhythm=True),
        most_steps=3600,
    ),
    "paper": _autoencoded(autoencoder.Settings(centre=False), paper.Settings(), most_steps=2400),
}


@dataclass(frozen=True, kw_only=True)
class SettingFlags:
    """Each overrides the setting of its name, in the preset's codec or model."""

    latents: Width | None = None
    """The width of an autoencoder's latent, and so of a frame's dynamic code."""
    centre: bool = True
    """Learn where a video's subject stands and how large it is, as a warp. Left out, the preset
    decides."""
    autoencoder_steps: Count | None = None
    """The frame autoencoder's steps: by default 5 for each training frame, from 1500 up to the
    preset's limit."""
    autoencoder_batch_size: Size | None = None
    """The frames in one of them; by default 32."""
    static: Width | None = None
    """The width of the static code."""
    hidden: Width | None = None
    """The width of each coupling's MLP, or of a baseline's."""
    layers: Annotated[Count, at_most(64)] | None = None
    """The number of a flow's couplings."""
    lstms: Whole | None = None
    """How many of the last couplings have an LSTM."""
    blind_lstms: bool | None = None
    """Keep the static code out of the LSTMs."""
    memory: Annotated[Whole, at_most(MAX_WIDTH)] | None = None
    """The width of each LSTM."""
    noise: Weight | None = None
    """The noise on the latents that the flow is fitted to. The paper's model has none."""
    blur: Weight | None = None
    """For recordings: the noise on f in training, in units of how much the frames of one clip
    disagree about it. More keeps the motion better, and less the look."""
    evenness: Weight | None = None
    """For recordings: the weight of the penalty on a swap that changes frames unequally."""
    cycle: Weight | None = None
    """For recordings: the weight of the penalty on a swap that misses the look."""
    beta: Weight | None = None
    """For sprites, characters and paper: the weight of the static KL, the paper's beta / alpha."""
    agreement: Weight | None = None
    """For sprites and characters: the weight of the penalty on frames that disagree about f."""
    rhythm: bool | None = None
    """For sprites and characters: match motions across looks by their rhythm. It needs some
    hundreds of recordings."""
    static_kl: Weight | None = None
    """Multiplies the published weight of a baseline's static KL."""
    dynamic_kl: Weight | None = None
    """Multiplies that of its dynamic KL. More moves the look from λ to f, and then the motion."""


@dataclass(frozen=True, kw_only=True)
class Train(SettingFlags, options.TrainOptions):
    """Train a model, score it on held-out clips and write report.html.

    Example: flowkit-video train --data my_videos --size 64 --frames 8 --out runs/mine
    """

    built_in = BUILT_IN
    paths = (*options.TrainOptions.paths, "groups", "autoencoder")
    changeable = (*options.TrainOptions.changeable, "dynamic")

    data: str = "s-dsprites"
    """s-dsprites, c-dsprites, or a path: videos, frames, arrays, sounds or tables."""
    labels: str | None = None
    """A table of file names and classes, or folders. They train the judge, never the model."""
    dynamic: tuple[str, ...] = ()
    """The columns of --labels that describe the motion. The others are static."""
    preset: Preset = "recordings"
    """The model and its settings: for real recordings, drawn shapes that move about, drawn figures
    that act, or the paper's. A flag that its model has not is an error."""
    model: Literal["flow", "dsvae", "c-dsvae", "spyl"] = "flow"
    """The preset's flow, or a baseline in its place."""
    size: Annotated[Count, at_most(512)] | None = None
    """The side of a frame: by default 64, or 32 for a built-in set. Frames are never enlarged."""
    frames: Size | None = None
    """The length of a clip. By default videos of over 32 frames are cut into clips of 8, and
    other sequences of over 256 frames into clips of 64."""
    fps: Rate | None = None
    """The frame rate to read video at; by default each file's own."""
    crop: Crop = "center"
    """How a picture is made square: keep its middle, add black bars, or distort it. With none it
    keeps its shape, and --size is its longer side."""
    layout: str | None = None
    """The axes of an array, such as NTHWC or TNHW; by default they are inferred."""
    groups: str | None = None
    """Which recordings show the same person or thing: folders, for their top folder, or a table of
    file names and groups. f then comes from another recording of the group, and the test holds
    out whole groups."""
    autoencoder: str | None = None
    """A finished run whose autoencoder is reused, with its frame size. No clip that it saw is
    tested."""
    steps: Count | None = None
    """The flow's steps: by default from 900 up to the preset's limit, growing with the clips. The
    look takes as many, up to 1000, and the motion prior up to 1800."""
    batch_size: Size = 48
    """The clips in a step of either flow, over all processes."""
    learning_rate: Rate = 1e-2
    """Adam's top rate for the flows. The autoencoder's is a quarter of it, or half in --preset
    characters."""

    def recipe(self, kind: Kind) -> Recipe:
        """The preset's for this kind of frame, with every flag that was given."""
        recipe, flags = PRESETS[self.preset][kind], given(self)
        model, whose = recipe.model, f"--preset {self.preset}"
        if self.model != "flow":
            model = baselines.Settings(name=self.model, static=model.static, hidden=model.hidden)
            whose = f"--model {self.model}"
        if self.groups and not isinstance(model, contrastive.Settings):
            raise InputError(
                "expected --groups with the flow of --preset recordings, whose f can come from "
                f"another clip, got {whose}; leave one of them out"
            )
        if self.groups and isinstance(model, contrastive.Settings):
            model = replace(model, blur=_GROUPED_BLUR)
        codec, model = options.overridden(recipe.codec, self), options.overridden(model, self)
        options.refuse_unused(self, SettingFlags, codec, model, whose=f"{whose} on {kind}")
        needs = dict.fromkeys(("size", "fps", "crop") if kind != "video" else (), "video")
        if isinstance(model, paper.FlowSettings) and not model.lstms:
            needs |= dict.fromkeys(("memory", "blind_lstms"), "--lstms above 0")
        elif isinstance(model, paper.FlowSettings) and not (
            model.memory and model.lstms <= model.layers
        ):
            needs["lstms"] = "as many --layers, and --memory above 0"
        if idle := [name for name in needs if name in flags]:
            raise InputError(f"expected {flag(idle[0])} only with {needs[idle[0]]}; leave it out")
        return replace(recipe, codec=codec, model=model)

    def recipe_on(self, codec: CodecSettings, kind: Kind, size: int) -> Recipe:
        """The same around the codec of ``--autoencoder``, which no flag can change."""
        settled = vars(codec) | {"size": size}
        for name, value in given(self).items():
            if value != settled.get(name, value):
                raise InputError(
                    f"expected no {flag(name)} beside --autoencoder, whose run settles it, got "
                    f"{value}; leave one of them out"
                )
        return replace(self.recipe(kind), codec=codec)
