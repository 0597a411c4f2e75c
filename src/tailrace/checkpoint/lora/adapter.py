"""An adapter's folder, checked against the model's modules, and merged into weights that it lies beside."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.lora.settings import LoraSettings
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.source import Source, open_source
from tailrace.checkpoint.tensor import FLOAT_FORMATS, ExpandingRef, TensorRef
from tailrace.checkpoint.weights import read_header
from tailrace.errors import CheckpointError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_NESTED = "model.language_model."
_TABLES = {"embed_tokens", "lm_head"}

# A mirror or a quantized copy adds such words to the name of the model that it holds.
_PACKAGING = re.compile(
    r"gguf|awq|gptq|bnb|unsloth|hf|meta|dynamic|(mx|nv)?fp\d+|b?f(16|32)|int\d|\dbit|w\da\d+"
)
_GGUF_ENDING = re.compile(r"([-_.](ud-)?i?q\d\w*)?(-\d{5}-of-\d{5})?([-_.]gguf)?$")

_TASKS = ("CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_CLS")


class Update(NamedTuple):
    """A module's output gains x @ down.T @ up.T. The scale is in `up`."""

    down: NDArray[np.float32]
    up: NDArray[np.float32]


Updates = Mapping[str, Update]
"""By module, in the order of their names."""


class PeftAdapter:
    """Opening reads no weights."""

    def __init__(self, place: str | Source, tasks: tuple[str, ...] = ("CAUSAL_LM",)) -> None:
        """A name is a folder's or a hub repository's. `tasks` are the values that `task_type` may have."""
        source = open_source(place, None) if isinstance(place, str) else place
        if not source.has_file(CONFIG_FILE):
            raise CheckpointError(f"{source.name} has no {CONFIG_FILE}, so it is not a PEFT adapter.")
        source.fetch([CONFIG_FILE])
        self.settings = LoraSettings(Settings.read(source.folder / CONFIG_FILE), tasks)
        if not source.has_file(WEIGHTS_FILE):
            pickled = " It has adapter_model.bin, but pickled weights can run code and are not read."
            raise CheckpointError(
                f"{source.name} has no {WEIGHTS_FILE}.{pickled * source.has_file('adapter_model.bin')}"
            )
        source.fetch([WEIGHTS_FILE])
        self.tensors = _pairs(read_header(source.folder / WEIGHTS_FILE))
        """By module: its lora_A and its lora_B."""
        self._models_names: dict[str, str] = {}

    def check_fit(self, shapes: Mapping[str, tuple[int, int]], *, may_omit: bool = False) -> None:
        """`shapes` has the outputs and the inputs of each module that can take an update.

        With `may_omit`, the adapter need not have tensors for all of them that its settings select.
        """
        if not any(module.startswith(_NESTED) for module in self.tensors):
            # transformers can load a checkpoint without its vision tower, and then names its modules so.
            self._models_names = {name.replace(_NESTED, "model."): name for name in shapes}
            shapes = {short: shapes[name] for short, name in self._models_names.items()}
        for module, (down, up) in self.tensors.items():
            if module not in shapes:
                raise CheckpointError(f"It changes {module!r:.200}, {_why_not(module, shapes)}.")
            if not self.settings.selects(module):
                raise CheckpointError(
                    f"It has tensors for {module!r}, which {CONFIG_FILE} leaves out by target_modules, "
                    "exclude_modules or layers_to_transform."
                )
            (outputs, inputs), rank = shapes[module], self.settings.rank(module)
            for tensor, shape in (down, (rank, inputs)), (up, (outputs, rank)):
                if tensor.shape != shape:
                    raise CheckpointError(
                        f"Tensor {tensor.name!r} has shape {list(tensor.shape)}, but this model and "
                        f"rank {rank} call for {list(shape)}."
                    )
        for module in shapes if self.settings.names_its_targets and not may_omit else ():
            if module not in self.tensors and self.settings.selects(module):
                raise CheckpointError(
                    f"Its target_modules include {module!r}, but it has no tensors for that. "
                    "It may be for a model with fewer layers."
                )

    def read(self) -> Updates:
        """After `check_fit`."""
        updates = {}
        for module, (down, up) in self.tensors.items():
            with np.errstate(over="ignore", invalid="ignore"):
                update = Update(down.read(), up.read() * np.float32(self.settings.scale(module)))
            if not all(np.isfinite(values).all() for values in update):
                raise CheckpointError(f"Its tensors for {module!r} hold values that are not finite.")
            updates[self._models_names.get(module, module)] = update
        return updates


def content_key(updates: Updates) -> bytes:
    """Equal only for adapters that compute the same."""
    digest = hashlib.sha256()
    for module, (down, up) in updates.items():
        digest.update(repr((module, down.shape, up.shape)).encode())
        digest.update(down.data)
        digest.update(up.data)
    return digest.digest()


