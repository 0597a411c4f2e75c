"""The adapters of `lora_config`. A forward pass has one adapter or none, which is swapped in around it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tailrace.backends.autodeploy.model import Model
from tailrace.backends.autodeploy.weights import Weight
from tailrace.errors import CheckpointError

if TYPE_CHECKING:
    from tailrace.checkpoint.lora import Update, Updates


class Overrides:
    """Entries that replace those of some modules' own dicts: `forward` methods, and parameters."""

    def __init__(self) -> None:
        self.entries: list[tuple[dict[str, Any], str, Any]] = []

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = [(table, key, table.get(key)) for table, key, _ in self.entries]
        try:
            for table, key, value in self.entries:
                table[key] = value
            yield
        finally:
            for table, key, value in before:
                if value is None:
                    table.pop(key, None)
                else:
                    table[key] = value


class Adaptable:
    """The language model's modules. A vision tower runs on another thread, so it takes no adapter."""

    def __init__(self, model: Model) -> None:
        """Make it before the weights are packed: DoRA needs them as they are in the checkpoint."""
        self._model, root = model, model.module
        own = {*(root.get_decoder() if model.image_token is not None else root).modules()}
        own.add(root.get_output_embeddings())
        self._modules: dict[str, Any] = {name: each for name, each in root.named_modules() if each in own}
        self._matrices = {
            name: module.weight.stored.matrices
            for name, module in self._modules.items()
            if type(module).forward in (nn.Linear.forward, Conv1D.forward)
            and isinstance(module.weight, Weight)
        }
        self.shapes: dict[str, tuple[int, int]] = {}
        for name, matrices in self._matrices.items():
            rows, columns = matrices.shape
            self.shapes[name] = (
                (columns, rows) if isinstance(self._modules[name], Conv1D) else (rows, columns)
            )
        # A step may have another adapter swapped in while one loads, so the modules are not asked then.
        self._forwards: dict[str, Callable[..., Tensor]] = {}

    def note_forwards(self) -> None:
        """Call it once the weights are packed, before the first step."""
        self._forwards = {name: self._modules[name].forward for name in self.shapes}

    def load(self, updates: "Updates") -> Overrides:
        overrides, forwards = Overrides(), dict(self._forwards)
        for name, values in updates.items():
            if isinstance(values, np.ndarray):
                path, _, leaf = name.rpartition(".")
                module = self._modules.get(path)
                if module is None or (own := module._parameters.get(leaf)) is None:
                    raise CheckpointError(f"It replaces {name!r:.200}, which the language model lacks.")
                if own.shape != values.shape:
                    raise CheckpointError(
                        f"Its {name!r} has shape {list(values.shape)}, but the model has {list(own.shape)}. "
                        "If it adds tokens, serve the adapter as the model."
                    )
                # Our kernels' shortcut for `forward` holds the base's weight, so the class's own is used.
                forwards[path] = partial(type(module).forward, module)
                tensor = torch.tensor(values, dtype=own.dtype, device=self._model.place)
                overrides.entries.append((module._parameters, leaf, tensor))
                overrides.entries.append((vars(module), "forward", forwards[path]))
        for name, update in updates.items():
            if not isinstance(update, np.ndarray):
                module, place = self._modules[name], self._model.place
                down, up = (torch.tensor(each, device=place) for each in (update.down, update.up))
                scales = self._dora_scales(name, update, updates.get(f"{name}.weight"))
                forward = partial(_adapted, module, forwards[name], down, up, scales)
                overrides.entries.append((vars(module), "forward", forward))
        return overrides

    def _dora_scales(self, name: str, update: "Update", replaced: object) -> Tensor | None:
        if update.magnitudes is None:
            return None
        base = torch.tensor(replaced) if isinstance(replaced, np.ndarray) else self._matrices[name].read()
        base = base.T if isinstance(self._modules[name], Conv1D) else base
        norms = (base + torch.tensor(update.up) @ torch.tensor(update.down)).norm(dim=1)
        scales: Tensor = torch.tensor(update.magnitudes) / norms.where(norms > 0, 1)
        return scales.to(self._model.place)


def _adapted(
    module: Any, forward: Callable[..., Tensor], down: Tensor, up: Tensor, scales: Tensor | None, x: Tensor
) -> Tensor:
    base = forward(x)
    y = base + x.float() @ down.T @ up.T
    if scales is not None:  # DoRA scales the product, and not the bias.
        y = y * scales if module.bias is None else (y - module.bias) * scales + module.bias
    return y.to(base.dtype)
