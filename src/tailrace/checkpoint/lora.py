"""PEFT LoRA adapters: adapter_config.json, their tensors, and the checks against a model."""

import hashlib
import math
import os
import re
import reprlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import regex
from numpy.typing import NDArray

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.source import Source, open_source
from tailrace.checkpoint.tensor import FLOAT_FORMATS, TensorRef
from tailrace.checkpoint.weights import UNUSED, read_tensors
from tailrace.errors import CheckpointError

_Rank = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
_Alpha = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
_Names = str | list[str] | None

_READ = {
    *("peft_type", "task_type", "base_model_name_or_path", "bias", "init_lora_weights"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
}
# These are about training or bookkeeping, or only go with a variant that is refused by its own key.
# PEFT itself turns fan_in_fan_out off for a linear layer.
_WITHOUT_EFFECT = {
    *("lora_dropout", "inference_mode", "peft_version", "auto_mapping", "revision", "runtime_config"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying", "fan_in_fan_out"),
}
# The others, such as PiSSA, take the adapter's starting values out of the base's weights.
_STARTS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_VARIANTS = {
    "use_dora": "DoRA is",
    "modules_to_save": "Whole modules are",
    "lora_bias": "Biases are",
    "trainable_token_indices": "Trained embeddings are",
    "target_parameters": "Adapters of experts and other bare parameters are",
    "alora_invocation_tokens": "Activated LoRA is",
}
COMMON_VARIANTS = ("use_dora", "modules_to_save", "bias")
"""Autodeploy takes these in `lora_config`, and a native target only in an adapter that is the model."""
_PATTERN_SECONDS = 5
_LAYER_NUMBER = r".*?\.[^.]*\.(?P<layer>\d+)\."

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_SERVE_IT = "serve the adapter as the model, in place of its base"

_TENSOR_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")
_VARIANT_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>(?:(?!\.lora_).)+?)(\.base_layer)?\."
    r"(?:lora_magnitude_vector(\.weight)?|(?!lora_)(?P<leaf>[^.]+))"
)
# The language model of a checkpoint with a vision tower, as transformers has named it at different times.
# The last is its name when it is loaded without the tower.
_DECODER = re.compile(r"^(model\.language_model|language_model\.model|model)\.(?=layers\.)")
_TABLES = {"embed_tokens", "lm_head"}

# A mirror or a quantized copy adds such words to the name of the model that it holds.
_PACKAGING = re.compile(
    r"gguf|awq|gptq|bnb|unsloth|hf|meta|dynamic|(mx|nv)?fp\d+|b?f(16|32)|int\d|\dbit|w\da\d+"
)
_GGUF_ENDING = re.compile(r"([-_.](ud-)?i?q\d\w*)?(-\d{5}-of-\d{5})?([-_.]gguf)?$")


class LoraSettings:
    def __init__(
        self, file: Settings, tasks: tuple[str, ...] = ("CAUSAL_LM",), variants: Collection[str] = ()
    ) -> None:
        """`task_type` may be any of `tasks`. `variants` are the keys that the caller itself honours."""
        _refuse_variants(
            Settings({key: file[key] for key in file if key not in variants}, file.origin), tasks
        )
        self._file = file
        self._seconds_left: float = _PATTERN_SECONDS
        self.base: str | None = file.value("base_model_name_or_path", str | None, None)
        self._rank: int = file.value("r", _Rank, 8)
        self._alpha: float = file.value("lora_alpha", _Alpha, 8)
        self._is_stabilized = bool(file.value("use_rslora", bool | None, None))
        self._ranks: dict[str, int] = file.value("rank_pattern", dict[str, _Rank] | None, None) or {}
        self._alphas: dict[str, float] = file.value("alpha_pattern", dict[str, _Alpha] | None, None) or {}
        self._targets: _Names = file.value("target_modules", _Names, None)
        self._excluded: _Names = file.value("exclude_modules", _Names, None)
        layers = file.value("layers_to_transform", int | list[int] | None, None)
        self._layers: list[int] = [layers] if isinstance(layers, int) else layers or []
        lists = file.value("layers_pattern", _Names, None) or []
        self._layer_lists: list[str] = [lists] if isinstance(lists, str) else lists

    @property
    def names_its_targets(self) -> bool:
        """If not, PEFT chose them, and only the tensors tell which they are."""
        return self._targets not in (None, "all-linear")

    def rank(self, module: str) -> int:
        return int(self._patterned("rank_pattern", self._ranks, module, self._rank))

    def scale(self, module: str) -> float:
        alpha, rank = self._patterned("alpha_pattern", self._alphas, module, self._alpha), self.rank(module)
        return float(alpha / (math.sqrt(rank) if self._is_stabilized else rank))

    def selects(self, module: str) -> bool:
        if self._is_among("exclude_modules", self._excluded, module):
            return False
        if self.names_its_targets and not self._is_among("target_modules", self._targets, module):
            return False
        # A pattern, or a module's whole name, overrules the choice of layers.
        is_by_ending = isinstance(self._targets, list) and module not in self._targets
        return not (self._layers and is_by_ending) or self._layer_of(module) in self._layers

    def _layer_of(self, module: str) -> int | None:
        patterns = [rf"(?:.*?\.)??{name}\.(?P<layer>\d+)\." for name in self._layer_lists] or [_LAYER_NUMBER]
        found = (self._match("layers_pattern", pattern, module, regex.match) for pattern in patterns)
        number = next((match["layer"] for match in found if match), None)
        return None if number is None else int(number)

    def _is_among(self, key: str, names: _Names, module: str) -> bool:
        if isinstance(names, str):
            return bool(self._match(key, names, module))
        return any(f".{module}".endswith(f".{name}") for name in names or ())

    def _patterned(self, key: str, values: dict[str, Any], module: str, default: float) -> Any:
        fitting = (each for each in values if self._match(key, rf"(.*\.)?({each})", module))
        return values.get(next(fitting, module), default)

    def _match(self, key: str, pattern: str, module: str, how: Callable[..., Any] = regex.fullmatch) -> Any:
        """Has a time limit: a bad pattern in `re` could hold the GIL for hours and stall every stream."""
        began, where = time.thread_time(), f"{self._file.origin}: '{key}'"
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            return how(pattern, module, timeout=self._seconds_left, concurrent=True)
        except TimeoutError:
            raise CheckpointError(f"{where} takes over {_PATTERN_SECONDS} s to match.") from None
        except (regex.error, RecursionError, OverflowError) as error:
            raise CheckpointError(f"{where} is no regular expression: {error}.") from None
        finally:
            self._seconds_left -= time.thread_time() - began


