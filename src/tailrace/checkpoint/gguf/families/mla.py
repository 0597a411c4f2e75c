"""The families with MLA (multi-head latent attention): DeepSeek-V3, DeepSeek-V3.2 and GLM-5."""

import math
from typing import Any

from tailrace.checkpoint.gguf.families.decoder import TensorTable
from tailrace.checkpoint.gguf.families.deepseek_moe import GATING, SIGMOID, DeepseekMoe
from tailrace.checkpoint.gguf.keys import Keys, ZeroIfUnset
from tailrace.errors import CheckpointError

_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_INDEXER_NAMES = {
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}


def _read_indexer(keys: Keys) -> dict[str, int]:
    return {
        "q_lora_rank": keys.size("attention.q_lora_rank"),
        "index_n_heads": keys.size("attention.indexer.head_count"),
        "index_head_dim": keys.size("attention.indexer.key_length"),
        "index_topk": keys.size("attention.indexer.top_k"),
    }


class _Latent(DeepseekMoe):
    layer_names = DeepseekMoe.layer_names | {
        **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    }

    def read_heads(self) -> None:
        """In files that hold `attn_k_b`, the plain keys describe the latent instead of a head."""
        keys = self.keys
        self.rotated = keys.size("rope.dimension_count")
        key_dim, value_dim = (
            keys.size(f"{key}_mla" if f"{key}_mla" in keys else key)
            for key in ("attention.key_length", "attention.value_length")
        )
        self.config.update(
            q_lora_rank=keys.count("attention.q_lora_rank") or None,
            kv_lora_rank=keys.size("attention.kv_lora_rank"),
            qk_rope_head_dim=self.rotated,
            qk_nope_head_dim=key_dim - self.rotated,
            v_head_dim=value_dim,
        )

    def rearrange(self, table: TensorTable) -> None:
        if split := {layer for layer, *_ in table.in_layers("attn_k_b")}:
            table.drop(lambda layer, module: module == "attn_kv_b" and layer in split)
        for module in "attn_k_b", "attn_v_b":  # [head, output, input]
            table.reshape(module, lambda shape: (math.prod(shape[:-1]), shape[-1]))


class Deepseek2(_Latent):
    architecture, model_type = "DeepseekV3ForCausalLM", "deepseek_v3"
    reads = (*_Latent.reads, _LOG_MULTIPLIER)

    def __init__(self, keys: Keys) -> None:
        if (gating := keys.count(GATING)) != SIGMOID:
            said = f"sets {keys.name(GATING)} to {gating}" if gating else f"has no {keys.name(GATING)}"
            raise CheckpointError(
                f"{keys.origin} {said}. Only sigmoid gating ({SIGMOID}) is implemented, "
                "and not the softmax of DeepSeek-V2."
            )
        super().__init__(keys)

    def read_rope(self, table: TensorTable) -> dict[str, Any]:
        rope = super().read_rope(table)
        # The key is a tenth of mscale_all_dim. mscale is not kept: in the published models it is the same.
        rate = 10 * self.keys.value(_LOG_MULTIPLIER, ZeroIfUnset, 0)
        if rope["rope_type"] != "yarn":
            self.keys.require(_LOG_MULTIPLIER, 0)
            return rope
        self.keys.require("rope.scaling.attn_factor", 1)
        return rope | {"mscale": rate, "mscale_all_dim": rate}


class Deepseek32(Deepseek2):
    architecture, model_type = "DeepseekV32ForCausalLM", "deepseek_v32"
    layer_names = _Latent.layer_names | _INDEXER_NAMES

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.config.update(_read_indexer(keys))


class GlmDsa(_Latent):
    architecture, model_type = "GlmMoeDsaForCausalLM", "glm_moe_dsa"
    layer_names = _Latent.layer_names | _INDEXER_NAMES

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        if "attention.indexer.types" in keys:
            self.has_indexer = keys.flags("attention.indexer.types", self.layers)
        else:  # llama.cpp then knows GLM-5.2, whose layers share indexers, by its context.
            period = 4 if self.context >= 2**20 else 1
            self.has_indexer = [max(layer - 2, 0) % period == 0 for layer in range(self.layers)]
        self.config.update(
            _read_indexer(keys),
            indexer_types=["full" if flag else "shared" for flag in self.has_indexer],
        )

    def rearrange(self, table: TensorTable) -> None:
        super().rearrange(table)
        # As in llama.cpp, a layer that reuses another's top-k indices needs no indexer of its own.
        sharing = {layer for layer, flag in enumerate(self.has_indexer) if not flag}
        table.drop(lambda layer, module: module.startswith("indexer.") and layer in sharing)
