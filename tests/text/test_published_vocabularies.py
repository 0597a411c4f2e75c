"""Published vocabularies: llama.cpp's GGUF files with their expected ids, and Mistral's own files."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest

from tailrace.checkpoint.gguf.header import read_header
from tailrace.checkpoint.gguf.vocabulary import Vocabulary
from tailrace.errors import CheckpointError
from tailrace.text import Tokenizer
from tailrace.text.stages import KIMI_WORDS, LLAMA3_WORDS
from tests.support.llama_cpp import PEERS, llama_cpp_source

pytestmark = pytest.mark.slow

_WORDS = [
    *(
        "Hello",
        "HelloWorld",
        "it's",
        "I'LL",
        "naïve",
        "cafe\u0301",
        "щука",
        "你好世界",
        "東京tower",
        "नमस्ते",
        "🦀",
    ),
    *(
        "12345",
        "3.14",
        "a/b",
        "x_1",
        "<b>",
        "...",
        "{",
        '"',
        " ",
        " ",
        "  ",
        "     ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
    ),
]
TEXTS = ["".join(random.Random(seed).choices(_WORDS, k=12)) for seed in range(200)]
WITH_IDS = (
    *("bert-bge", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
)


@pytest.fixture(scope="module")
def libraries():
    """The formats' own libraries, installed apart because transformers acts differently beside them."""
    return PEERS.packages(
        "tokenizer-libraries",
        ["mistral-common==1.13.1", "pycountry", "pydantic-extra-types", "sentencepiece", "tiktoken"],
    )


def run_with(libraries, program, **given):
    """Runs a program that has the `given` names, and returns what it leaves in `result`."""
    whole = f"import json, sys\nglobals().update(json.load(sys.stdin))\n{program}\nprint(json.dumps(result))"
    environment = os.environ | {"PYTHONPATH": str(libraries)}
    text = json.dumps(given, default=str)
    return json.loads(
        subprocess.check_output([sys.executable, "-c", whole], input=text, text=True, env=environment)
    )


def gguf_metadata(name):
    return read_header(llama_cpp_source() / f"models/ggml-vocab-{name}.gguf").metadata


def encoded(tokenizer, texts=TEXTS):
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


@pytest.mark.parametrize("name", WITH_IDS)
def test_gguf_vocabularies_give_llama_cpps_ids(name):
    path = llama_cpp_source() / f"models/ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().split("\n")[: len(texts)]
    tokenizer = Tokenizer.from_gguf(gguf_metadata(name))
    ids = encoded(tokenizer, texts)
    assert len(texts) > 40
    assert ids == [list(map(int, line.split())) for line in lines]
    if name not in ("bert-bge", "phi-3"):
        assert [tokenizer.decode(each) for each in ids] == texts


def test_gemma_4_ends_its_turn_but_not_at_an_html_tag():
    vocabulary = Vocabulary(gguf_metadata("gemma-4"))
    assert {vocabulary.tokens[each] for each in vocabulary.end_ids()} == {
        "<eos>",
        "<turn|>",
        "<|tool_response>",
    }


@pytest.mark.parametrize(
    ("name", "repository"),
    [
        ("bert-bge", "sentence-transformers/all-MiniLM-L6-v2"),
        ("nomic-bert-moe", "FacebookAI/xlm-roberta-base"),
    ],
)
def test_encoders_tokenize_texts_and_pairs_as_transformers_does(name, repository):
    from pathlib import Path

    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    folder = Path(snapshot_download(repository, allow_patterns=["config.json", "tokenizer*.json"]))
    theirs = AutoTokenizer.from_pretrained(folder)
    for ours in Tokenizer.load(folder), Tokenizer.from_gguf(gguf_metadata(name)):
        assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS).input_ids
        frame, (first, second) = ours.frame(is_pair=True), encoded(ours, ["a b", "c"])
        assert [*frame[0], *first, *frame[1], *second, *frame[2]] == theirs("a b", "c").input_ids


