"""A model's files behind one object, and which of its weights a load would have to download."""

import os
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from tailrace.checkpoint.files import VOCABULARY_FILES, Settings, check_for_transformers, check_inside
from tailrace.checkpoint.gguf.file_names import parts_of
from tailrace.checkpoint.model_config import GenerationDefaults, read_config
from tailrace.checkpoint.pooling import Pooling, gguf_pooling, read_pooling, with_pooled_architecture
from tailrace.checkpoint.source import LocalFolder, Source, gguf_model, open_source
from tailrace.checkpoint.tensor import FLOAT_FORMATS, TensorRef
from tailrace.checkpoint.weights import entry_file, find_tensors, other_formats, without_extras
from tailrace.config import LlmArgs
from tailrace.errors import CheckpointError, ConfigError

if TYPE_CHECKING:
    from tailrace.checkpoint.merging import ModelAdapter
    from tailrace.checkpoint.quantized.raw import Scheme

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# The settings files of ModelOpt, AutoGPTQ and AutoAWQ, from before config.json had `quantization_config`.
_QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
ADAPTER_CONFIG = "adapter_config.json"
_SMALL_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")


class Checkpoint:
    """Opening reads only the small files, so a model that cannot run fails before a long download.

    A GGUF model has no small files: opening reads its headers.
    """

    adapter: "ModelAdapter | None" = None
    """A PEFT adapter that is part of the model, as in transformers: it lies beside the weights, or it was
    given as the model. In the second case `source` and `folder` are those of its base."""

    scheme: "Scheme | None" = None
    """How its safetensors are quantized. None also for gpt-oss, whose blocks and scales stay apart."""

    gguf_tensors: Mapping[str, TensorRef] | None = None
    """The tensors as the headers describe them. Their data can be read only after a call to `tensors`."""

    def __init__(self, source: Source) -> None:
        self.name: str = source.name
        self.folder: Path = source.folder
        self.tokenizer_origin: Path | Settings = source.folder
        """The folder of the tokenizer's files, or the GGUF metadata that holds it."""
        self._source = source
        self._tensors: Mapping[str, TensorRef] | None = None
        if (gguf_file := gguf_model(source)) is not None:
            from tailrace.checkpoint.gguf.model import read_model

            self.tokenizer_origin, self.config, self.generation, tensors = read_model(source, gguf_file)
            self.gguf_tensors, self._gguf_parts = MappingProxyType(tensors), parts_of(gguf_file)
            return
        if (own := source if _has_adapter(source) else None) is not None:
            self._source = source = base_of(own)
            self.folder = source.folder
            if set(VOCABULARY_FILES).isdisjoint(own.file_names()):
                self.tokenizer_origin = source.folder
        names = source.file_names()
        if "config.json" not in names:
            raise CheckpointError(f"{source.name} has no config.json.{other_formats(source)}")
        self._read_configs()
        if own is not None:
            from tailrace.checkpoint.merging import ModelAdapter

            self.adapter = ModelAdapter(own)
            self.config = self.adapter.resized(self.config)
        self.scheme = _quantization(source, names, self.config)

    def _read_configs(self) -> None:
        self.config = with_pooled_architecture(self._source, read_config(self._source))
        # Before generation_config.json existed, its keys were kept in config.json.
        name = (
            "generation_config.json"
            if "generation_config.json" in self._source.file_names()
            else "config.json"
        )
        self.generation = GenerationDefaults.parse(Settings.read(self.folder / name), self.config)

    @classmethod
    def open(cls, model: str, revision: str | None = None) -> Self:
        """`model` is a folder, a GGUF file, a hub name, or `owner/repo:QUANT`."""
        return cls(open_source(model, revision))

    def check_options(self, args: LlmArgs) -> None:
        """Raises if the model has a file that cannot be honoured with these options."""
        if self.adapter is not None and args.lora_config is not None:
            raise ConfigError(
                f"{self.name} has an adapter, which is always applied, so those of lora_config would come "
                "on top of it. Serve its base alone, or leave out lora_config."
            )
        if args.trust_remote_code and args.generation_config == "auto" and not self.is_gguf:
            folders = {name.partition("/")[0] for name in self._source.file_names()}
            if "custom_generate" in folders:
                raise CheckpointError(
                    f"{self.name} has its own decoding loop (custom_generate), which transformers runs under "
                    "trust_remote_code and we cannot. Set generation_config to 'trtllm' to decode without it."
                )

    @property
    def source(self) -> Source:
        return self._source

    @property
    def is_gguf(self) -> bool:
        return not isinstance(self.tokenizer_origin, Path)

    @property
    def quant_method(self) -> str | None:
        """The checkpoint's dtype, as config.json names it."""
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
        """For transformers to read. Their headers are checked."""
        find_tensors(self._source, self.config)
        if (entry := entry_file(self._source, self.config)) and entry.endswith(".json"):
            check_for_transformers(self.folder / entry)

    def weight_files(self) -> list[Path]:
        """The files that `tensors` are read from, in an order that does not depend on their folder."""
        if self.is_gguf:
            return sorted({tensor.path for tensor in self.tensors().values() if tensor.path.is_file()})
        shards = sorted({tensor.path for tensor in find_tensors(self._source, self.config).values()})
        files = shards + [path for name in _QUANTIZATION_FILES if (path := self.folder / name).exists()]
        if self.adapter is not None:
            files += [self.adapter.source.folder / ADAPTER_CONFIG, self.adapter.tensors[0].path]
        return files

    @cached_property
    def pooling(self) -> Pooling:
        """How an encoder's hidden states are pooled."""
        if isinstance(self.tokenizer_origin, Settings):
            return gguf_pooling(self.tokenizer_origin, self.config)
        return read_pooling(self._source, self.config)

    def tensors(self) -> Mapping[str, TensorRef]:
        """Every tensor by name. The first call downloads the weights if they are not cached.

        A quantized module has one `<module>.weight`, in place of the tensors that it is made from.
        The model's adapter is merged into them.
        """
        if self.gguf_tensors is not None:
            self._source.fetch(self._gguf_parts)
            return self.gguf_tensors
        if self._tensors is None:
            tensors = self.base_tensors()
            if self.adapter is not None:
                tensors = self.adapter.merged_into(tensors, self.config)
            self._tensors = MappingProxyType(tensors)
        return self._tensors

    def base_tensors(self) -> Mapping[str, TensorRef]:
        """As `tensors`, without the adapter. Not for GGUF."""
        tensors = without_extras(find_tensors(self._source, self.config), self.config)
        if self.scheme is None:
            return tensors
        from tailrace.checkpoint.quantized.scheme import derive_tensors

        return derive_tensors(self.scheme, tensors)


