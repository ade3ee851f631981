"""What a user may choose of the model."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from flowkit_examples.data.kinds import Kind


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The sizes and weights that a user may choose."""

    model: Literal["flow", "dsvae", "c-dsvae", "spyl"] = "flow"
    """The paper's flow, or a baseline. The baselines use only --latents, --static and --hidden."""
    latents: int | None = None
    """The width of a frame's latent, and so of its dynamic code: by default 32 for pictures of over
    32 pixels that the autoencoder does not centre, and otherwise 16. Vectors keep their own."""
    static: int = 16
    """The width of the static code."""
    layers: int = 4
    """The number of couplings."""
    lstms: int | None = None
    """How many of the last couplings have an LSTM: by default all if the autoencoder centres its
    subject, none for sound, and otherwise one."""
    blind_lstms: bool | None = None
    """Keep the static code out of the LSTMs: by default, if the autoencoder centres its subject."""
    hidden: int = 256
    """The width of each coupling's MLP."""
    memory: int = 8
    """The width of each LSTM."""
    beta: float = 0.05
    """The weight of the static KL against the likelihood: the paper's beta / alpha."""
    agreement: float = 2.0
    """The weight of the penalty that keeps motion out of the static code."""
    noise: float = 0.1
    """The noise on the latents that the flow is fitted to."""
    rhythm: bool | None = None
    """Match motions across looks by their rhythm: by default, with 200 recordings or more and no
    centring. Among few, a rhythm gives away its recording, and the look is lost."""
    paper_loss: bool = False
    """Train with the paper's loss unchanged: no agreement penalty, and no rhythm."""
    centre: bool = True
    """Let the frame autoencoder follow a subject that moves over a plain background."""

    def settled(self, kind: Kind, size: int, centred: bool, recordings: int) -> "Recipe":
        """Fill in what depends on the data, so that a stored run does not depend on these rules."""
        # A centred subject's motion is mostly its place, which means the same for every look.
        defaults: dict[str, Any] = {
            "latents": 32 if kind == "video" and size > 32 and not centred else 16,
            "lstms": self.layers if centred else int(kind != "audio"),
            "blind_lstms": centred,
            "rhythm": recordings >= 200 and not centred,
        }
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})
