"""`/v1/messages`, through Anthropic's own package."""

import json

import anthropic
import pydantic
import pytest

from tailrace.backends.interface import NO_TOKEN
from tailrace.protocols.anthropic.requests import MessagesRequest, template_messages
from tailrace.protocols.conversation import pack_reasoning
from tailrace.protocols.schemas import convert
from tests.support.agent_server import CALLS, CITY, KEY, VERDICT, named_events, post, saying
from tests.support.server import wait_until

MESSAGES = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"name": "weather", "input_schema": CITY}, {"name": "now", "input_schema": {"type": "object"}}]
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
CACHED = {"cache_control": {"type": "ephemeral"}}


def connect(server, api_key=KEY):
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}",
        api_key=api_key,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
    )


@pytest.fixture(scope="module")
def client(agent_server):
    with connect(agent_server) as client:
        yield client


@pytest.fixture
def base(agent_server):
    return {"model": agent_server.model, "max_tokens": 200, "messages": HELLO}


def both_ways(client, **request):
    """The unstreamed message, once the stream helper has built the same one."""
    whole = client.messages.create(**request)
    with client.messages.stream(**request) as stream:
        joined = stream.get_final_message()

    def gist(message):
        usage = message.usage
        return (
            [
                block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True)
                for block in message.content
            ],
            (message.stop_reason, message.stop_sequence, usage.output_tokens, usage.output_tokens_details),
            usage.input_tokens + usage.cache_read_input_tokens,
        )

    assert gist(joined) == gist(whole)
    return whole


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "One, two. 🦀", "end_turn", None),
        ({"max_tokens": 2}, "One,", "max_tokens", None),
        ({"stop_sequences": ["wo."]}, "One, t", "stop_sequence", "wo."),
    ],
)
def test_text_and_why_it_stops(agent_server, client, base, fields, text, reason, sequence):
    with saying(agent_server, "One, two. 🦀"):
        message = both_ways(client, **base | fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


def test_usage_adds_up_to_the_count_and_shows_the_cache(client, base):
    request = {"model": base["model"], "system": "Be brief. " * 30, "messages": HELLO, "tools": TOOLS}
    count = client.messages.count_tokens(**request).input_tokens
    warming = client.messages.create(**request, max_tokens=0)
    usage = both_ways(client, **request, max_tokens=1, extra_body={"temperature": 0}).usage
    assert warming.content == []
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == count


def test_the_output_limit_gives_way_to_the_context_but_the_prompt_does_not(agent_server, client, base):
    def chat(words):
        return {"model": base["model"], "messages": [{"role": "user", "content": "a" + " a" * words}]}

    words = 8190 - client.messages.count_tokens(**chat(0)).input_tokens
    with saying(agent_server, "One, two."):
        message = client.messages.create(**chat(words), max_tokens=4000)
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 2)
    assert client.messages.count_tokens(**chat(words + 2)).input_tokens == 8192
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(**chat(words + 2), max_tokens=1, stream=True)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_and_calls_come_back_and_replay(agent_server, client, base, display):
    request = base | {"tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    with saying(agent_server, CALLS):
        message = both_ways(client, **request)
    thinking, text, weather, now = message.content
    assert (thinking.thinking, text.text) == ("Two things." if display == "summarized" else "", "Looking 🦀")
    assert (weather.name, weather.input, now.name, now.input) == ("weather", {"city": "Zürich"}, "now", {})
    assert message.stop_reason == "tool_use"
    assert 0 < message.usage.output_tokens_details.thinking_tokens < 16

    results = [
        {"type": "tool_result", "tool_use_id": weather.id, "content": [{"type": "text", "text": "Rain"}]},
        {"type": "tool_result", "tool_use_id": now.id, "content": "No clock", "is_error": True, **CACHED},
        {"type": "text", "text": "Well?"},
    ]
    history = [*HELLO, {"role": "assistant", "content": message.to_dict()["content"]}]
    history.append({"role": "user", "content": results})
    _, assistant, *rest = template_messages(convert({"messages": history}, MessagesRequest))
    assert (assistant["reasoning_content"], len(assistant["tool_calls"])) == ("Two things.", 2)
    assert rest == [
        {"role": "tool", "content": "Rain", "tool_call_id": weather.id},
        {"role": "tool", "content": "Error: No clock", "tool_call_id": now.id},
        {"role": "user", "content": "Well?"},
    ]
    history[1] = message.to_param()
    with saying(agent_server, "Wet."):
        assert client.messages.create(**request | {"messages": history}).content[0].text == "Wet."


def test_a_budget_closes_the_thinking(client, base):
    """The toy's weights are random, so only the budget ends the thinking that the prefill has opened."""
    messages = [*HELLO, {"role": "assistant", "content": "<think>\nWell"}]
    request = base | {"messages": messages, "max_tokens": 24, "extra_body": {"temperature": 0}}
    message = client.messages.create(**request, thinking={"type": "enabled", "budget_tokens": 5})
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert 0 < message.usage.output_tokens_details.thinking_tokens <= 5


def test_a_call_that_is_cut_off_is_not_passed_off_as_whole(agent_server, client, base):
    start = '<tool_call>\n{"name": "weather", "arguments": {"city": "Par'
    limit = post(agent_server, "/tokenize", prompt=start).json()["count"]
    with saying(agent_server, start):
        message = client.messages.create(**base | {"tools": TOOLS, "max_tokens": limit})
    assert (message.stop_reason, message.content[0].input) == (
        "max_tokens",
        {"INVALID_JSON": '{"city": "Par'},
    )


@pytest.mark.parametrize("choice", [{"type": "tool", "name": "judge"}, {"type": "any"}])
def test_a_call_can_be_forced(client, base, choice):
    tools = [{"name": "judge", "input_schema": VERDICT}]
    message = client.messages.create(
        **base, tools=tools, tool_choice=choice | {"disable_parallel_tool_use": True}
    )
    (call,) = message.content
    assert (message.stop_reason, call.name, list(call.input)) == ("tool_use", "judge", ["ok"])


def test_structured_output(client, base):
    class Verdict(pydantic.BaseModel):
        ok: bool

    assert isinstance(client.messages.parse(**base, output_format=Verdict).parsed_output, Verdict)


def test_a_last_assistant_message_is_continued(toy_server):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    expected = post(toy_server, "/tokenize", messages=messages, continue_final_message=True).json()["count"]
    assert post(toy_server, f"{MESSAGES}/count_tokens", messages=messages).json() == {
        "input_tokens": expected
    }


@pytest.mark.parametrize(
    "thinking",
    [None, {"type": "adaptive", "display": "omitted"}, {"type": "enabled", "budget_tokens": 1024}],
)
@pytest.mark.parametrize("server", ["toy_server", "agent_server"])
def test_a_request_like_claude_codes(request, server, thinking):
    server = request.getfixturevalue(server)
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=1a2b3;"},
        {"type": "text", "text": "You write code.", **CACHED},
    ]
    asked = convert({"system": system, "messages": HELLO}, MessagesRequest)
    assert template_messages(asked)[0] == {"role": "system", "content": "You write code."}
    thought = {"type": "thinking", "thinking": "", "signature": pack_reasoning("Look first.")}
    call = {"type": "tool_use", "id": "c", "name": "Read", "input": {"city": "Oslo"}}
    messages = [
        {
            "role": "user",
            "content": [{"type": "text", "text": "A reminder."}, {"type": "text", "text": "Hello"}],
        },
        {"role": "system", "content": [{"type": "text", "text": "The machine runs Linux.", **CACHED}]},
        {"role": "assistant", "content": [thought, call]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Rain", **CACHED}],
        },
    ]
    with saying(server, "Done."):
        response = post(
            server,
            f"{MESSAGES}?beta=true",
            system=system,
            messages=messages,
            tools=[{"name": "Read", "description": "Reads.", "input_schema": CITY, **CACHED}],
            metadata={"user_id": "someone"},
            max_tokens=32000,
            thinking=thinking,
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            stream=True,
        )
    assert list(dict.fromkeys(event["type"] for event in named_events(response))) == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


