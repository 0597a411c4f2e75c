import pytest
from tritonclient.grpc.service_pb2 import ModelInferRequest

from tailrace.errors import InvalidRequestError
from tailrace.server import grpc_call as grpc_parsing

BIG = 2**17 + 1


@pytest.fixture(autouse=True)
def fewer_values(monkeypatch):
    monkeypatch.setattr(grpc_parsing, "MAX_VALUES", BIG)


def parse(data):
    grpc_parsing.parsed_overhead(ModelInferRequest, data)
    return grpc_parsing.parse(ModelInferRequest, data)


def with_contents(**contents):
    return ModelInferRequest(inputs=[{"contents": contents}]).SerializeToString()


def test_a_big_message_of_every_wire_type_is_read():
    message = ModelInferRequest(
        parameters={"a": {"double_param": 0.5}, "b": {"int64_param": -1}},
        inputs=[{"shape": [2**40], "contents": {"int_contents": [-1] * 2**16, "fp32_contents": [0] * BIG}}],
        raw_input_contents=[bytes(2**20)],
    )
    unknown_field = b"\xfd\x07\0\0\0\0"
    assert parse(message.SerializeToString() + unknown_field).inputs == message.inputs


@pytest.mark.parametrize("longest", [0, 127, 128])
def test_strings_are_counted_exactly(longest):
    def strings(count):
        return with_contents(bytes_contents=[b"B" * (at % (longest + 1)) for at in range(count)])

    most = BIG - 2  # The input and its contents count too.
    assert len(parse(strings(most)).inputs[0].contents.bytes_contents) == most
    with pytest.raises(InvalidRequestError, match="values"):
        parse(strings(most + 1))


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"\x2a\0" * BIG, "over 65536 messages"),
        (with_contents(bytes_contents=[b""] * BIG), f"over {BIG} values"),
        (with_contents(int64_contents=[0] * BIG), f"over {BIG} values"),
        (with_contents(bytes_contents=[bytes(BIG)])[:-1], "not a valid"),
        (b"\xff" * BIG, "not a valid"),
        (b"\x0b" * BIG, "not a valid"),
    ],
    ids=len,
)
def test_it_is_counted_before_it_is_parsed(data, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        parse(data)
