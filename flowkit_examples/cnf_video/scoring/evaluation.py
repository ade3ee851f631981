"""Scores of a model on held-out clips. Both sides are read from the same swapped clips."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flowkit.flows import frame_mask, frame_mean
from flowkit.metrics import probe_accuracy
from flowkit_examples.cnf_video.augmentation import changed
from flowkit_examples.cnf_video.carry.carrier import carried
from flowkit_examples.cnf_video.data import Dataset, padded, spread
from flowkit_examples.cnf_video.model import VideoModel
from flowkit_examples.cnf_video.scoring.judge import Judge, judge_for
from flowkit_examples.cnf_video.scoring.naive import SUMMARIES, naive_swaps
from flowkit_examples.cnf_video.signals import finished
from flowkit_examples.data.split import Split, by_name
from flowkit_examples.training.log import PREFIX, best_row

MAX_CLIPS = 1000

_CHANGES = ("real", "reconstructed", "new_dynamic")
_MIN_CLIPS_TO_PROBE = 20
_LEAST_KNOWN = 0.75
# A judge must get this far from always naming the commonest class towards never being wrong.
_LEAST_SKILL = 0.25


def all_scores(
    model: VideoModel, data: Dataset, folder: Path, device: str, judge_steps: int, seed: int = 0
) -> dict[str, Any]:
    """Score the test side. With factors, a judge is trained, and kept in the run's ``folder``."""
    judged = _with_examples(data, seed)
    judge = judge_for(judged, judge_steps, folder, device) if data.factors else None
    scores: dict[str, Any] = {"held_out": data.split.held_out, "people": data.people}
    scores |= swap_scores(model, data, judged.split.test, judge, seed)
    scores["redraws"] = not (model.retoucher or data.kind == "audio")
    if model.retoucher:
        scores["carried"] = {"error": model.retoucher.errors(data, data.split.test, seed)}
        if judge:
            scores["carried"] |= carried_scores(model, data, judged.split.test, judge, seed)
    return scores | flow_scores(model, data, data.split.test)


def _with_examples(data: Dataset, seed: int) -> Dataset:
    """Give the judge half of the test recordings, if it could not learn their classes otherwise."""
    train, validation, test = data.split
    known = [torch.isin(f[test], f[train]).double().mean() for f in data.factors.values()]
    if min(known, default=1) > _LEAST_KNOWN:
        return data
    half = by_name([data.clips.sources[i] for i in test.tolist()], seed, test=0.5, validation=0)
    data = copy.copy(data)
    data.split = Split(torch.cat([train, test[half.train]]), validation, test[half.test])
    return data


def paired(clips: Tensor, generator: torch.Generator) -> Tensor:
    """Choose and order the clips to score. Each will take the f of the one before."""
    clips = clips[spread(len(clips), MAX_CLIPS)]
    return clips[torch.randperm(len(clips), generator=generator)]


@torch.no_grad()
def swap_scores(
    model: VideoModel, data: Dataset, clips: Tensor, judge: Judge | None, seed: int = 0
) -> dict[str, Any]:
    """Give each clip's λ another clip's f, and measure what comes out."""
    generator = torch.Generator().manual_seed(seed % 2**64)
    clips, rows = paired(clips, generator), defaultdict(list)
    for static, dynamic, videos, lengths in decoded(model, data, clips, generator):
        real, mask = videos["real"], frame_mask(dynamic, lengths)
        rows["static"].append(static)
        rows["dynamic"].append(_summary(dynamic, lengths))
        rows["squared_error"].append((videos["reconstructed"] - real).square().flatten(1).sum(1))
        for name in _CHANGES:
            change = videos[name].diff(dim=1).abs().flatten(2).mean(2)
            rows[f"change/{name}"].append((change * mask[:, 1:]).sum(1))
        rows["swapped"].append(model.encode(videos["swapped"], lengths=lengths)[0])
        for name in "real", "reconstructed", "swapped":
            rows[f"mean/{name}"].append(frame_mean(videos[name], lengths).flatten(1))
        if judge is None:
            continue
        batches = {name: (x, lengths) for name, x in videos.items() if name != "new_dynamic"}
        for name, batch in (
            batches | {"changed": changed(data, (real, lengths), generator)}
        ).items():
            for factor, logits in zip(data.factors, judge(*batch), strict=True):
                rows[f"{factor}/judged/{name}"].append(logits.argmax(1))
    seen = {name: torch.cat(parts) for name, parts in rows.items()}
    steps = max(int((data.lengths[clips] - 1).sum()), 1)
    values = int(data.lengths[clips].sum()) * torch.Size(data.clips.shape).numel()
    scores: dict[str, Any] = {
        "clips": len(clips),
        "reconstruction_rmse": (seen["squared_error"].sum() / values).sqrt().item(),
        "frame_change": {name: seen[f"change/{name}"].sum().item() / steps for name in _CHANGES},
    }
    scores |= _progress(seen, data, clips)
    if judge is not None:
        sources = [data.clips.sources[clip] for clip in clips.tolist()]
        scores["factors"] = {
            name: _factor_scores(seen, name, labels[clips], sources, name in data.dynamic)
            for name, labels in data.factors.items()
        }
    return scores


