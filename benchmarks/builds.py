"""Swaps of UTD-MHAD's skeletons and inertial data, for docs/voices.md.

Run ``python -m benchmarks.builds [bones] [known] [inertial]`` with ``FLOWKIT_DATA`` set.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import pages
from benchmarks.video_runs import Job, mean_scores
from benchmarks.video_sets import judge_of, prepared
from flowkit_examples import cnf_video, files
from flowkit_examples.cnf_video.codecs.vectors import VectorCodec
from flowkit_examples.cnf_video.scoring.evaluation import swap_scores
from flowkit_examples.cnf_video.scoring.naive import SUMMARIES

RUNS = Path("runs", "builds")
NEW = [(5, 6), (7, 8)]  # The method was tuned on people 1 to 4.
STRIDE, SWAPS, STEPS = 4, 200, 500

_CHAINS = [
    (0, 1, 2, 3),
    (1, 4, 5, 6, 7),
    (1, 8, 9, 10, 11),
    (3, 12, 13, 14, 15),
    (3, 16, 17, 18, 19),
]
_BONES = np.array([chain[i : i + 2] for chain in _CHAINS for i in range(len(chain) - 1)])
_JOINED = np.array([(a, b) for a in range(19) for b in range(a) if {*_BONES[a]} & {*_BONES[b]}])


def recordings(signal: str) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    with np.load(Path(os.environ.get("FLOWKIT_DATA", ""), "utd_mhad", f"{signal}.npz")) as stored:
        parts = [part[::STRIDE] for part in np.split(stored[signal], stored["offsets"][1:-1])]
        return parts, {name: stored[name] for name in ("subject", "action", "trial")}


def trained(name: str, parts: list[np.ndarray], columns: dict[str, dict], **flags: Any) -> Any:
    """The default recipe, with a table of ``columns`` for each of some flags."""
    if ((run := RUNS / name) / "metrics.json").exists():
        return cnf_video.load(run)
    (folder := RUNS / f"{name}-data").mkdir(parents=True, exist_ok=True)
    names = [f"{index}.npy" for index in range(len(parts))]
    for file, part in zip(names, parts, strict=True):
        np.save(folder / file, part)
    for flag, table in columns.items():
        flags[flag] = str(path := RUNS / f"{name}-{flag}.csv")
        files.write_csv(path, [("file", *table), *zip(names, *table.values(), strict=True)])
    return cnf_video.train(folder, run, resume=run.exists(), steps=STEPS, **flags)


def lengths_and_angles(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean length of each of Kinect's bones, and the degrees between those that meet."""
    bones = x[:, _BONES[:, 1]] - x[:, _BONES[:, 0]]
    lengths = np.linalg.norm(bones, axis=2)
    unit = bones / lengths[..., None]
    cosines = (unit[:, _JOINED[:, 0]] * unit[:, _JOINED[:, 1]]).sum(2)
    return lengths.mean(0), np.degrees(np.arccos(cosines.clip(-1, 1)))


def bones() -> None:
    parts, labels = recordings("skeleton")
    random, who = np.random.default_rng(0), labels["subject"]
    rows: dict[str, list] = {}
    for new in NEW:
        split = {"split": np.where(np.isin(who, new), "test", "train")}
        model = trained(f"new-{new[0]}", parts, {"split": split})
        for index in range(SWAPS):
            look, motion = (
                parts[random.choice(np.flatnonzero(who == p))] for p in np.roll(new, index)
            )
            swaps = {
                "exchanging the first frames": motion - motion[0] + look[0],
                "exchanging the means": motion - motion.mean(0) + look.mean(0),
                "no training": cnf_video.swap(look, motion).numpy(),
                "trained": cnf_video.swap(look, motion, model=model).numpy(),
            }
            (theirs, _), (own, angles) = map(lengths_and_angles, (look, motion))
            for name, (got, bent) in ((n, lengths_and_angles(x)) for n, x in swaps.items()):
                nearer = np.linalg.norm(got - theirs) < np.linalg.norm(got - own)
                rows.setdefault(name, []).append((100 * nearer, np.abs(bent - angles).mean()))
    figures = {name: np.mean(r, 0).tolist() for name, r in rows.items()}
    print(figures, flush=True)
    pages.store("builds/bones", {"new": NEW, "swaps": SWAPS, "steps": STEPS}, figures)


def known() -> None:
    """The flow of docs/video-results.md on people whom it saw, before and after closing."""
    data, model = prepared("skeletons"), Job("skeletons", "seed-0").trained()
    closing, rows = VectorCodec(model.codec.features), {}
    closing.initialize(data.some_frames(data.split.train))
    for name, codec, step in (
        ("the flow alone", model.codec, ()),
        ("finished as points", closing, data.clips.step_shape),
        ("finished as a table's 60 columns", closing, ()),
    ):
        model.codec, model.config = codec, replace(model.config, step_shape=step)
        pairings = [
            swap_scores(model, data, data.split.test, judge_of("skeletons"), seed)
            for seed in range(3)
        ]
        factors = mean_scores(pairings)["factors"].values()
        rows[name] = [100 * f[f"follows_{f['side']}"] for f in factors]
    print(rows, flush=True)
    pages.store("builds/known", {"seed": 0}, rows)


def inertial() -> None:
    """What ``train --groups`` reports with the fourth trials held out, so the people are known."""
    parts, labels = recordings("inertial")
    split = {"split": np.where(labels.pop("trial") == 4, "test", "train")}
    columns = {"split": split, "labels": labels, "groups": {"who": labels["subject"]}}
    trained("inertial", parts, columns, dynamic=("action",))
    factors = json.loads((RUNS / "inertial" / "metrics.json").read_bytes())["factors"].values()
    figures = {f"exchanging the {n}": [100 * f["naive"][n] for f in factors] for n in SUMMARIES}
    figures["trained"] = [100 * f[f"follows_{f['side']}"] for f in factors]
    pages.store("builds/inertial", {"groups": True, "steps": STEPS}, figures)


def tables() -> pages.Tables:
    headers = {
        "bones": ["bones nearer the look's", "degrees from the motion"],
        "known": ["who", "what"],
        "inertial": ["who", "what"],
    }
    return {
        ("voices.md", name): pages.markdown(
            ["", *header],
            [
                [way, *(f"{x:.1f}" for x in row)]
                for way, row in pages.stored(f"builds/{name}").items()
            ],
        )
        for name, header in headers.items()
    }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bones, known, inertial)}
    for part in sys.argv[1:] or parts:
        parts[part]()
    pages.publish_all(tables())
