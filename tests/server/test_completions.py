from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.models import SMOL
from tests.support.server import CHAT, COMPLETIONS, VOCAB_SIZE


def choice(server, **fields):
    (only,) = server.reply(COMPLETIONS, **fields)["choices"]
    return only


def streamed_text(server, **fields):
    return "".join(
        event["choices"][0]["text"] for event in server.post(COMPLETIONS, stream=True, **fields).events()
    )


def test_completes_text_for_the_real_client(smol_server):
    fields = {"model": SMOL, "prompt": "The capital of France is", "temperature": 0}
    reply = smol_server.client().completions.create(**fields, logprobs=20)
    assert "Paris" in reply.choices[0].text
    assert reply.usage.completion_tokens == 16
    logprobs = reply.choices[0].logprobs
    assert "".join(logprobs.tokens) == reply.choices[0].text
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:index])) for index in range(16)]
    assert [max(top.values()) for top in logprobs.top_logprobs] == logprobs.token_logprobs
    assert {len(top) for top in logprobs.top_logprobs} == {20}
    chunks = list(smol_server.client(strict=False).completions.create(**fields, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_beams_are_those_of_transformers_streamed_or_not(smol_server, smol):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smol)
    ids = tokenizer("The best way to learn is", return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    rows = model.generate(ids, num_beams=3, num_return_sequences=2, max_new_tokens=6)[:, ids.shape[1] :]
    fields = {"model": SMOL, "prompt": ids[0].tolist(), "max_tokens": 6, "n": 2, "best_of": 3}
    create = partial(smol_server.client().completions.create, **fields, extra_body={"use_beam_search": True})
    assert [each.text for each in create().choices] == tokenizer.batch_decode(rows)
    assert [chunk.choices[0].text for chunk in create(stream=True)] == tokenizer.batch_decode(rows)


def test_scores_a_prompt_without_generating(smol_server, smol, smol_tokenizer):
    import torch
    from transformers import AutoModelForCausalLM

    prompt = "The sky is blue"
    client = smol_server.client(strict=False)
    reply = client.completions.create(model=SMOL, prompt=prompt, echo=True, max_tokens=0, logprobs=1)
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (prompt, 0)
    logprobs = reply.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["The", " sky", " is", " blue"], [0, 3, 7, 10])
    assert logprobs.token_logprobs[0] is None
    assert logprobs.top_logprobs[0] is None
    ids = smol_tokenizer.encode(prompt)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)(torch.tensor([ids])).logits
    expected = logits[0].log_softmax(-1)[range(3), ids[1:]].tolist()
    assert logprobs.token_logprobs[1:] == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("prompt", ["Hello there", [504, 1, 6376]])
def test_an_echoed_stream_joins_to_the_whole(toy_server, prompt, max_tokens):
    fields = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    whole = choice(toy_server, **fields)
    parts = [event["choices"][0] for event in toy_server.post(COMPLETIONS, stream=True, **fields).events()]
    assert "".join(part["text"] for part in parts) == whole["text"]
    for key, values in whole["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][key]] == values


def test_a_one_token_prompt_can_be_scored(toy_server):
    only = choice(toy_server, prompt=[30], echo=True, logprobs=0, max_tokens=0, prompt_logprobs=3)
    assert (only["text"], only["logprobs"]["token_logprobs"], only["prompt_logprobs"]) == (
        ".",
        [None],
        [None],
    )


def test_echoed_and_prompt_logprobs_each_keep_their_own_count(toy_server):
    only = choice(toy_server, prompt=[500, 600], echo=True, logprobs=1, prompt_logprobs=4, max_tokens=0)
    assert len(only["logprobs"]["top_logprobs"][1]) == 2
    scores = only["prompt_logprobs"][1]
    assert [entry["rank"] for entry in scores.values()][1:] == [1, 2, 3, 4]
    assert scores["600"]["logprob"] == only["logprobs"]["token_logprobs"][1]


def test_a_batch_has_n_choices_for_each_prompt_in_order(toy_server, smol_tokenizer):
    prompts = ["One", "Two and a half"]
    fields = {"n": 2, "temperature": 1, "seed": 3, "echo": True}
    singly = [
        each["text"] for p in prompts for each in toy_server.reply(COMPLETIONS, prompt=p, **fields)["choices"]
    ]
    assert len(set(singly)) == 4
    for batch in prompts, list(map(smol_tokenizer.encode, prompts)):
        reply = toy_server.reply(COMPLETIONS, prompt=batch, **fields)
        assert [(each["index"], each["text"]) for each in reply["choices"]] == list(enumerate(singly))
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 64)
    streamed = [""] * 4
    for event in toy_server.post(COMPLETIONS, prompt=prompts, stream=True, **fields).events():
        streamed[event["choices"][0]["index"]] += event["choices"][0]["text"]
    assert streamed == singly


def test_the_default_is_to_sample_with_a_fresh_seed(toy_server):
    assert choice(toy_server, temperature=None)["text"] != choice(toy_server, temperature=None)["text"]
    for seed in -1, 0, 2**64 - 1:
        assert choice(toy_server, temperature=None, seed=seed) == choice(toy_server, temperature=1, seed=seed)


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 1e-40}, {"top_k": 1}, {"top_p": 0}, {"top_p": 1e-50}, {"min_p": 1}],
    ids=str,
)
def test_extremes_act_as_greedy(toy_server, fields):
    assert choice(toy_server, **{"temperature": 1, **fields}) == choice(toy_server)


