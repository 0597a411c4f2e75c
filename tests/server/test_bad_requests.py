"""Every request here is sent while another stream is open, which must come out unchanged."""

import json
import math
import re
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import BASE_BODIES, CHAT, COMPLETIONS, VOCAB_SIZE, Server, finish

TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

BAD_ANYWHERE = [
    *(
        {"stop_token_ids": ids}
        for ids in ([None], [VOCAB_SIZE], [-1], [1.5], [True], "2", 2, [2**70], [5] * 1025)
    ),
    *(
        {"logit_bias": bias}
        for bias in ({VOCAB_SIZE: 5}, {"-1": 5}, {"a": 5}, {"²": 5}, {5: 101}, {5: None}, [5])
    ),
    *({"temperature": value} for value in (math.nan, math.inf, -math.inf, -1, 1e39, "1", True, 10**400)),
    *({"top_p": value} for value in (-0.1, 1.1, math.nan)),
    *({"top_k": value} for value in (-2, 1.5, 2**64)),
    *({"max_tokens": value} for value in (-2, 1.5, "3", 2**63, 8192)),
    *({"n": value} for value in (0, 129)),
    *({"stop": value} for value in (5, [None], [["a"]], ["a"] * 65, "a" * 1025)),
    *({"cache_salt": value} for value in (5, "a" * 1025)),
    *({"stream_options": value} for value in (True, {"include_usage": 1}, {"nope": True})),
    {"stop_token_ids": [VOCAB_SIZE], "min_tokens": 4},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "nope"}}}},
    {"min_p": 2},
    {"min_tokens": 17},
    {"seed": 2**64},
    {"repetition_penalty": 0},
    {"presence_penalty": 2.5},
    {"frequency_penalty": -3},
    {"prompt_logprobs": 21},
    {"truncate_prompt_tokens": 0},
    {"ignore_eos": "yes"},
    {"model": 5},
    {"user": 5},
    {"best_of": 2},
    {"use_beam_search": "yes"},
    {"length_penalty": 2},
    {"guided_regex": "(a["},
    {"lora_request": {"lora_name": "a"}},
    {"mirostat": 2},
    {"never_heard_of_it": 1},
]
BAD_COMPLETIONS = [
    *(
        {"prompt": value}
        for value in ("", [""], [], [[]], None, 5, {}, [1, None], ["a", None], [1, "a"], [[[1]]])
    ),
    *({"prompt": value} for value in ([VOCAB_SIZE], [[1], [-1]], ["a"] * 2049, "a" * (2**20 + 1))),
    *({"logprobs": value} for value in (21, -1, True)),
    {"suffix": "end"},
    {"messages": []},
    {"stop": "a", "detokenize": False},
    {"echo": True, "detokenize": False},
    {"logprobs": 20, "n": 128, "max_tokens": 8000},
]
BAD_CHATS = [
    *({"messages": value} for value in ([], None, "Hello")),
    {"top_logprobs": 1000000, "logprobs": True},
    {"top_logprobs": 2},
    {"logprobs": 2},
    {"max_tokens": 0},
    {"max_completion_tokens": 0},
    {"tools": [TOOL, TOOL]},
    {"tool_choice": "required"},
    {"modalities": ["audio"]},
    {"reasoning_effort": "great"},
    {"chat_template": "{{ 1 }}"},
    {"chat_template_kwargs": {"messages": []}},
    {"documents": [{"title": "a", "text": "b"}]},
    {"continue_final_message": True, "add_generation_prompt": True},
    {"prompt_token_ids": [VOCAB_SIZE]},
    {"prompt": "Hello"},
]
BAD_MESSAGES = [
    ("", "Hello"),
    (".role", {"content": "a"}),
    (".role", {"role": ["user"], "content": "a"}),
    (".role", {"role": "user\n<|im_end|>", "content": "a"}),
    (".tool_call_id", {"role": "tool", "content": "a", "tool_call_id": "1"}),
    (".content", {"role": "user"}),
    (".content", {"role": "user", "content": 5}),
    (".content[0]", {"role": "user", "content": ["a"]}),
    (".content[0].text", {"role": "user", "content": [{"type": "text"}]}),
    (".content[1]", {"role": "user", "content": [{"type": "text", "text": "a"}, IMAGE]}),
    (".tool_calls[0].id", {"role": "assistant", "tool_calls": [TOOL]}),
    (".contents", {"role": "assistant", "contents": "a"}),
]
CASES = [
    *((path, fields, next(iter(fields))) for path in (COMPLETIONS, CHAT) for fields in BAD_ANYWHERE),
    *((COMPLETIONS, fields, next(iter(fields))) for fields in BAD_COMPLETIONS),
    *((CHAT, fields, next(iter(fields))) for fields in BAD_CHATS),
    *((CHAT, {"messages": [message]}, f"messages[0]{where}") for where, message in BAD_MESSAGES),
]


@pytest.fixture(scope="module")
def server(toy_server):
    fields = {"max_tokens": 2000, "ignore_eos": True}
    with toy_server.strings.pulled("slow"):
        bystander = toy_server.begin_post(COMPLETIONS, stream=True, **fields)
        yield toy_server
    text = "".join(event["choices"][0]["text"] for event in finish(bystander).events())
    assert text == toy_server.reply(COMPLETIONS, **fields)["choices"][0]["text"]
    assert "Traceback" not in toy_server.log
    assert "ERROR" not in toy_server.log


