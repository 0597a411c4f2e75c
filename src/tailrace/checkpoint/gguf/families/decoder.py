"""What all GGUF families share: the common keys, and renaming tensors to transformers' layout."""

import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from msgspec import Meta

from tailrace.checkpoint.gguf.keys import Keys, rope_parameters
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_LAYER_TENSOR = re.compile(r"blk\.([0-9]{1,9})\.(.*?)(\.weight|\.bias)?", re.DOTALL)

EPSILON = "attention.layer_norm_rms_epsilon"
WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
SHARED_EXPERT = {f"ffn_{part}_shexp": f"{part}_proj" for part in ("gate", "up", "down")}


@dataclass(frozen=True, slots=True)
class ComputedRef(TensorRef):
    """A few numbers that the file holds in another form. They are only ever read whole."""

    lies_in_file: ClassVar[bool] = False
    compute: "Callable[[], NDArray[Any]]" = field(kw_only=True, compare=False)

    def stored(self) -> "NDArray[np.uint8]":
        return self.compute().reshape(self.shape[0], -1).view("u1")


class TensorTable:
    """A tensor that we do not know keeps its name, and the loader then refuses it."""

    def __init__(self, stored: Mapping[str, TensorRef]) -> None:
        self.tensors = dict(stored)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def add(self, name: str, tensor: TensorRef) -> None:
        if name in self.tensors:
            raise CheckpointError(f"{tensor.path} holds tensor {name!r} under two names.")
        self.tensors[name] = replace(tensor, name=name)

    def in_layers(self, *modules: str) -> list[tuple[int, str, str, TensorRef]]:
        """The layer, module and ending of each tensor of these modules; with none, of every module."""
        matches = ((_LAYER_TENSOR.fullmatch(name), tensor) for name, tensor in self.tensors.items())
        return [
            (int(match[1]), match[2], match[3] or "", tensor)
            for match, tensor in matches
            if match and (not modules or match[2] in modules)
        ]

    def drop(self, is_unused: Callable[[int, str], bool]) -> None:
        """By layer and module."""
        for layer, module, _, tensor in self.in_layers():
            if is_unused(layer, module):
                del self.tensors[tensor.name]

    def split(self, fused: str, parts: Mapping[str, int], layers: Container[int] | None = None) -> None:
        """Splits a fused module into modules with the given numbers of rows, by default in all layers."""
        for layer, _, ending, tensor in self.in_layers(fused):
            if layers is not None and layer not in layers:
                continue
            del self.tensors[tensor.name]
            for module, part in zip(parts, _cut(tensor, list(parts.values())), strict=True):
                self.add(f"blk.{layer}.{module}{ending}", part)

    def interleave(self, modules: Sequence[str], head_dim: int) -> None:
        for *_, tensor in self.in_layers(*modules):
            if tensor.shape[0] % head_dim:
                raise CheckpointError(
                    f"Tensor {tensor.name!r} in {tensor.path} has {tensor.shape[0]} rows, "
                    f"which do not divide into heads of {head_dim}."
                )
            self.tensors[tensor.name] = replace(tensor, interleaved_head_dim=head_dim)

    def reshape(self, module: str, shape_of: Callable[[tuple[int, ...]], tuple[int, ...]]) -> None:
        """The last axis stays, so that quantized blocks do."""
        for *_, tensor in self.in_layers(module):
            self.tensors[tensor.name] = replace(tensor, shape=shape_of(tensor.shape))

    def undo(self, tensor: TensorRef, function: "Callable[[NDArray[np.float32]], NDArray[Any]]") -> None:
        """`function` gives the values that the converter started from."""
        place = tensor.name, tensor.path, 0, 4 * math.prod(tensor.shape), "float32", tensor.shape
        self.tensors[tensor.name] = ComputedRef(*place, compute=lambda: function(tensor.read()))

    def lower_norms(self, is_raised: Callable[[str], bool]) -> None:
        """Where a norm multiplies by 1 + its weights, the converter adds the 1."""
        for name, tensor in list(self.tensors.items()):
            if is_raised(name):
                self.undo(tensor, lambda values: values - 1)

    def restore_log_rates(self) -> None:
        """The converter stores a recurrent layer's `A_log` as -exp(A_log), in `ssm_a`."""
        for *_, tensor in self.in_layers("ssm_a"):
            self.undo(tensor, partial(_log_rates, tensor))

    def rename(self, outer: Mapping[str, str], in_layer: Mapping[str, str]) -> None:
        """`in_layer` has whole names, or else modules."""
        names = {name: new for name, new in outer.items() if name in self.tensors}
        for layer, module, ending, tensor in self.in_layers():
            if new := in_layer.get(module + ending) or (module in in_layer and in_layer[module] + ending):
                names[tensor.name] = f"model.layers.{layer}.{new}"
        for name, new in names.items():
            self.add(new, self.tensors.pop(name))

    def unstack(self, module: str, count: int, names: Sequence[str]) -> None:
        """Gives each of `count` experts its own gate, up and down matrices, called `names`."""
        gate, up, down = names
        experts = f"{module}.experts" if module else "experts"
        stacks = {"gate": [gate], "up": [up], "gate_up": [gate, up], "down": [down]}
        held = {f"ffn_{kind}_exps": own for kind, own in stacks.items()}
        for layer, stack, ending, tensor in self.in_layers(*held):
            if tensor.shape[0] != count or len(tensor.shape) != (2 if ending == ".bias" else 3):
                raise CheckpointError(
                    f"Tensor {tensor.name!r} in {tensor.path} has shape {list(tensor.shape)}, "
                    f"which is not a stack of {count} experts."
                )
            del self.tensors[tensor.name]
            own = held[stack]
            for expert, whole in enumerate(tensor.matrices()):
                parts = [whole] if len(own) == 1 else _cut(whole, [whole.shape[0] // 2] * 2)
                for name, part in zip(own, parts, strict=True):
                    self.add(f"model.layers.{layer}.{experts}.{expert}.{name}{ending}", part)


def _log_rates(tensor: TensorRef, negated: "NDArray[np.float32]") -> "NDArray[np.float32]":
    import numpy as np

    if not (negated < 0).all():
        raise CheckpointError(f"{tensor.path} has a tensor ssm_a with a number that is not negative.")
    return np.log(-negated)


def _cut(tensor: TensorRef, sizes: Sequence[int]) -> list[TensorRef]:
    if tensor.shape[0] != sum(sizes):
        raise CheckpointError(
            f"Tensor {tensor.name!r} in {tensor.path} has {tensor.shape[0]} rows, "
            f"but its parts have {' + '.join(map(str, sizes))}."
        )
    return [tensor.rows(sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


class Decoder:
    """The constructor reads the metadata keys, and `convert` renames the tensors. A family extends both."""

    architecture: ClassVar[str]
    model_type: ClassVar[str]
    reads: ClassVar[tuple[str, ...]] = ()
    """The keys that this family reads and other families refuse."""
    outer_names: ClassVar[dict[str, str]] = {
        "token_embd.weight": "model.embed_tokens.weight",
        "output_norm.weight": "model.norm.weight",
        "output.weight": "lm_head.weight",
    }
    layer_names: ClassVar[dict[str, str]] = {
        "attn_norm": "input_layernorm",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.o_proj",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "ffn_norm": "post_attention_layernorm",
        "ffn_gate": "mlp.gate_proj",
        "ffn_up": "mlp.up_proj",
        "ffn_down": "mlp.down_proj",
        "ffn_gate_inp": "mlp.gate",
    }
    expert_module = "mlp"
    expert_names = ("gate_proj", "up_proj", "down_proj")

    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.hidden_size, self.heads = keys.size("embedding_length"), keys.size("attention.head_count")
        self.head_dim = keys.size("attention.key_length", self.hidden_size // self.heads)
        self.context, self.experts = keys.size("context_length"), keys.count("expert_count")
        # The last blocks may be MTP layers.
        self.blocks = keys.value("block_count", Annotated[int, Meta(ge=1, le=2**14)])
        self.layers = self.blocks - keys.count("nextn_predict_layers")
        if self.layers < 1:
            keys.refuse("nextn_predict_layers")
        self.kv_heads = self.read_kv_heads()
        self.config: dict[str, Any] = {
            "architectures": [self.architecture],
            "model_type": self.model_type,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.context,
            "rms_norm_eps": keys.value(self.epsilon_key(), Annotated[float, Meta(ge=0, le=1)]),
        }
        if self.experts:
            self.config.update(num_experts=self.experts, num_experts_per_tok=keys.size("expert_used_count"))
        self.read_heads()
        self.read_windows()
        self.read_mlp()

    def epsilon_key(self) -> str:
        return EPSILON

    def read_kv_heads(self) -> int:
        return self.keys.size("attention.head_count_kv", self.heads)

    def read_heads(self) -> None:
        if self.head_dim % 2 or not self.head_dim:
            raise CheckpointError(
                f"{self.keys.origin} has heads of {self.head_dim}, and RoPE needs an even size."
            )
        for key in "attention.value_length", "rope.dimension_count":
            self.keys.require(key, self.head_dim)

    def read_windows(self) -> None:
        if self.window():
            self.keys.refuse(WINDOW)

    def read_mlp(self) -> None:
        self.config["intermediate_size"] = self.keys.size("feed_forward_length")

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        """Takes the tensors that hold its factors."""
        return rope_parameters(self.keys, self.head_dim, self.context)

    def rearrange(self, table: TensorTable) -> None:
        """Runs while the tensors still have their GGUF names."""
        keys = self.kv_heads * self.head_dim
        table.split("attn_qkv", {"attn_q": self.heads * self.head_dim, "attn_k": keys, "attn_v": keys})

    def convert(self, stored: Mapping[str, TensorRef]) -> tuple[ModelConfig, dict[str, TensorRef]]:
        if "token_embd.weight" not in stored:
            raise CheckpointError(f"{self.keys.origin} lacks the tensor 'token_embd.weight'.")
        table = TensorTable(stored)
        table.drop(lambda layer, _: self.layers <= layer < self.blocks)
        self.rearrange(table)
        config = self.config | {
            "vocab_size": stored["token_embd.weight"].shape[0],
            "rope_parameters": self.read_rope(table),
            "tie_word_embeddings": "output.weight" not in table,
            "attention_bias": "blk.0.attn_q.bias" in table,
            "mlp_bias": "blk.0.ffn_up.bias" in table,
        }
        table.rename(self.outer_names, self.layer_names)
        if self.experts:
            table.unstack(self.expert_module, self.experts, self.expert_names)
        return ModelConfig(config, self.keys.origin), table.tensors

    def window(self) -> int | None:
        window: int = self.keys.value(WINDOW, int, 0)
        return window if 0 < window < self.context else None

    def read_window_pattern(self, period: int) -> None:
        """Unless the file says otherwise, the last of every `period` layers has no window."""
        if isinstance(self.keys.metadata.get(self.keys.name(WINDOW_PATTERN)), list):
            flags = self.keys.flags(WINDOW_PATTERN, self.layers)
        else:
            period = self.keys.count(WINDOW_PATTERN) if WINDOW_PATTERN in self.keys else period
            flags = [not period or (layer + 1) % period > 0 for layer in range(self.layers)]
        # A window that is as long as the context still gives its layers their own RoPE.
        window = self.keys.value(WINDOW, Annotated[int, Meta(ge=0)], 0)
        kinds = ["sliding_attention" if window and flag else "full_attention" for flag in flags]
        self.config.update(sliding_window=window or None, layer_types=kinds)
