"""An adapter's folder, checked against the modules of the model that is to run it."""

import hashlib
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.lora.settings import LoraSettings
from tailrace.checkpoint.safetensors import read_header
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.source import Source, open_source
from tailrace.checkpoint.tensor import FLOAT_FORMATS, TensorRef
from tailrace.errors import CheckpointError

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_NESTED = "model.language_model."
_TABLES = {"embed_tokens", "lm_head"}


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