def _refuse_variants(file: Settings, tasks: tuple[str, ...]) -> None:
    def refusal(key: str, reason: str) -> CheckpointError:
        return CheckpointError(f"{file.origin} sets {key!r:.100} to {reprlib.repr(file[key])}. {reason}.")

    if file.value("peft_type", str) != "LORA":
        raise refusal("peft_type", "Only 'LORA' is supported")
    if file.get("task_type") not in (None, *tasks):
        raise refusal("task_type", f"Only {' or '.join(map(repr, tasks))} is supported")
    if file.get("bias") not in (None, "none"):
        raise refusal("bias", f"Trained biases are not supported here: {_SERVE_IT}")
    if file.get("init_lora_weights") not in _STARTS_THAT_KEEP_THE_BASE:
        raise refusal(
            "init_lora_weights",
            f"Such an adapter needs a changed base: {_SERVE_IT}, or save it with PEFT's "
            "path_initial_model_for_weight_conversion",
        )
    # A key that we do not know may be a later variant, so it too must be off.
    for key, value in file.items():
        if value and key in _VARIANTS:
            raise refusal(key, f"{_VARIANTS[key]} not supported here: {_SERVE_IT}")
        if value and key not in _READ | _WITHOUT_EFFECT:
            raise refusal(key, "Merge such a variant into its base, or remove the key if it is only a note")


class Update(NamedTuple):
    """A module's output gains x @ down.T @ up.T. The scale is in `up`."""

    down: NDArray[np.float32]
    up: NDArray[np.float32]
    magnitudes: NDArray[np.float32] | None = None
    """For DoRA: the norm that each row of the updated matrix is scaled to."""


Updates = Mapping[str, Update | NDArray[np.float32]]
"""Each module's update. For autodeploy, also the values that replace a parameter, under its name."""