@pytest.mark.parametrize("tokenizer_class", ["LlamaTokenizer", None])
@pytest.mark.parametrize("name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"])
def test_tokenizer_model_alone_gives_sentencepieces_ids(tmp_path, libraries, name, tokenizer_class):
    path = shutil.copy(libraries / "mistral_common/data" / name, tmp_path / "tokenizer.model")
    settings = {"tokenizer_class": tokenizer_class, "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    # transformers' class adds no space to a text that begins with one.
    ours, texts = Tokenizer.load(tmp_path), [text.lstrip(" ") for text in TEXTS] if tokenizer_class else TEXTS
    program = "import sentencepiece\nresult = sentencepiece.SentencePieceProcessor(path).encode(texts)"
    assert encoded(ours, texts) == run_with(libraries, program, path=path, texts=texts)
    assert [ours.decode(each) for each in encoded(ours, texts)] == texts
    assert (ours.encode("a</s>"), ours.eos_token_id) == ([1, *encoded(ours, ["a"])[0], 2], 2)


def test_a_unigram_tokenizer_model_gives_sentencepieces_ids(tmp_path, libraries):
    from huggingface_hub import hf_hub_download

    path = shutil.copy(hf_hub_download("google-t5/t5-small", "spiece.model"), tmp_path / "tokenizer.model")
    program = "import sentencepiece\nresult = sentencepiece.SentencePieceProcessor(path).encode(texts)"
    assert encoded(Tokenizer.load(tmp_path)) == run_with(libraries, program, path=path, texts=TEXTS)


def test_tekken_json_alone_gives_mistrals_ids(tmp_path, libraries):
    path = shutil.copy(libraries / "mistral_common/data/tekken_240911.json", tmp_path / "tekken.json")
    program = """
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
theirs = Tekkenizer.from_file(path)
ids = [theirs.encode(text, bos=True, eos=False) for text in texts]
result = ids, list(map(theirs.id_to_piece, range(1000))), [theirs.n_words, theirs.eos_id]
"""
    ids, special, sizes = run_with(libraries, program, path=path, texts=TEXTS)
    ours = Tokenizer.load(tmp_path)
    assert [ours.encode(text) for text in TEXTS] == ids
    assert [ours.vocab_size, ours.eos_token_id] == sizes
    assert encoded(ours, special) == [[each] for each in range(1000)]


@pytest.mark.parametrize(
    ("name", "model_type", "words"),
    [("tiktoken.model", "kimi_k2", KIMI_WORDS), ("tokenizer.model", "llama", LLAMA3_WORDS)],
    ids=["kimi", "llama 3"],
)
def test_a_tiktoken_file_alone_gives_tiktokens_ids(tmp_path, libraries, name, model_type, words):
    ranks = json.loads((libraries / "mistral_common/data/tekken_240718.json").read_bytes())["vocab"][:20_000]
    (tmp_path / name).write_text("".join(f"{each['token_bytes']} {each['rank']}\n" for each in ranks))
    special = {"[BOS]": len(ranks), "[EOS]": len(ranks) + 1, "<|im_end|>": len(ranks) + 7}
    declared = {at: {"content": text, "special": True} for text, at in special.items()}
    settings = {"added_tokens_decoder": declared, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    program = """
import os, tiktoken.load
os.environ["TIKTOKEN_CACHE_DIR"] = ""
ranks = tiktoken.load.load_tiktoken_bpe(path)
theirs = tiktoken.Encoding("test", pat_str=words, mergeable_ranks=ranks, special_tokens=special)
result = [theirs.encode(text, allowed_special="all") for text in texts]
"""
    ours, texts = Tokenizer.load(tmp_path), [*TEXTS, "a<|im_end|>[EOS]"]
    expected = run_with(libraries, program, path=tmp_path / name, words=words, special=special, texts=texts)
    assert [ours.encode(text) for text in texts] == expected
    assert [ours.decode(each) for each in encoded(ours)] == TEXTS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("tiktoken.model", b"YQ== 0\n", "rank every byte"),
        ("tiktoken.model", b"YQ== 0\n!! 1\n", "line 2"),
        ("tiktoken.model", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("tokenizer.model", b"", "not a whole vocabulary"),
        ("tokenizer.model", b"\n\xff\xff", "not a valid SentencePiece model"),
        ("tokenizer.model", b"\n\x03\n\x01a", "not a whole SentencePiece model"),
        ("tekken.json", b'{"vocab": []}', "not a valid Tekken tokenizer.*config"),
    ],
)
def test_a_damaged_vocabulary_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CheckpointError, match=f"{name}.*{message}"):
        Tokenizer.load(tmp_path)
