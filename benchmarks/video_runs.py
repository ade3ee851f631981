"""Training and scoring one model on a prepared set, with the ablations of the paper's model."""

import dataclasses
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from benchmarks.pages import RESULTS
from benchmarks.video_sets import RUNS, Prepared, prepared
from flowkit.flows import FlowPrior
from flowkit_examples import files
from flowkit_examples.cnf_video.codecs import with_noise
from flowkit_examples.cnf_video.codes import StaticDynamicFlow
from flowkit_examples.cnf_video.dataset import spread
from flowkit_examples.cnf_video.model import APPLICATION
from flowkit_examples.cnf_video.recipe import Recipe
from flowkit_examples.cnf_video.scores import swap_scores
from flowkit_examples.cnf_video.stages import train_codes, train_motion_prior, with_restyled
from flowkit_examples.cnf_video.train import Train
from flowkit_examples.training.options import part_of
from flowkit_examples.training.run import training_run

Scores = dict[str, Any]

FEWER_CLIPS = 500


def _without_shuffle(codes: StaticDynamicFlow) -> None:
    """Give every frame one sample of the aggregate."""

    def aggregate_only(module: nn.Module, inputs: object, posterior: Any) -> None:
        q = posterior.aggregate
        posterior.rsample_shuffled = lambda generator: with_noise(q.mean, q.stddev, generator)

    codes.static_encoder.register_forward_hook(aggregate_only)


def _gaussian_prior(codes: StaticDynamicFlow) -> None:
    codes.prior = FlowPrior(codes.recipe.static, layers=0).requires_grad_(False)


def _hide_static(module: nn.Module, width: int) -> None:
    """Zero f, which is the end of the module's first input."""

    def hidden(_: nn.Module, inputs: tuple) -> tuple[Tensor, ...]:
        return nn.functional.pad(inputs[0][..., :-width], (0, width)), *inputs[1:]

    module.register_forward_pre_hook(hidden)


def _blind_couplings(codes: StaticDynamicFlow) -> None:
    """The first layer, a shift and scale by f, stays: with no use of f at all, nothing swaps."""
    for layer in codes.flow.transform.transforms[3::2]:
        _hide_static(layer.memory, codes.recipe.static)
        _hide_static(layer.head, codes.recipe.static)


SURGERY = {
    "no-shuffle": _without_shuffle,
    "gaussian-prior": _gaussian_prior,
    "blind-couplings": _blind_couplings,
}


@dataclass(frozen=True)
class Job:
    data: str
    name: str
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    sampled: bool = False
    """Whether the paper's scores are wanted too, which draw codes from the priors."""

    def stored(self) -> Scores | None:
        return json.loads(self._path().read_text()) if self._path().exists() else None

    def measure(self) -> None:
        """Train and score, unless the figures are stored. A broken run goes on."""
        if self.stored() is None:
            print(self.data, self.name, flush=True)
            scores = self.scores(prepared(self.data))
            short = json.loads(json.dumps(scores), parse_float=lambda x: round(float(x), 4))
            files.write_bytes(self._path(), json.dumps(short).encode() + b"\n")

    def scores(self, ready: Prepared) -> Scores:
        out = RUNS / f"{self.data}-{self.name}"
        options = Train(out=out, resume=out.exists(), **self.flags)
        recipe, start = part_of(Recipe, options), time.process_time()
        with training_run(options, APPLICATION) as run:
            run.write_config(model=dataclasses.asdict(recipe), data=ready.data.facts())
            model, latents = ready.model(recipe), ready.latents
            if self.name in SURGERY:
                SURGERY[self.name](model.codes)
            if recipe.model == "c-dsvae":
                latents = with_restyled(latents, model.codec, ready.data, ready.train, run)
            train_codes(model, latents, run)
            seconds = time.process_time() - start
            if recipe.model == "flow" and self.sampled:
                train_motion_prior(model, latents, run)
        clips = ready.test if self.sampled else ready.test[spread(len(ready.test), FEWER_CLIPS)]
        scores = swap_scores(
            model.eval(), ready.data, clips, ready.judge, ready.data.dynamic, sampled=self.sampled
        )
        return scores | {"cpu_seconds": round(seconds)}

    def _path(self) -> Path:
        return RESULTS / "video" / f"{self.data}-{self.name}.json"
