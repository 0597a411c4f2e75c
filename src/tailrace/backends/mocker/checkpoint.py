"""What the mocker reads of a model, whatever its architecture and the format of its weights."""

from typing import Annotated, Any, NamedTuple

import msgspec

from tailrace.checkpoint import Checkpoint, ModelConfig
from tailrace.checkpoint.gguf.file_names import choose_model, models_among, parts_of
from tailrace.checkpoint.source import Source
from tailrace.errors import CheckpointError
from tailrace.layers.decoder_spec import Size
from tailrace.layers.rope import read_scaling

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_UNSTATED_CONTEXT = 8192
_LONGEST_CONTEXT = 2**30


class WeightlessCheckpoint(Checkpoint):
    """Opens without downloading weights, and without asking how they are quantized."""

    def __init__(self, source: Source) -> None:
        names = source.file_names()
        if source.gguf_file is not None or "config.json" not in names:
            _refuse_gguf_download(source)
            super().__init__(source)
            return
        self._source = source
        self.name, self.folder, self.tokenizer_origin = source.name, source.folder, source.folder
        self._read_configs()


class Shape(NamedTuple):
    vocab_size: int
    default_context: int
    longest_context: int


def read_shape(config: ModelConfig) -> Shape:
    name = config.architecture
    is_encoder = "bert" in name.lower() or name.endswith(("ForMaskedLM", "Classification"))
    if is_encoder or config.get("is_encoder_decoder"):
        raise CheckpointError(f"The mocker simulates only decoders that generate text, and {name} is none.")
    # A multimodal model keeps its decoder's keys one level down.
    inner = config.value("text_config", dict[str, Any] | None, None)
    text = ModelConfig({**config, **(inner or {})}, config.origin)
    vocab_size = text.value("vocab_size", Annotated[int, msgspec.Meta(ge=2, le=2**24)])
    key = next((key for key in _CONTEXT_KEYS if text.get(key) is not None), None)
    if key is None:
        return Shape(vocab_size, _UNSTATED_CONTEXT, _LONGEST_CONTEXT)
    context = text.value(key, Size)
    try:
        reach = int(read_scaling(text, context).reach())
    except CheckpointError:  # A scaling that no native target has need not stop a simulation.
        reach = 0
    return Shape(vocab_size, context, max(context, reach))


def _refuse_gguf_download(source: Source) -> None:
    names = source.file_names()
    if source.gguf_file is None and not models_among(names):
        return
    parts = parts_of(source.gguf_file or choose_model(source.name, names, None))
    if not all((source.folder / part).exists() for part in parts):
        raise CheckpointError(
            f"{source.name} keeps its config inside its GGUF weights, which are not on this machine, and "
            "this command downloads no weights. Name the model that it was converted from."
        )
