"""gpt-oss, whose experts the converter cuts into gates and ups."""

from typing import Any

from tailrace.checkpoint.gguf.families.decoder import WINDOW_PATTERN, Decoder
from tailrace.checkpoint.gguf.keys import Positive
from tailrace.checkpoint.gguf.tensor_table import TensorTable


class GptOss(Decoder):
    architecture, model_type = "GptOssForCausalLM", "gpt_oss"
    reads = ("expert_count", WINDOW_PATTERN)
    layer_names = Decoder.layer_names | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
    }

    def read_windows(self) -> None:
        self.read_window_pattern(2)
        self.keys.require("rope.freq_base_swa", self.keys.value("rope.freq_base", Positive, 1e4))

    def read_mlp(self) -> None:
        self.config.update(
            num_experts=self.keys.size("expert_count"),
            intermediate_size=self.keys.size("expert_feed_forward_length"),
        )

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        """The published files are older than the key `yarn_truncate`, and their models set it to false."""
        rope = super().read_rope(table)
        return {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope
