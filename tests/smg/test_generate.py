"""Generate and Abort, through a plain stub."""

import re
import time

import pytest
from smg_grpc_proto.generated import trtllm_service_pb2 as proto

from tailrace.text import Tokenizer
from tests.smg.clients import ENDLESS, PROMPT, completes, finished, request
from tests.support.server import COMPLETIONS, VOCAB_SIZE


@pytest.fixture(scope="module")
def tokenizer(smol):
    return Tokenizer.load(smol)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"seed": 5},
        {"seed": 6, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1},
    ],
)
def test_the_tokens_are_those_of_completions(worker, stub, settings):
    body = {"prompt": PROMPT, "n": 2, "detokenize": False, "temperature": None, "max_tokens": None} | settings
    expected = [choice["token_ids"] for choice in worker.reply(COMPLETIONS, **body)["choices"]]
    config = settings | {"num_return_sequences": 2}
    found = completes(stub, request(max_tokens=0, sampling_config=config, include_stop_token_in_output=True))
    assert [(each.sequence_index, each.output_token_ids) for each in found] == list(enumerate(expected))


def test_chunks_add_up_to_the_complete_of_their_sequence(stub):
    message = request(
        request_id="mine",
        streaming=True,
        ignore_eos=True,
        sampling_config={"seed": 1, "num_return_sequences": 2},
        output_config={"logprobs": 2},
    )
    responses = list(stub.Generate(message))
    assert {each.request_id for each in responses} == {"mine"}
    for index in range(2):
        parts = (getattr(each, each.WhichOneof("response")) for each in responses)
        *chunks, complete = (each for each in parts if each.sequence_index == index)
        assert [token for chunk in chunks for token in chunk.token_ids] == complete.output_token_ids
        assert [entry for chunk in chunks for entry in chunk.logprobs] == list(complete.logprobs)
        assert [len(entry.top_logprobs) for entry in complete.logprobs] == [2] * 8
        assert (complete.finish_reason, complete.prompt_tokens) == ("length", len(PROMPT))
        assert chunks[-1].completion_tokens == complete.completion_tokens == 8


def test_logprobs_are_those_of_completions(worker, stub):
    (choice,) = worker.reply(COMPLETIONS, prompt=PROMPT, max_tokens=8, logprobs=0, echo=True)["choices"]
    (complete,) = completes(stub, request(output_config={"logprobs": 0, "prompt_logprobs": 0}))
    entries = [*complete.prompt_logprobs, *complete.logprobs]
    assert [each.token_id for each in entries] == [*PROMPT[1:], *complete.output_token_ids]
    assert [each.logprob for each in entries] == pytest.approx(choice["logprobs"]["token_logprobs"][1:])
    assert not any(each.top_logprobs for each in entries)


@pytest.mark.parametrize(
    ("fields", "tokens", "matched"),
    [
        ({}, [100, 101], None),
        ({"include_stop_token_in_output": True}, [100, 101, 2], None),
        ({"stop_token_ids": [101]}, [100], 101),
        ({"stop_token_ids": [101], "include_stop_token_in_output": True}, [100, 101], 101),
    ],
)
def test_a_stop_token_is_counted_but_sent_only_if_asked_for(worker, stub, fields, tokens, matched):
    with worker.strings.pulled("script", [100, 101, 2]):
        *chunks, last = stub.Generate(request(streaming=True, output_config={"logprobs": 0}, **fields))
    complete = last.complete
    assert [token for each in chunks for token in each.chunk.token_ids] == complete.output_token_ids == tokens
    assert [each.token_id for each in complete.logprobs] == tokens
    assert (complete.finish_reason, complete.completion_tokens) == ("stop", 2 if matched else 3)
    assert (complete.matched_token_id if complete.WhichOneof("matched_stop") else None) == matched


def test_a_stop_string_ends_the_work_and_keeps_its_tokens(worker, stub, tokenizer):
    with worker.strings.pulled("script", tokenizer.encode("one two three four")):
        (complete,) = completes(stub, request(stop=["wo th"], **ENDLESS))
    assert tokenizer.decode(complete.output_token_ids) == "one two three"
    assert (complete.finish_reason, complete.matched_stop_str) == ("stop", "wo th")


def test_a_guide_and_a_bias_steer_the_output(stub, tokenizer):
    (guided,) = completes(
        stub, request(guided_decoding={"guide_type": "GUIDE_TYPE_REGEX", "guide": r"\d{3}"})
    )
    assert re.fullmatch(r"\d{3}", tokenizer.decode(guided.output_token_ids))
    (biased,) = completes(stub, request(embedding_bias=[100 * (id == 77) for id in range(VOCAB_SIZE)]))
    assert biased.output_token_ids == [77] * 8


def test_only_the_same_salt_shares_the_cache(stub):
    salts = [{"cache_salt_id": 0}, {"cache_salt_id": 1}, {}, {"cache_salt_id": 0}]
    found = [completes(stub, request([900] * 33, max_tokens=1, **salt))[0].cached_tokens for salt in salts]
    assert found == [0, 0, 0, 32]


def test_the_arrival_time_counts_in_the_metrics(worker, stub):
    before = worker.metric("time_to_first_token_seconds_sum")
    completes(stub, request(max_tokens=1, arrival_time=time.time() - 1000))
    assert 1000 <= worker.metric("time_to_first_token_seconds_sum") - before < 1100


def test_abort_stops_the_work_and_ends_the_streams_of_that_id(worker, stub):
    ids = ["same", "same", "other"]
    *aborted, other = streams = [
        stub.Generate(request(request_id=id, streaming=True, **ENDLESS)) for id in ids
    ]
    for stream in streams:
        next(stream)
    assert stub.Abort(proto.AbortRequest(request_id="same")).success
    assert [list(stream)[-1].complete.finish_reason for stream in aborted] == ["cancelled"] * 2
    worker.wait_for_metrics(requests_running=1)
    assert not stub.Abort(proto.AbortRequest(request_id="same")).success
    other.cancel()
    worker.wait_until_idle()


def test_a_client_that_leaves_an_unstreamed_call_stops_the_work(worker, stub):
    cancelled = finished(worker, "cancelled")
    call = stub.Generate(request(**ENDLESS))
    worker.wait_for_metrics(requests_running=1)
    call.cancel()
    worker.wait_until_idle()
    assert finished(worker, "cancelled") == cancelled + 1
