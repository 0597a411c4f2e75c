import openai
import pytest

from tests.support.models import SMOL
from tests.support.server import CHAT

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def ask(server, **fields):
    fields = {"model": SMOL, "messages": QUESTION, "temperature": 0, "max_tokens": 40, **fields}
    return server.client().chat.completions.create(**fields)


def prompt_ids(server, **fields):
    """The ids that the model saw, from the second on."""
    reply = server.reply(CHAT, max_tokens=1, prompt_logprobs=0, **fields)
    assert reply["prompt_logprobs"][0] is None
    return [int(token) for position in reply["prompt_logprobs"][1:] for token in position]


def test_answers_and_ends_its_turn(smol_server):
    reply = ask(smol_server, max_tokens=openai.omit)
    (choice,) = reply.choices
    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert (choice.finish_reason, reply.model) == ("stop", SMOL)
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_stream_joins_to_the_whole_reply(smol_server):
    whole = ask(smol_server, logprobs=True, top_logprobs=20)
    options = {"include_usage": True}
    first, *middle, finish, usage = ask(
        smol_server, logprobs=True, top_logprobs=20, stream=True, stream_options=options
    )
    assert first.choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in middle) == whole.choices[0].message.content
    entries = [entry for chunk in middle for entry in chunk.choices[0].logprobs.content]
    assert entries == whole.choices[0].logprobs.content
    assert finish.choices[0].finish_reason == whole.choices[0].finish_reason
    assert usage.choices == []
    assert usage.usage.completion_tokens == whole.usage.completion_tokens == len(entries)
    assert len({chunk.id for chunk in (first, *middle, finish, usage)}) == 1
    for entry in entries:
        assert len(entry.top_logprobs) == 20
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        assert bytes(entry.bytes).decode() == entry.token


def test_the_stream_helper_gathers_several_choices(smol_server):
    fields = {"n": 3, "temperature": 1.5, "seed": 5, "max_tokens": 12}
    with smol_server.client().chat.completions.stream(model=SMOL, messages=QUESTION, **fields) as stream:
        stream.until_done()
    streamed = [choice.message.content for choice in stream.current_completion_snapshot.choices]
    assert streamed == [choice.message.content for choice in ask(smol_server, **fields).choices]
    assert len(set(streamed)) > 1


def test_usage_comes_in_a_stream_only_when_asked_for(toy_server):
    plain = toy_server.post(CHAT, stream=True).events()
    assert all(event["choices"] and "usage" not in event for event in plain)
    assert plain[-1]["choices"][0]["finish_reason"] == "length"
    *chunks, last = toy_server.post(CHAT, stream=True, stream_options={"include_usage": True}).events()
    assert ({chunk["usage"] for chunk in chunks}, last["usage"]["completion_tokens"]) == ({None}, 16)
    running = toy_server.post(CHAT, stream=True, stream_options={"continuous_usage_stats": True}).events()
    counts = [event["usage"]["completion_tokens"] for event in running]
    assert counts == sorted(counts)
    assert counts[-1] == 16


def test_prompt_ids_equal_apply_chat_template(toy_server, smol):
    from transformers import AutoTokenizer

    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Привет 🦀"},
        {"role": "assistant", "content": "Hi"},
    ]
    reference = AutoTokenizer.from_pretrained(smol)
    for options in (
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
    ):
        expected = reference.apply_chat_template(messages, return_dict=True, **options)["input_ids"]
        assert prompt_ids(toy_server, messages=messages, **options) == expected[1:]


def test_text_parts_equal_the_string(toy_server, smol_tokenizer):
    def with_parts(*texts):
        parts = [{"type": "text", "text": text} for text in texts]
        return prompt_ids(toy_server, messages=[{"role": "user", "content": parts}])

    assert with_parts("Hello") == prompt_ids(toy_server)
    assert "Hello" in smol_tokenizer.decode(with_parts("Hello", "again"))
    assert "again" in smol_tokenizer.decode(with_parts("Hello", "again"))


def test_an_image_for_a_text_model_is_refused_as_an_image(toy_server):
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    error = toy_server.post(CHAT, messages=[{"role": "user", "content": [part]}]).error(400)
    assert "does not read images" in error["message"]


def test_developer_is_the_system_role(toy_server):
    as_system, as_developer = (
        prompt_ids(toy_server, messages=[{"role": role, "content": "Be brief."}, *QUESTION])
        for role in ("system", "developer")
    )
    assert as_system == as_developer


def test_a_reply_can_be_sent_back_as_history(smol_server):
    message = ask(smol_server).choices[0].message
    history = [*QUESTION, message.model_dump(), {"role": "user", "content": "Thanks", "name": "ann"}]
    assert ask(smol_server, messages=history, max_tokens=1).usage.prompt_tokens_details.cached_tokens >= 32


def test_prompt_token_ids_stand_in_for_messages(toy_server):
    assert prompt_ids(toy_server, messages=None, prompt_token_ids=[5, 6, 7]) == [6, 7]


@pytest.mark.parametrize("max_tokens", [None, 10])
def test_max_completion_tokens(toy_server, max_tokens):
    reply = toy_server.reply(CHAT, max_tokens=max_tokens, max_completion_tokens=3, ignore_eos=True)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (3, "length")


def test_with_no_limit_it_runs_to_the_end_of_the_context(toy_server):
    reply = toy_server.reply(CHAT, prompt_token_ids=[30] * 8150, max_tokens=None, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 8192


def test_a_message_beyond_the_context_is_cut_only_on_request(toy_server):
    messages = [{"role": "user", "content": "The code is 4417. " + "filler " * 9000 + "What is the code?"}]
    assert toy_server.post(CHAT, messages=messages).error(400)["code"] == "context_length_exceeded"
    usage = toy_server.reply(CHAT, messages=messages, truncate_prompt_tokens=100)["usage"]
    assert usage["prompt_tokens"] == 100
    assert usage["prompt_tokens_details"]["truncated_tokens"] > 8900
