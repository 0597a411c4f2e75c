"""Gemma 3's language model."""

from typing import Any

from tailrace.checkpoint.gguf.families.decoder import WINDOW_PATTERN, Decoder
from tailrace.checkpoint.gguf.keys import Positive
from tailrace.checkpoint.gguf.tensor_table import TensorTable

_LAYERS_OF_27B = 62


class Gemma3(Decoder):
    architecture, model_type = "Gemma3ForCausalLM", "gemma3_text"
    reads = (WINDOW_PATTERN,)
    layer_names = Decoder.layer_names | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def read_heads(self) -> None:
        """No key holds attention's scale. Of the published sizes, one does not take it from its heads."""
        super().read_heads()
        is_27b = self.layers == _LAYERS_OF_27B
        self.config["query_pre_attn_scalar"] = self.hidden_size // self.heads if is_27b else self.head_dim

    def read_windows(self) -> None:
        self.read_window_pattern(6)

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        local = {"rope_type": "default", "rope_theta": self.keys.value("rope.freq_base_swa", Positive, 1e4)}
        return {"full_attention": super().read_rope(table), "sliding_attention": local}

    def rearrange(self, table: TensorTable) -> None:
        super().rearrange(table)
        table.lower_norms(lambda name: name.endswith("norm.weight"))
