"""Qwen2 and Qwen3, whose tensors the converter only renames and stacks."""

from tailrace.checkpoint.gguf.families.decoder import Decoder


class Qwen2(Decoder):
    architecture, model_type = "Qwen2ForCausalLM", "qwen2"


class Qwen3(Decoder):
    architecture, model_type = "Qwen3ForCausalLM", "qwen3"


class Qwen3Moe(Decoder):
    architecture, model_type = "Qwen3MoeForCausalLM", "qwen3_moe"
    reads = ("expert_count",)

    def read_mlp(self) -> None:
        """The file does not say whether the chosen experts' weights add up to 1. In llama.cpp they do."""
        super().read_mlp()
        self.config.update(
            num_experts=self.keys.size("expert_count"),
            moe_intermediate_size=self.keys.size("expert_feed_forward_length"),
            norm_topk_prob=True,
        )
