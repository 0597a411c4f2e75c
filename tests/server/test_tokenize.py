"""`/tokenize` and `/detokenize`."""

import pytest

from tests.support.agent_server import post
from tests.support.server import CHAT, VOCAB_SIZE

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    "text", ["", "<|im_start|>🦀 щука\r\n", "a b " * 9000], ids=["empty", "mixed", "long"]
)
def test_text_comes_back_whole(toy_server, smol_tokenizer, text):
    ids = smol_tokenizer.encode(text)
    reply = post(toy_server, "/tokenize", prompt=text).json()
    assert reply == {"count": len(ids), "max_model_len": 8192, "tokens": ids, "token_strs": None}
    assert post(toy_server, "/detokenize", tokens=ids).json() == {"prompt": text}


def test_strings_and_special_tokens(toy_server):
    reply = post(toy_server, "/tokenize", prompt="Hello world<|im_end|>", return_token_strs=True).json()
    assert reply["token_strs"] == ["Hello", " world", "<|im_end|>"]
    plain = post(toy_server, "/detokenize", tokens=reply["tokens"], skip_special_tokens=True).json()
    assert plain == {"prompt": "Hello world"}


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "now"}}]])
def test_a_chat_counts_as_it_does_when_it_is_run(toy_server, tools):
    count = post(toy_server, "/tokenize", messages=HELLO, tools=tools).json()["count"]
    assert count == toy_server.reply(CHAT, messages=HELLO, tools=tools)["usage"]["prompt_tokens"]


def test_a_chat_far_beyond_the_context_keeps_its_start(toy_server):
    reply = post(toy_server, "/tokenize", messages=[{"role": "user", "content": "a " * 60000}]).json()
    assert reply["tokens"][0] == 1
    assert reply["count"] > 60000


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "prompt"),
        ("/tokenize", {"prompt": "a", "add_generation_prompt": True}, "add_generation_prompt"),
        ("/tokenize", {"prompt": "é" * (2**17 + 1)}, "prompt"),
        ("/detokenize", {"tokens": [VOCAB_SIZE]}, "tokens"),
        ("/detokenize", {"tokens": [None]}, "tokens"),
        ("/detokenize", {"tokens": [1] * (2**18 + 1)}, "tokens"),
    ],
)
def test_a_bad_request_names_its_field(toy_server, path, body, param):
    assert post(toy_server, path, **body).error(400)["param"] == param
