"""Writing aligned series with their warps."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flowkit_examples import files
from flowkit_examples.align.evaluation import Alignment


def outputs(out: Path) -> list[Path]:
    """Return the files that ``export`` writes. A CSV has its warps in a second table."""
    return [out] if out.suffix.lower() == ".npz" else [out, out.with_stem(f"{out.stem}-warps")]


def export(out: Path, alignment: Alignment) -> None:
    """A warp gives, for each aligned step, the step of the original series that it came from."""
    series = alignment.series
    warps = alignment.sources * (series.lengths[:, None] - 1)
    if out.suffix.lower() == ".npz":
        labels = {"labels": series.labels} if series.labels else {}
        files.write_npz(out, names=series.names, aligned=alignment.after, warps=warps, **labels)
        return
    single = series.channels == 1
    files.write_csv(outputs(out)[1], _wide(alignment, warps))
    files.write_csv(out, _wide(alignment, alignment.after[:, 0]) if single else _long(alignment))


def _keys(alignment: Alignment) -> list[list[str]]:
    """Return the header's first cells, and then each series'."""
    series = alignment.series
    if series.labels is None:
        return [[name] for name in ("name", *series.names)]
    return [["name", "label"], *map(list, zip(series.names, series.labels, strict=True))]


def _wide(alignment: Alignment, values: np.ndarray) -> Iterator[list[object]]:
    header, *keys = _keys(alignment)
    yield [*header, *(f"t{step}" for step in range(values.shape[1]))]
    for key, row in zip(keys, values, strict=True):
        yield [*key, *row.tolist()]


def _long(alignment: Alignment) -> Iterator[list[object]]:
    header, *keys = _keys(alignment)
    yield [*header, "step", *(f"channel {i + 1}" for i in range(alignment.series.channels))]
    for key, values in zip(keys, alignment.after, strict=True):
        for step, row in enumerate(values.T.tolist()):
            yield [*key, step, *row]
