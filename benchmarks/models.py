"""The models and formats under test, and the sizes that bound their speed."""

import json
import struct
from pathlib import Path
from typing import BinaryIO, Self

import msgspec

from tailrace.checkpoint import Checkpoint

MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
CHECKPOINTS = MODELS | {"SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B"}
USUAL_FORMATS = ("bf16", "q8_0", "q4_0", "q4_k_m")
FORMATS = (*USUAL_FORMATS, "q4_0_mixed", "q6_k", "q4_k", "iq4_xs", "q3_k_m")
# Tailrace can make these from safetensors.
LOADED_FORMATS = ("bf16", "q8_0", "q4_0", "q6_k", "q4_k", "iq4_xs")

_GGUF_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_GGUF_STRING = 8


class Shape(msgspec.Struct, frozen=True):
    """A Llama model's sizes, under the names of its config.json."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int

    @classmethod
    def of(cls, model: str) -> Self:
        return msgspec.convert(json.loads((checkpoint_folder(model) / "config.json").read_text()), cls)

    @property
    def kv_width(self) -> int:
        """Keys and values of one token in one layer."""
        return 2 * self.num_key_value_heads * self.hidden_size // self.num_attention_heads

    @property
    def kv_values_per_token(self) -> int:
        return self.num_hidden_layers * self.kv_width


def checkpoint_folder(model: str) -> Path:
    """Downloads the model, weights included, if it is not cached."""
    checkpoint = Checkpoint.open(CHECKPOINTS[model])
    checkpoint.tensors()
    return checkpoint.folder


def gguf_weight_bytes(path: Path) -> int:
    """The file's size without its metadata, which is mostly the tokenizer."""
    with path.open("rb") as file:
        _magic, _version, _tensors, keys = _read(file, "<4sIQQ")
        for _ in range(keys):
            _skip_value(file, _GGUF_STRING)
            _skip_value(file, *_read(file, "<I"))
        return path.stat().st_size - file.tell()


def _read(file: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, file.read(struct.calcsize(layout)))


def _skip_value(file: BinaryIO, kind: int) -> None:
    if kind in _GGUF_SCALAR_BYTES:
        file.read(_GGUF_SCALAR_BYTES[kind])
    elif kind == _GGUF_STRING:
        file.read(*_read(file, "<Q"))
    else:
        item_kind, count = _read(file, "<IQ")
        for _ in range(count):
            _skip_value(file, item_kind)
