"""What would change the output is honoured or refused, and what cannot is accepted."""

import json
import logging
import re

import openai
import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat import CompletionCreateParams as ChatParams

from tailrace.protocols.openai.chat import ChatCompletionRequest
from tailrace.protocols.openai.completions import CompletionRequest
from tailrace.protocols.openai.encodings import EmbeddingsRequest
from tailrace.service.unknown_fields import MAX_LOGGED_NAMES, UnknownFieldLog
from tests.support.agent_server import CITY, post, saying
from tests.support.request_types import unplaced
from tests.support.server import CHAT, COMPLETIONS

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
SHELL = {"type": "custom", "custom": {"name": "shell", "description": "Runs a command."}}
SEARCH = {"type": "web_search", "search_context_size": "low"}
NEUTRAL = {
    "store": True,
    "service_tier": "flex",
    "prompt_cache_retention": "24h",
    "priority": 3,
    "prompt_cache_options": {"mode": "explicit"},
    "stream_options": {"include_obfuscation": True},
    "cache_prompt": True,
    "id_slot": -1,
    "mirostat": 0,
    "mirostat_tau": 5,
    "mirostat_eta": 0.1,
    "typical_p": 1.0,
    "dry_multiplier": 0,
    "dry_base": 1.75,
    "dry_sequence_breakers": ["\n"],
    "xtc_probability": 0,
    "xtc_threshold": 0.1,
    "repeat_penalty": 1,
    "repeat_last_n": 64,
    "grammar": "",
    "request_id": "a",
    "bad_words": [],
    "return_token_ids": False,
    "truncation_side": "left",
    "keep_alive": "5m",
    "options": {"num_ctx": 4096},
    "top_p_min": 0,
    "n_probs": 0,
}


def output(server, path, **fields):
    return server.reply(path, **fields)["choices"]


def prompt(server, **fields):
    ids = server.reply(CHAT, max_tokens=1, return_token_ids=True, **fields)["prompt_token_ids"]
    return post(server, "/detokenize", tokens=ids).json()["prompt"]


@pytest.mark.parametrize(
    ("theirs", "ours", "refused_kinds"),
    [
        (
            ChatParams,
            ChatCompletionRequest,
            {
                "messages[].role=function",
                "messages[].content[].type=file",
                "messages[].content[].type=input_audio",
            },
        ),
        (CompletionCreateParams, CompletionRequest, set()),
        (EmbeddingCreateParams, EmbeddingsRequest, set()),
    ],
)
def test_every_field_of_the_openai_package_is_placed(theirs, ours, refused_kinds):
    assert unplaced(theirs, ours) == refused_kinds


def test_the_walker_finds_what_a_schema_lacks():
    assert {"messages", "tools", "reasoning_effort"} <= unplaced(ChatParams, CompletionRequest)


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_neutral_fields_change_nothing(toy_server, path):
    assert output(toy_server, path, **NEUTRAL) == output(toy_server, path)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"typical_p": 0.9}, "typical_p"),
        ({"dry_multiplier": 0.8}, "dry_multiplier"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
        ({"n_predict": -3}, "n_predict"),
        ({"bad_words": [5]}, "bad_words"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema"),
        ({"options": {"temperature": 0}}, "options.temperature"),
        ({"moderation": {"model": "m"}}, "moderation"),
        ({"reasoning_budget_tokens": "many"}, "reasoning_budget_tokens"),
        ({"tools": [SEARCH], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [SEARCH], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "fucntion", "function": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "name": "f"}]}, "tools[0].function"),
        ({"messages": [{"role": "assistant", "toolCalls": [{}]}]}, "messages[0].toolCalls"),
        ({"messages": [HELLO[0] | {"images": ["AAAA"]}]}, "messages[0].images"),
        ({"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type"),
    ],
    ids=str,
)
def test_what_would_change_the_output_is_refused_by_name(toy_server, fields, param):
    error = toy_server.post(CHAT, **fields).error(400)
    assert error["param"] == param
    assert param in error["message"]


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 0.2, "repeat_last_n": -1}, {"repetition_penalty": 0.2}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"n_predict": -1, "max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"grammar": 'root ::= "yes" | "no"'}, {"guided_grammar": 'root ::= "yes" | "no"'}),
        ({"json_schema": CITY}, {"guided_json": CITY}),
    ],
    ids=str,
)
def test_exact_equivalents(toy_server, path, theirs, ours):
    assert output(toy_server, path, **theirs) == output(toy_server, path, **ours) != output(toy_server, path)


