"""A PEFT adapter that is part of the model: it is merged into the weights as they are read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.lora import COMMON_VARIANTS, CONFIG_FILE, LoraSettings, Update, adapter_tensors
from tailrace.checkpoint.model_config import ModelConfig, decoder_section
from tailrace.checkpoint.source import Source
from tailrace.checkpoint.tensor import FLOAT_FORMATS, ExpandingRef, TensorRef
from tailrace.checkpoint.weights import EMBEDDING, HEAD, UnknownLayout, is_tied
from tailrace.errors import CheckpointError

_TASKS = ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS")
_TENSOR_NAME = re.compile(
    r"base_model\.model\.(?P<module>.+?)(\.base_layer)?\."
    r"(?:lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?|(?P<whole>[^.]+))"
)
# How transformers' name of a module may start, and how the file's then does. A checkpoint with a vision
# tower can be loaded without it, and older ones nest their modules the other way round.
_PREFIXES = (
    ("", ""),
    ("model.", "model.language_model."),
    ("model.language_model.", "language_model.model."),
    ("language_model.model.", "model.language_model."),
    ("", "language_model."),
    ("model.", ""),
)


@dataclass(frozen=True, kw_only=True)
class _Merged(TensorRef):
    """A float32 matrix plus its update."""

    is_derived: ClassVar[bool] = True
    base: TensorRef
    update: Update = field(compare=False, repr=False)

    def rows(self, start: int, stop: int) -> Self:
        down, up, magnitudes = self.update
        update = Update(down, up[start:stop], None if magnitudes is None else magnitudes[start:stop])
        return replace(super().rows(start, stop), base=self.base.rows(start, stop), update=update)

    def read(self) -> NDArray[np.float32]:
        down, up, magnitudes = self.update
        values = self.base.read() + up @ down
        if magnitudes is not None:
            norms = np.linalg.norm(values, axis=1)
            values *= (magnitudes / np.where(norms, norms, 1))[:, None]
        return values

    def stored(self) -> NDArray[np.uint8]:
        return self.read().view(np.uint8)

    def check_quantizable(self, format: str) -> None:
        self.base.check_quantizable(format)


@dataclass(frozen=True, kw_only=True)
class _MergedNarrow(_Merged, ExpandingRef):
    """Any other matrix plus its update. It loads as float16: bfloat16 would round much of the update away."""

    def expanded(self, dtype: str) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            values = self.read().astype(dtype, copy=False)
        if not np.isfinite(values).all():
            raise CheckpointError(
                f"With its adapter, tensor {self.name!r} has values beyond {dtype}. Set dtype to float32."
            )
        return values


class ModelAdapter:
    """Opening downloads the adapter, since its tensors tell the size of the vocabulary."""

    def __init__(self, source: Source) -> None:
        self.source = source
        source.fetch([CONFIG_FILE])
        self.file = Settings.read(source.folder / CONFIG_FILE)
        self.tensors = adapter_tensors(source)
        tables = (f".{EMBEDDING}.weight", f".{HEAD}.weight")
        self.vocab_size: int | None = next(
            (
                each.shape[0]
                for each in self.tensors
                if each.name.replace(".base_layer", "").endswith(tables) and len(each.shape) == 2
            ),
            None,
        )
        """If it holds a whole embedding or lm_head, which training may have resized."""

    def resized(self, config: ModelConfig) -> ModelConfig:
        if self.vocab_size is None:
            return config
        if "vocab_size" in (nested := decoder_section(config)) and "text_config" in config:
            config = config.overridden(text_config=nested | {"vocab_size": self.vocab_size})
        return config.overridden(vocab_size=self.vocab_size) if "vocab_size" in config else config

    def merged_into(self, tensors: Mapping[str, TensorRef], config: Settings) -> dict[str, TensorRef]:
        try:
            return self._merge(dict(tensors), config)
        except CheckpointError as error:
            kind = CheckpointError if isinstance(error, _NotFinite) else UnknownLayout
            raise kind(f"The adapter in {self.source.name} cannot be merged as it loads. {error}") from None

    def _merge(self, tensors: dict[str, TensorRef], config: Settings) -> dict[str, TensorRef]:
        settings = LoraSettings(self.file, _TASKS, COMMON_VARIANTS)
        wholes, updates = self._sorted()
        tied = self._untie(tensors, config)
        copied = tuple(self.file.value("modules_to_save", list[str] | None, None) or ())
        # A tensor overwrites the base's, tied or not. Then each of `modules_to_save` gets its own copy.
        for module, leaf in sorted(wholes, key=lambda key: key[0].endswith(copied)):
            name = _name_in(tensors, f"{module}.{leaf}")
            for each in tied if name in tied and not module.endswith(copied) else [name]:
                tensors[each] = replace(wholes[module, leaf], name=each)
        for module, parts in updates.items():
            name = _name_in(tensors, f"{module}.weight")
            tensors[name] = _merged(tensors[name], module, parts, settings, self.file.get("use_dora"))
        return tensors

    def _sorted(self) -> tuple[dict[tuple[str, str], TensorRef], dict[str, dict[str, TensorRef]]]:
        """The tensors that replace the base's, by module and leaf, and each module's LoRA tensors."""
        wholes = {}
        updates: dict[str, dict[str, TensorRef]] = {}
        for tensor in self.tensors:
            if not (name := _TENSOR_NAME.fullmatch(tensor.name)) or tensor.dtype not in FLOAT_FORMATS:
                raise CheckpointError(f"It has the tensor {tensor.name!r:.200}, in {tensor.dtype}.")
            if name["part"]:
                updates.setdefault(name["module"], {})[name["part"]] = tensor
            else:
                wholes[name["module"], name["whole"]] = tensor
        return wholes, updates

    def _untie(self, tensors: dict[str, TensorRef], config: Settings) -> list[str]:
        """If the adapter changes a tied embedding or lm_head, separates the two and returns their names."""
        embedding = min((name for name in tensors if name.endswith(f"{EMBEDDING}.weight")), default=None)
        if embedding is None or all({EMBEDDING, HEAD}.isdisjoint(t.name.split(".")) for t in self.tensors):
            return []
        head = "language_model." * embedding.startswith("language_model.") + f"{HEAD}.weight"
        if head in tensors and not is_tied(config):
            return []
        if self.file.get("ensure_weight_tying"):
            raise CheckpointError("It sets ensure_weight_tying.")
        tensors.setdefault(head, replace(tensors[embedding], name=head))
        return [embedding, head]


class _NotFinite(CheckpointError):
    """No other backend would do better."""


def _name_in(tensors: Mapping[str, TensorRef], name: str) -> str:
    names = (new + name.removeprefix(old) for old, new in _PREFIXES if name.startswith(old))
    # transformers stacks routed experts into one tensor, so an adapter does not name them as the file does.
    if (found := next(filter(tensors.__contains__, names), None)) is None or "experts" in name.split("."):
        raise CheckpointError(f"It changes {name!r:.200}, which the base does not store under that name.")
    return found


def _merged(
    base: TensorRef, module: str, parts: Mapping[str, TensorRef], settings: LoraSettings, is_dora: object
) -> TensorRef:
    if len(base.shape) != 2 or not settings.selects(module):
        raise CheckpointError(f"It has tensors for {module!r}, which is not a matrix that it targets.")
    (rows, columns), rank = base.shape, settings.rank(module)
    is_embedding = "embedding_A" in parts and not is_dora
    shapes: dict[str, tuple[int, ...]] = {"A": (rank, columns), "B": (rows, rank)}
    if is_embedding:
        shapes = {"embedding_A": (rank, rows), "embedding_B": (columns, rank)}
    elif is_dora:
        shapes["magnitude_vector"] = (rows,)
    if (found := {part: tensor.shape for part, tensor in parts.items()}) != shapes:
        raise CheckpointError(f"For {module!r} it has the shapes {found}, but the base calls for {shapes}.")
    first, second, *rest = (parts[part].read() for part in shapes)
    down, up = (second.T, first.T) if is_embedding else (first, second)
    with np.errstate(over="ignore", invalid="ignore"):
        update = Update(down, up * np.float32(settings.scale(module)), *rest)
    if not all(np.isfinite(values).all() for values in (update.down, update.up, *rest)):
        raise _NotFinite(f"Its tensors for {module!r} hold values that are not finite.")
    kind, dtype = (_Merged, "float32") if base.dtype == "float32" else (_MergedNarrow, "merged")
    place = base.name, base.path, 0, base.nbytes, dtype, base.shape
    return kind(*place, base=base, update=update)
