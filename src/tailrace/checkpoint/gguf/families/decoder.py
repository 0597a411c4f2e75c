"""What all families' files have in common."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from tailrace.checkpoint.gguf.keys import Keys, rope_parameters
from tailrace.checkpoint.gguf.tensor_table import TensorTable
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
SHARED_EXPERT = {f"ffn_{part}_shexp": f"{part}_proj" for part in ("gate", "up", "down")}


class Decoder:
    """Making one reads the keys, and `convert` the tensors. A family adds its own to each."""

    architecture: ClassVar[str]
    model_type: ClassVar[str]
    reads: ClassVar[tuple[str, ...]] = ()
    """Of the keys that other families refuse."""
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
        self.kv_heads = keys.size("attention.head_count_kv", self.heads)
        self.head_dim = keys.size("attention.key_length", self.hidden_size // self.heads)
        self.context, self.experts = keys.size("context_length"), keys.count("expert_count")
        # The last blocks may be for drafting tokens.
        self.blocks = keys.value("block_count", Annotated[int, Meta(ge=1, le=2**14)])
        self.layers = self.blocks - keys.count("nextn_predict_layers")
        if self.layers < 1:
            keys.refuse("nextn_predict_layers")
        self.config: dict[str, Any] = {
            "architectures": [self.architecture],
            "model_type": self.model_type,
            "hidden_size": self.hidden_size,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.context,
            "rms_norm_eps": keys.value(
                "attention.layer_norm_rms_epsilon", Annotated[float, Meta(ge=0, le=1)]
            ),
        }
        if self.experts:
            self.config.update(num_experts=self.experts, num_experts_per_tok=keys.size("expert_used_count"))
        self.read_heads()
        self.read_windows()
        self.read_mlp()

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
        """While the names are GGUF's."""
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
