"""Qwen4-Exp's language model."""

import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from tailrace.checkpoint.gguf.families.decoder import SHARED_EXPERT, ComputedRef, Decoder, TensorTable
from tailrace.checkpoint.gguf.keys import Count, Keys, rope_parameters, rotated_share
from tailrace.errors import CheckpointError

_CONNECTION = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_HASH = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}
_TABLE = "per_layer_token_embd.weight"
_RATIOS = "attention.compress_ratios"
_Integers = list[Annotated[int, Meta(ge=0, le=2**63 - 1)]]


class Qwen4Exp(Decoder):
    architecture, model_type = "Qwen4ExpForCausalLM", "qwen4_exp_text"
    reads = ("expert_count", "nextn_predict_layers", "rope.dimension_sections")
    outer_names = Decoder.outer_names | {
        **{
            f"output_hc_{name}.weight": f"model.hyper_connection_mixer.{own}.weight"
            for name, own in _CONNECTION.items()
        },
    }
    layer_names = Decoder.layer_names | {
        **{name: f"mlp.shared_expert.{own}" for name, own in SHARED_EXPERT.items()},
        **{f"hc_attn_{name}": f"attn_hyper_connection.{own}" for name, own in _CONNECTION.items()},
        **{f"hc_ffn_{name}": f"mlp_hyper_connection.{own}" for name, own in _CONNECTION.items()},
        **{f"indexer.{part}_proj": f"self_attn.indexer.{part}_proj" for part in "qk"},
        **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
        **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        "ple_key": "ple.key_proj",
        "ple_value": "ple.value_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_a": "linear_attn.A_log",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
    }

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.config.update(
            hc_count=keys.size("hyper_connection.count"), hc_lowrank=keys.size("hyper_connection.low_rank")
        )
        self._read_delta_net()
        self._read_indexer()
        self._read_ngrams()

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
        sections = self.keys.value("rope.dimension_sections", tuple[Count, Count, Count, Count])
        if sections[3]:
            self.keys.refuse("rope.dimension_sections")
        return rope_parameters(self.keys, self.rotated, self.context) | {"mrope_section": sections[:3]}

    def rearrange(self, table: TensorTable) -> None:
        config = self.config
        heads, values = config["linear_num_value_heads"], self.keys.size("ssm.inner_size")
        keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
        table.split("attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": values})
        table.split("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        for block in "hc_attn", "hc_ffn":
            parts = {f"{block}_down": config["hc_lowrank"], f"{block}_inject": config["hc_count"]}
            table.split(f"{block}_down_inject", parts)
        for module in "ssm_conv1d", "ple_conv1d":
            table.reshape(module, lambda shape: (math.prod(shape[:-1]), 1, shape[-1]))
        table.reshape("ffn_gate_inp_shexp", lambda shape: (math.prod(shape[:-1]), shape[-1]))
        table.lower_norms(lambda name: "norm" in name and "ssm_norm" not in name)
        for *_, tensor in table.in_layers("ssm_a"):
            table.undo(tensor, self._log_rates)
        for number in config["ple_layer_ids"]:
            self._add_ngrams(table, f"model.layers.{number - 1}.ple.ple_embedding")

    def _read_delta_net(self) -> None:
        keys = self.keys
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
            output_gate_type="sigmoid",
            # The converter reorders them, and quantized columns cannot be put back.
            linear_value_heads_take_turns=True,
        )

    def _read_indexer(self) -> None:
        keys = self.keys
        listed = keys.value(_RATIOS, list[Count] | Count)
        listed = listed if isinstance(listed, list) else [listed] * self.layers
        ratios = {ratio for ratio, is_linear in zip(listed, self.is_linear, strict=False) if not is_linear}
        if len(listed) < self.layers or len(ratios) > 1 or 0 in ratios:
            raise CheckpointError(
                f"{keys.origin} sets {keys.name(_RATIOS)} to {listed!r:.100}, "
                "but every layer with attention needs the same ratio, above 0."
            )
        self.config.update(
            indexer_n_heads=keys.size("attention.indexer.head_count"),
            indexer_head_dim=keys.size("attention.indexer.key_length"),
            indexer_budget=keys.size("attention.indexer.top_k"),
            indexer_compress_ratio=max(ratios, default=1),
        )

    def _read_ngrams(self) -> None:
        keys = self.keys
        layers = keys.value("ple.layers", list[Count], [])
        if len(layers) > 1:  # A file has room for one table.
            keys.refuse("ple.layers")
        self.config["ple_layer_ids"] = [layer + 1 for layer in layers]
        if not layers:
            return
        length, heads = keys.size("ple.ngram_size"), keys.size("ple.heads_per_ngram")
        self.config.update(
            ngram_size=length,
            heads_per_ngram=heads,
            ple_embed_dim=(length - 1) * heads * keys.size("embedding_length_per_layer_input"),
            ple_conv_kernel_size=keys.size("ple.conv_kernel"),
            ngram_vocab_size_base=min(keys.value("ple.head_vocab_sizes", _Integers), default=0),
            eos_token_id=keys.value("ple.eos_token_id", int),
        )

    def _add_ngrams(self, table: TensorTable, module: str) -> None:
        if _TABLE not in table:
            raise CheckpointError(f"{self.keys.origin} lacks the tensor {_TABLE!r}.")
        table.add(f"{module}.ngram_embedding.weight", table.tensors.pop(_TABLE))
        for key, name in _HASH.items():
            numbers = np.array(self.keys.value(f"ple.{key}", _Integers), "<i8")
            place = name, Path(self.keys.origin), 0, numbers.nbytes, "I64", numbers.shape
            table.add(f"{module}.{name}", ComputedRef(*place, compute=numbers.copy))

    def _log_rates(self, negated: NDArray[np.float32]) -> NDArray[np.float32]:
        if not (negated < 0).all():
            raise CheckpointError(
                f"{self.keys.origin} has a tensor ssm_a with a number that is not negative."
            )
        return np.log(-negated)
