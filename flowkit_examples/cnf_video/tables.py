"""The scores as tables, for the terminal and the report."""

from collections.abc import Iterator
from typing import Any

from flowkit_examples.cnf_video.trivial import SUMMARIES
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
_VARIETY = {"IS": "inception_score", "H(y|x)": "intra_entropy", "H(y)": "inter_entropy"}


def score_tables(scores: dict[str, Any]) -> Iterator[Table]:
    every = scores.get("factors", {})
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
            "How often each factor follows the right donor. A trivial swap subtracts one clip's "
            "first frame, mean or median from all its frames, and adds the other's.",
            [["factor", "side", "the model", *SUMMARIES]]
            + [
                [name, row["side"], _percent(row[f"follows_{row['side']}"])]
                + [_percent(share) for share in row["trivial"].values()]
                for name, row in factors.items()
            ],
        )
        yield (
            "Factors with a code from the prior",
            "Acc keeps the factor's own code and draws the other. IS and the entropies, in nats, "
            "draw the factor's own code: sharp and varied samples give a high IS.",
            [["factor", "side", "Acc, %", *_VARIETY]]
            + [
                [
                    name,
                    row["side"],
                    _percent(row["kept"]),
                    *(f"{row[k]:.3f}" for k in _VARIETY.values()),
                ]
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


def _measures(scores: dict[str, Any]) -> Iterator[list[Any]]:
    if tracks := scores.get("tracks"):
        floor = f"{tracks['motion_reconstructed']:.3f} reconstructed, 1 by chance"
        yield ["motion error after a swap", f"{tracks['motion']:.3f}", floor]
        for name, error in tracks["trivial"].items():
            yield [f"motion error after exchanging the {name}", f"{error:.3f}", ""]
        if "inside_range" in tracks:
            yield ["frames within the new size's range, %", _percent(tracks["inside_range"]), ""]
        yield [
            "probe of f for the quadrant, %",
            _percent(tracks["quadrant_from_static"]),
            "25 by chance",
        ]
        for key in ("speed", "acceleration"):
            if pair := tracks.get(key):
                yield [
                    f"sampled {key}, grid steps",
                    f"{pair['new_dynamic']:.2f}",
                    f"{pair['real']:.2f} real",
                ]
    change = scores["frame_change"]
    others = f"{change['real']:.3g} real, {change['reconstructed']:.3g} reconstructed"
    yield ["sampled change between frames", f"{change['new_dynamic']:.3g}", others]
    yield ["reconstruction RMSE", f"{scores['reconstruction_rmse']:.3g}", ""]
    yield ["ELBO of a noisy latent, nats", f"{scores['elbo_per_frame']:.2f}", ""]
    yield ["round trip of the flow", f"{scores['round_trip']:.1e}", ""]


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"
