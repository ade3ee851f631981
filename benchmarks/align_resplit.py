"""Whether the two small sets lose by their series or by their split, for docs/align.md.

FLOWKIT_DATA=FOLDER python -m benchmarks.align_resplit
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.model_selection import StratifiedShuffleSplit

from benchmarks import pages
from benchmarks.align_sets import Split, splits
from benchmarks.align_ucr import RUNS, aligned, scores, trained

NAME, SETS, SPLITS = "align_resplit", ("BeetleFly", "FaceFour"), 10


def accuracies(name: str) -> list[list[float]]:
    """With no alignment and after each run, on random splits of the archive's sizes."""
    given, rows = splits(name), []
    pooled = Split(*map(np.concatenate, zip(*given, strict=True)))
    dealer = StratifiedShuffleSplit(SPLITS, train_size=len(given[0].series), random_state=0)
    for sides in dealer.split(*pooled):
        train, test = map(pooled.select, sides)
        with TemporaryDirectory() as folder:
            path = Path(folder, f"{name}_TRAIN.tsv")
            np.savetxt(path, np.c_[train.classes, train.series], "%.8g", "\t")
            models = [trained(path, **flags) for flags in RUNS.values()]
        after = [(aligned(model, train), aligned(model, test)) for model in models]
        rows.append([scores(*pair)["accuracy"] for pair in [(train, test), *after]])
    return rows


def tables() -> pages.Tables:
    rows = []
    for name, found in pages.stored(NAME).items():
        none, *runs = 100 * np.transpose(found)
        gains = [f"{(x - none).mean():+.1f} ± {(x - none).std(ddof=1):.1f}" for x in runs]
        rows.append([name, f"{none.mean():.1f} ± {none.std(ddof=1):.1f}", *gains])
    header = ["set", "no alignment", *(f"gain with {run}" for run in RUNS)]
    return {("align.md", "other splits"): pages.markdown(header, rows)}


if __name__ == "__main__":
    pages.store(NAME, {"splits": SPLITS}, {name: accuracies(name) for name in SETS})
    pages.publish_all(tables())
