import json
from contextlib import contextmanager

import pytest

from tailrace import LLM, SamplingParams
from tests.support.models import SMOL
from tests.support.server import CHAT, Server

QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "In a city.", "parameters": CITY},
}
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
CALLS = '<tool_call>{"name":"weather","arguments":{"id":42}}</tool_call>\n'
CALLS += '<tool_call>{"name":"clock","arguments":{}}</tool_call>'
PAST_CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}


@pytest.fixture
def saying(smol_tokenizer):
    @contextmanager
    def script(server, text):
        with server.strings.pulled("script", [*smol_tokenizer.encode(text), smol_tokenizer.eos_token_id]):
            yield

    return script


def both_ways(server, **fields):
    """The unstreamed choices, once the stream helper has gathered the same, and the helper's own."""

    def summary(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        return message.content or "", getattr(message, "reasoning_content", None), calls, choice.finish_reason

    fields = {"model": server.model, "messages": QUESTION, "temperature": 0, "max_tokens": 100, **fields}
    chat = server.client().chat.completions
    choices = chat.create(**fields).choices
    with chat.stream(**fields) as stream:
        stream.until_done()
    streamed = stream.current_completion_snapshot.choices
    assert list(map(summary, streamed)) == list(map(summary, choices))
    assert [choice.logprobs for choice in streamed] == [choice.logprobs for choice in choices]
    return list(map(summary, choices)), streamed


def test_parallel_calls_in_each_choice_and_sent_back(toy_server, saying):
    with saying(toy_server, "Let me see.\n" + CALLS):
        summaries, streamed = both_ways(toy_server, tools=[WEATHER, CLOCK], n=2, logprobs=True)
    assert summaries == [("Let me see.", None, [("weather", '{"id":42}'), ("clock", "{}")], "tool_calls")] * 2
    assert len({call.id for choice in streamed for call in choice.message.tool_calls}) == 4
    message = streamed[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in message.tool_calls]
    toy_server.reply(CHAT, messages=[*QUESTION, message.model_dump(), *results], tools=[WEATHER, CLOCK])


def test_a_call_that_is_cut_short_says_so_and_can_be_sent_back(toy_server, saying):
    with saying(toy_server, CALLS):
        (choice,) = toy_server.reply(CHAT, tools=[WEATHER], stop="42", max_tokens=99)["choices"]
    message = choice["message"]
    (call,) = message["tool_calls"]
    assert (choice["finish_reason"], message["content"], call["function"]["arguments"]) == (
        "stop",
        None,
        '{"id":',
    )
    toy_server.reply(
        CHAT, messages=[*QUESTION, message, {"role": "tool", "tool_call_id": call["id"], "content": ""}]
    )


def test_null_is_auto_and_none_reads_no_calls(toy_server, saying):
    with saying(toy_server, CALLS):
        null, none = (
            toy_server.reply(CHAT, tools=[WEATHER], tool_choice=choice, max_tokens=99)["choices"][0]
            for choice in (None, "none")
        )
    assert (null["finish_reason"], none["finish_reason"], none["message"]["content"]) == (
        "tool_calls",
        "stop",
        CALLS,
    )


def test_reasoning_is_split_from_the_answer(talking_toy, strings, saying):
    with Server(talking_toy, "--reasoning_parser", "qwen3", strings=strings) as server:
        with saying(server, "<think>a</think>b <"):
            assert both_ways(server)[0] == [("b <", "a", [], "stop")]
        with saying(server, "<think>\nhm\n</think>\n\nyes"):
            assert both_ways(server, extra_body={"guided_choice": ["yes"]})[0] == [("yes", "hm", [], "stop")]


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False},
        {"tools": [CLOCK, STRICT], "tool_choice": {"type": "function", "function": {"name": "weather"}}},
    ],
    ids=["required", "named"],
)
def test_a_small_model_is_held_to_a_valid_call(smol_server, fields):
    [(content, _, [(name, arguments)], reason)], _ = both_ways(smol_server, **fields)
    assert (content, name, reason) == ("", "weather", "tool_calls")
    assert json.loads(arguments) in ({"city": "Oslo"}, {"city": "Rome"})