@pytest.mark.parametrize("top_k", [-1, 0, 9999999, 2**40])
def test_an_oversized_top_k_is_no_cut(toy_server, top_k):
    assert choice(toy_server, temperature=1, seed=1, top_k=top_k) == choice(toy_server, temperature=1, seed=1)


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
def test_penalties_reach_the_sampler(smol_server, penalty):
    fields = {"prompt": "Once upon a time", "max_tokens": 24}
    assert choice(smol_server, **fields, **{penalty: 2})["text"] != choice(smol_server, **fields)["text"]


def test_the_last_id_of_the_vocabulary_is_usable(toy_server):
    last = VOCAB_SIZE - 1
    only = choice(
        toy_server,
        prompt=[last],
        logit_bias={last: 100},
        stop_token_ids=[last],
        min_tokens=4,
        detokenize=False,
    )
    assert only["token_ids"].index(last) == 4
    assert (only["text"], only["finish_reason"], only["stop_reason"]) == ("", "stop", last)


@pytest.mark.parametrize(
    ("fields", "text", "stop_reason"),
    [
        ({"stop": "o th"}, "one tw", "o th"),
        ({"stop": ["four", "ree"]}, "one two th", "ree"),
        ({"stop": "o th", "include_stop_str_in_output": True}, "one two th", "o th"),
        ({"stop": "o th", "max_tokens": 3}, "one tw", "o th"),
        ({"stop": "four!"}, "one two three four.", None),
        ({"stop": "o", "min_tokens": 2}, "one two three f", "o"),
        ({"stop_token_ids": [30]}, "one two three four", 30),
        ({"stop_token_ids": [30], "include_stop_str_in_output": True}, "one two three four.", 30),
        ({"stop": "", "skip_special_tokens": False}, "one two three four.", None),
        (
            {"stop": "<|im_end|>", "ignore_eos": True, "skip_special_tokens": False},
            "one two three four.",
            "<|im_end|>",
        ),
    ],
    ids=str,
)
def test_stops(toy_server, smol_tokenizer, fields, text, stop_reason):
    with toy_server.strings.pulled("script", smol_tokenizer.encode("one two three four.<|im_end|>")):
        only = choice(toy_server, **fields)
        assert (only["text"], only["finish_reason"], only["stop_reason"]) == (text, "stop", stop_reason)
        assert streamed_text(toy_server, **fields) == text


def test_characters_that_span_tokens_stream_whole(toy_server, smol_tokenizer):
    script = smol_tokenizer.encode("🦀 щука 🦀 щука 🦀 щука")
    with toy_server.strings.pulled("script", script), toy_server.strings.pulled("slow"):
        for count in range(1, 13):
            expected = smol_tokenizer.decode(script[:count])
            assert "\ufffd" not in expected[:-1]
            assert choice(toy_server, max_tokens=count)["text"] == expected
            assert streamed_text(toy_server, max_tokens=count) == expected
        entries = toy_server.reply(CHAT, max_tokens=len(script), logprobs=True)["choices"][0]["logprobs"][
            "content"
        ]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "🦀 щука 🦀 щука 🦀 щука"
    assert entries[0]["token"].startswith("bytes:\\xf0")


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_refused_with_both_counts(toy_server, stream):
    error = toy_server.post(COMPLETIONS, prompt=[30] * 8193, stream=stream).error(400)
    assert "8193" in error["message"]
    assert "8192" in error["message"]
    assert (
        toy_server.post(COMPLETIONS, prompt=[30] * 8191, max_tokens=2, stream=stream).error(400)["param"]
        == "max_tokens"
    )
    assert toy_server.post(COMPLETIONS, prompt=[30] * 8191, max_tokens=1, stream=stream).status == 200


def test_the_default_output_limit_gives_way_to_the_context(toy_server):
    assert (
        toy_server.reply(COMPLETIONS, prompt=[30] * 8190, max_tokens=None)["usage"]["completion_tokens"] == 2
    )
    assert toy_server.reply(COMPLETIONS, max_tokens=None, min_tokens=20)["usage"]["completion_tokens"] == 20


@pytest.mark.parametrize("length", [255, 256, 257])
def test_a_cache_hit_changes_nothing_but_the_count(toy_server, length):
    fields = {"prompt": list(range(length, 2 * length)), "logprobs": 5, "max_tokens": 64}
    cold, warm, salted = (
        toy_server.reply(COMPLETIONS, **fields, cache_salt=salt) for salt in (None, None, "a")
    )
    other_salt, same_salt = (toy_server.reply(COMPLETIONS, **fields, cache_salt=salt) for salt in "ba")
    replies = cold, warm, salted, other_salt, same_salt
    assert all(reply["choices"] == cold["choices"] for reply in replies)
    hit = (length - 1) // 32 * 32
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [
        0,
        hit,
        0,
        0,
        hit,
    ]


def test_the_same_answer_alone_and_in_a_crowd(smol_server):
    fields = {"prompt": "Once upon a time", "max_tokens": 48, "logprobs": 1}
    alone = choice(smol_server, **fields)
    others = [{"prompt": "word " * count, "temperature": 1, "max_tokens": count} for count in (5, 20, 70)]
    with ThreadPoolExecutor(11) as pool:
        crowd = list(pool.map(lambda each: choice(smol_server, **each), [fields] * 8 + others))
    assert crowd[:8] == [alone] * 8
