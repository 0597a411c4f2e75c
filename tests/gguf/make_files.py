"""Remakes `files/` with llama.cpp's own tools. See README.md."""

import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import sentencepiece

from tests.gguf.tokenizer_cases import TEXTS, TOKENIZERS
from tests.gguf.toys import (
    FAMILY_TOYS,
    FILES,
    FLOAT_TOYS,
    LOW_BIT_TYPES,
    Q8_TOYS,
    QUANTIZED_TOYS,
    TOY_OF_TYPE,
    edited,
    pack_experts,
    save_source,
)
from tests.text.toy_tokenizers import CHATML, CORPUS, byte_level_document, write_tokenizer

# The converter knows a byte-level tokenizer by the hash of its output, so it must be told a toy's kind.
CONVERT = """
import convert_hf_to_gguf, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "llama-bpe"
convert_hf_to_gguf.main()
"""
# Most families' toys have no tokenizer. The converter knows Qwen4-Exp's attention layers only by their
# published name, which transformers changes as it reads the config.
CONVERT_FAMILY = """
import convert_hf_to_gguf, conversion
conversion.load_all_models()
def no_vocabulary(self):
    self._set_vocab_none()
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
for name in ("Mixtral", "Qwen3Moe", "GptOss", "SmolLM3", "DeepseekV3", "GlmMoeDsa", "Qwen4Exp"):
    conversion.base.ModelBase.from_model_architecture(f"{name}ForCausalLM").set_vocab = no_vocabulary
read = conversion.base.ModelBase.load_hparams
def load_hparams(*args, **options):
    config = read(*args, **options)
    if config["model_type"].startswith("qwen4"):
        config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]
    return config
conversion.base.ModelBase.load_hparams = staticmethod(load_hparams)
convert_hf_to_gguf.main()
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, **options).stdout


def add_sentencepiece(folder, size, byte_fallback, *special):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(line for line in CORPUS if "🦀" not in line),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        byte_fallback=byte_fallback,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = {size: {"content": "<|im_start|>", "special": True}, size + 1: {"content": "<think>"}}
    added |= {size + 2 + index: {"content": text, "special": True} for index, text in enumerate(special)}
    settings = {"chat_template": CHATML, "added_tokens_decoder": added, "tokenizer_class": "LlamaTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def convert(llama_cpp, scratch, toy):
    folder = save_source(scratch / toy, toy)
    if toy == "llama3":
        templates = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ tools }}"}]
        document = byte_level_document(bos="<s>")
        write_tokenizer(folder, document, files={"config.json": None}, chat_template=templates)
        (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0.9, "top_k": 20}')
    else:
        add_sentencepiece(folder, *((420, True) if toy in FLOAT_TOYS else (68, False)))
    path = (FILES if toy in FLOAT_TOYS else scratch) / f"{toy}.gguf"
    run(sys.executable, "-c", CONVERT, folder, "--outtype", "f32", "--outfile", path, cwd=llama_cpp)


def convert_family(llama_cpp, scratch, toy):
    folder = save_source(scratch / toy, toy)
    if toy == "gpt-oss":
        pack_experts(folder)
    if toy in ("gemma3", "phi3"):
        add_sentencepiece(folder, *((420, True, "<|endoftext|>") if toy == "phi3" else (68, False)))
    options = ["q8_0", "--fuse-qkv"] if toy in Q8_TOYS else ["f32"]
    options += ["--no-mtp", "--fuse-gate-up-exps"] if toy == "qwen4exp" else []
    path = FILES / f"{toy}.gguf"
    run(sys.executable, "-c", CONVERT_FAMILY, folder, "--outfile", path, "--outtype", *options, cwd=llama_cpp)


def quantize_to_low_bits(scratch):
    """The smallest types need an importance matrix, so they get one in which all inputs are alike."""
    writer = gguf.GGUFWriter(importance := scratch / "imatrix.gguf", "llama")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name in LOW_BIT_TYPES:
        writer.add_tensor(f"{name}.weight.in_sum2", np.ones((1, 256), np.float32))
        writer.add_tensor(f"{name}.weight.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    types = [
        word for name, (kind, _) in LOW_BIT_TYPES.items() for word in ("--tensor-type", f"{name}={kind}")
    ]
    paths = scratch / "two_layers.gguf", FILES / "low_bits.gguf"
    run("llama-quantize", "--imatrix", importance, *types, *paths, "q4_k", 1)


def token_ids(scratch, name, changes):
    command = ["llama-tokenize", "--model", edited(scratch, name, changes), "--stdin", "--no-escape", "--ids"]
    return [json.loads(run(*command, "--log-disable", input=text.encode())) for text in TEXTS]


def main(llama_cpp, scratch):
    for toy in FLOAT_TOYS | QUANTIZED_TOYS:
        convert(llama_cpp, scratch, toy)
    for toy in FAMILY_TOYS | Q8_TOYS:
        convert_family(llama_cpp, scratch, toy)
    for kind, toy in TOY_OF_TYPE.items():
        pure = [] if kind == "q4_k_m" else ["--pure"]
        run("llama-quantize", *pure, scratch / f"{toy}.gguf", FILES / f"{kind}.gguf", kind, 1)
    quantize_to_low_bits(scratch)
    run("llama-gguf-split", "--split-max-tensors", 8, FILES / "q4_0.gguf", FILES / "split")
    rows = [f"{json.dumps(name)}: {token_ids(scratch, *case)}" for name, case in TOKENIZERS.items()]
    (FILES / "token_ids.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