class PeftAdapter:
    """Opening reads no weights."""

    def __init__(self, place: str, *, with_variants: bool = False) -> None:
        """`place` is a folder or a hub repository. `with_variants` allows `COMMON_VARIANTS`, and lm_head."""
        source = open_source(place, None)
        if not source.has_file(CONFIG_FILE):
            raise CheckpointError(f"{source.name} has no {CONFIG_FILE}, so it is not a PEFT adapter.")
        source.fetch([CONFIG_FILE])
        file = Settings.read(source.folder / CONFIG_FILE)
        self.settings = LoraSettings(file, variants=COMMON_VARIANTS if with_variants else ())
        self._is_dora = bool(file.get("use_dora"))
        self._magnitudes: dict[str, TensorRef] = {}
        self.wholes: dict[str, TensorRef] = {}
        """The tensors that replace the model's parameters, by those parameters' names."""
        rest = []
        for tensor in adapter_tensors(source):
            if not _TABLES.isdisjoint(tensor.name.split(".")) and (
                not with_variants or file.get("ensure_weight_tying") or ".lora_embedding_" in tensor.name
            ):
                raise CheckpointError(
                    f"It has the tensor {tensor.name!r:.200}, but adapters of the embedding and of lm_head "
                    f"are not supported here: {_SERVE_IT}."
                )
            if not with_variants or not (name := _VARIANT_TENSOR.fullmatch(tensor.name)):
                rest.append(tensor)
            elif name["leaf"]:
                self.wholes[f"{name['module']}.{name['leaf']}"] = tensor
            else:
                self._magnitudes[name["module"]] = tensor
        self.tensors = _pairs(rest)
        """By module: its lora_A and its lora_B."""
        self._models_names: dict[str, str] = {}

    def check_fit(self, shapes: Mapping[str, tuple[int, int]]) -> None:
        """`shapes` has the outputs and the inputs of each module that can take an update.

        It drops the updates of the modules that are `UNUSED`.
        """
        if own := next(filter(None, map(_DECODER.match, self.tensors)), None):
            self._models_names = {_DECODER.sub(own[0], name): name for name in shapes}
            shapes = {known: shapes[name] for known, name in self._models_names.items()}
        self.tensors = {name: pair for name, pair in self.tensors.items() if shapes.get(name) != UNUSED}
        shapes = {name: shape for name, shape in shapes.items() if shape != UNUSED}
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
        wanted = {module: up.shape[:1] for module, (_, up) in self.tensors.items() if self._is_dora}
        if {module: tensor.shape for module, tensor in self._magnitudes.items()} != wanted:
            raise CheckpointError("Its lora_magnitude_vector tensors do not agree with use_dora and lora_B.")
        for module in shapes if self.settings.names_its_targets else ():
            is_changed = module in self.tensors or f"{module}.weight" in self.wholes
            if not is_changed and self.settings.selects(module):
                raise CheckpointError(
                    f"Its target_modules include {module!r}, but it has no tensors for that. "
                    "It may be for a model with fewer layers."
                )

    def read(self) -> Updates:
        """Call `check_fit` first."""
        updates: dict[str, Update | NDArray[np.float32]] = {
            name: tensor.read() for name, tensor in sorted(self.wholes.items())
        }
        for module, (down, up) in self.tensors.items():
            magnitudes = self._magnitudes[module].read() if self._is_dora else None
            with np.errstate(over="ignore", invalid="ignore"):
                update = Update(down.read(), up.read() * np.float32(self.settings.scale(module)), magnitudes)
            updates[self._models_names.get(module, module)] = update
        for name, each in updates.items():
            if not all(np.isfinite(values).all() for values in _arrays(each)):
                raise CheckpointError(f"Its tensors for {name!r} hold values that are not finite.")
        return updates


def _arrays(update: Update | NDArray[np.float32]) -> list[NDArray[np.float32]]:
    return [each for each in update if each is not None] if isinstance(update, Update) else [update]


def why_not_native(adapters: Iterable[tuple[str, str]]) -> str | None:
    """Whether one of these named adapters is of a variant that autodeploy takes. Faults show as it loads."""
    for name, place in adapters:
        with suppress(CheckpointError):
            (source := open_source(place, None)).fetch([CONFIG_FILE])
            file = Settings.read(source.folder / CONFIG_FILE)
            keys = [key for key in COMMON_VARIANTS if file.get(key) and file[key] != "none"]
            if isinstance(targets := file.get("target_modules"), list) and "lm_head" in targets:
                keys.append("lm_head in target_modules")
            if keys:
                return f"The adapter {name!r:.200} sets {keys[0]}, which no native target takes."
    return None


def adapter_tensors(source: Source) -> list[TensorRef]:
    if (name := next(filter(source.has_file, WEIGHTS_FILES), None)) is None:
        raise CheckpointError(f"{source.name} has {CONFIG_FILE}, but no {' or '.join(WEIGHTS_FILES)}.")
    source.fetch([name])
    if not (tensors := read_tensors(source.folder / name)):
        raise CheckpointError(f"{source.folder / name} holds no tensors.")
    names = {tensor.name for tensor in tensors}
    return [each for each in tensors if not is_duplicate(each.name, names)]


def is_duplicate(name: str, names: Collection[str]) -> bool:
    """With a resized vocabulary, PEFT also saves both inner modules of a table in `modules_to_save`."""
    outer = re.sub(r"\.(modules_to_save|original_module)\.", ".", name)
    return outer != name and outer in names


def content_key(updates: Updates) -> bytes:
    """Equal only for adapters that compute the same."""
    digest = hashlib.sha256()
    for name, update in updates.items():
        arrays = _arrays(update)
        digest.update(repr((name, *(each.shape for each in arrays))).encode())
        for each in arrays:
            digest.update(each.data)
    return digest.digest()


def _pairs(tensors: list[TensorRef]) -> dict[str, tuple[TensorRef, TensorRef]]:
    sides: dict[str, dict[str, TensorRef]] = {}
    for tensor in tensors:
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
