"""The architecture `llama`, which Mistral and Mixtral have too."""

from typing import Any

from tailrace.checkpoint.gguf.families.decoder import Decoder
from tailrace.checkpoint.gguf.keys import Keys
from tailrace.checkpoint.gguf.rope import rope_parameters
from tailrace.checkpoint.gguf.tensor_table import TensorTable


class Llama(Decoder):
    architecture, model_type = "LlamaForCausalLM", "llama"
    reads = ("expert_count",)
    layer_names = Decoder.layer_names | {"ffn_gate_inp": "block_sparse_moe.gate"}
    expert_module, expert_names = "block_sparse_moe", ("w1", "w3", "w2")

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        if self.experts:
            self.config.update(architectures=["MixtralForCausalLM"], model_type="mixtral")

    def read_windows(self) -> None:
        if window := self.window():
            self.config.update(
                architectures=["MistralForCausalLM"], model_type="mistral", sliding_window=window
            )

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        divisors = table.tensors.pop("rope_freqs.weight", None)
        return rope_parameters(self.keys, self.head_dim, self.context, divisors)

    def rearrange(self, table: TensorTable) -> None:
        super().rearrange(table)
        # llama.cpp rotates neighbouring channels for Llama, so its converter reorders the rows to suit.
        table.interleave(["attn_q", "attn_k"], self.head_dim)