@pytest.mark.parametrize("limit", [{"max_tokens": -1}, {"max_tokens": None, "n_predict": -1}])
def test_a_limit_of_minus_one_lifts_the_default(agent_server, limit):
    with saying(agent_server, text := "one two three " * 10):
        assert output(agent_server, COMPLETIONS, **limit)[0]["text"] == text


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_token_ids_are_returned_streamed_and_not(toy_server, path):
    fields = {"return_token_ids": True, "n": 2, "temperature": 1, "seed": 1}
    reply = toy_server.reply(path, **fields)
    asked = {"messages": HELLO} if path == CHAT else {"prompt": "Hello"}
    prompt_ids = post(toy_server, "/tokenize", **asked).json()["tokens"]
    events = toy_server.post(path, stream=True, **fields).events()
    for body in reply, events[0]:
        assert (body if path == CHAT else body["choices"][0])["prompt_token_ids"] == prompt_ids
    for choice in reply["choices"]:
        chunks = [each for event in events for each in event["choices"] if each["index"] == choice["index"]]
        assert [token for each in chunks for token in each.get("token_ids", ())] == choice["token_ids"]
        text = choice["message"]["content"] if path == CHAT else choice["text"]
        assert post(toy_server, "/detokenize", tokens=choice["token_ids"]).json()["prompt"] == text


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
def test_words_and_tokens_can_be_banned(toy_server, smol_tokenizer, path):
    def tokens(**fields):
        return set(output(toy_server, path, return_token_ids=True, **fields)[0]["token_ids"])

    (cat,), (dog,) = map(smol_tokenizer.encode, (" cat", " dog"))
    assert tokens(allowed_token_ids=[cat, dog], logit_bias={cat: 100}) == {cat}
    assert tokens(allowed_token_ids=[cat, dog], logit_bias={cat: 100}, bad_words=["cat"]) == {dog}


def test_a_prompt_can_be_cut_to_what_fits(toy_server):
    fields = {"prompt": [5] * 300, "max_tokens": 8000, "stop_token_ids": [7], "allowed_token_ids": [7]}
    assert toy_server.post(COMPLETIONS, **fields).error(400)["code"] == "context_length_exceeded"
    assert toy_server.reply(COMPLETIONS, **fields, truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == 192


def test_tokens_can_be_named_by_their_ids(toy_server):
    (choice,) = output(
        toy_server, COMPLETIONS, logprobs=0, return_token_ids=True, return_tokens_as_token_ids=True
    )
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]


def test_a_clients_own_keys_stay_out_of_the_prompt(agent_server):
    def conversation(**own):
        call = {"id": "1", "function": {"name": "clock", "arguments": "{}", **own}, **own}
        return [
            {"role": "user", "content": [{"type": "text", "text": "When?", **own}], **own},
            {"role": "assistant", "tool_calls": [call], **own},
            {"role": "tool", "tool_call_id": "1", "content": "Noon", **own},
        ]

    own = {"_id": 7, "createdAt": "today", "annotations": [{"type": "url_citation"}], "metadata": {"a": 1}}
    assert prompt(agent_server, messages=conversation(**own)) == prompt(agent_server, messages=conversation())


