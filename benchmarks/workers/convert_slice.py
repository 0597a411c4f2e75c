"""llama.cpp's converter, on a checkpoint that has no tokenizer."""

import sys
from pathlib import Path
from typing import Any

import conversion
import convert_hf_to_gguf
from conversion.base import ModelBase, TextModel
from conversion.gemma import Gemma3Model

read_config = ModelBase.load_hparams


def write_only_the_size(model: Any) -> None:
    model._set_vocab_none()
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


def read_published_config(*arguments: Any, **options: Any) -> Any:
    """transformers renames Qwen4's attention layers, and the converter knows only the published name."""
    config = read_config(*arguments, **options)
    if config.get("layer_types"):
        config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]
    return config


if __name__ == "__main__":
    (architecture,) = read_config(Path(sys.argv[1]), False)["architectures"]
    kind = conversion.get_model_class(architecture)
    for each in kind, *vars(kind).values():  # Mistral 3's class hands its work to classes within it.
        if isinstance(each, type):
            each.set_vocab = write_only_the_size
    if architecture.startswith("Gemma4"):  # Its inherited step only cuts the embedding to a tokenizer's size.
        Gemma3Model.modify_tensors = TextModel.modify_tensors
    ModelBase.load_hparams = staticmethod(read_published_config)
    convert_hf_to_gguf.main()
