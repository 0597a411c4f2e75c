"""llama.cpp's converter, on a gpt-oss checkpoint that has no tokenizer."""

from typing import Any

import convert_hf_to_gguf
from conversion.gpt_oss import GptOssModel


def write_only_the_size(model: Any) -> None:
    model._set_vocab_none()
    model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])


if __name__ == "__main__":
    GptOssModel.set_vocab = write_only_the_size
    convert_hf_to_gguf.main()
