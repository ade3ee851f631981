"""The video paper's experiments, and ours on sound and skeletons, for docs/video-results.md.

    FLOWKIT_DATA=FOLDER OMP_NUM_THREADS=1 python -m benchmarks.video_table [SET ...]

It skips a run whose figures are in benchmarks/results/video, and resumes a broken one. Several
processes can work at once, each on sets of its own.
"""

import argparse
import json
import statistics
from collections.abc import Iterator

import torch
from matplotlib.figure import Figure

from benchmarks.pages import IMAGES, RESULTS, markdown, publish
from benchmarks.video_runs import Job, Scores
from benchmarks.video_sets import SETS, prepared
from flowkit_examples import files
from flowkit_examples.cnf_video.padding import real_frames
from flowkit_examples.cnf_video.recipe import Recipe
from flowkit_examples.training.pictures import save_figure

PAGE = "video-results.md"
SPRITES = SETS[:2]
SEEDS = (0, 1, 2)
BASELINES = {"dsvae": "DSVAE", "c-dsvae": "C-DSVAE", "spyl": "SPYL"}
BETAS = (Recipe.beta, 0.5, 2.0, 8.0)
# The ablations start from the paper's flow, whose LSTMs see f.
SIGHTED = {"blind_lstms": False}
ABLATIONS = {
    "paper-flow": ("the paper's flow, with the agreement penalty", SIGHTED),
    "no-agreement": ("without the penalty: the paper's loss", SIGHTED | {"paper_loss": True}),
    "no-shuffle": ("without the shuffle", SIGHTED),
    "gaussian-prior": ("with a Gaussian prior", SIGHTED),
    "blind-couplings": ("with couplings that do not see f", SIGHTED),
}
LPC_ABLATIONS = {
    "no-rhythm": ("without the rhythm", {"rhythm": False}),
    "all-lstms": ("with an LSTM in every coupling", {"lstms": 4}),
}
WITH_BASELINES = ("c-dsprites", "lpc", "depth", "skeletons")
# The paper's Acc, in %, for DSVAE, C-DSVAE, SPYL and its own model (Simon et al. 2024).
PUBLISHED = {
    "s-dsprites": [
        "79.4 / 42.1 / 43.6",
        "96.2 / 98.2 / 98.7",
        "97.8 / 98.7 / 98.1",
        "98.9 / 99.0 / 98.8",
    ],
    "c-dsprites": [
        "72.1 / 32.7 / 79.4",
        "96.3 / 74.3 / 93.2",
        "68.4 / 33.3 / 75.1",
        "98.9 / 99.0 / 98.6",
    ],
    "lpc": [
        "",
        "54.9 / 85.8 / 33.3 / 67.7",
        "70.9 / 99.9 / 33.3 / 99.9",
        "100 / 99.9 / 99.9 / 99.8",
    ],
    "depth": ["", "65.6", "68.6", "67.7"],
}
PUBLISHED_FACTORS = {"lpc": ("body", "hair", "orientation", "action"), "depth": ("action",)}
MEAN_SWAP = RESULTS / "video" / "digits-mean-spectrum.json"


def ours(data: str) -> list[Job]:
    return [Job(data, f"seed-{seed}", {"seed": seed}, data in PUBLISHED) for seed in SEEDS]


def sighted(data: str) -> list[Job]:
    return [Job(data, f"sighted-{seed}", SIGHTED | {"seed": seed}, True) for seed in SEEDS]


def baseline(data: str, name: str) -> Job:
    return Job(data, name, {"model": name}, data in PUBLISHED)


def ablation(data: str, name: str) -> Job:
    return Job(data, name, (ABLATIONS | LPC_ABLATIONS)[name][1])


def with_beta(data: str, beta: float) -> Job:
    if beta == Recipe.beta:
        return ablation(data, "paper-flow")
    return Job(data, f"beta-{beta:g}", SIGHTED | {"beta": beta})


def jobs(data: str) -> Iterator[Job]:
    yield from ours(data)
    if data in WITH_BASELINES:
        yield from (baseline(data, name) for name in BASELINES)
    if data in SPRITES:
        yield from sighted(data)
        yield from (ablation(data, name) for name in ABLATIONS)
        yield from (with_beta(data, beta) for beta in BETAS)
    if data == "lpc":
        yield from (ablation(data, name) for name in LPC_ABLATIONS)


@torch.no_grad()
def swap_mean_spectra() -> None:
    """Give each spoken digit another's mean spectrum in place of its own."""
    ready = prepared("digits")
    clips = ready.test[torch.randperm(len(ready.test), generator=torch.Generator().manual_seed(0))]
    x, lengths = ready.data.batch(clips)
    means = (x * real_frames(x, lengths)[..., None]).sum(1, keepdim=True) / lengths[:, None, None]
    judged = ready.judge(x - means + means.roll(1, 0), lengths)
    truths = ready.data.factors["speaker"][clips.roll(1)], ready.data.factors["digit"][clips]
    pairs = zip(judged, truths, strict=True)
    files.write_json(MEAN_SWAP, [(a.argmax(1) == b).double().mean().item() for a, b in pairs])


