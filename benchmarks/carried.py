"""Swaps of video between new people: ``python -m benchmarks.carried [faces signs depth speed]``.

Faces and signs are judged by MediaPipe, from written mp4 files. The runs are trained with the
defaults, and kept in runs/video-benchmarks.
"""

import copy
import itertools
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import pages
from benchmarks.landmarks import landmarks
from benchmarks.video_sets import RUNS, folder_of, judge_of, prepared
from flowkit_examples import cnf_video
from flowkit_examples.cnf_video.carry.carrier import Carrier, carried
from flowkit_examples.cnf_video.carry.footage import Footage
from flowkit_examples.cnf_video.carry.pixels import resized
from flowkit_examples.cnf_video.carry.retoucher import Retoucher
from flowkit_examples.cnf_video.data import open_for_training
from flowkit_examples.cnf_video.recipe import PRESETS, Train
from flowkit_examples.cnf_video.scoring.naive import naive_swaps
from flowkit_examples.data.split import Split
from flowkit_examples.training.animation import write_animation
from flowkit_examples.training.pictures import save_animation, to_bytes
from flowkit_examples.training.run import training_run

PAGE = "swaps.md"
# By the number in a file's name: who is new, and who chose the settings and the best weights.
FACES = {"test": ("06", "07", "09"), "validation": ("04",)}
SIGNERS = {"test": ("05", "06", "07", "10"), "validation": ("04", "09")}
NEW_IN_DEPTH = (6, 7)
ROWS = {
    "untrained": "**flowkit**, no training",
    "trained": "**flowkit**, trained",
    "decoded": "the same run, `decode(look=)`",
    "redrawn": "the same run, redrawn from f and λ",
    "first frames": "exchanging the first frames",
    "means": "exchanging the means",
    "medians": "exchanging the medians",
}


def person(path):
    return path.name.removeprefix("person").removeprefix("s")[:2]


def trained(name, sides):
    """A default run that knows who is who, and has not seen the test people."""
    files, out = sorted(folder_of(name).iterdir()), RUNS / name
    if not (out / "report.html").exists():
        side = {number: side for side, numbers in sides.items() for number in numbers}
        split = [side.get(person(path), "train") for path in files]
        groups = list(map(person, files))
        start, resume = time.process_time(), out.exists()
        cnf_video.train(files, out, split=split, groups=groups, resume=resume)
        if not resume:
            minutes = (time.process_time() - start) / 60
            pages.store(f"carried/training-{name}", {"threads": torch.get_num_threads()}, minutes)
    return files, cnf_video.load(out)


def clip(path, step=1):
    return torch.cat([frame for _, frame in Footage(path)])[::step]


@torch.no_grad()
def swaps(model, look, whole, motion, framed=lambda x: x):
    """Each row's swap, written and read again. The look is a frame of the clip ``whole``."""
    pairing = Footage(motion).paired_with([framed(look)])
    made = {
        "untrained": Carrier(pairing)(motion),
        "first frames": framed((motion - motion[0] + look).clamp(0, 1)),
    }
    if model:
        small = [resized(x, (model.size,) * 2)[None] for x in (look, motion)]
        codes = model.encode(small[0])[0], model.encode(small[1])[1]
        made["trained"] = Carrier(pairing, model.retoucher)(motion)
        made["decoded"] = framed(model.decode(*codes, look=whole[None])[0])
        made["redrawn"] = framed(resized(model.decode(*codes)[0], look.shape[2:]))
    with tempfile.TemporaryDirectory() as folder:
        for name, frames in made.items():
            save_animation(path := Path(folder, "swap.mp4"), frames, 25)
            yield name, clip(path)