def resolve_tokenizer(model: str, revision: str | None = None) -> Path | Settings:
    """A model's `tokenizer_origin`, downloaded if need be. Its weights need not be there, nor supported."""
    source = open_source(model, revision)
    if source.gguf_file is None and not set(VOCABULARY_FILES).isdisjoint(source.file_names()):
        return source.folder
    if (gguf_file := gguf_model(source)) is None:
        return source.folder
    from tailrace.checkpoint.gguf.model import read_metadata

    return read_metadata(source, gguf_file)


def _has_adapter(source: Source) -> bool:
    return ADAPTER_CONFIG in source.file_names()


def base_of(source: Source) -> Source:
    """The weights that the adapter in `source` belongs on. Raises if that is not certain."""
    has_weights = "config.json" in source.file_names() and entry_file(source, read_config(source))
    if has_weights and isinstance(source, LocalFolder):
        return source
    source.fetch([ADAPTER_CONFIG])
    file = Settings.read(source.folder / ADAPTER_CONFIG)
    base = file.value("base_model_name_or_path", str | None, None)
    if not has_weights:
        try:
            if not base:
                raise CheckpointError(f"{file.origin} names none in base_model_name_or_path.")
            found = open_source(
                base, None if os.path.exists(base) else file.value("revision", str | None, None)
            )
            if _has_adapter(found) or "config.json" not in found.file_names():
                raise CheckpointError(f"{found.name} is not a whole model in transformers' layout.")
        except CheckpointError as error:
            raise CheckpointError(f"{source.name} holds an adapter, whose base is needed. {error}") from None
        return found
    # Given a hub name, transformers ignores the repository's own weights and loads the adapter's base.
    # Such weights have often had the adapter merged in already, so adding it could count it twice.
    raise CheckpointError(
        f"{source.name} holds both full weights and an adapter ({ADAPTER_CONFIG}), and the weights may "
        f"already include it. For what transformers loads, serve its base, {base!r:.200}, with "
        f"lora_config.lora_dir={source.name}. Or download it into a folder: there the adapter is added to "
        f"the weights, unless you delete {ADAPTER_CONFIG}."
    )


def _quantization(source: Source, names: Collection[str], config: Settings) -> "Scheme | None":
    """Raises if the quantization is not implemented."""
    if key := next((key for key in _QUANTIZATION_KEYS if config.get(key) not in (None, {})), None):
        settings = Settings(config.value(key, dict[str, Any]), f"{key} in {config.origin}")
        if settings.get("quant_method") == "mxfp4" and config.get("model_type") == "gpt_oss":
            return None  # Its target reads the blocks and scales itself.
    elif name := next((name for name in _QUANTIZATION_FILES if name in names), None):
        # The file may have been left behind by a merge or a dequantization.
        if _holds_only_floats(source, names, config):
            return None
        source.fetch([name])
        settings = Settings.read(source.folder / name)
    else:
        return None
    from tailrace.checkpoint.quantized.scheme import read_scheme

    return read_scheme(settings, own_file=key is None)


def _holds_only_floats(source: Source, names: Collection[str], config: Settings) -> bool:
    """False if that would take a download."""
    paths = [source.folder / name for name in names if name.endswith(".safetensors")]
    if not paths or not all(path.exists() for path in paths):
        return False
    return all(each.dtype in FLOAT_FORMATS for each in find_tensors(source, config).values())


def missing_weights(source: Source) -> list[str]:
    """Also empty if the source has no weights that the load reads: it then fails with no download."""
    if isinstance(source, LocalFolder):
        return []
    if (gguf_file := gguf_model(source)) is not None:
        return source.missing(parts_of(gguf_file))
    names = source.file_names()
    entry = entry_file(source, read_config(source)) if "config.json" in names else None
    if entry is None:
        return []
    if not entry.endswith(".json"):
        return source.missing([entry])
    source.fetch([entry])
    index = source.folder / entry
    shards = sorted(set(Settings.read(index).value("weight_map", dict[str, str]).values()))
    for shard in shards:
        check_inside(index, shard)
    return source.missing(shards)
