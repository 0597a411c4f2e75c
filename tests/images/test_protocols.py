"""A toy LLaVA behind each HTTP protocol."""

import json

import pytest

from tailrace.service.images.sources import ImageSource, take_images
from tailrace.text.chat_template import image_mark, prepare_messages
from tailrace.text.roles import Roles, arranged
from tests.images.clients import NAME, anthropic_client, check_chat
from tests.images.pictures import anthropic_block, asking, chat_part, picture, responses_part, user
from tests.support.server import CHAT

ONE, OTHER = picture(1), picture(2, 90, 120)
QUESTION = [user(ONE, OTHER, "What is it?")]
COUNT = 8


def text_of(truth, messages):
    return truth.processor.decode(truth.answer(messages, COUNT)[0], skip_special_tokens=True)


def respond(server, items, **fields):
    return server.client(strict=False).responses.create(
        model=NAME, input=items, temperature=0, max_output_tokens=COUNT, **fields
    )


def message(server, messages):
    return anthropic_client(server).messages.create(
        model=NAME, messages=messages, max_tokens=COUNT, extra_body={"temperature": 0}
    )


def test_chat_and_tokenize(server, llava):
    messages = asking(chat_part(ONE, detail="high"), chat_part(OTHER))
    check_chat(server.client(), NAME, messages, llava, QUESTION)
    tokens = server.request("POST", "/tokenize", json.dumps({"messages": messages})).json()["tokens"]
    assert tokens == llava.ids(QUESTION)
    body = json.dumps({"messages": messages, "add_special_tokens": False})
    assert server.request("POST", "/tokenize", body).json()["tokens"] == tokens[1:]
    choices = server.reply(CHAT, messages=messages, max_tokens=COUNT, n=2)["choices"]
    assert [each["message"]["content"] for each in choices] == [text_of(llava, QUESTION)] * 2


def test_responses_count_and_remember_images(server, llava):
    parts = [responses_part(ONE), responses_part(OTHER), {"type": "input_text", "text": "What is it?"}]
    items = [{"role": "user", "content": parts}]
    first = respond(server, items)
    assert first.output_text == text_of(llava, QUESTION)
    counted = server.client().responses.input_tokens.count(model=NAME, input=items)
    assert first.usage.input_tokens == counted.input_tokens == len(llava.ids(QUESTION))
    second = respond(server, "Why?", previous_response_id=first.id)
    history = [*QUESTION, user(first.output_text) | {"role": "assistant"}, user("Why?")]
    assert (second.output_text, second.usage.input_tokens) == (
        text_of(llava, history),
        len(llava.ids(history)),
    )


def test_messages_count_images(server, llava):
    messages = asking(anthropic_block(ONE), anthropic_block(OTHER))
    assert message(server, messages).content[0].text == text_of(llava, QUESTION)
    counted = anthropic_client(server).messages.count_tokens(model=NAME, messages=messages)
    assert counted.input_tokens == len(llava.ids(QUESTION))


def test_images_follow_their_tool_results_into_the_order_of_the_calls(server, llava):
    """The template knows nothing of tools, so calls and results are written into ordinary messages."""
    call = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    opener, closer = "<tool_response>\n", "\n</tool_response>"
    expected = [
        user("Look."),
        user(f"{call}\n{call}") | {"role": "assistant"},
        user(opener, ONE, f"{closer}\n{opener}", OTHER, closer),
    ]
    truth = text_of(llava, expected), len(llava.ids(expected))
    question, results = {"role": "user", "content": "Look."}, [("b", OTHER), ("a", ONE)]

    calls = [{"type": "tool_use", "id": each, "name": "look", "input": {}} for each in "ab"]
    blocks = [
        {"type": "tool_result", "tool_use_id": id, "content": [anthropic_block(i)]} for id, i in results
    ]
    turns = [question, {"role": "assistant", "content": calls}, {"role": "user", "content": blocks}]
    reply = message(server, turns)
    usage = reply.usage
    assert (reply.content[0].text, usage.input_tokens + (usage.cache_read_input_tokens or 0)) == truth

    calls = [{"type": "function_call", "call_id": each, "name": "look", "arguments": "{}"} for each in "ab"]
    items = [
        {"type": "function_call_output", "call_id": id, "output": [responses_part(i)]} for id, i in results
    ]
    response = respond(server, [question, *calls, *items])
    assert (response.output_text, response.usage.input_tokens) == truth

    calls = [
        {"id": each, "type": "function", "function": {"name": "look", "arguments": "{}"}} for each in "ab"
    ]
    turns = [{"role": "tool", "tool_call_id": id, "content": [chat_part(i)]} for id, i in results]
    messages = [question, {"role": "assistant", "tool_calls": calls}, *turns]
    check_chat(server.client(), NAME, messages, llava, expected)