def user_says(block):
    return {"messages": [{"role": "user", "content": [block]}]}


def system_says(*blocks, **fields):
    return [*HELLO, {"role": "system", "content": list(blocks), **fields}]


NOW = {"type": "tool_reference", "name": "now"}
NOTE = {"type": "text", "text": "A note."}
ADAPTIVE = {"thinking": {"type": "adaptive"}}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"tools": [WEB_SEARCH, TOOLS[0] | {"defer_loading": True}]}, {"tools": TOOLS[:1]}),
        ({"messages": [HELLO[0] | {"id": "1", "sent": 5}], "store": False, "speed": "fast"}, {}),
        ({"chat_template_kwargs": {"enable_thinking": True}}, ADAPTIVE),
        (
            {"messages": system_says(output_config={"effort": "low"}), "output_config": {"effort": "max"}}
            | ADAPTIVE,
            {},
        ),
        (
            {"messages": system_says({"type": "tool_removal", "tool": NOW}), "tools": TOOLS},
            {"tools": TOOLS[:1]},
        ),
        (
            {
                "messages": system_says(
                    {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOLS[0]}}
                )
            },
            {"tools": TOOLS[:1]},
        ),
        ({"messages": system_says(NOTE, clear_at="next_user_message")}, {"messages": system_says(NOTE)}),
        ({"messages": system_says(NOTE, clear_at="next_user_message") + HELLO}, {"messages": HELLO * 2}),
        (
            user_says({"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain"}}),
            user_says({"type": "text", "text": "Notes\nRain"}),
        ),
        (
            user_says({"type": "search_result", "title": "Notes", "source": "a.txt", "content": [NOTE]}),
            user_says({"type": "text", "text": "Notes\na.txt\nA note."}),
        ),
    ],
)
def test_requests_that_mean_the_same(agent_server, base, one, other):
    first, second = (post(agent_server, f"{MESSAGES}/count_tokens", **base | each) for each in (one, other))
    assert (first.status, first.json()) == (200, second.json())


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": ["user"], "content": "a"}]}, "messages[0].role"),
        (user_says({"type": "image", "source": {}}), "messages[0].content[0].source.type"),
        (user_says({"type": "document", "source": {"type": "url"}}), "messages[0].content[0].source.type"),
        (user_says({"type": "tool_result", "tool_use_id": "x"}), "messages[0].content[0].tool_use_id"),
        ({"system": 1}, "system"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"tools": [WEB_SEARCH, {"type": "bash_20250124", "name": "bash"}]}, "tools[1].type"),
        ({"tools": [WEB_SEARCH, *TOOLS], "tool_choice": {"type": "tool", "name": "web_search"}}, "hosted"),
        ({"tools": [WEB_SEARCH], "tool_choice": {"type": "any"}}, "hosted"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": 0}}, "thinking.budget_tokens"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": "x"}}}},
            "output_config.format",
        ),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
        ({"output_config": {"effort": ""}}, "output_config.effort"),
        ({"temprature": 1}, "temprature"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(agent_server, base, fields, name):
    response = post(agent_server, MESSAGES, **base | fields, stream=True)
    error = anthropic.types.ErrorResponse.model_validate(response.json()).error
    assert (response.status, error.type) == (400, "invalid_request_error")
    assert name in error.message


def test_other_errors_have_anthropics_shape(agent_server, client, base):
    with pytest.raises(anthropic.AuthenticationError) as wrong_key:
        connect(agent_server, "other").messages.create(**base)
    with pytest.raises(anthropic.NotFoundError) as wrong_model:
        client.messages.create(**base | {"model": "other"})
    with (
        agent_server.strings.pulled("script", [30, 30, NO_TOKEN]),
        pytest.raises(anthropic.APIStatusError) as failed,
    ):
        list(client.messages.create(**base, stream=True))
    kinds = [each.value.body["error"]["type"] for each in (wrong_key, wrong_model, failed)]
    assert kinds == ["authentication_error", "not_found_error", "api_error"]


def test_a_stream_opens_before_the_first_token_and_ends_with_its_client(agent_server, base):
    cancelled = agent_server.metric("requests_finished_total", finish_reason="cancelled")
    with agent_server.strings.pulled("hold"):
        connection = agent_server.begin("POST", MESSAGES, json.dumps(base | {"stream": True}))
        with connection.getresponse() as response:
            assert response.readline() == b"event: message_start\n"
        connection.close()
        wait_until(
            lambda: agent_server.metric("requests_finished_total", finish_reason="cancelled") > cancelled
        )
    agent_server.wait_until_idle()
