"""Qwen4-Exp's language model."""

from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta

from tailrace.checkpoint.gguf.families.decoder import ComputedRef, TensorTable
from tailrace.checkpoint.gguf.families.hybrid import Hybrid, as_depthwise
from tailrace.checkpoint.gguf.keys import Count, Keys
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


class Qwen4Exp(Hybrid):
    architecture, model_type = "Qwen4ExpForCausalLM", "qwen4_exp_text"
    outer_names = Hybrid.outer_names | {
        **{
            f"output_hc_{name}.weight": f"model.hyper_connection_mixer.{own}.weight"
            for name, own in _CONNECTION.items()
        },
    }
    layer_names = Hybrid.layer_names | {
        **{f"hc_attn_{name}": f"attn_hyper_connection.{own}" for name, own in _CONNECTION.items()},
        **{f"hc_ffn_{name}": f"mlp_hyper_connection.{own}" for name, own in _CONNECTION.items()},
        **{f"indexer.{part}_proj": f"self_attn.indexer.{part}_proj" for part in "qk"},
        **{f"indexer.{part}_norm": f"self_attn.indexer.{part}_layernorm" for part in "qk"},
        **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        "ple_key": "ple.key_proj",
        "ple_value": "ple.value_proj",
    }
    mtp_names = Hybrid.mtp_names | {
        f"hc_head_{name}": f"hyper_connection_mixer.{own}" for name, own in _CONNECTION.items()
    }

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        self.config.update(
            hc_count=keys.size("hyper_connection.count"),
            hc_lowrank=keys.size("hyper_connection.low_rank"),
            output_gate_type="sigmoid",
        )
        self._read_indexer()
        self._read_ngrams()

    def rearrange(self, table: TensorTable) -> None:
        super().rearrange(table)
        config = self.config
        for block in "hc_attn", "hc_ffn":
            parts = {f"{block}_down": config["hc_lowrank"], f"{block}_inject": config["hc_count"]}
            table.split(f"{block}_down_inject", parts)
        table.reshape("ple_conv1d", as_depthwise)
        for number in config["ple_layer_ids"]:
            self._add_ngrams(table, f"model.layers.{number - 1}.ple.ple_embedding")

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
