"""Tells a folder, a GGUF file and a hub name apart, and gives them one interface."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from tailrace.checkpoint.files import is_present, unreadable
from tailrace.checkpoint.gguf.file_names import choose_model, models_among
from tailrace.checkpoint.hub import HubSnapshot
from tailrace.errors import CheckpointError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


class Source(Protocol):
    """A model's files. The small ones are in `folder` from the start; weights need `fetch`."""

    name: str
    folder: Path
    gguf_file: str | None
    """If the name picks out a GGUF model, its file or one of its parts."""

    def file_names(self) -> Collection[str]: ...

    def all_file_names(self) -> Collection[str]:
        """Every file of the repository. Asks the hub if the cache has no list of them."""

    def has_file(self, name: str) -> bool:
        """For any file, also those that a cached hub model's `file_names` may not know of."""

    def missing(self, names: Sequence[str]) -> list[str]:
        """The files among `names` that `fetch` would download."""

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

    all_file_names = file_names

    def has_file(self, name: str) -> bool:
        return is_present(self.folder / name)

    def missing(self, names: Sequence[str]) -> list[str]:
        return []

    def fetch(self, names: Sequence[str]) -> None:
        """There is nowhere to fetch from; a missing file fails when it is read."""


def open_source(model: str, revision: str | None) -> Source:
    """What is on disk wins over a hub repository of the same name."""
    if os.path.exists(os.path.expanduser(model)):
        return _open_local(model, None, revision)
    place, colon, quant = model.rpartition(":")
    if not colon or not quant:
        place = model
    chosen = quant if place != model else None
    if os.path.isdir(os.path.expanduser(place)):
        return _open_local(place, chosen, revision)
    is_hub_name = _HUB_NAME.fullmatch(place) and "--" not in place and ".." not in place
    # A few repositories do end in .gguf, so the hub is asked unless the name can only be a path.
    parent = os.path.dirname(os.path.expanduser(model)) or "."
    if place.lower().endswith(".gguf") and chosen is None and (not is_hub_name or os.path.isdir(parent)):
        raise unreadable(Path(model).expanduser(), FileNotFoundError())
    if not is_hub_name:
        raise CheckpointError(
            f"There is no folder {model!r}, and it is not a hub name such as 'owner/model'."
        )
    return HubSnapshot(place, "main" if revision is None else revision, chosen)


def gguf_model(source: Source) -> str | None:
    """A file of the source's model, if that is GGUF. Safetensors win over a GGUF file not asked for."""
    if source.gguf_file is not None:
        return source.gguf_file
    names = source.file_names()
    if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in names):
        return None
    return choose_model(source.name, names, None) if models_among(names) else None


def _open_local(name: str, quant: str | None, revision: str | None) -> LocalFolder:
    path = Path(os.path.expanduser(name)).absolute()
    if revision is not None:
        kind = "folder" if path.is_dir() else "file"
        raise CheckpointError(f"Revision '{revision}' was given, but {name} is a {kind}, which has none.")
    if path.is_dir():
        source = LocalFolder(name, path)
        if quant is not None:
            source.gguf_file = choose_model(name, source.file_names(), quant)
        return source
    if not path.is_file() or not _is_gguf(path):
        raise CheckpointError(f"{name} is a file, but not a GGUF one: give the folder that holds it.")
    return LocalFolder(name, path.parent, path.name)


def _is_gguf(path: Path) -> bool:
    """By its content too, since some tools store models under their hashes."""
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
    except OSError as error:
        raise unreadable(path, error) from None
