"""The scores as tables, for the terminal and the report."""

from collections.abc import Iterator
from typing import Any

from flowkit_examples.cnf_video.scoring.naive import SUMMARIES
from flowkit_examples.training.report import Table

_SWAPS = {
    "follows f": "follows_static",
    "follows λ": "follows_dynamic",
    "real": "real",
    "changed": "changed",
    "reconstructed": "reconstructed",
    "chance": "chance",
    "probe of f": "probe_static",
    "probe of λ": "probe_dynamic",
}
_LEAST_CHANGE = 0.1
_PEOPLE = {
    "new": "new: no recording of their groups was trained on",
    "seen": "seen in training, in other recordings",
    "unknown": "perhaps seen in training: --groups holds out whole people",
}


def novelty(scores: dict[str, Any]) -> tuple[str, str]:
    """In words, whether training saw the test clips, and whether it saw their people."""
    if not scores["held_out"]:
        return "the training clips", "seen in training"
    return "unseen in training", _PEOPLE[scores["people"]]


def score_tables(scores: dict[str, Any]) -> Iterator[Table]:
    every = scores.get("factors", {})
    yield (
        "What was tested",
        "A score on people whom the model has seen says little of how it treats others.",
        [["the test's", "are"], *zip(("clips", "people"), novelty(scores), strict=True)],
    )
    if carried := scores.get("carried"):
        yield from _carried_tables(
            carried, [name for name in every if "warning" not in every[name]]
        )
    if progress := scores.get("progress"):
        stuck = progress["nearer_look"] <= 0.5 or progress["change"] < _LEAST_CHANGE
        what, advice = "swaps", "Or swap without the run."
        if not scores["redraws"]:
            what, advice = "clips drawn from the codes", "A swap of two files does not use them."
        yield (
            f"Warning: {what} do not move towards their look" if stuck else "Towards the look, %",
            "Measured without labels, by exchanging the codes of test clips. If either figure is "
            f"too low, train on more people, or name them with --groups. {advice}",
            [
                ["measure", "value", "needs over"],
                ["swaps whose f is nearer the look's", _percent(progress["nearer_look"]), 50],
                ["change, of the donors' difference", _percent(progress["change"]), 10],
            ],
        )
    if warnings := [[name, row["warning"]] for name, row in every.items() if "warning" in row]:
        yield (
            "Warning: factors that cannot be scored",
            "A judge that is near chance on real clips can say nothing of swapped ones.",
            [["factor", "why"], *warnings],
        )
    if factors := {name: row for name, row in every.items() if "warning" not in row}:
        yield (
            "Factors after a swap, %",
            "How often the judge finds the factor of the clip that gave f, and of the clip that "
            "gave λ. The ceilings are its accuracy on real clips, on those with place, gain and "
            "speed changed, and on reconstructions. A probe reads the factor from one code; from "
            "the wrong code it should be near chance.",
            [["factor", *_SWAPS]]
            + [[n, *(_percent(row[k]) for k in _SWAPS.values())] for n, row in factors.items()],
        )
        yield (
            "Beside swaps without a model, %",
            "How often each factor follows the right donor. A naive swap subtracts one clip's "
            "first frame, mean or median from all its frames, and adds the other's.",
            [["factor", "side", "the model", *SUMMARIES]]
            + [
                [name, row["side"], _percent(row[f"follows_{row['side']}"])]
                + [_percent(share) for share in row["naive"].values()]
                for name, row in factors.items()
            ],
        )
    yield (
        "Motion and fit",
        f"Measured on {scores['clips']} test clips.",
        [["measure", "value", "compare with"], *_measures(scores)],
    )
    if kept := scores.get("kept"):
        yield (
            "Weights kept",
            "Each stage keeps the weights with the lowest loss on validation clips. An early step, "
            "or a loss far above that in training, means that more recordings would help.",
            [["stage", "step", "of", "training loss", "validation loss"]]
            + [[stage, *row.values()] for stage, row in kept.items()],
        )


def _carried_tables(carried: dict[str, Any], judged: list[str]) -> Iterator[Table]:
    error = carried["error"]
    verdict = (
        "helps" if error["trained"] < error["untrained"] else "does not help: swap with no run"
    )
    yield (
        "Swaps in the look's own pixels",
        "A real frame is rebuilt from another of its recording, with the motion taken from a copy "
        "in other colours. The L1 error is a share of that of holding the look still.",
        [
            ["the warp alone", "untrained", "trained", "training"],
            [*(f"{x:.2f}" for x in error.values()), verdict],
        ],
    )
    if rows := {name: carried["factors"][name] for name in judged}:
        yield (
            "Factors after such a swap, %",
            f"How often each follows the right donor, in {carried['swaps']} swaps. The tables "
            "below judge what the codes draw without a look.",
            [["factor", "untrained", "trained", *SUMMARIES]]
            + [[name, *map(_percent, row.values())] for name, row in rows.items()],
        )


def _measures(scores: dict[str, Any]) -> Iterator[list[Any]]:
    change = scores["frame_change"]
    others = f"{change['real']:.3g} real, {change['reconstructed']:.3g} reconstructed"
    yield ["sampled change between frames", f"{change['new_dynamic']:.3g}", others]
    yield ["reconstruction RMSE", f"{scores['reconstruction_rmse']:.3g}", ""]
    yield ["ELBO of a noisy latent, nats", f"{scores['elbo_per_frame']:.2f}", ""]
    yield ["round trip of the flow", f"{scores['round_trip']:.1e}", ""]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"
