"""Gemma 4, whose layers differ in their heads, their MLP's width and which projections they have."""

from typing import Any

from tailrace.checkpoint.gguf.families.decoder import WINDOW, WINDOW_PATTERN, Decoder, TensorTable
from tailrace.checkpoint.gguf.families.dense import Gemma3
from tailrace.checkpoint.gguf.keys import Keys, Positive, ZeroIfUnset, rope_parameters
from tailrace.errors import CheckpointError

_KV_HEADS = "attention.head_count_kv"
_SHARED_LAYERS = "attention.shared_kv_layers"
_MLP_WIDTH = "feed_forward_length"


class Gemma4(Decoder):
    architecture, model_type = "Gemma4ForCausalLM", "gemma4_text"
    reads = ("expert_count", "final_logit_softcapping", WINDOW_PATTERN)
    outer_names = Decoder.outer_names | {
        "per_layer_token_embd.weight": "model.embed_tokens_per_layer.weight",
        "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
        "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
    }
    layer_names = Gemma3.layer_names | {
        "layer_output_scale.weight": "layer_scalar",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    }
    expert_module = ""

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.config.update(
            final_logit_softcapping=keys.value("final_logit_softcapping", ZeroIfUnset, 0) or None,
            hidden_size_per_layer_input=keys.count("embedding_length_per_layer_input"),
        )

    def read_kv_heads(self) -> int:
        self.kv_heads_of = self.keys.per_layer(_KV_HEADS, self.layers)
        return self.kv_heads_of[0]

    def read_heads(self) -> None:
        """The keys without a suffix are those of the layers that have no window."""
        super().read_heads()
        keys = self.keys
        self.sliding_head_dim = keys.size("attention.key_length_swa")
        for key in "attention.value_length_swa", "rope.dimension_count_swa":
            keys.require(key, self.sliding_head_dim)
        self.first_shared = self.layers - keys.count(_SHARED_LAYERS)
        if self.first_shared < 1:
            keys.refuse(_SHARED_LAYERS)
        self.config["num_kv_shared_layers"] = self.layers - self.first_shared

    def read_windows(self) -> None:
        self.keys.size(WINDOW)  # Without it, layers with narrow heads would pass for full ones.
        self.read_window_pattern(6)
        self.has_window = [kind == "sliding_attention" for kind in self.config["layer_types"]]
        self.head_dims = [self.sliding_head_dim if each else self.head_dim for each in self.has_window]
        self.config["per_layer_config"] = {
            str(layer): {"head_dim": head_dim, "num_key_value_heads": self.kv_heads_of[layer]}
            for layer, head_dim in enumerate(self.head_dims)
        }

    def read_mlp(self) -> None:
        widths = self.keys.per_layer(_MLP_WIDTH, self.layers)
        doubled = [widths[0] * (1 if layer < self.first_shared else 2) for layer in range(self.layers)]
        is_double_wide = len(set(widths)) > 1
        if is_double_wide and widths != doubled:
            self.keys.refuse(_MLP_WIDTH)
        self.config.update(intermediate_size=widths[0], use_double_wide_mlp=is_double_wide)
        if self.experts:
            self.config.update(
                enable_moe_block=True,
                top_k_experts=self.config.pop("num_experts_per_tok"),
                moe_intermediate_size=self.keys.size("expert_feed_forward_length"),
            )

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        """The converter writes proportional RoPE as divisors, which are huge for pairs that do not turn."""
        if (divisors := table.tensors.pop("rope_freqs.weight", None)) is None:
            raise CheckpointError(f"{self.keys.origin} lacks the tensor 'rope_freqs.weight'.")
        local = {"rope_type": "default", "rope_theta": self.keys.value("rope.freq_base_swa", Positive, 1e4)}
        full = rope_parameters(self.keys, self.head_dim, self.context, divisors)
        return {"full_attention": full, "sliding_attention": local}

    def rearrange(self, table: TensorTable) -> None:
        shapes = list(zip(self.head_dims, self.kv_heads_of, strict=True))
        for head_dim, kv_heads in set(shapes):
            rows = {"attn_q": self.heads * head_dim} | dict.fromkeys(
                ["attn_k", "attn_v"], kv_heads * head_dim
            )
            table.split("attn_qkv", rows, {i for i, own in enumerate(shapes) if own == (head_dim, kv_heads)})
        unused = "attn_k", "attn_v", "attn_k_norm"
        table.drop(lambda layer, module: self.first_shared <= layer < self.layers and module in unused)
        # No key says whether the full layers' keys serve as their values.
        full = (layer for layer in range(self.first_shared) if not self.has_window[layer])
        self.config["attention_k_eq_v"] = not any(f"blk.{layer}.attn_v.weight" in table for layer in full)
        if per_layer := table.tensors.get("per_layer_token_embd.weight"):
            self.config["vocab_size_per_layer_input"] = per_layer.shape[0]
