"""The flow from a clip's latents to its dynamic codes, given f."""

from typing import Any

import torch
from torch import Tensor

from flowkit.flows import (
    ActNorm,
    Chain,
    ConditionalAffine,
    InvertibleLinear,
    RecurrentCoupling,
    SequenceFlow,
    SequenceTransform,
)
from flowkit_examples.cnf_video.recipe import Recipe


def conditional_flow(features: int, recipe: Recipe, placed: int) -> SequenceFlow:
    """The first ``placed`` latents are only shifted and scaled: a place means the same for all.

    There is no autoregressive layer, and LSTMs are narrow or absent: they can read who is moving
    from the frames before, and f is then not needed.
    """
    first: list[SequenceTransform] = [ActNorm(features)]
    if recipe.shift:
        first.append(ConditionalAffine(features, recipe.static, recipe.hidden))
    mixing: list[SequenceTransform] = []
    for index in range(recipe.layers):
        coupling = RecurrentCoupling(
            features - placed,
            recipe.static,
            recipe.hidden,
            flip=index % 2 == 1,
            memory_features=recipe.memory if index >= recipe.layers - recipe.lstms else 0,
            remember_context=not recipe.blind_lstms,
        )
        mixing += [InvertibleLinear(features - placed), coupling]
    return SequenceFlow(
        Chain(first + ([Beyond(placed, Chain(mixing))] if placed else mixing)), features
    )


class Beyond(SequenceTransform):
    """Passes some first features unchanged, and gives the others to a transform."""

    def __init__(self, kept: int, transform: SequenceTransform) -> None:
        super().__init__()
        self.kept, self.transform = kept, transform

    def forward_frames(self, x: Tensor, context: Tensor | None = None, **options: Any) -> Any:
        y, *rest = self.transform.forward_frames(x[..., self.kept :], context, **options)
        return torch.cat([x[..., : self.kept], y], -1), *rest

    def inverse_frames(self, y: Tensor, context: Tensor | None = None, **options: Any) -> Any:
        x, *rest = self.transform.inverse_frames(y[..., self.kept :], context, **options)
        return torch.cat([y[..., : self.kept], x], -1), *rest
