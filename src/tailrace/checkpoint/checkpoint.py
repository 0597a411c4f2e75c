"""A model's files behind one object."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Self

from tailrace.checkpoint.generation import GenerationDefaults
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.source import Source, open_source
from tailrace.checkpoint.tensor import TensorRef
from tailrace.checkpoint.weights import find_tensors, other_formats
from tailrace.errors import CheckpointError


class Checkpoint:
    """Opening reads only the small files, so a model that cannot run fails before a long download."""

    def __init__(self, source: Source) -> None:
        self.name: str = source.name
        self.folder: Path = source.folder
        self.gguf_metadata: Settings | None = None
        """For a GGUF model, which holds its tokenizer there and not in `folder`."""
        self._source = source
        self._tensors: Mapping[str, TensorRef] | None = None
        if source.gguf_file is not None:
            from tailrace.checkpoint.gguf.model import read_model

            self.gguf_metadata, self.config, self.generation, tensors = read_model(source, source.gguf_file)
            self._tensors = MappingProxyType(tensors)
            return
        names = source.file_names()
        if "config.json" not in names:
            raise CheckpointError(f"{source.name} has no config.json.{other_formats(source)}")
        self.config = ModelConfig.read(self.folder / "config.json")
        # Before generation_config.json existed, its keys were kept in config.json.
        generation = "generation_config.json" if "generation_config.json" in names else "config.json"
        self.generation = GenerationDefaults.parse(Settings.read(self.folder / generation), self.config)

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> Self:
        """`model` is a folder, a GGUF file, a hub name, or `owner/repo:QUANT`."""
        return cls(open_source(model, revision))

    def tensors(self) -> Mapping[str, TensorRef]:
        """Every tensor by name. The first call downloads the weights if they are not cached."""
        if self._tensors is None:
            self._tensors = MappingProxyType(find_tensors(self._source))
        return self._tensors


def resolve_folder(model: str, revision: str | None = None) -> Path:
    """The folder of a model's config and tokenizer files, which are downloaded if need be."""
    return open_source(model, revision).folder
