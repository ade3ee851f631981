"""What the subcommands that use a finished run share."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from tyro.conf import Positional

from flowkit_examples.data.flags import TableFlags
from flowkit_examples.training.driver import Application
from flowkit_examples.training.folder import RunFolder
from flowkit_examples.training.options import from_stored
from flowkit_examples.training.processes import choose_device


@dataclass(frozen=True, kw_only=True)
class OnRun:
    application: ClassVar[Application]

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
        return self.stored.load_model(self.application.build).requires_grad_(False).to(self.target)

    @cached_property
    def trained(self) -> Any:
        """The flags of the run's ``train``."""
        options = self.stored.config()["options"]
        with self.stored.reading("config.json"):
            return from_stored(self.application.options, options)


@dataclass(frozen=True, kw_only=True)
class OnData(TableFlags, OnRun):
    data: str | None = None
    """A built-in name or a path, in any form that train reads; by default the run's own data."""
    skip_damaged: bool = False
    """Leave out damaged files, naming each, instead of stopping."""

    def is_own(self, data: str | None) -> bool:
        """Tell whether this names the data that the run was trained on."""
        own = self.trained.data
        return data in (None, own) or Path(str(data)).resolve() == Path(own).resolve()

    def flags_for(self, data: str | None, *kept: str) -> Any:
        """The flags of a ``train`` that would read ``data`` as this command must.

        The run's own data is read as it was in training, and other data takes from the run only the
        flags that ``kept`` names. A flag that this command was given overrides either.
        """
        kind, own = self.application.options, self.is_own(data)
        given = {
            field.name: value
            for field in dataclasses.fields(self)
            if field.name in kind.__dataclass_fields__
            and (value := getattr(self, field.name)) != field.default
        }
        start = self.trained if own else kind(**{k: getattr(self.trained, k) for k in kept})
        return dataclasses.replace(start, **given | {"data": start.data if own else data})
