"""Phi-3 and Phi-4, whose projections stay fused."""

from typing import Any

from tailrace.checkpoint.gguf.families.decoder import Decoder
from tailrace.checkpoint.gguf.keys import Positive
from tailrace.checkpoint.gguf.rope import read_divisors, rope_parameters, rotated_share
from tailrace.checkpoint.gguf.tensor_table import TensorTable
from tailrace.errors import CheckpointError

_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}


class Phi3(Decoder):
    architecture, model_type = "Phi3ForCausalLM", "phi3"
    layer_names = Decoder.layer_names | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

    def read_heads(self) -> None:
        self.keys.require("attention.value_length", self.head_dim)
        self.rotated = self.keys.size("rope.dimension_count", self.head_dim)
        self.config["partial_rotary_factor"] = rotated_share(self.keys, self.rotated, self.head_dim)

    def read_windows(self) -> None:
        self.config["sliding_window"] = self.window()
        self.config["original_max_position_embeddings"] = self.keys.size(
            "rope.scaling.original_context_length", self.context
        )

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        keys, missing = self.keys, [name for name in _FACTORS.values() if name not in table]
        if len(missing) == len(_FACTORS):
            # For Phi-3, transformers takes "yarn" as an old name of LongRoPE.
            keys.require("rope.scaling.type", "none", "linear")
            return rope_parameters(keys, self.rotated, self.context)
        if missing:
            raise CheckpointError(f"{keys.origin} lacks the tensor {missing[0]!r}.")
        keys.require("rope.scaling.type", "longrope")
        keys.require("rope.scaling.factor", 0, 1)
        return {
            "rope_type": "longrope",
            "rope_theta": keys.value("rope.freq_base", Positive, 1e4),
            "attention_factor": keys.value("rope.scaling.attn_factor", Positive, 1.0),
            **{
                key: read_divisors(table.tensors.pop(name), self.rotated // 2)
                for key, name in _FACTORS.items()
            },
        }

    def rearrange(self, table: TensorTable) -> None:
        """The target takes `attn_qkv` whole."""
