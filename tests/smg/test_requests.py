"""Every field is honoured or refused, and sampling settings arrive as they were written."""

import math
import time

import pytest
from smg_grpc_proto.generated import trtllm_service_pb2 as proto

from tailrace.protocols.smg.requests import HONOURED, REFUSED, refuse_unsupported, sampling_params
from tailrace.types import GuidedDecodingParams, SamplingParams
from tests.smg.clients import completes, failure, request
from tests.support.server import VOCAB_SIZE


def fields_of(descriptor, prefix=""):
    for field in descriptor.fields:
        path = prefix + field.name
        if field.message_type is None or path in REFUSED:
            yield path, field
        else:
            yield from fields_of(field.message_type, f"{path}.")


FIELDS = dict(fields_of(proto.GenerateRequest.DESCRIPTOR))


def request_with(path, value):
    for name in reversed(path.split(".")):
        value = {name: value}
    message = request()
    message.MergeFrom(proto.GenerateRequest(**value))
    return message


def test_each_field_of_the_proto_has_one_fate():
    assert sorted(FIELDS) == sorted([*HONOURED, *REFUSED])
    assert dict(fields_of(proto.EmbedRequest.DESCRIPTOR)).keys() <= FIELDS.keys()


@pytest.mark.parametrize("path", REFUSED)
def test_a_feature_that_we_lack_is_refused_by_name_unless_it_is_off(stub, path):
    field = FIELDS[path]
    values = {field.TYPE_MESSAGE: {}, field.TYPE_STRING: "x", field.TYPE_BYTES: b"x", field.TYPE_BOOL: True}
    value = values.get(field.type, 2)
    message = request_with(path, [value] if field.is_repeated else value)
    assert f"'{path}' is not supported" in failure("INVALID_ARGUMENT", lambda: completes(stub, message))
    for neutral in REFUSED[path]:
        refuse_unsupported(request_with(path, neutral))


def test_a_beam_width_makes_a_search(stub):
    settings = {"beam_width": 4, "num_return_sequences": 2, "length_penalty": 0.6, "early_stopping": 2}
    message = request(sampling_config=settings)
    params = sampling_params(message, VOCAB_SIZE)
    assert params.use_beam_search and (params.best_of, params.length_penalty) == (4, 0.6)
    assert len({tuple(each.output_token_ids) for each in completes(stub, message)}) == 2


def test_settings_are_the_decimals_that_the_client_wrote():
    settings = {
        "temperature": 0.7,
        "top_p": 0.9,
        "min_p": 0.05,
        "top_k": 40,
        "seed": 2**64 - 1,
        "min_tokens": 2,
        "repetition_penalty": 1.1,
        "presence_penalty": -0.3,
        "frequency_penalty": 0.1,
    }
    stops = {"stop": ["a"], "stop_token_ids": [1], "ignore_eos": True, "bad": ["b"], "bad_token_ids": [2]}
    message = request(
        sampling_config=settings | {"num_return_sequences": 3},
        output_config={"logprobs": 0, "prompt_logprobs": 2},
        embedding_bias=[0, 0.1, 0],
        **stops,
    )
    assert sampling_params(message, 3) == SamplingParams(
        **settings, **stops, n=3, max_tokens=8, logprobs=0, prompt_logprobs=2, logit_bias={1: 0.1}
    )


def test_a_zero_is_a_value_only_where_the_proto_can_tell():
    empty = sampling_params(proto.GenerateRequest(), 3)
    assert (empty.n, empty.max_tokens, empty.temperature, empty.seed) == (1, None, None, None)
    zeros = sampling_params(request(sampling_config={"temperature": 0, "seed": 0}), 3)
    assert (zeros.temperature, zeros.seed, zeros.logprobs) == (0, 0, None)


@pytest.mark.parametrize(
    ("kind", "guide", "expected"),
    [
        ("JSON", "", {"json_object": True}),
        ("JSON_SCHEMA", "{}", {"json": "{}"}),
        ("REGEX", "a+", {"regex": "a+"}),
        ("EBNF_GRAMMAR", 'root ::= "a"', {"grammar": 'root ::= "a"'}),
        ("STRUCTURAL_TAG", "{}", {"structural_tag": "{}"}),
    ],
)
def test_each_kind_of_guide(kind, guide, expected):
    message = request(guided_decoding={"guide_type": f"GUIDE_TYPE_{kind}", "guide": guide})
    assert sampling_params(message, 3).guided_decoding == GuidedDecodingParams(**expected)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        pytest.param("request_id", "x" * 1025, id="request_id"),
        ("sampling_config.temperature", math.nan),
        ("sampling_config.temperature", math.inf),
        ("sampling_config.top_p", 1.5),
        ("sampling_config.top_k", -2),
        ("sampling_config.repetition_penalty", 0),
        ("sampling_config.min_tokens", 9),
        ("sampling_config.num_return_sequences", 129),
        ("output_config.logprobs", -1),
        ("output_config.prompt_logprobs", 21),
        ("tokenized.input_token_ids", [VOCAB_SIZE]),
        ("stop_token_ids", [VOCAB_SIZE]),
        ("bad_token_ids", [VOCAB_SIZE]),
        ("stop", ["a"] * 65),
        ("embedding_bias", [1]),
        ("embedding_bias", [math.nan] * VOCAB_SIZE),
        ("guided_decoding.guide_type", 99),
        ("guided_decoding.guide", "of no type"),
        ("arrival_time", math.nan),
        ("arrival_time", time.time() * 1000),
    ],
    ids=lambda value: str(value)[:40] if isinstance(value, str) else "",
)
def test_a_bad_value_names_its_field(stub, path, value):
    assert f"'{path}'" in failure("INVALID_ARGUMENT", lambda: completes(stub, request_with(path, value)))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": []}, "is empty"),
        ({"prompt": [30] * 8193}, "8192 tokens, but the request needs 8194: 8193"),
        ({"prompt": [30] * 8190, "sampling_config": {"min_tokens": 5}}, "needs 8195"),
        ({"guided_decoding": {"guide_type": "GUIDE_TYPE_JSON_SCHEMA", "guide": "{"}}, "'guided_decoding'"),
        (
            {
                "max_tokens": 8000,
                "output_config": {"logprobs": 20},
                "sampling_config": {"num_return_sequences": 16},
            },
            "logprobs, over the limit",
        ),
    ],
)
def test_a_request_that_cannot_run_is_refused_before_any_output(stub, fields, cause):
    assert cause in failure(
        "INVALID_ARGUMENT", lambda: next(stub.Generate(request(streaming=True, **fields)))
    )
