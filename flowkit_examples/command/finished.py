"""What the subcommands that use a finished run share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from tyro.conf import Positional

from flowkit_examples import files
from flowkit_examples.data.flags import TableFlags
from flowkit_examples.training.driver import Application
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.options import given, paths_of
from flowkit_examples.training.processes import choose_device


@dataclass(frozen=True, kw_only=True)
class OnRun:
    application: ClassVar[Application]
    inputs: ClassVar[tuple[str, ...]] = ("data", "labels", "static", "dynamic")
    """The flags that may name something to read."""

    folder: Positional[Path]
    """The run folder that train wrote."""
    device: str = "cpu"
    """A PyTorch device, such as cpu or cuda."""
    overwrite: bool = False
    """Replace --out if it exists."""

    @cached_property
    def stored(self) -> RunFolder:
        return RunFolder(self.folder, self.application.name)

    @cached_property
    def target(self) -> torch.device:
        return choose_device(self.device)

    @cached_property
    def model(self) -> Any:
        return self.stored.load_model(self.application.recipe).requires_grad_(False).to(self.target)

    @cached_property
    def trained(self) -> Any:
        """The flags of the run's ``train``."""
        return self.stored.flags(self.application.options)

    def check_output(self, path: Path, suffixes: Sequence[str] = ()) -> None:
        """Refuse, before any work, an output that would replace an input or the run's own data."""
        named = [value for name in self.inputs if isinstance(value := vars(self).get(name), str)]
        kept = [str(self.folder / name) for name in ("config.json", "split.json")]
        inputs = [*named, *paths_of(self.trained).values(), *kept]
        files.check_output(path, self.overwrite, suffixes, inputs)


@dataclass(frozen=True, kw_only=True)
class OnData(TableFlags, OnRun):
    data: str | None = None
    """A built-in name or a path, in any form that train reads; by default the run's own data."""
    skip_damaged: bool = False
    """Leave out damaged files, naming each, instead of stopping."""

    def is_own(self, data: str | None) -> bool:
        """Whether this is where the run's data was. Elsewhere, ask ``stored.unseen_split``."""
        own = self.trained.data
        return data in (None, own) or Path(str(data)).resolve() == Path(own).resolve()

    def flags_for(self, data: str | None, *kept: str) -> Any:
        """The flags of a ``train`` that would read ``data`` as this command must.

        The run's own data is read as it was in training, and other data takes from the run only the
        flags that ``kept`` names. A flag that this command was given overrides either.
        """
        kind, own = self.application.options, self.is_own(data)
        flags = {k: v for k, v in given(self).items() if k in kind.__dataclass_fields__}
        start = self.trained if own else kind(**{k: getattr(self.trained, k) for k in kept})
        return replace(start, **flags | {"data": start.data if own else data})
