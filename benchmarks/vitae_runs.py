"""What the VITAE benchmarks share: runs that resume, each with its figures in one small file."""

import dataclasses
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.pages import RESULTS
from flowkit_examples import files
from flowkit_examples.errors import NotFiniteError
from flowkit_examples.training.run import training_run
from flowkit_examples.vitae.architecture import count_parameters
from flowkit_examples.vitae.autoencoder import Autoencoder
from flowkit_examples.vitae.datasets import ImageSet
from flowkit_examples.vitae.training import Options, train

RUNS = Path("runs", "vitae-benchmarks")

Scores = dict[str, Any]


def stored(name: str) -> Scores | None:
    path = RESULTS / "vitae" / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def measure(name: str, options: Options, score: Callable[[Autoencoder, ImageSet], Scores]) -> None:
    """Train and score one model, unless its figures are stored. A broken run goes on."""
    if stored(name) is not None:
        return
    print(name, flush=True)
    out = RUNS / name
    options = dataclasses.replace(options, out=out, resume=out.exists(), checkpoint_seconds=120)
    with training_run(options, "vitae") as run:
        data, clock = options.images(), out / ".cpu-seconds"
        start = time.process_time() - (float(clock.read_text()) if clock.exists() else 0)
        try:
            model = train(run, data)
        except NotFiniteError as error:
            model, scores = None, {"diverged": str(error)}
        finally:
            seconds = time.process_time() - start
            files.write_bytes(clock, str(seconds).encode())
        if model is not None:
            scores = {"parameters": count_parameters(model), **score(model, data)}
    stage = options.stage(data)
    budget = {"steps": stage.steps, "batch_size": stage.batch_size, "cpu_seconds": round(seconds)}
    files.write_json(RESULTS / "vitae" / f"{name}.json", budget | scores)