def detail(frames):
    """The mean size of the Laplacian. Blur lowers it, and ghosts raise it."""
    kernel = torch.tensor([[[[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]]])
    return F.conv2d(frames.mean(1, keepdim=True), kernel).abs().mean().item()


def judged(clips, kind):
    """The landmarks of each clip, given as bytes."""
    points = landmarks(np.concatenate(clips), kind)
    return np.split(points, np.cumsum([len(x) for x in clips])[:-1])


def photograph(frames):
    """Another framing: a quarter larger, off the middle, and wider than high."""
    larger = F.interpolate(frames, (240, 240), mode="bicubic").clamp(0, 1)
    return F.pad(larger, (60, 20, 16, 0), mode="replicate")[..., :240, :]


def lips(points):
    """The lips' height over the eyes' span. A frame with no face counts as the clip's mean."""
    height, span = (
        np.linalg.norm(points[:, i] - points[:, j], axis=1) for i, j in ((0, 17), (33, 263))
    )
    opening = height / span
    return np.nan_to_num(opening, nan=np.nanmean(opening) if np.isfinite(opening).any() else 0)


def faces():
    files, model = trained("grid_faces", FACES)
    clips = {path: clip(path, 3) for path in files}
    truth = dict(
        zip(files, map(lips, judged([*map(to_bytes, clips.values())], "face")), strict=True)
    )
    pairs = [(a, b) for a, b in itertools.permutations(files, 2) if person(a) != person(b)]
    made, rows = [], defaultdict(list)
    for count, (look, motion) in enumerate(pairs):
        picture = clips[look][7 * count % 25, None]  # Its mouth may be open or shut.
        new = {person(look), person(motion)} <= set(FACES["test"])
        given = picture, clips[look], clips[motion], photograph
        for name, frames in swaps(model if new else None, *given):
            made.append(
                (name, look, motion, detail(frames) / detail(photograph(picture)), to_bytes(frames))
            )
    for (name, look, motion, sharp, _), points in zip(
        made, judged([x[-1] for x in made], "face"), strict=True
    ):
        ours, theirs = lips(points), truth[motion]
        row = (
            np.corrcoef(ours, theirs)[0, 1] if ours.std() > 1e-9 else 0,
            ours.std() / theirs.std(),
            sharp,
        )
        rows["all", name].append(row)
        if {person(look), person(motion)} <= set(FACES["test"]):
            rows["new", name].append(row)
    figures = defaultdict(dict)
    for (people, name), values in rows.items():
        figures[people][name] = np.mean(values, 0).round(3).tolist()
    return {"pairs": {k: len(rows[k, "untrained"]) for k in figures}}, figures


def arms(points):
    """The elbows and wrists, from between the shoulders and in their widths."""
    shoulders = points[:, 11:13]
    width = np.linalg.norm(shoulders[:, 0] - shoulders[:, 1], axis=1)
    return (points[:, 13:17] - shoulders.mean(1, keepdims=True)) / width[:, None, None]


def signs(side="test"):
    files, model = trained("lsf_signs", SIGNERS)
    own = {who: [path for path in files if person(path) == who] for who in SIGNERS[side]}
    pairs = [*itertools.permutations(own, 2)] * 2
    clips, details = [], defaultdict(list)
    for count, (a, b) in enumerate(pairs):
        whole = clip(own[a][5 * count % len(own[a])], 5)
        look, motion = whole[:1], clip(own[b][7 * count % len(own[b])], 5)
        clips += [("motion", to_bytes(motion)), ("still", to_bytes(look))]
        for name, frames in swaps(model, look, whole, motion):
            clips.append((name, to_bytes(frames)))
            details[name].append(detail(frames) / detail(look))
    distances, poses = defaultdict(float), map(arms, judged([x for _, x in clips], "pose"))
    for (name, _), pose in zip(clips, poses, strict=True):
        if name == "motion":
            truth = pose
            continue
        distance = np.linalg.norm(pose - truth, axis=2)
        if name == "still":
            still = distance
        distances[name] += np.nansum(np.where(np.isnan(distance), still, distance))  # Nobody found.
    data = open_for_training(Train(data=str(folder_of("lsf_signs"))))
    new = [i for i, name in enumerate(data.clips.sources) if person(Path(name)) in own]
    errors = model.retoucher.errors(data, torch.tensor(new), 0)
    rows = {
        k: [distances[k] / distances["still"], np.mean(v), errors.get(k)]
        for k, v in details.items()
    }
    return {"swaps": len(pairs), "people": list(own)}, {"rows": rows, "warp": errors["warp"]}


def depth():
    data, judge = copy.copy(prepared("depth")), judge_of("depth")
    who, what = data.factors.values()
    new = torch.isin(who, torch.tensor(NEW_IN_DEPTH))
    test = data.split.test[new[data.split.test]]
    data.split = Split(*(side[~new[side]] for side in data.split))
    retoucher, out = Retoucher(data.clips.shape), RUNS / "depth" / "retoucher"
    with training_run(Train(out=out, resume=out.exists()), "retoucher") as run:
        run.write_config(model={}, data=data.facts())
        retoucher.fit(data, PRESETS["recordings"]["video"].retoucher_steps, run)
    generator, looks, motions = torch.Generator().manual_seed(0), [], test.repeat(2)
    for motion in motions:
        others = test[(who[test] != who[motion]) & (what[test] != what[motion])]
        looks.append(others[torch.randint(len(others), (), generator=generator)])
    batches = data.batch(torch.stack(looks)), data.batch(motions)
    made = dict(zip(("untrained", "trained"), carried(*batches, None, retoucher), strict=True))
    rows, wanted = {}, (who[torch.stack(looks)], what[motions])
    for name, x in (made | naive_swaps(*batches)).items():
        found = zip(judge(x, batches[1][1]), wanted, strict=True)
        rows[name] = [
            100 * (logits.argmax(1) == truth).double().mean().item() for logits, truth in found
        ]
    return {"swaps": len(motions), "new": NEW_IN_DEPTH}, rows


def speed():
    """Seconds for 30 s of 256-pixel video at 25 frames a second, once DINOv2 is loaded."""
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        motion, out = Path(folder, "motion.mp4"), Path(folder, "swap.mp4")
        for name, sides in ("grid_faces", FACES), ("lsf_signs", SIGNERS):
            files, model = trained(name, sides)
            look, frames = (resized(clip(path), (256, 256)) for path in (files[-1], files[0]))
            to_and_fro = itertools.cycle([*to_bytes(frames), *to_bytes(frames.flip(0))])
            write_animation(motion, ((i / 25, next(to_and_fro)) for i in range(1, 751)))
            cnf_video.swap(look[0], frames[:2])
            for row, used in ("untrained", None), ("trained", model):
                start = time.perf_counter()
                cnf_video.swap(look[0], motion, model=used, out=out, overwrite=True)
                rows.setdefault(row, []).append(time.perf_counter() - start)
    return {"threads": torch.get_num_threads()}, rows


def _table(header, rows, digits=2):
    cells = {k: ["" if x is None else f"{x:.{digits}f}" for x in row] for k, row in rows.items()}
    return pages.markdown(["", *header], [[ROWS[k], *cells[k]] for k in ROWS if k in cells])


def tables():
    on_faces = pages.stored("carried/faces")
    measures = ["the lips follow", "their amplitude", "detail"]
    return {
        (PAGE, "every face"): _table(
            measures,
            {k: v for k, v in on_faces["all"].items() if k in ("untrained", "first frames")},
        ),
        (PAGE, "new faces"): _table(measures, on_faces["new"]),
        (PAGE, "signs"): _table(["arms", "detail", "L1"], pages.stored("carried/signs")["rows"]),
        (PAGE, "depth"): _table(["who", "what"], pages.stored("carried/depth"), 1),
        (PAGE, "training"): pages.markdown(
            ["faces", "signs"],
            [[f"{pages.stored(f'carried/training-{x}'):.0f}" for x in ("grid_faces", "lsf_signs")]],
        ),
        (PAGE, "speed"): _table(["a face", "a signer"], pages.stored("carried/speed"), 0),
    }


if __name__ == "__main__":
    parts = {part.__name__: part for part in (faces, signs, depth, speed)}
    for name in sys.argv[1:] or parts:
        pages.store(f"carried/{name}", *parts[name]())
    if all(pages.is_stored(f"carried/{name}") for name in parts):
        pages.publish_all(tables())
