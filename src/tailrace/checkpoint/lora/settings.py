"""adapter_config.json: which modules an adapter changes, and each one's rank and scale."""

import math
import reprlib
import time
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import regex

from tailrace.checkpoint.settings import Settings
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
_PATTERN_SECONDS = 5
_LAYER_NUMBER = r".*?\.[^.]*\.(?P<layer>\d+)\."


class LoraSettings:
    def __init__(self, file: Settings, tasks: tuple[str, ...] = ("CAUSAL_LM",)) -> None:
        _refuse_variants(file, tasks)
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
        """`re` could hold the GIL for hours, and with it every stream."""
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
        raise refusal("bias", "Trained biases are not supported: merge the adapter into its base")
    if file.get("init_lora_weights") not in _STARTS_THAT_KEEP_THE_BASE:
        raise refusal(
            "init_lora_weights",
            "Such an adapter needs a changed base: merge it, or save it with PEFT's "
            "path_initial_model_for_weight_conversion",
        )
    # A key that we do not know may be a later variant, so it too must be off.
    for key, value in file.items():
        if value and key in _VARIANTS:
            raise refusal(key, f"{_VARIANTS[key]} not supported: merge the adapter into its base")
        if value and key not in _READ | _WITHOUT_EFFECT:
            raise refusal(key, "Merge such a variant into its base, or remove the key if it is only a note")
