"""The language models of Qwen3-VL and Mistral 3. We do not read the files of their vision towers."""

from typing import Annotated, Any

from msgspec import Meta

from tailrace.checkpoint.gguf.families.decoder import TensorTable
from tailrace.checkpoint.gguf.families.dense import Llama, Qwen3, Qwen3Moe

# A text token has one position on all of M-RoPE's axes, so the sections do not matter.
_SECTIONS = "rope.dimension_sections"
_BETA, _MSCALE_ALL_DIM = "attention.temperature_scale", "rope.scaling.yarn_log_multiplier"


class Qwen3VL(Qwen3):
    reads = (*Qwen3.reads, _SECTIONS)


class Qwen3VLMoe(Qwen3Moe):
    reads = (*Qwen3Moe.reads, _SECTIONS)


class Mistral3(Llama):
    architecture, model_type = "Ministral3ForCausalLM", "ministral3"
    reads = (_BETA, _MSCALE_ALL_DIM)

    def read_windows(self) -> None:
        self.config["sliding_window"] = self.window()

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        keys, rope = self.keys, super().read_rope(table)
        beta, mscale_all_dim = (
            keys.value(key, Annotated[float, Meta(ge=0, le=100)], 0) for key in self.reads
        )
        if mscale_all_dim and rope["rope_type"] == "yarn":
            keys.require("rope.scaling.attn_factor", 1)
            rope |= {"mscale": 1, "mscale_all_dim": mscale_all_dim}  # The file has no key for the first.
        if beta:
            period = keys.size("rope.scaling.original_context_length", self.context)
            rope |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": period}
        return rope
