"""Nemotron-H, whose layers each have one part: Mamba-2, attention, an MLP or experts."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from tailrace.checkpoint.gguf.families.decoder import EPSILON, SHARED_EXPERT, Decoder, TensorTable
from tailrace.checkpoint.gguf.families.deepseek_moe import ROUTING_KEYS, read_routing
from tailrace.checkpoint.gguf.families.hybrid import as_depthwise
from tailrace.checkpoint.gguf.keys import Keys
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.tensor import TensorRef

_KV_HEADS, _MLP_SIZE = "attention.head_count_kv", "feed_forward_length"


class NemotronH(Decoder):
    architecture, model_type = "NemotronHForCausalLM", "nemotron_h"
    reads = (*ROUTING_KEYS, "nextn_predict_layers")
    outer_names: ClassVar[dict[str, str]] = Decoder.outer_names | {
        "token_embd.weight": "model.embeddings.weight",
        "output_norm.weight": "model.norm_f.weight",
    }
    layer_names: ClassVar[dict[str, str]] = {
        "attn_norm": "norm",
        **{f"attn_{name}": f"mixer.{name[0]}_proj" for name in ("q", "k", "v", "output")},
        **{f"ffn_{name}": f"mixer.{name}_proj" for name in ("up", "down")},
        **{name: f"mixer.shared_experts.{own}" for name, own in SHARED_EXPERT.items()},
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
        "ssm_in": "mixer.in_proj",
        "ssm_conv1d": "mixer.conv1d",
        "ssm_dt.bias": "mixer.dt_bias",
        "ssm_a": "mixer.A_log",
        "ssm_d": "mixer.D",
        "ssm_norm": "mixer.norm",
        "ssm_out": "mixer.out_proj",
    }
    expert_module = "mixer"

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        # A layer with neither an MLP nor KV heads is Mamba-2.
        sizes = zip(*(keys.per_layer(key, self.layers) for key in (_MLP_SIZE, _KV_HEADS)), strict=True)
        mlp, heads = "E" if self.experts else "-", keys.size("ssm.time_step_rank")
        self.config.update(
            hybrid_override_pattern="".join(mlp if inner else "*" if kv else "M" for inner, kv in sizes),
            layer_norm_epsilon=self.config["rms_norm_eps"],
            mamba_num_heads=heads,
            mamba_head_dim=keys.size("ssm.inner_size") // heads,
            n_groups=keys.size("ssm.group_count"),
            ssm_state_size=keys.size("ssm.state_size"),
            conv_kernel=keys.size("ssm.conv_kernel"),
        )

    def _one_size(self, key: str) -> int:
        """What all layers that have this part agree on. With no such layer, the size is never used."""
        sizes = set(self.keys.per_layer(key, self.layers)) - {0}
        if len(sizes) > 1:
            self.keys.refuse(key)
        return max(sizes, default=1)

    def epsilon_key(self) -> str:
        return EPSILON if EPSILON in self.keys else "attention.layer_norm_epsilon"

    def read_kv_heads(self) -> int:
        return self._one_size(_KV_HEADS)

    def read_heads(self) -> None:
        self.keys.require("attention.value_length", self.head_dim)

    def read_mlp(self) -> None:
        self.config["intermediate_size"] = self._one_size(_MLP_SIZE)
        if self.experts:
            self.config.update(
                read_routing(self.keys),
                moe_shared_expert_intermediate_size=self.keys.size("expert_shared_feed_forward_length"),
                moe_latent_size=self.keys.count("moe_latent_size") or None,
            )

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        return {}

    def rearrange(self, table: TensorTable) -> None:
        super().rearrange(table)
        # The converter reorders these rows as for Llama. No RoPE needs them put back, but adapters do.
        table.interleave(["attn_q", "attn_k"], self.head_dim)
        for module in "ssm_a", "ssm_d", "ssm_norm":
            table.reshape(module, lambda shape: (math.prod(shape),))
        table.reshape("ssm_conv1d", lambda shape: as_depthwise(shape) if len(shape) > 1 else shape)
        table.restore_log_rates()

    def convert(self, stored: Mapping[str, TensorRef]) -> tuple[ModelConfig, dict[str, TensorRef]]:
        config, tensors = super().convert(stored)
        modules = {"use_conv_bias": "conv1d", "use_bias": "in_proj", "mlp_bias": "up_proj"}
        biases = {key: any(name.endswith(f".{own}.bias") for name in tensors) for key, own in modules.items()}
        return config.overridden(**biases), tensors
