"""The flags that choose a preset and override parts of it."""

from dataclasses import dataclass, fields, replace
from typing import Any

from flowkit_examples.cnf_video.recipe import PRESETS, Model, Preset, Recipe
from flowkit_examples.errors import InputError
from flowkit_examples.training.options import flag

# Another clip's f cannot carry this one's action, so there is little to hide.
_GROUPED_BLUR = 1.0
_OF_SHUFFLE = ("beta", "agreement", "rhythm", "paper_loss")
_OF_BASELINES = ("static_kl", "dynamic_kl")
_OF_CONTRAST = ("blur", "evenness", "cycle")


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