def test_a_later_system_message_can_be_folded_in_beside_an_image():
    image = ImageSource("data:", "input")
    turns = [{"role": "user", "content": [image, "Look."]}, {"role": "system", "content": "Be brief."}]
    messages, sources = take_images(turns)
    (folded,) = arranged(prepare_messages(messages), Roles(shows_later_system=False))
    assert (folded["content"], sources) == (f"{image_mark(0)}Look.\n\nBe brief.", [image])


def test_truncation_may_drop_an_image_but_not_cut_one(server, llava):
    messages, ids = asking(chat_part(ONE), chat_part(OTHER)), llava.ids(QUESTION)
    second = ids.index(llava.model.config.image_token_id) + 64
    error = server.post(CHAT, messages=messages, truncate_prompt_tokens=len(ids) - second + 1).error(400)
    assert error["param"] == "truncate_prompt_tokens"
    assert "through an image" in error["message"]
    cut = server.reply(CHAT, messages=messages, truncate_prompt_tokens=len(ids) - second, logprobs=True)
    same = server.reply(CHAT, messages=asking(chat_part(OTHER)), prompt_token_ids=ids[second:], logprobs=True)
    assert cut["usage"]["prompt_tokens"] == len(ids) - second
    assert cut["choices"] == same["choices"]


@pytest.mark.parametrize(
    ("messages", "param", "words"),
    [
        (asking(chat_part(ONE, detail="low")), "messages[0].content[0].image_url.detail", "not supported"),
        (asking(chat_part(ONE, size=1)), "messages[0].content[0].image_url.size", "Unknown field"),
        (asking({"type": "image_url"}), "messages[0].content[0].image_url", "an object"),
        ([{"role": "system", "content": [chat_part(ONE)]}], "messages[0].content[0].type", "role system"),
        (asking(chat_part("data:image/png;base64,?")), "messages[0].content[0]", "base64"),
        (asking(chat_part("data:image/png,abc")), "messages[0].content[0]", "base64"),
        (asking(chat_part(b"")), "messages[0].content[0]", "not a PNG"),
        (asking(*[chat_part(ONE)] * 32), "messages", "maximum context length"),
        (asking(*[chat_part(b"")] * 201), "messages", "at most 200"),
    ],
)
def test_refusals(server, messages, param, words):
    error = server.post(CHAT, messages=messages).error(400)
    assert error["param"] == param
    assert words in error["message"]


def test_a_placeholder_in_a_message_stays_text(server, llava):
    def image_tokens(*parts):
        ids = server.request("POST", "/tokenize", json.dumps({"messages": asking(*parts)})).json()["tokens"]
        return ids.count(llava.model.config.image_token_id)

    typed = {"type": "text", "text": "An <image> tag"}
    assert image_tokens(typed) == 0
    assert image_tokens(chat_part(ONE), typed) == image_tokens(chat_part(ONE)) > 0


def test_a_placeholder_in_a_plain_prompt_is_refused(server, llava):
    for prompt in "An <image> tag", [5, llava.model.config.image_token_id]:
        assert "placeholder" in server.post("/v1/completions", prompt=prompt).error(400)["message"]