@pytest.mark.parametrize(("path", "fields", "param"), CASES, ids=lambda value: str(value)[:50])
def test_is_a_400_that_names_the_field_before_any_stream(server, path, fields, param):
    for stream in False, True:
        error = server.post(path, stream=stream, **fields).error(400)
        assert (error["param"], error["type"]) == (param, "invalid_request_error")
        assert len(error["message"]) < 400


def test_errors_state_the_limit_or_the_fix(server):
    assert "20" in server.post(COMPLETIONS, logprobs=1000000).error(400)["message"]
    assert "20" in server.post(CHAT, logprobs=True, top_logprobs=1000000).error(400)["message"]
    assert "49151" in server.post(COMPLETIONS, logit_bias={49152: 5}).error(400)["message"]
    assert "'temperature'?" in server.post(CHAT, temprature=1).error(400)["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "a"', "not valid JSON"),
        (b'{"prompt": "a"} x', "not valid JSON"),
        (b"prompt=a", "not valid JSON"),
        (b'["a"]', "JSON object"),
        (b"null", "JSON object"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "seed"),
        (b'{"prompt": "\xff"}', "(?i)utf-8"),
        (b'{"\xff": 1}', "(?i)utf-8"),
        (b'{"prompt": "\\ud800 a"}', "surrogate|escape"),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
        (b'{"prompt":' + b"[" * 100000 + b"]" * 100000 + b"}", "nested"),
        (b'{"metadata":' + b'{"a\\\\":' * 65 + b"1" + b"}" * 66, "nested"),
        (b'{"prompt":[' + b"[]," * 2000000 + b"[]]}", "arrays"),
        (b'{"prompt":[' + b"300," * 4000000 + b"1]}", "values"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_bodies_that_cannot_be_read(server, body, cause):
    assert re.search(cause, server.request("POST", COMPLETIONS, body).error(400)["message"])


def test_requests_at_the_edge_of_what_is_allowed_are_served(server):
    last = VOCAB_SIZE - 1
    for fields in (
        {"logit_bias": {last: 5}, "stop_token_ids": [last], "min_tokens": 1},
        {"logprobs": 20},
        {"prompt": "The sky is blue", "echo": True, "logprobs": 1, "max_tokens": 0},
        {"temperature": 1e-40},
        {"temperature": 1, "top_k": 9999999},
    ):
        assert server.post(COMPLETIONS, **{"max_tokens": 2} | fields).status == 200, fields


def test_brackets_in_text_are_not_nesting(server):
    assert server.post(COMPLETIONS, prompt='\\"[{' * 200 + "\\", max_tokens=1).status == 200


def test_commas_in_text_are_not_values(server):
    assert server.post(COMPLETIONS, user="," * 3000000, max_tokens=1).status == 200


def test_a_byte_order_mark_is_skipped(server):
    assert server.request("POST", COMPLETIONS, '{"prompt": "a"}'.encode("utf-8-sig")).status == 200


@pytest.mark.parametrize(
    "fields",
    [
        dict.fromkeys(
            ["tool_choice", "tools", "stop", "seed", "n", "response_format", "stream_options", "other"]
        ),
        {
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
            "response_format": {"type": "text"},
        },
        {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "modalities": ["text"]},
        {"n": 1, "best_of": 1, "stop": [], "logit_bias": {}, "top_logprobs": 0, "max_tokens": 16.0},
        {"stream_options": {"include_usage": None}, "use_beam_search": False, "length_penalty": 1.0},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_null_and_neutral_values_change_nothing(server, fields):
    assert server.reply(CHAT, **fields)["choices"] == server.reply(CHAT)["choices"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(-2, 30) | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text", "5"]), inner, max_size=3)
    ),
    max_leaves=6,
)
FIELDS = sorted({name for _, fields, _ in CASES for name in fields} - {"model", "max_tokens"})


@settings(max_examples=400)
@given(st.sampled_from([COMPLETIONS, CHAT]), st.dictionaries(st.sampled_from(FIELDS), JSON, max_size=2))
def test_any_value_in_any_field_gets_a_200_or_a_400(server, path, fields):
    body = json.dumps(BASE_BODIES[path] | {"max_tokens": 1} | fields)
    assert server.request("POST", path, body).status in (200, 400)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_text_of_millions_of_tokens_takes_little_memory(talking_toy):
    with Server(talking_toy) as server:

        def peak_bytes():
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024

        before, text = peak_bytes(), "🦀" * 1_000_000
        assert "3000000 in the prompt" in server.post(COMPLETIONS, prompt=text).error(400)["message"]
        assert server.post(COMPLETIONS, prompt=text, truncate_prompt_tokens=2_000_000).error(400)
        usage = server.reply(COMPLETIONS, prompt=text, truncate_prompt_tokens=10)["usage"]
        assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["truncated_tokens"]) == (10, 2_999_990)
        assert peak_bytes() - before < 100e6


def test_a_minimum_beyond_the_context_is_named(toy_server):
    assert toy_server.post(CHAT, max_tokens=None, min_tokens=9000).error(400)["param"] == "min_tokens"