def percent(share: float) -> str:
    return "100" if share > 0.9995 else f"{100 * share:.1f}"


def follows(scores: Scores) -> list[float]:
    """How often each factor follows its own code's donor, and then any motion error."""
    shares = [row[f"follows_{row['side']}"] for row in scores["factors"].values()]
    return shares + ([scores["tracks"]["motion"]] if "tracks" in scores else [])


def swap_cells(*runs: Scores) -> list[str]:
    """The mean of the runs, with their range if they differ."""
    cells = []
    for index, values in enumerate(zip(*map(follows, runs), strict=True)):
        show = percent if index < len(runs[0]["factors"]) else "{:.3f}".format
        low, high = show(min(values)), show(max(values))
        cells.append(show(statistics.mean(values)) + f" ({low}–{high})" * (low != high))
    return cells


def swap_table(data: str) -> str:
    runs = [job.stored() for job in ours(data)]
    factors, tracks = runs[0]["factors"], runs[0].get("tracks")
    rows = [["**flowkit**", *swap_cells(*runs)]]
    if data in SPRITES:
        rows.append(["`--blind-lstms False`", *swap_cells(*(j.stored() for j in sighted(data)))])
    if data == "lpc":
        for name, (title, _) in LPC_ABLATIONS.items():
            rows.append([title, *swap_cells(ablation(data, name).stored())])
    if data == "digits":
        rows.append(["swapping mean spectra", *map(percent, json.loads(MEAN_SWAP.read_text()))])
    if data in WITH_BASELINES:
        rows += [[title, *swap_cells(baseline(data, n).stored())] for n, title in BASELINES.items()]
    floor = f"{tracks['motion_reconstructed']:.3f}" if tracks else ""
    for title, key, motion in (
        ("ceiling: real clips", "real", "0"),
        ("ceiling: reconstructions", "reconstructed", floor),
        ("chance", "chance", "1"),
    ):
        rows.append(
            [title, *(percent(row[key]) for row in factors.values()), *[motion] * bool(tracks)]
        )
    return markdown(["", *factors, *["motion error"] * bool(tracks)], rows)


def paper_table() -> str:
    rows = []
    for data, published in PUBLISHED.items():
        groups = [[baseline(data, name)] for name in BASELINES] + [ours(data)]
        for title, group, printed in zip(
            [*BASELINES.values(), "**flowkit**"], groups, published, strict=True
        ):
            if data not in WITH_BASELINES and title in BASELINES.values():
                rows.append([data, title, "not run", printed, "", "", ""])
                continue
            runs = [job.stored()["factors"] for job in group]
            names = PUBLISHED_FACTORS.get(data, runs[0])
            accuracies = [statistics.mean(run[name]["kept"] for run in runs) for name in names]
            variety = (
                f"{statistics.mean(run[name][key] for run in runs for name in names):.2f}"
                for key in ("inception_score", "intra_entropy", "inter_entropy")
            )
            rows.append([data, title, " / ".join(map(percent, accuracies)), printed, *variety])
    return markdown(["set", "model", "Acc", "published Acc", "IS", "H(y\\|x)", "H(y)"], rows)


def ablation_table() -> str:
    def both(*pair: Job) -> list[str]:
        cells = [swap_cells(job.stored()) for job in pair]
        return [part for *static, motion in cells for part in (" / ".join(static), motion)]

    rows = []
    for name, (title, _) in ABLATIONS.items():
        rows.append([title, *both(*(ablation(data, name) for data in SPRITES))])
    default = both(*(ours(data)[0] for data in SPRITES))
    rows.append(["with f kept out of the LSTMs: the default", *default])
    return markdown(["", "s-dSprites", "motion error", "c-dSprites", "motion error"], rows)


def beta_plot() -> Figure:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    for axes, data in zip(figure.subplots(1, 2, sharey=True), SPRITES, strict=True):
        found = [follows(with_beta(data, beta).stored()) for beta in BETAS]
        for beta, (*static, motion), marker in zip(BETAS, found, "*so^", strict=True):
            axes.plot(motion, 100 * statistics.mean(static), marker, ms=9, mfc="none", label=beta)
        axes.set(title=data.replace("sprites", "Sprites"), xlabel="motion error", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("mean static accuracy, %")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside right", title="β/α", frameon=False
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", help=f"any of {', '.join(SETS)}; by default all")
    chosen = parser.parse_args().sets or SETS
    if unknown := set(chosen) - set(SETS):
        parser.error(f"expected sets among {', '.join(SETS)}, got {unknown.pop()}")
    for data in chosen:
        for job in jobs(data):
            job.measure()
        if data == "digits" and not MEAN_SWAP.exists():
            swap_mean_spectra()
    if all(job.stored() for data in SETS for job in jobs(data)):
        for data in SETS:
            publish(PAGE, data, swap_table(data))
        publish(PAGE, "paper", paper_table())
        publish(PAGE, "ablations", ablation_table())
        save_figure(IMAGES / "video-beta.png", beta_plot())


if __name__ == "__main__":
    main()
