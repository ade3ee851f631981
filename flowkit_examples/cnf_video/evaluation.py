"""Scores of a model on held-out clips. Both sides are read from the same swapped clips."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from flowkit.flows import frame_mask
from flowkit.metrics import judge_scores, probe_accuracy
from flowkit_examples.cnf_video.changes import changed
from flowkit_examples.cnf_video.data import Batch, Dataset, padded, spread
from flowkit_examples.cnf_video.judge import Judge
from flowkit_examples.cnf_video.model import VideoModel
from flowkit_examples.cnf_video.tracks import track_scores
from flowkit_examples.cnf_video.trivial import SUMMARIES, trivial_swaps
from flowkit_examples.data.sets.moving_sprites import MovingSprites, centres
from flowkit_examples.training.validation import PREFIX, best_row

MAX_CLIPS = 1000

_MIN_CLIPS_TO_PROBE = 20
# A judge must get this far from always naming the commonest class towards never being wrong.
_LEAST_SKILL = 0.25


def all_scores(
    model: VideoModel, data: Dataset, judge: Judge | None, seed: int = 0
) -> dict[str, Any]:
    test = data.split.test
    return swap_scores(model, data, test, judge, seed) | flow_scores(model, data, test)


@torch.no_grad()
def swap_scores(
    model: VideoModel,
    data: Dataset,
    clips: Tensor,
    judge: Judge | None,
    seed: int = 0,
    whole: bool = True,
) -> dict[str, Any]:
    """Give each clip's λ another clip's f, and measure what comes out.

    With ``whole``, each code is also replaced by one from its prior, and the judge also reads the
    trivial swaps, and real clips with another place, gain and speed.
    """
    generator = torch.Generator().manual_seed(seed % 2**64)
    clips = clips[spread(len(clips), MAX_CLIPS)]
    clips = clips[torch.randperm(len(clips), generator=generator)]
    seen = _observe(model, data, clips, judge, generator if whole else None)
    changes = _CHANGES if whole else _CHANGES[:2]
    rivals = SUMMARIES if whole else {}
    steps = max(int((data.lengths[clips] - 1).sum()), 1)
    values = int(data.lengths[clips].sum()) * torch.Size(data.clips.shape).numel()
    scores: dict[str, Any] = {
        "clips": len(clips),
        "reconstruction_rmse": (seen["squared_error"].sum() / values).sqrt().item(),
        "frame_change": {name: seen[f"change/{name}"].sum().item() / steps for name in changes},
    }
    if isinstance(data.clips, MovingSprites):
        tracks = {name: seen[f"centres/{name}"] for name in ("swapped", *changes, *rivals)}
        scores["tracks"] = track_scores(data.clips, clips, clips.roll(1), tracks, seen["static"])
    if judge is not None:
        sources = [data.clips.sources[clip] for clip in clips.tolist()]
        scores["factors"] = {
            name: _factor_scores(seen, name, labels[clips], sources, name in data.dynamic)
            for name, labels in data.factors.items()
        }
    return scores


_CHANGES = ("real", "reconstructed", "new_dynamic")


def _observe(
    model: VideoModel,
    data: Dataset,
    clips: Tensor,
    judge: Judge | None,
    generator: torch.Generator | None,
) -> dict[str, Tensor]:
    """Decode a few clips at a time, and keep only one row of figures for each."""
    groups = list(data.in_groups(clips))
    codes = [model.encode(x, lengths=lengths) for x, lengths in map(data.batch, groups)]
    statics = torch.cat([static for static, _ in codes])
    donors = statics.roll(1, 0).split([len(group) for group in groups])
    givers = clips.roll(1).split([len(group) for group in groups])
    rows = defaultdict(list)
    for group, (static, dynamic), donor, giver in zip(groups, codes, donors, givers, strict=True):
        real, lengths = data.batch(group)
        mask = frame_mask(real, lengths)
        pairs = {"reconstructed": (static, dynamic), "swapped": (donor, dynamic)}
        if generator is not None:
            pairs["new_static"] = model.sample_static(len(group), generator=generator), dynamic
            pairs["new_dynamic"] = static, model.sample_dynamic(*mask.shape, generator=generator)
        videos = {name: model.decode(*pair, lengths=lengths) for name, pair in pairs.items()}
        rows["squared_error"].append((videos["reconstructed"] - real).square().flatten(1).sum(1))
        rows["dynamic"].append(_summary(dynamic, mask))
        videos["real"] = real
        if generator is not None and data.factors:
            videos |= trivial_swaps(data.batch(giver), (real, lengths))
        batches: dict[str, Batch] = {name: (video, lengths) for name, video in videos.items()}
        if generator is not None and judge is not None:
            batches["changed"] = changed(data, (real, lengths), generator)
        for name, video in videos.items():
            if name in _CHANGES:
                change = video.diff(dim=1).abs().flatten(2).mean(2)
                rows[f"change/{name}"].append((change * mask[:, 1:]).sum(1))
            if isinstance(data.clips, MovingSprites):
                rows[f"centres/{name}"].append(centres(video))
        if judge is None:
            continue
        for name, batch in batches.items():
            for factor, logits in zip(data.factors, judge(*batch), strict=True):
                rows[f"{factor}/judged/{name}"].append(logits.softmax(1))
    return {"static": statics} | {name: torch.cat(parts) for name, parts in rows.items()}


def _summary(dynamic: Tensor, mask: Tensor) -> Tensor:
    """A clip's λ as one row for a probe: its first, mean and mean square over time."""
    moments = torch.cat([dynamic, dynamic.square()], -1).sum(1) / mask.sum(1, keepdim=True)
    return torch.cat([dynamic[:, 0], moments], 1)


