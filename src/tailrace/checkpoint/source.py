"""Tells a folder from a hub name, and gives both one interface."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from tailrace.checkpoint.files import unreadable
from tailrace.checkpoint.hub_snapshot import HubSnapshot
from tailrace.errors import CheckpointError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Source(Protocol):
    """A model's files. The small ones are in `folder` from the start; weights need `fetch`."""

    name: str
    folder: Path
    gguf_file: str | None
    """If the model is a GGUF one, its file or one of its parts."""

    def file_names(self) -> Collection[str]: ...

    def fetch(self, names: Sequence[str]) -> None: ...


class LocalFolder:
    def __init__(self, name: str, folder: Path, gguf_file: str | None = None) -> None:
        self.name = name
        self.folder = folder
        self.gguf_file = gguf_file

    def file_names(self) -> Collection[str]:
        try:
            return os.listdir(self.folder)
        except OSError as error:
            raise unreadable(self.folder, error) from None

    def fetch(self, names: Sequence[str]) -> None:
        """There is nowhere to fetch from; a missing file fails when it is read."""


def open_source(model: str, revision: str | None) -> Source:
    """A folder wins over a hub repository of the same name."""
    path = os.path.expanduser(model)
    if os.path.isdir(path):
        if revision is not None:
            raise CheckpointError(
                f"Revision '{revision}' was given, but {model} is a folder, which has none."
            )
        return LocalFolder(model, Path(path).absolute())
    if os.path.isfile(path):
        if not model.endswith(".gguf"):
            raise CheckpointError(f"{model} is a file, not a model's folder: give the folder that holds it.")
        return LocalFolder(model, Path(path).absolute().parent, Path(path).name)
    if not _HUB_NAME.fullmatch(model) or "--" in model or ".." in model:
        raise CheckpointError(
            f"There is no folder {model!r}, and it is not a hub name such as 'owner/model'."
        )
    return HubSnapshot(model, "main" if revision is None else revision)
