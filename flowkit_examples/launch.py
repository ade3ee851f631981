"""The commands' entry points, which say what is missing before they import it."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence

_PACKAGES = {"av": "av", "filelock": "filelock", "matplotlib": "matplotlib", "PIL": "pillow"} | {
    name: name for name in ("librosa", "safetensors", "scipy", "tqdm", "tyro")
}


def video(argv: Sequence[str] | None = None) -> None:
    _launch("cnf_video", argv)


def vitae(argv: Sequence[str] | None = None) -> None:
    _launch("vitae", argv)


def align(argv: Sequence[str] | None = None) -> None:
    _launch("align", argv)


def _launch(application: str, argv: Sequence[str] | None) -> None:
    missing = [name for module, name in _PACKAGES.items() if not importlib.util.find_spec(module)]
    if missing:
        sys.exit(f"this command needs more packages; run: pip install {' '.join(missing)}")
    importlib.import_module(f"flowkit_examples.{application}.cli").main(argv)
