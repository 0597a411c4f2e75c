"""Qwen3-Next and Qwen3.5, whose layers have either a Gated DeltaNet or gated attention."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tailrace.checkpoint.gguf.families.decoder import SHARED_EXPERT, Decoder, TensorTable
from tailrace.checkpoint.gguf.keys import Count, Keys, rope_parameters, rotated_share
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

_SECTIONS = "rope.dimension_sections"


class Hybrid(Decoder):
    """The first MTP layer is kept, under the names that the published safetensors give it."""

    reads: ClassVar[tuple[str, ...]] = ("expert_count", "nextn_predict_layers", _SECTIONS)
    layer_names = Decoder.layer_names | {
        **{name: f"mlp.shared_expert.{own}" for name, own in SHARED_EXPERT.items()},
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ssm_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_in": "linear_attn.in_proj_qkvz",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }
    mtp_names: ClassVar[dict[str, str]] = {
        "eh_proj": "fc",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head_norm": "norm",
    }

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        if "attention.recurrent_layers" in keys:
            self.is_linear = keys.flags("attention.recurrent_layers", self.layers)
        else:
            period = keys.size("full_attention_interval", 4)
            self.is_linear = [(layer + 1) % period > 0 for layer in range(self.layers)]
        heads = keys.size("ssm.time_step_rank")
        self.config.update(
            layer_types=["linear_attention" if flag else "full_attention" for flag in self.is_linear],
            linear_conv_kernel_dim=keys.size("ssm.conv_kernel"),
            linear_num_key_heads=keys.size("ssm.group_count"),
            linear_key_head_dim=keys.size("ssm.state_size"),
            linear_num_value_heads=heads,
            linear_value_head_dim=keys.size("ssm.inner_size") // heads,
            # The converter reorders them for all but Qwen3-Next, and quantized columns cannot be put back.
            linear_value_heads_take_turns=not isinstance(self, Qwen3Next),
        )

    def read_heads(self) -> None:
        self.keys.require("attention.value_length", self.head_dim)
        self.rotated = self.keys.size("rope.dimension_count")
        self.config["partial_rotary_factor"] = rotated_share(self.keys, self.rotated, self.head_dim)

    def read_mlp(self) -> None:
        self.config.update(
            num_experts=self.keys.size("expert_count"),
            moe_intermediate_size=self.keys.size("expert_feed_forward_length"),
            shared_expert_intermediate_size=self.keys.size("expert_shared_feed_forward_length"),
        )

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        rope = rope_parameters(self.keys, self.rotated, self.context)
        if _SECTIONS not in self.reads:
            return rope
        # Some files leave out the fourth section, which these models do not use.
        sections = self.keys.value(_SECTIONS, list[Count])
        if len(sections) < 3 or any(sections[3:]):
            self.keys.refuse(_SECTIONS)
        return rope | {"mrope_section": sections[:3]}

    def rearrange(self, table: TensorTable) -> None:
        config = self.config
        # Both kinds of layer may have an `attn_qkv`.
        for layer, _, ending, tensor in table.in_layers("attn_qkv"):
            if layer < self.layers and self.is_linear[layer]:
                table.add(f"blk.{layer}.ssm_qkv{ending}", table.tensors.pop(tensor.name))
        keys = self.kv_heads * self.head_dim
        table.split("attn_qkv", {"attn_q": 2 * self.heads * self.head_dim, "attn_k": keys, "attn_v": keys})
        heads, values = config["linear_num_value_heads"], self.keys.size("ssm.inner_size")
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        table.split("attn_qkv_gate", {"ssm_qkv": 2 * keys + values, "attn_gate": values})
        table.split("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        table.reshape("ssm_conv1d", as_depthwise)
        table.reshape("ffn_gate_inp_shexp", lambda shape: (math.prod(shape[:-1]), shape[-1]))
        table.lower_norms(lambda name: "norm" in name and "ssm_norm" not in name)
        for *_, tensor in table.in_layers("ssm_a"):
            table.undo(tensor, self._log_rates)

    def convert(self, stored: Mapping[str, TensorRef]) -> tuple[ModelConfig, dict[str, TensorRef]]:
        table = TensorTable(stored)
        table.drop(lambda layer, _: self.layers < layer < self.blocks)
        has_mtp, self.blocks = self.blocks > self.layers, self.layers  # The base class then drops no layer.
        config, tensors = super().convert(table.tensors)
        block, extra = f"model.layers.{self.layers}.", f"blk.{self.layers}.nextn."
        for name in [name for name in tensors if has_mtp and name.startswith((block, extra))]:
            module = name.removeprefix(extra).removesuffix(".weight")
            new = name.replace(block, "mtp.layers.0.")
            if name.startswith(extra):
                new = f"mtp.{self.mtp_names.get(module, module)}.weight"
            tensors[new] = replace(tensors.pop(name), name=new)
        has_bias = any(name.endswith(".self_attn.q_proj.bias") for name in tensors)
        return config.overridden(attention_bias=has_bias), tensors

    def _log_rates(self, negated: NDArray[np.float32]) -> NDArray[np.float32]:
        if not (negated < 0).all():
            raise CheckpointError(
                f"{self.keys.origin} has a tensor ssm_a with a number that is not negative."
            )
        return np.log(-negated)


def as_depthwise(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that torch gives a depthwise convolution's weights."""
    return math.prod(shape[:-1]), 1, shape[-1]


class Qwen3Next(Hybrid):
    architecture, model_type = "Qwen3NextForCausalLM", "qwen3_next"
    reads = ("expert_count", "nextn_predict_layers")


class Qwen35(Hybrid):
    architecture, model_type = "Qwen3_5ForCausalLM", "qwen3_5_text"
    reads = ("nextn_predict_layers", _SECTIONS)

    def read_mlp(self) -> None:
        Decoder.read_mlp(self)


class Qwen35Moe(Hybrid):
    architecture, model_type = "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text"