def _factor_scores(
    seen: dict[str, Tensor], factor: str, labels: Tensor, sources: list[str], is_dynamic: bool
) -> dict[str, Any]:
    def accuracy(videos: str, truth: Tensor = labels) -> float:
        return (seen[f"{factor}/judged/{videos}"].argmax(1) == truth).double().mean().item()

    def probe(codes: str) -> float | None:
        lopsided = labels.bincount().max() > 0.8 * len(labels)
        if lopsided or len(set(sources)) < max(_MIN_CLIPS_TO_PROBE, 3 * len(labels.unique())):
            return None
        return probe_accuracy(seen[codes], labels, groups=sources)

    scores: dict[str, Any] = {
        "side": "dynamic" if is_dynamic else "static",
        "follows_static": accuracy("swapped", labels.roll(1)),
        "follows_dynamic": accuracy("swapped"),
        "real": accuracy("real"),
        "reconstructed": accuracy("reconstructed"),
        "chance": (labels.bincount() / len(labels)).square().sum().item(),
        "probe_static": probe("static"),
        "probe_dynamic": probe("dynamic"),
    }
    kept, replaced = ("new_static", "new_dynamic") if is_dynamic else ("new_dynamic", "new_static")
    if f"{factor}/judged/{kept}" in seen:
        variety = judge_scores(seen[f"{factor}/judged/{replaced}"])
        donors = labels if is_dynamic else labels.roll(1)
        scores |= {
            "changed": accuracy("changed"),
            "trivial": {name: accuracy(name, donors) for name in SUMMARIES},
            "kept": accuracy(kept),
            "inception_score": variety.inception_score,
            "intra_entropy": variety.intra_entropy,
            "inter_entropy": variety.inter_entropy,
        }
    commonest = labels.bincount().max().item() / len(labels)
    if scores["real"] > commonest + _LEAST_SKILL * (1 - commonest):
        return scores
    warning = (
        f"the judge finds it in {scores['real']:.0%} of real clips, and naming the commonest class "
        f"would in {commonest:.0%}; check --labels and --dynamic, add clips or raise --judge-steps"
    )
    unjudged = ("side", "real", "chance", "probe_static", "probe_dynamic")
    return {k: v if k in unjudged else None for k, v in scores.items()} | {"warning": warning}


@torch.no_grad()
def flow_scores(model: VideoModel, data: Dataset, clips: Tensor) -> dict[str, float]:
    """The ELBO of the latents, and how exactly the flow undoes itself on them."""
    clips = clips[spread(len(clips), 256)]
    latents = data.map_frames(model.codec.encode, clips)
    x, lengths = padded(latents, data.lengths[clips])
    bound = model.codes.bound(x, lengths, torch.Generator().manual_seed(0))
    back = model.codes.decode(*model.codes.encode(x, lengths), lengths)
    return {
        "elbo_per_frame": bound.sum().item() / len(latents),
        "round_trip": (back - x).abs().max().item(),
    }


def validation_scores(history: dict[str, list[dict[str, float]]]) -> dict[str, Any]:
    """For each stage that was validated, the step whose weights were kept, and its two losses."""
    kept = {
        stage: {"step": row["step"], "steps": rows[-1]["step"]}
        | {"training": row["loss"], "validation": row[PREFIX + "loss"]}
        for stage, rows in history.items()
        if (row := best_row(rows))
    }
    return {"kept": kept} if kept else {}
