"""The tokenizer and chat templates inside a GGUF file."""

import json

import pytest

from tailrace import LLM
from tailrace.checkpoint import resolve_tokenizer
from tailrace.errors import CheckpointError
from tailrace.text import Tokenizer
from tailrace.text.stages import merges_from_scores
from tests.gguf.tokenizer_cases import TEXTS, TOKENIZERS
from tests.gguf.toys import FILES, edited
from tests.text.toy_tokenizers import byte_level_document, write_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


def load(path, **options):
    return Tokenizer.from_gguf(resolve_tokenizer(str(path)), **options)


@pytest.mark.parametrize("case", TOKENIZERS)
def test_ids_are_those_of_llama_cpp_and_decode_to_the_text(tmp_path, case):
    tokenizer = load(edited(tmp_path, *TOKENIZERS[case]))
    assert list(map(tokenizer.encode, TEXTS)) == json.loads((FILES / "token_ids.json").read_text())[case]
    for text in TEXTS[:2]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_control_tokens_are_hidden_and_user_defined_ones_shown():
    tokenizer = load(FILES / "llama3.gguf")
    ids = tokenizer.encode("<|im_start|>a<think>", add_special_tokens=False)
    assert len(ids) == 3
    assert tokenizer.decode([*ids, 439]) == "a<think>"
    assert tokenizer.decode([*ids, 439], skip_special_tokens=False) == "<|im_start|>a<think>"


def test_a_user_defined_token_is_not_read_as_bytes(tmp_path):
    tokens = resolve_tokenizer(str(FILES / "llama3.gguf"))["tokenizer.ggml.tokens"]
    tokens[tokens.index("<think>")] = "<café>"
    tokenizer = load(edited(tmp_path, "llama3", {"tokenizer.ggml.tokens": tokens}))
    assert tokenizer.token_bytes(tokens.index("<café>")) == "<café>".encode()


def test_without_scores_merges_follow_the_ids_and_spaces_come_last():
    ids = {piece: index for index, piece in enumerate(["▁▁", "▁a", "aa", "a", "▁"])}
    assert merges_from_scores(ids, [-1000.0] * 5) == [("▁", "a"), ("a", "a"), ("▁", "▁")]


def test_the_files_templates_serve_chats_and_tools():
    with LLM(FILES / "llama3.gguf") as llm:
        output = llm.chat(HELLO)
        assert llm.tokenizer.render_chat(HELLO, tools=[{"a": 1}]) == "[{'a': 1}]"
    assert output.prompt == "<s><|im_start|>user\nHello</s>\n<|im_start|>assistant\n"
    assert output.prompt_token_ids == load(FILES / "llama3.gguf").encode(output.prompt.removeprefix("<s>"))
    assert load(FILES / "llama3.gguf", chat_template="{{ eos_token }}").render_chat(HELLO) == "</s>"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "viking", "sets tokenizer.ggml.pre to 'viking'.*supported: llama-bpe.*`tokenizer`"),
        ("pre", None, "lacks tokenizer.ggml.pre"),
        ("model", "rwkv", "a tokenizer of kind 'rwkv'"),
        ("model", "no_vocab", "has no tokenizer;"),
        ("merges", ["a nothing"], "is not a valid tokenizer.*nothing"),
        ("tokens", ["a", "b", "a"], "lists the token 'a' twice"),
        ("bos_token_id", 440, "no valid tokenizer.ggml.bos_token_id"),
    ],
)
def test_a_tokenizer_that_is_refused_can_be_replaced(tmp_path, key, value, message):
    path = edited(tmp_path, "llama3", {f"tokenizer.ggml.{key}": value})
    with pytest.raises(CheckpointError, match=message):
        LLM(path)
    expected = load(FILES / "llama3.gguf").encode("Hello")
    for other in (write_tokenizer(tmp_path, byte_level_document("<s>")), FILES / "llama3.gguf"):
        with LLM(path, tokenizer=str(other)) as llm:
            assert llm.generate("Hello").prompt_token_ids == expected
