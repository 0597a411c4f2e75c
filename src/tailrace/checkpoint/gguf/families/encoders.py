"""Embedding models and rerankers. `pooling_type` and the head's tensors tell which of the two a file is."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from tailrace.checkpoint.gguf.families.decoder import WINDOW, WINDOW_PATTERN, Decoder, TensorTable
from tailrace.checkpoint.gguf.families.dense import Qwen3
from tailrace.checkpoint.gguf.keys import Keys, Positive, rope_parameters
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.pooling import SCORED_ROWS
from tailrace.checkpoint.tensor import TensorRef
from tailrace.errors import CheckpointError

_POOLING = "pooling_type"
_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
_RANK = 4
_HEAD = "cls.output.weight"


def _pooling_type(keys: Keys) -> int:
    keys.require(_POOLING, 0, *_MODES, _RANK)
    return keys.count(_POOLING)


def _modules(names: Mapping[str, str]) -> dict[str, str]:
    """The weight and the bias of each module."""
    return {
        f"{old}.{ending}": f"{new}.{ending}" for old, new in names.items() for ending in ("weight", "bias")
    }


class Qwen3OrPooled(Qwen3):
    reads = (_POOLING,)
    outer_names: ClassVar[dict[str, str]] = Qwen3.outer_names | {_HEAD: "score.weight"}

    def __init__(self, keys: Keys) -> None:
        super().__init__(keys)
        if (kind := _pooling_type(keys)) == _RANK:
            keys.require("classifier.output_labels", ["yes", "no"])
            self.config.update(architectures=["Qwen3ForSequenceClassification"], num_labels=1)
            self.config[SCORED_ROWS] = [0, 1]
        elif kind:
            self.config.update(architectures=["Qwen3Model"], pooling_mode=_MODES[kind])

    def rearrange(self, table: TensorTable) -> None:
        super().rearrange(table)
        if SCORED_ROWS in self.config and _HEAD not in table:
            raise CheckpointError(f"{self.keys.origin} is a reranker, but lacks the tensor {_HEAD!r}.")


class Encoder(Decoder):
    """It has none of a decoder's keys for RMSNorm, experts or KV heads."""

    reads: ClassVar[tuple[str, ...]] = (_POOLING, "attention.causal")
    layer_prefix: ClassVar[str]

    def __init__(self, keys: Keys) -> None:
        keys.require("attention.causal", False)
        self.keys, self.context = keys, keys.size("context_length")
        self.hidden_size, self.heads = keys.size("embedding_length"), keys.size("attention.head_count")
        self.kv_heads, self.head_dim = self.heads, self.hidden_size // self.heads
        self.layers = keys.value("block_count", Annotated[int, Meta(ge=1, le=2**14)])
        self.epsilon = keys.value("attention.layer_norm_epsilon", Annotated[float, Meta(ge=0, le=1)])
        self.config = {
            "hidden_size": self.hidden_size,
            "intermediate_size": keys.size("feed_forward_length"),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.context,
            "pooling_mode": _MODES.get(_pooling_type(keys)),
        }

    def read_own_keys(self, table: TensorTable, is_reranker: bool) -> dict[str, Any]:
        raise NotImplementedError

    def convert(self, stored: Mapping[str, TensorRef]) -> tuple[ModelConfig, dict[str, TensorRef]]:
        table, is_reranker = TensorTable(stored), _HEAD in stored
        for name in "token_embd.weight", *[_HEAD] * (_pooling_type(self.keys) == _RANK):
            if name not in stored:
                raise CheckpointError(f"{self.keys.origin} lacks the tensor {name!r}.")
        for name in _HEAD, "token_types.weight":  # Older converters store a single row as a vector.
            if name in stored and len(stored[name].shape) == 1:
                table.tensors[name] = replace(stored[name], shape=(1, *stored[name].shape))
        config = self.config | self.read_own_keys(table, is_reranker)
        config["vocab_size"] = stored["token_embd.weight"].shape[0]
        if is_reranker:
            config["num_labels"] = table.tensors[_HEAD].shape[0]
        for layer, module, ending, tensor in table.in_layers(*self.layer_names):
            name = f"{self.layer_prefix}.{layer}.{self.layer_names[module]}{ending}"
            table.add(name, table.tensors.pop(tensor.name))
        table.rename(self.outer_names, {})
        return ModelConfig(config, self.keys.origin), table.tensors