def test_a_refusal_is_what_the_assistant_said(agent_server):
    expected = prompt(agent_server, messages=[*HELLO, {"role": "assistant", "content": "No."}, *HELLO])
    for fields in {"refusal": "No."}, {"content": [{"type": "refusal", "refusal": "No."}]}:
        assert prompt(agent_server, messages=[*HELLO, {"role": "assistant", **fields}, *HELLO]) == expected


def test_the_model_sees_only_the_tools_that_it_may_call(agent_server):
    expected = prompt(agent_server, tools=[WEATHER])
    assert prompt(agent_server, tools=[SEARCH, WEATHER | {"defer_loading": True}]) == expected
    assert prompt(agent_server, tools=[SEARCH]) == prompt(agent_server) != expected
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [WEATHER, SEARCH]}}
    assert prompt(agent_server, tools=[CLOCK, WEATHER], tool_choice=only) == expected
    assert "weather" in agent_server.post(CHAT, tools=[CLOCK], tool_choice=only).error(400)["message"]


def test_a_custom_tool_is_called_with_plain_text_and_replayed(agent_server):
    command = 'echo "🦀"\nls \\'
    calls = [{"name": "shell", "arguments": {"input": command}}, {"name": "clock", "arguments": {}}]
    text = "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)
    fields = {"model": agent_server.model, "messages": HELLO, "tools": [SHELL, CLOCK]}
    with saying(agent_server, text):
        (choice,) = agent_server.client().chat.completions.create(**fields).choices
        events = agent_server.post(CHAT, stream=True, max_tokens=200, **fields).events()
    custom, function = choice.message.tool_calls
    assert (custom.custom.input, function.function.name, choice.finish_reason) == (
        command,
        "clock",
        "tool_calls",
    )
    deltas = [call for event in events for call in event["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(each["custom"]["input"] for each in deltas if each["index"] == 0) == command
    result = {"role": "tool", "tool_call_id": custom.id, "content": "Done"}
    shown = prompt(agent_server, messages=[*HELLO, choice.message.model_dump(), result], tools=[SHELL, CLOCK])
    assert json.loads(re.search(r'\{"name": "shell", "arguments".*', shown)[0]) == calls[0]


def test_a_forced_custom_tool_follows_its_grammar(toy_server):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "(ls|pwd) -[a-c]"}}
    tool = {"type": "custom", "custom": {"name": "shell", "format": grammar}}
    choice = {"type": "custom", "custom": {"name": "shell"}}
    (reply,) = output(toy_server, CHAT, tools=[tool, CLOCK], tool_choice=choice, max_tokens=200)
    assert re.fullmatch("(ls|pwd) -[a-c]", reply["message"]["tool_calls"][0]["custom"]["input"])


def test_other_spellings_of_effort(agent_server):
    expected = prompt(agent_server, reasoning_effort="none")
    assert prompt(agent_server, think=False) == prompt(agent_server, reasoning={"effort": "none"}) == expected
    assert prompt(agent_server, think=True) != expected


def test_reasoning_can_be_left_out_of_the_reply(agent_server):
    with saying(agent_server, "<think>\nHm.\n</think>\n\nYes"):
        (choice,) = output(agent_server, CHAT, include_reasoning=False, max_tokens=50)
    assert choice["message"] == {"role": "assistant", "content": "Yes", "refusal": None}


def test_an_unknown_field_is_refused_by_default(toy_server):
    with pytest.raises(openai.BadRequestError, match="Unknown field 'novel'"):
        toy_server.client().chat.completions.create(model="", messages=HELLO, extra_body={"novel": 1})


def test_the_log_of_unknown_fields_is_escaped_and_bounded(caplog):
    log = UnknownFieldLog()
    with caplog.at_level(logging.WARNING, "tailrace"):
        log(["a\nERROR b\x1b[0m", "a\nERROR b\x1b[0m", "c" * 10**6, *map(str, range(1000))])
        log(["later"])
    assert len(caplog.messages) == MAX_LOGGED_NAMES
    assert all(len(line) < 200 and line.isprintable() for line in caplog.messages)