def _pairs(tensors: list[TensorRef]) -> dict[str, tuple[TensorRef, TensorRef]]:
    sides: dict[str, dict[str, TensorRef]] = {}
    for tensor in tensors:
        if not _TABLES.isdisjoint(tensor.name.split(".")):
            raise CheckpointError(
                f"It has the tensor {tensor.name!r:.200}, but adapters of the embedding and of lm_head "
                "are not supported."
            )
        if not (name := _TENSOR_NAME.fullmatch(tensor.name)):
            raise CheckpointError(
                f"It has the tensor {tensor.name!r:.200}, but only base_model.model.<module>.lora_A.weight "
                "and lora_B.weight are supported."
            )
        if tensor.dtype not in FLOAT_FORMATS:
            raise CheckpointError(
                f"Tensor {tensor.name!r:.200} is {tensor.dtype}; supported: {', '.join(FLOAT_FORMATS)}."
            )
        sides.setdefault(name["module"], {})[name["side"]] = tensor
    if not sides:
        raise CheckpointError(f"Its {WEIGHTS_FILE} holds no tensors.")
    for module, found in sides.items():
        for side in {"A", "B"} - found.keys():
            raise CheckpointError(f"It lacks lora_{side} for {module!r:.200}.")
    return {module: (sides[module]["A"], sides[module]["B"]) for module in sorted(sides)}


def _why_not(module: str, shapes: Mapping[str, object]) -> str:
    if "experts" in module.split("."):
        return "but adapters of routed experts are not supported"
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in shapes)
    return f"which this model lacks or cannot adapt. Its layers can adapt {', '.join(kinds)}"


def is_same_model(first: str, second: str) -> bool:
    if os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second):
        return True
    return _words(first) == _words(second)


def _words(model: str) -> list[str]:
    path = os.path.expanduser(model)
    name = os.path.abspath(path) if os.path.exists(path) else re.sub(r":[\w.-]+$", "", model)
    parts = Path(name.replace("\\", "/").lower()).parts or ("",)
    cached = [part for part in parts if part.startswith("models--")]
    name = _GGUF_ENDING.sub("", cached[-1].rpartition("--")[2] if cached else parts[-1])
    return [word for word in re.split(r"[-_. ]+", name) if not _PACKAGING.fullmatch(word)]


@dataclass(frozen=True, kw_only=True)
class _Merged(TensorRef):
    """A float32 matrix plus its update."""

    is_derived: ClassVar[bool] = True
    base: TensorRef
    update: Update = field(compare=False, repr=False)

    def rows(self, start: int, stop: int) -> Self:
        update = self.update._replace(up=self.update.up[start:stop])
        return replace(super().rows(start, stop), base=self.base.rows(start, stop), update=update)

    def read(self) -> NDArray[np.float32]:
        return self.base.read() + self.update.up @ self.update.down

    def stored(self) -> NDArray[np.uint8]:
        return self.read().view(np.uint8)

    def check_quantizable(self, format: str) -> None:
        self.base.check_quantizable(format)


@dataclass(frozen=True, kw_only=True)
class _MergedNarrow(_Merged, ExpandingRef):
    """Of any other matrix. It is loaded as float16, since bfloat16 would round much of an update away."""

    def expanded(self, dtype: str) -> NDArray[Any]:
        with np.errstate(over="ignore"):
            values = self.read().astype(dtype, copy=False)
        if not np.isfinite(values).all():
            raise CheckpointError(
                f"With its adapter, tensor {self.name!r} has values beyond {dtype}. Set dtype to float32."
            )
        return values


def with_adapter_merged(source: Source, tensors: Mapping[str, TensorRef]) -> dict[str, TensorRef]:
    # transformers stacks routed experts into one tensor, so an adapter does not name them as the file does.
    shapes = {
        name.removesuffix(".weight"): (tensor.shape[0], tensor.shape[1])
        for name, tensor in tensors.items()
        if name.endswith(".weight") and len(tensor.shape) == 2 and "experts" not in name.split(".")
    }
    try:
        adapter = PeftAdapter(source, _TASKS)
        # The file may hold modules that training never saw, such as a vision tower or MTP layers.
        adapter.check_fit(shapes, may_omit=True)
        updates = adapter.read()
    except CheckpointError as error:
        raise CheckpointError(
            f"{source.name} has an adapter beside its weights, which cannot be applied. {error} Save the "
            "result of PEFT's merge_and_unload to a new folder or, to serve the weights alone, move "
            f"{CONFIG_FILE} away."
        ) from None
    merged = dict(tensors)
    for module, update in updates.items():
        base = tensors[f"{module}.weight"]
        kind, dtype = (_Merged, "float32") if base.dtype == "float32" else (_MergedNarrow, "merged")
        place = base.name, base.path, 0, base.nbytes, dtype, base.shape
        merged[base.name] = kind(*place, base=base, update=update)
    return merged