class Bert(Encoder):
    """RoBERTa too: the converter cuts off its unused first positions, which makes it a BERT."""

    layer_prefix = "encoder.layer"
    outer_names: ClassVar[dict[str, str]] = _modules(
        {
            "token_embd": "embeddings.word_embeddings",
            "token_types": "embeddings.token_type_embeddings",
            "position_embd": "embeddings.position_embeddings",
            "token_embd_norm": "embeddings.LayerNorm",
            "cls": "classifier.dense",
            "cls.output": "classifier.out_proj",
        }
    )
    layer_names: ClassVar[dict[str, str]] = {
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }

    def read_own_keys(self, table: TensorTable, is_reranker: bool) -> dict[str, Any]:
        self.keys.require("classifier.activation", "tanh")
        self.keys.require("classifier.pooling_type", 2)
        if is_reranker and "cls.weight" not in table:
            raise CheckpointError(
                f"{self.keys.origin} lacks 'cls.weight'. llama.cpp's converter drops a BERT reranker's "
                "pooler, without which the scores are not the model's. Serve its safetensors."
            )
        self.rearrange(table)
        types = table.tensors.get("token_types.weight")
        return {
            # The head has the names of RoBERTa's, whose positions start at 0 with this padding id.
            "architectures": ["RobertaForSequenceClassification" if is_reranker else "BertModel"],
            "pad_token_id": -1,
            "hidden_act": self.keys.value("hidden_activation", str, "gelu"),
            "layer_norm_eps": self.epsilon,
            "type_vocab_size": types.shape[0] if types else 1,
        }


class ModernBert(Encoder):
    reads = (*Encoder.reads, WINDOW_PATTERN)
    layer_prefix = "model.layers"
    outer_names: ClassVar[dict[str, str]] = _modules(
        {
            "token_embd": "model.embeddings.tok_embeddings",
            "token_embd_norm": "model.embeddings.norm",
            "output_norm": "model.final_norm",
            "cls": "head.dense",
            "cls.norm": "head.norm",
            "cls.output": "classifier",
        }
    )
    layer_names: ClassVar[dict[str, str]] = {
        "attn_norm": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.Wo",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp.Wi",
        "ffn_down": "mlp.Wo",
    }

    def read_own_keys(self, table: TensorTable, is_reranker: bool) -> dict[str, Any]:
        keys = self.keys
        keys.require("decision.block_count", 0)
        keys.require("classifier.pooling_type", 1, 2)
        window = keys.value(WINDOW, Annotated[int, Meta(ge=0)], 0)
        if isinstance(keys.metadata.get(keys.name(WINDOW_PATTERN)), list):
            flags = keys.flags(WINDOW_PATTERN, self.layers)
        else:
            period = keys.count(WINDOW_PATTERN) if WINDOW_PATTERN in keys else 3
            flags = [not period or layer % period > 0 for layer in range(self.layers)]
        rope = rope_parameters(keys, self.head_dim, self.context)
        local_rope = rope | {"rope_theta": keys.value("rope.freq_base_swa", Positive, 10000.0)}
        return {
            "architectures": ["ModernBertForSequenceClassification" if is_reranker else "ModernBertModel"],
            "layer_types": ["sliding_attention" if window and flag else "full_attention" for flag in flags],
            "local_attention": window or 1,
            "rope_parameters": {"full_attention": rope, "sliding_attention": local_rope},
            "hidden_activation": keys.value("hidden_activation", str, "gelu"),
            "classifier_activation": keys.value("classifier.activation", str, "gelu"),
            "classifier_pooling": _MODES[keys.count("classifier.pooling_type") or 1],
            "norm_eps": self.epsilon,
            "norm_bias": "token_embd_norm.bias" in table,
            "attention_bias": "blk.0.attn_qkv.bias" in table,
            "mlp_bias": "blk.0.ffn_up.bias" in table,
            "classifier_bias": "cls.bias" in table,
        }
