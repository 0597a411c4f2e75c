"""Inference requests from protobuf messages, and responses into them."""

from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.protocols.grpc import MAX_MESSAGE_BYTES
from tailrace.protocols.kserve.catalog import MODEL_VERSION
from tailrace.protocols.kserve.request import InferRequest, Streaming, check_counts
from tailrace.protocols.kserve.runs import Run
from tailrace.protocols.kserve.schema import message_class
from tailrace.protocols.kserve.tensors import (
    SentTensor,
    Tensor,
    check_datatype,
    checked_tensors,
    tensor_error,
)
from tailrace.types import invalid

_FINAL = "triton_final_response"
_EMPTY_FINAL = "triton_enable_empty_final_response"
_CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_StreamResponse = message_class("ModelStreamInferResponse")


def read_parameters(parameters: Any) -> dict[str, Any]:
    check_counts(parameters=len(parameters))
    values = {}
    for name, parameter in parameters.items():
        if (choice := parameter.WhichOneof("parameter_choice")) is None:
            raise InvalidRequestError(f"The parameter {name[:100]!r} has no value.", name[:100])
        values[name] = getattr(parameter, choice)
    return values


def read_request(message: Any, streaming: Streaming) -> InferRequest:
    inputs, raw = message.inputs, message.raw_input_contents
    check_counts(inputs=len(inputs), outputs=len(message.outputs))
    if raw and len(raw) != len(inputs):
        raise InvalidRequestError(f"There are {len(inputs)} inputs, but {len(raw)} raw_input_contents.")
    for tensor in *inputs, *message.outputs:
        for name in tensor.parameters:
            raise tensor_error(tensor.name, f"has the parameter {name[:100]!r}, which is not supported")
    parameters = read_parameters(message.parameters)
    # Either way the last response has the flag, so no empty one is ever needed.
    if not isinstance(value := parameters.pop(_EMPTY_FINAL, False), bool):
        raise invalid(_EMPTY_FINAL, "true or false", value)
    sent = [_sent(tensor, raw[position] if raw else None) for position, tensor in enumerate(inputs)]
    outputs = [output.name for output in message.outputs]
    return InferRequest(
        message.model_name,
        message.model_version,
        message.id,
        parameters,
        checked_tensors(sent),
        outputs,
        streaming,
    )


def _sent(tensor: Any, raw: bytes | None) -> SentTensor:
    name, datatype = tensor.name, tensor.datatype
    used = [field.name for field, _ in tensor.contents.ListFields()]
    if raw is not None:
        if used:
            raise tensor_error(name, f"has {used[0]}, but the request uses raw_input_contents")
        return SentTensor(name, datatype, tensor.shape, raw)
    check_datatype(name, datatype)
    if (field := _CONTENTS_FIELDS.get(datatype)) is None:
        raise tensor_error(name, f"is {datatype}, which travels only in raw_input_contents")
    if wrong := set(used) - {field}:
        raise tensor_error(name, f"is {datatype}, so its values belong in {field}, not {min(wrong)}")
    return SentTensor(name, datatype, tensor.shape, getattr(tensor.contents, field))


class ResponseEncoder:
    """Keeps one message for all responses of a run, since a token changes only the contents."""

    def __init__(self, run: Run, *, is_raw: bool, is_in_stream: bool) -> None:
        self._run = run
        self._is_raw = is_raw
        self._is_in_stream = is_in_stream
        wrapper = _StreamResponse(
            infer_response={"model_name": run.model_name, "model_version": MODEL_VERSION, "id": run.id}
        )
        self._response = wrapper.infer_response
        self._raw_contents = self._response.raw_output_contents
        self._message = wrapper if is_in_stream else self._response
        self._shapes: list[tuple[int, ...]] = []
        if is_in_stream:
            self._response.parameters[_FINAL].bool_param = False

    def next_response(self) -> bytes:
        """Empty if the run has nothing new."""
        outputs = self._run.read()
        if self._run.is_done:
            self._finish()
        elif not outputs:
            return b""
        if (shapes := [tensor.shape for tensor in outputs]) != self._shapes:
            self._describe(outputs)
            self._shapes = shapes
        if self._is_raw:
            self._raw_contents[:] = [tensor.data for tensor in outputs]
        else:
            for output, tensor in zip(self._response.outputs, outputs, strict=True):
                getattr(output.contents, _CONTENTS_FIELDS[tensor.datatype])[:] = tensor.values()
        data: bytes = self._message.SerializeToString()
        if len(data) > MAX_MESSAGE_BYTES:  # gRPC would end the whole stream.
            raise InvalidRequestError(
                f"The response has {len(data)} bytes; the limit is {MAX_MESSAGE_BYTES}."
            )
        return data

    def _describe(self, outputs: list[Tensor]) -> None:
        del self._response.outputs[:]
        for tensor in outputs:
            self._response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)

    def _finish(self) -> None:
        parameters = self._response.parameters
        for name, value in self._run.final_parameters().items():
            is_unsigned = isinstance(value, int) and value >= 2**63
            setattr(
                parameters[name], "uint64_param" if is_unsigned else _PARAMETER_FIELDS[type(value)], value
            )
        if self._is_in_stream:
            parameters[_FINAL].bool_param = True


def error_response(request_id: str, problem: str) -> bytes:
    """tritonclient shows its caller only the text, so that has the id too."""
    response = _StreamResponse(
        error_message=f"[request id: {request_id}] {problem}".encode(errors="replace").decode(),
        infer_response={"id": request_id, "parameters": {_FINAL: {"bool_param": True}}},
    )
    data: bytes = response.SerializeToString()
    return data
