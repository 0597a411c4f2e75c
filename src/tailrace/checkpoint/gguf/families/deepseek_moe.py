"""The families that route to their experts as DeepSeek-V3 does, by sigmoid scores and a bias."""

from collections.abc import Mapping
from typing import Any, ClassVar

from tailrace.checkpoint.gguf.families.decoder import SHARED_EXPERT, Decoder, TensorTable
from tailrace.checkpoint.gguf.keys import Keys, ZeroIfUnset, rope_parameters, rotated_share
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.tensor import TensorRef

GATING, SIGMOID = "expert_gating_func", 2
ROUTING_KEYS = (
    *("expert_count", GATING, "expert_group_count", "expert_shared_count"),
    *("expert_weights_norm", "expert_weights_scale"),
)


def read_routing(keys: Keys) -> dict[str, Any]:
    """In transformers' terms."""
    keys.require(GATING, 0, SIGMOID)
    return {
        "num_experts": keys.size("expert_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "n_group": keys.count("expert_group_count") or 1,
        "topk_group": keys.count("expert_group_used_count") or 1,
        "norm_topk_prob": keys.value("expert_weights_norm", bool, False),
        "routed_scaling_factor": keys.value("expert_weights_scale", ZeroIfUnset, 0) or 1.0,
    }


class _PartialRope(Decoder):
    def read_heads(self) -> None:
        self.keys.require("attention.value_length", self.head_dim)
        self.rotated = self.keys.size("rope.dimension_count", self.head_dim)
        self.config["partial_rotary_factor"] = rotated_share(self.keys, self.rotated, self.head_dim)

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        return rope_parameters(self.keys, self.rotated, self.context)


class DeepseekMoe(_PartialRope):
    """The first MTP layer is kept, under the names that the published safetensors give it."""

    reads: ClassVar[tuple[str, ...]] = (*ROUTING_KEYS, "nextn_predict_layers")
    layer_names = Decoder.layer_names | {
        **{name: f"mlp.shared_experts.{own}" for name, own in SHARED_EXPERT.items()},
        **{f"nextn.{name}": name for name in ("eh_proj", "enorm", "hnorm")},
        "nextn.shared_head_norm": "shared_head.norm",
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    }

    def read_mlp(self) -> None:
        super().read_mlp()
        self.config.update(
            read_routing(self.keys),
            first_k_dense_replace=self.keys.count("leading_dense_block_count"),
            n_shared_experts=self.keys.count("expert_shared_count"),
        )

    def convert(self, stored: Mapping[str, TensorRef]) -> tuple[ModelConfig, dict[str, TensorRef]]:
        table = TensorTable(stored)
        table.drop(lambda layer, _: self.layers < layer < self.blocks)
        table.drop(lambda _, module: module in ("nextn.embed_tokens", "nextn.shared_head_head"))  # Copies.
        self.blocks = self.layers  # The base class then drops no layer.
        return super().convert(table.tensors)


class Glm4Moe(DeepseekMoe):
    architecture, model_type = "Glm4MoeForCausalLM", "glm4_moe"
    layer_names = DeepseekMoe.layer_names | {"post_attention_norm": "post_attention_layernorm"}

    def rearrange(self, table: TensorTable) -> None:
        super().rearrange(table)
        self.config["use_qk_norm"] = "blk.0.attn_q_norm.weight" in table


class MiniMaxM2(_PartialRope):
    architecture, model_type = "MiniMaxM2ForCausalLM", "minimax_m2"
    reads = ("expert_count", GATING)
    layer_names = Decoder.layer_names | {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
    }
    expert_module, expert_names = "block_sparse_moe", ("w1", "w3", "w2")

    def read_mlp(self) -> None:
        self.keys.require(GATING, 0, SIGMOID)
        self.config.update(
            num_experts=self.keys.size("expert_count"),
            intermediate_size=self.keys.size("expert_feed_forward_length"),
        )