def test_a_strict_tool_binds_a_call_that_the_model_chose(toy_server, smol_tokenizer):
    with toy_server.strings.pulled("script", smol_tokenizer.encode("Hm <tool_call>")):
        [(content, _, [(_, arguments)], _)], _ = both_ways(
            toy_server, tools=[STRICT], parallel_tool_calls=False
        )
    assert (content, json.loads(arguments)["city"] in ("Oslo", "Rome")) == ("Hm ", True)


def test_the_python_api(smol):
    with LLM(SMOL) as llm:
        params = SamplingParams(max_tokens=100)
        (message,) = llm.chat(QUESTION, params, tools=[WEATHER], tool_choice="required").messages
        call = message["tool_calls"][0]
        assert call["function"]["name"] == "weather"
        history = [*QUESTION, message, {"role": "tool", "tool_call_id": call["id"], "content": "Sleet"}]
        output = llm.chat(history, SamplingParams(max_tokens=1))
        assert "<tool_response>\nSleet" in output.prompt
        assert output.messages == [{"role": "assistant", "content": output.outputs[0].text}]


def function(**fields):
    return {"tools": [{"type": "function", "function": {"name": "f", **fields}}]}


def past(call):
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


BAD = [
    ("tools", {"tools": {}}),
    ("tools", {"tools": [CLOCK, CLOCK]}),
    ("tools", {"tools": [CLOCK] * 1025}),
    ("tools", {"tools": [CLOCK], "prompt_token_ids": [1]}),
    ("tools", function(name='a"b')),
    ("tools", function(parameters={"type": "string"})),
    ("tools", function(strict=True, parameters={"properties": {"a": {"type": "nothing"}}})),
    (
        "tools",
        function(strict=True, parameters={"required": 1}) | {"response_format": {"type": "json_object"}},
    ),
    ("guided_regex", {"tools": [STRICT], "guided_regex": "(a["}),
    ("guided_regex", {"tools": [STRICT], "guided_regex": "(a[", "tool_choice": "required"}),
    ("guided_json", {"tools": [STRICT], "guided_json": "{"}),
    ("max_completion_tokens", {"max_tokens": None, "max_completion_tokens": 9000}),
    ("tools[0]", {"tools": ["f"]}),
    ("tools[0].type", {"tools": [{"type": "other", "other": {}}]}),
    ("tools[0].function.name", function(name=None)),
    ("tools[0].function.parameters", function(parameters=[])),
    ("tools[0].function.strict", function(strict="yes")),
    ("tools[0].function.params", function(params={})),
    ("tool_choice", {"tools": [WEATHER], "tool_choice": "any"}),
    ("tool_choice", {"tools": [WEATHER], "tool_choice": CLOCK}),
    ("ignore_eos", {"tools": [WEATHER], "tool_choice": "required", "ignore_eos": True}),
    ("messages", past(PAST_CALL | {"function": {"name": "f", "arguments": "[" * (2**18 + 1)}})),
    ("messages[0].tool_calls[0].id", past(PAST_CALL | {"id": None})),
    ("messages[0].tool_calls[0].function.arguments", past(PAST_CALL | {"function": {"arguments": 1}})),
    ("messages[0].tool_calls", {"messages": [QUESTION[0] | {"tool_calls": [PAST_CALL]}]}),
    ("messages[0].function_call", {"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}),
    ("messages[0].role", {"messages": [{"role": "function", "content": "a", "name": "f"}]}),
]


@pytest.mark.parametrize(("param", "fields"), BAD, ids=[param for param, _ in BAD])
def test_bad_input_is_named(toy_server, param, fields):
    assert toy_server.post(CHAT, **fields).error(400)["param"] == param
