"""Training and scoring one model on a prepared set."""

import copy
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import pages
from benchmarks.video_scores import prior_scores, track_scores
from benchmarks.video_sets import DEVICE, RUNS, judge_of, prepared
from flowkit_examples import files
from flowkit_examples.cnf_video.codecs import base
from flowkit_examples.cnf_video.data import spread
from flowkit_examples.cnf_video.model import APPLICATION, ModelConfig, VideoModel
from flowkit_examples.cnf_video.models.motion_prior import WhitePrior
from flowkit_examples.cnf_video.recipe import Train
from flowkit_examples.cnf_video.scoring.evaluation import swap_scores
from flowkit_examples.cnf_video.segments import Latents
from flowkit_examples.cnf_video.training import encoded, fit_codes
from flowkit_examples.data.sets.moving_sprites import MovingSprites
from flowkit_examples.training.run import training_run

Scores = dict[str, Any]

MOST_CLIPS = 500
# A small set of clips is paired in several ways, so that about this many swaps are judged.
SWAPS = 600

_LATENTS: dict[tuple, Latents] = {}


@dataclass(frozen=True)
class Job:
    data: str
    name: str
    flags: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Those of ``flowkit-video train``. For ``groups``, the first factor is taken: who it is."""
    tuning: bool = False
    """Score the validation clips in place of the test clips."""
    whole: bool = False
    """Also fit the motion prior, and score codes from the priors."""

    def is_stored(self) -> bool:
        return pages.is_stored(self._result())

    def stored(self) -> Scores:
        return pages.stored(self._result())

    def measure(self) -> Scores:
        """Train and score, unless the figures are stored. A broken run goes on."""
        if not self.is_stored():
            print(self.data, self.name, flush=True)
            scores = json.loads(json.dumps(self.scores()), parse_float=lambda x: round(float(x), 4))
            pages.store(self._result(), self.flags | {"device": DEVICE}, scores)
        return self.stored()

    def trained(self) -> VideoModel:
        data = copy.copy(prepared(self.data))
        out = RUNS / self.data / self.name.removesuffix("-validation")
        if "groups" in self.flags:
            data.groups = next(iter(data.factors.values()))
        options = Train(out=out, resume=out.exists(), device=DEVICE, **self.flags)
        recipe = dataclasses.replace(options.recipe(data.kind), retoucher_steps=0)
        if recipe.codec.name in ("sounds", "vectors"):  # These tables are of the flow's own swaps.
            recipe = dataclasses.replace(recipe, codec=base.Settings())
        config = ModelConfig(data.kind, data.clips.shape, int(data.lengths.max()), recipe)
        folder, codec = _codec(self.data, config)
        with training_run(options, APPLICATION) as run:
            run.write_config(model=dataclasses.asdict(config), data=data.facts())
            model = VideoModel(config)
            model.codec.load_state_dict(codec)
            key = (folder, options.groups, config.recipe.segment, options.model == "c-dsvae")
            if key not in _LATENTS:
                _LATENTS[key] = encoded(model, data, run)
            if model.motion_prior and not self.whole:
                model.motion_prior = WhitePrior()
            fit_codes(model, _LATENTS[key], run)
        return model.cpu().eval()

    def scores(self) -> Scores:
        model, data = self.trained(), prepared(self.data)
        clips = data.split.validation if self.tuning else data.split.test
        clips = clips[spread(len(clips), MOST_CLIPS)]
        judge, pairings = judge_of(self.data), []
        for seed in range(round(SWAPS / (1 + self.tuning) / len(clips)) or 1):
            pairings.append(scores := swap_scores(model, data, clips, judge, seed))
            if isinstance(data.clips, MovingSprites):
                scores["tracks"] = track_scores(model, data, clips, seed)
            if self.whole:
                for name, row in prior_scores(model, data, clips, judge, seed).items():
                    scores["factors"][name] |= row
        return mean_scores(pairings)

    def _result(self) -> str:
        return f"video/{self.data}-{self.name}"


def _codec(name: str, config: ModelConfig) -> tuple[Path, dict[str, Any]]:
    """The folder and weights of a codec that every job with the same recipe for it shares."""
    out = RUNS / name / f"codec-{files.checksum(repr(config.recipe.codec).encode()):08x}"
    with training_run(Train(out=out, resume=out.exists(), device=DEVICE), "codec") as run:
        run.write_config(model={}, data=prepared(name).facts())
        model = VideoModel(config)
        model.codec.fit(prepared(name), run)
    return out, model.codec.state_dict()


def mean_scores(values: list[Any]) -> Any:
    """Average scores of one layout, number by number."""
    if isinstance(values[0], dict):
        return {key: mean_scores([value[key] for value in values]) for key in values[0]}
    return sum(values) / len(values) if isinstance(values[0], float) else values[0]
