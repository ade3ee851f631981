"""The video paper's experiments, and ours on sound and skeletons, for docs/video-results.md.

    FLOWKIT_DATA=FOLDER OMP_NUM_THREADS=1 python -m benchmarks.video_table [SET ...]

It skips a run whose figures are in benchmarks/results/video, and resumes a broken one. Several
processes can work at once, each on sets of its own; a call with no set then writes the page.
"""

import argparse
import statistics

from benchmarks import video_guide
from benchmarks.pages import Tables, markdown, publish_all, stored
from benchmarks.video_jobs import BASELINES, baseline, grouped, measure, ours, paper, preset
from benchmarks.video_runs import Job, Scores
from benchmarks.video_sets import RECORDINGS, SPRITES
from flowkit_examples.cnf_video.scoring.naive import SUMMARIES

PAGE = "video-results.md"
SETS = RECORDINGS + SPRITES
# The paper's Acc, in %, for its own model (Simon et al. 2024).
PUBLISHED = {
    "s-dsprites": {"colour": 98.9, "shape": 99.0, "size": 98.8},
    "c-dsprites": {"colour": 98.9, "shape": 99.0, "size": 98.6},
    "lpc": {"body": 100, "hair": 99.9, "orientation": 99.9, "action": 99.8},
    "depth": {"action": 67.7},
}


def percent(share: float) -> str:
    return "100" if share > 0.9995 else f"{100 * share:.1f}"


def follows(scores: Scores) -> list[float]:
    """How often each factor follows its own code's donor, and then any motion error."""
    shares = [row[f"follows_{row['side']}"] for row in scores["factors"].values()]
    return shares + ([scores["tracks"]["motion"]] if "tracks" in scores else [])


def swap_cells(*jobs: Job) -> list[str]:
    """The mean of the runs, with their range if they differ."""
    cells, runs = [], [job.stored() for job in jobs]
    for index, values in enumerate(zip(*map(follows, runs), strict=True)):
        show = percent if index < len(runs[0]["factors"]) else "{:.3f}".format
        low, high = show(min(values)), show(max(values))
        cells.append(show(statistics.mean(values)) + f" ({low}–{high})" * (low != high))
    return cells


def swap_table(data: str) -> str:
    whole = ours(data)[0].stored()
    factors, tracks = whole["factors"], whole.get("tracks")

    def row(title: str, shares: list[float], motion: float | None) -> list[str]:
        return [title, *map(percent, shares), *([f"{motion:.3f}"] if tracks else [])]

    if data in RECORDINGS:
        rows = [
            ["**flowkit**, no labels", *swap_cells(*ours(data))],
            ["flowkit, `--groups` (uses who it is)", *swap_cells(*grouped(data))],
        ]
    else:
        rows = [
            [f"**flowkit**, `--preset {preset(data)['preset']}`", *swap_cells(*ours(data))],
        ]
    if data == "skeletons":
        title = "[25 lines of the library](static-dynamic.md), no labels"
        rows.append(row(title, follows(stored(video_guide.RESULT)), None))
    rows.append(["`--preset paper`", *swap_cells(paper(data))])
    for model, title in BASELINES.items():
        job = baseline(data, model)
        weights = f"KL × {job.flags['static_kl']}, {job.flags['dynamic_kl']}"
        rows.append([f"{title} ({weights})", *swap_cells(job)])
    for name in SUMMARIES:
        shares = [factor["naive"][name] for factor in factors.values()]
        rows.append(row(f"exchanging the {name}", shares, tracks and tracks["naive"][name]))
    for title, key, motion in (
        ("ceiling: real clips", "real", 0),
        ("ceiling: with place, gain and speed changed", "changed", 0),
        ("ceiling: reconstructions", "reconstructed", tracks and tracks["motion_reconstructed"]),
        ("chance", "chance", 1),
    ):
        rows.append(row(title, [factor[key] for factor in factors.values()], motion))
    return markdown(["", *factors, *["motion error"] * bool(tracks)], rows)


def probe_table() -> str:
    rows = []
    for data in SETS:
        runs = [job.stored()["factors"] for job in ours(data)]
        names = [name for name, factor in runs[0].items() if factor["side"] == "static"]
        cells = [
            " / ".join(f"{100 * statistics.mean(r[name][key] for r in runs):.0f}" for name in names)
            for key in ("probe_dynamic", "probe_static", "chance")
        ]
        rows.append([data, " / ".join(names), *cells])
    return markdown(["set", "factors", "from λ", "from f", "chance"], rows)


def paper_table() -> str:
    rows = []
    for data, published in PUBLISHED.items():
        factors = [ours(data)[0].stored()["factors"][name] for name in published]
        variety = (
            f"{statistics.mean(factor[key] for factor in factors):.2f}"
            for key in ("inception_score", "intra_entropy", "inter_entropy")
        )
        kept = [percent(factor["kept"]) for factor in factors]
        cells = (" / ".join(map(str, part)) for part in (published, kept, published.values()))
        rows.append([data, *cells, *variety])
    return markdown(["set", "factors", "Acc", "published Acc", "IS", "H(y\\|x)", "H(y)"], rows)


def tables() -> Tables:
    made = {data: swap_table(data) for data in SETS}
    made |= {"probes": probe_table(), "paper": paper_table()}
    return {(PAGE, name): table for name, table in made.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sets", nargs="*", help=f"any of {', '.join(SETS)}; by default all")
    chosen = parser.parse_args().sets or SETS
    if unknown := set(chosen) - set(SETS):
        parser.error(f"expected sets among {', '.join(SETS)}, got {unknown.pop()}")
    for data in chosen:
        measure(data)
    if "skeletons" in chosen:
        video_guide.measure()
    if set(chosen) == set(SETS):
        publish_all(tables())


if __name__ == "__main__":
    main()