@torch.no_grad()
def carried_scores(
    model: VideoModel, data: Dataset, clips: Tensor, judge: Judge, seed: int = 0, most: int = 48
) -> dict[str, Any]:
    """Judge swaps in the look's own pixels, with and without training, beside the naive ones."""
    clips = paired(clips[spread(len(clips), most)], torch.Generator().manual_seed(seed % 2**64))
    looks, motions = data.batch(clips.roll(1)), data.batch(clips)
    swaps = dict(
        zip(("untrained", "trained"), carried(looks, motions, None, model.retoucher), strict=True)
    )
    factors: dict[str, dict[str, float]] = defaultdict(dict)
    for name, x in (swaps | naive_swaps(looks, motions)).items():
        for (factor, labels), logits in zip(
            data.factors.items(), judge(x, motions[1]), strict=True
        ):
            wanted = labels[clips].roll(0 if factor in data.dynamic else 1)
            factors[factor][name] = (logits.argmax(1) == wanted).double().mean().item()
    return {"swaps": len(clips), "factors": dict(factors)}


def _progress(seen: dict[str, Tensor], data: Dataset, clips: Tensor) -> dict[str, Any]:
    """Without labels: whether swaps get the f of their look, and how much they change at all."""
    sources = [data.clips.sources[clip] for clip in clips.tolist()]
    people = sources if data.groups is None else data.groups[clips].tolist()
    differ = torch.tensor([people[i] != people[i - 1] for i in range(len(people))])
    if not differ.any():
        return {}
    static, real = seen["static"], seen["mean/real"]
    to_look, to_motion = ((seen["swapped"] - f).norm(dim=1) for f in (static.roll(1, 0), static))
    change = (seen["mean/swapped"] - seen["mean/reconstructed"]).norm(dim=1)
    change = (change / (real.roll(1, 0) - real).norm(dim=1)).nan_to_num(0, 1)
    nearer = (to_look < to_motion)[differ].double().mean()
    return {"progress": {"nearer_look": nearer.item(), "change": change[differ].median().item()}}


def decoded(
    model: VideoModel, data: Dataset, clips: Tensor, generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor, dict[str, Tensor], Tensor | None]]:
    """Yield, a few clips at a time, their two codes, what is made of them, and their lengths."""
    groups = list(data.in_groups(clips))
    codes = [model.encode(x, lengths=lengths) for x, lengths in map(data.batch, groups)]
    sizes = [len(group) for group in groups]
    donors = torch.cat([static for static, _ in codes]).roll(1, 0).split(sizes)
    givers = clips.roll(1).split(sizes)
    for group, (static, dynamic), donor, giver in zip(groups, codes, donors, givers, strict=True):
        real, lengths = data.batch(group)
        pairs = {
            "reconstructed": (static, dynamic),
            "swapped": (donor, dynamic),
            "new_dynamic": (static, model.sample_dynamic(*real.shape[:2], generator=generator)),
        }
        videos = {name: model.decode(*pair, lengths=lengths) for name, pair in pairs.items()}
        if data.kind == "vectors":
            videos["swapped"] = finished(
                model, data.batch(giver), (real, lengths), videos["swapped"]
            )
        if data.factors:
            videos |= naive_swaps(data.batch(giver), (real, lengths))
        yield static, dynamic, videos | {"real": real}, lengths


def _summary(dynamic: Tensor, lengths: Tensor | None) -> Tensor:
    """A clip's λ as one row for a probe: its first, mean and mean square over time."""
    moments = frame_mean(torch.cat([dynamic, dynamic.square()], -1), lengths)
    return torch.cat([dynamic[:, 0], moments], 1)


def _factor_scores(
    seen: dict[str, Tensor], factor: str, labels: Tensor, sources: list[str], is_dynamic: bool
) -> dict[str, Any]:
    def accuracy(videos: str, truth: Tensor = labels) -> float:
        return (seen[f"{factor}/judged/{videos}"] == truth).double().mean().item()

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
        "changed": accuracy("changed"),
        "reconstructed": accuracy("reconstructed"),
        "naive": {name: accuracy(name, labels.roll(0 if is_dynamic else 1)) for name in SUMMARIES},
        "chance": (labels.bincount() / len(labels)).square().sum().item(),
        "probe_static": probe("static"),
        "probe_dynamic": probe("dynamic"),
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
