"""The same question through the real clients."""

import anthropic
import pytest

from tests.images.truth import TOLERANCE

# The gateway chooses its own image processor by the model's name.
NAME = "llava-1.5-toy"


def anthropic_client(server):
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}",
        api_key="none",
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )


def check_chat(client, model, messages, truth, true_messages, count=4):
    """Returns the text."""
    reply = client.chat.completions.create(
        model=model,
        messages=messages,
        max_tokens=count,
        temperature=0,
        logprobs=True,
        top_logprobs=1,
        extra_body={"ignore_eos": True},
    )
    _, logprobs = truth.answer(true_messages, count)
    assert reply.usage.prompt_tokens == len(truth.ids(true_messages))
    (choice,) = reply.choices
    assert [each.logprob for each in choice.logprobs.content] == pytest.approx(logprobs, abs=TOLERANCE)
    return choice.message.content
