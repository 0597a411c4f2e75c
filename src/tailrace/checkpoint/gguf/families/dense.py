"""Llama and the families that differ from it in a few keys and tensors."""

from typing import Any, ClassVar

from tailrace.checkpoint.gguf.families.decoder import WINDOW_PATTERN, Decoder, TensorTable
from tailrace.checkpoint.gguf.keys import Keys, Positive, read_divisors, rope_parameters, rotated_share
from tailrace.errors import CheckpointError

_LAYERS_OF_27B = 62

_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}


class Llama(Decoder):
    architecture, model_type = "LlamaForCausalLM", "llama"
    reads: ClassVar[tuple[str, ...]] = ("expert_count",)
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


class SmolLM3(Llama):
    """No key says which layers have no RoPE. In llama.cpp every fourth has none, as in the target."""

    architecture, model_type = "SmolLM3ForCausalLM", "smollm3"
    reads = ()

    def read_windows(self) -> None:
        Decoder.read_windows(self)


class Qwen2(Decoder):
    architecture, model_type = "Qwen2ForCausalLM", "qwen2"


class Qwen3(Decoder):
    architecture, model_type = "Qwen3ForCausalLM", "qwen3"


class Qwen3Moe(Decoder):
    architecture, model_type = "Qwen3MoeForCausalLM", "qwen3_moe"
    reads: ClassVar[tuple[str, ...]] = ("expert_count",)

    def read_mlp(self) -> None:
        """The file does not say whether the chosen experts' weights add up to 1. In llama.cpp they do."""
        super().read_mlp()
        self.config.update(
            num_experts=self.keys.size("expert_count"),
            moe_intermediate_size=self.keys.size("expert_feed_forward_length"),
            norm_topk_prob=True,
        )


class Gemma3(Decoder):
    architecture, model_type = "Gemma3ForCausalLM", "gemma3_text"
    reads = (WINDOW_PATTERN,)
    layer_names = Decoder.layer_names | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def read_heads(self) -> None:
        """No key holds the attention scale. One of the published sizes does not derive it from head_dim."""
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


class Phi3(Decoder):
    architecture, model_type = "Phi3ForCausalLM", "phi3"
    layer_names = Decoder.layer_names | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

    def read_heads(self) -> None:
        self.keys.require("attention.value_length", self.head_dim)
        self.rotated = self.keys.size("rope.dimension_count", self.head_dim)
        self.config["partial_rotary_factor"] = rotated_share(self.keys, self.rotated, self.head_dim)

    def read_windows(self) -> None:
        self.config["sliding_window"] = self.window()
        self.config["original_max_position_embeddings"] = self.keys.size(
            "rope.scaling.original_context_length", self.context
        )

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        keys, missing = self.keys, [name for name in _FACTORS.values() if name not in table]
        if len(missing) == len(_FACTORS):
            # For Phi-3, transformers takes "yarn" as an old name of LongRoPE.
            keys.require("rope.scaling.type", "none", "linear")
            return rope_parameters(keys, self.rotated, self.context)
        if missing:
            raise CheckpointError(f"{keys.origin} lacks the tensor {missing[0]!r}.")
        keys.require("rope.scaling.type", "longrope")
        keys.require("rope.scaling.factor", 0, 1)
        return {
            "rope_type": "longrope",
            "rope_theta": keys.value("rope.freq_base", Positive, 1e4),
            "attention_factor": keys.value("rope.scaling.attn_factor", Positive, 1.0),
            **{
                key: read_divisors(table.tensors.pop(name), self.rotated // 2)
                for key, name in _FACTORS.items()
            },
        }

    def rearrange(self, table: TensorTable) -> None:
        """The target takes `attn_qkv` whole."""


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
