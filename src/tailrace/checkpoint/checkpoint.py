"""A model's files behind one object."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from tailrace.checkpoint.files import check_for_transformers
from tailrace.checkpoint.generation import GenerationDefaults
from tailrace.checkpoint.gguf.file_names import choose_model, models_among
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.pooling import Pooling, read_pooling
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.source import Source, open_source
from tailrace.checkpoint.tensor import FLOAT_FORMATS, TensorRef
from tailrace.checkpoint.weights import find_tensors, other_formats
from tailrace.errors import CheckpointError

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# ModelOpt's, AutoGPTQ's and AutoAWQ's, from before config.json had a place for them.
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


class Checkpoint:
    """Opening reads only the small files, so a model that cannot run fails before a long download.

    A GGUF model has no small files: opening fetches it, and stops after the first part if it cannot run.
    """

    def __init__(self, source: Source) -> None:
        self.name: str = source.name
        self.folder: Path = source.folder
        self.tokenizer_origin: Path | Settings = source.folder
        """The folder of the tokenizer's files, or the GGUF metadata that holds it."""
        self._source = source
        self._tensors: Mapping[str, TensorRef] | None = None
        if (gguf_file := _gguf_model(source)) is not None:
            from tailrace.checkpoint.gguf.model import read_model

            self.tokenizer_origin, self.config, self.generation, tensors = read_model(source, gguf_file)
            self._tensors = MappingProxyType(tensors)
            return
        names = source.file_names()
        if "config.json" not in names:
            raise CheckpointError(f"{source.name} has no config.json.{other_formats(source)}")
        self.config = ModelConfig.read(self.folder / "config.json")
        # Before generation_config.json existed, its keys were kept in config.json.
        generation = "generation_config.json" if "generation_config.json" in names else "config.json"
        self.generation = GenerationDefaults.parse(Settings.read(self.folder / generation), self.config)
        self._derive = _quantization(source, names, self.config)

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> Self:
        """`model` is a folder, a GGUF file, a hub name, or `owner/repo:QUANT`."""
        return cls(open_source(model, revision))

    @property
    def is_gguf(self) -> bool:
        return not isinstance(self.tokenizer_origin, Path)

    @property
    def quant_method(self) -> str | None:
        """As config.json names it."""
        method = (self.config.get("quantization_config") or {}).get("quant_method")
        return method.lower() if isinstance(method, str) else None

    def fetch_for_transformers(self, with_code: bool) -> Path:
        """The folder, with every small file that transformers may look for."""
        suffixes = _SMALL_SUFFIXES + (".py",) * with_code
        names = self._source.all_file_names()
        self._source.fetch([name for name in names if name.endswith(suffixes) and "/" not in name])
        check_for_transformers(self.folder / "config.json")
        return self.folder

    def fetch_weights(self) -> None:
        """Safetensors, with their headers checked; or else pickles, for a loader that runs no code."""
        names = self._source.all_file_names()
        pickled = [name for name in names if name.startswith("pytorch_model") and name.endswith(".bin")]
        if pickled and not any(name.startswith("model.safetensors") for name in names):
            self._source.fetch(pickled)
        else:
            find_tensors(self._source)
            if "model.safetensors" not in names:
                check_for_transformers(self.folder / "model.safetensors.index.json")

    def weight_files(self) -> list[Path]:
        """All that `tensors` are made from, in an order that does not depend on where they lie."""
        if self.is_gguf:
            return sorted({tensor.path for tensor in self.tensors().values() if tensor.path.is_file()})
        shards = sorted({tensor.path for tensor in find_tensors(self._source).values()})
        return shards + [path for name in _QUANTIZATION_FILES if (path := self.folder / name).exists()]

    @cached_property
    def pooling(self) -> Pooling:
        """Of an encoder."""
        return read_pooling(self._source, self.config)

    def tensors(self) -> Mapping[str, TensorRef]:
        """Every tensor by name. The first call downloads the weights if they are not cached.

        A quantized module has one `<module>.weight`, in place of the tensors that it is made from.
        """
        if self._tensors is None:
            self._tensors = MappingProxyType(self._derive(find_tensors(self._source)))
        return self._tensors


def resolve_tokenizer(model: str, revision: str | None = None) -> Path | Settings:
    """A model's `tokenizer_origin`, downloaded if need be. Its weights need not be there, nor supported."""
    source = open_source(model, revision)
    if source.gguf_file is None and not {"tokenizer.json", "vocab.json"}.isdisjoint(source.file_names()):
        return source.folder
    if (gguf_file := _gguf_model(source)) is None:
        return source.folder
    from tailrace.checkpoint.gguf.model import read_metadata

    return read_metadata(source, gguf_file)


def _quantization(
    source: Source, names: Collection[str], config: Settings
) -> Callable[[Mapping[str, TensorRef]], Mapping[str, TensorRef]]:
    """What turns the stored tensors into the model's. Raises if the quantization is not implemented."""
    if key := next((key for key in _QUANTIZATION_KEYS if config.get(key) not in (None, {})), None):
        settings = Settings(config.value(key, dict[str, Any]), f"{key} in {config.origin}")
        if settings.get("quant_method") == "mxfp4" and config.get("model_type") == "gpt_oss":
            return lambda tensors: tensors  # Its target reads the blocks and scales itself.
    elif name := next((name for name in _QUANTIZATION_FILES if name in names), None):
        if _holds_only_floats(source, names):  # The file was left behind by a merge or a dequantization.
            return lambda tensors: tensors
        source.fetch([name])
        settings = Settings.read(source.folder / name)
    else:
        return lambda tensors: tensors
    from tailrace.checkpoint.quantized.scheme import derive_tensors, read_scheme

    return partial(derive_tensors, read_scheme(settings, own_file=key is None))


def _holds_only_floats(source: Source, names: Collection[str]) -> bool:
    """False if that would take a download."""
    paths = [source.folder / name for name in names if name.endswith(".safetensors")]
    if not paths or not all(path.exists() for path in paths):
        return False
    return all(each.dtype in FLOAT_FORMATS for each in find_tensors(source).values())


def _gguf_model(source: Source) -> str | None:
    """Safetensors win over a GGUF file that was not asked for."""
    if source.gguf_file is not None:
        return source.gguf_file
    names = source.file_names()
    if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in names):
        return None
    return choose_model(source.name, names, None) if models_among(names) else None
