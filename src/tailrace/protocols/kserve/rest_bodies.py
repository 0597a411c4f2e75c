"""Inference requests from HTTP bodies, and responses into them: JSON, then any binary tensors."""

import math
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.kserve.catalog import MODEL_VERSION
from tailrace.protocols.kserve.request import MAX_ITEMS, InferRequest, Streaming, check_counts
from tailrace.protocols.kserve.runs import Run
from tailrace.protocols.kserve.tensors import SentTensor, Tensor, checked_tensors, tensor_error
from tailrace.protocols.schemas import (
    Cacheable,
    Converter,
    Json,
    OnUnknown,
    Schema,
    convert,
    decode,
    decode_object,
    rule,
)
from tailrace.types import invalid

JSON_LENGTH_HEADER = b"inference-header-content-length"

# Numbers are written as JSON this much at a time, so that no call holds the GIL for long.
_PIECE_BYTES = 2**16


def _count_items(convert: Converter, path: str, items: Any) -> Any:
    if isinstance(items, list | dict):
        check_counts(**{path: len(items)})
    return convert(path, items)


_FEW_ITEMS = rule(_count_items, maxItems=MAX_ITEMS, maxProperties=MAX_ITEMS)


class InputParameters(Cacheable):
    binary_data_size: int | None = None


class InputTensor(Cacheable):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: InputParameters = msgspec.field(default_factory=InputParameters)


class OutputParameters(Cacheable):
    binary_data: bool | None = None


class RequestedOutput(Cacheable):
    name: str
    parameters: OutputParameters = msgspec.field(default_factory=OutputParameters)


class InferBody(Schema):
    """The model decides what `parameters` holds: TextParameters, EmbedParameters or RerankParameters."""

    inputs: Annotated[list[InputTensor], _FEW_ITEMS]
    outputs: Annotated[list[RequestedOutput], _FEW_ITEMS] = msgspec.field(default_factory=list)
    parameters: Annotated[Json, _FEW_ITEMS] = msgspec.field(default_factory=dict)
    id: str = ""


class GenerateBody(Schema):
    """As in Triton, each of TextParameters may stand either in `parameters` or beside `text_input`."""

    text_input: str
    parameters: Json = msgspec.field(default_factory=dict)
    id: str = ""


class IndexBody(Schema):
    ready: bool = False


class RepositoryBody(Schema):
    """`parameters` may hold `config` for a load, and `unload_dependents` for an unload."""

    parameters: Json = msgspec.field(default_factory=dict)


class InferBodies:
    """The request says which outputs are to be binary, so one object reads it and writes the response."""

    def __init__(self, model_name: str, model_version: str) -> None:
        self._model = model_name, model_version
        self._body = b""
        self._offset = 0
        """Of the next binary tensor."""
        self._all_are_binary = False
        self._is_binary: dict[str, bool] = {}

    def read(self, body: bytes, json_length: bytes | None, on_unknown: OnUnknown = None) -> InferRequest:
        self._body = body
        self._offset = _checked_json_length(json_length, len(body))
        request = decode(body[: self._offset], InferBody, on_unknown)
        parameters = request.parameters
        self._all_are_binary = parameters.pop("binary_data_output", False)
        if not isinstance(self._all_are_binary, bool):
            raise invalid("binary_data_output", "true or false", self._all_are_binary)
        sent = list(map(self._read_input, request.inputs))
        if extra := len(body) - self._offset:
            raise InvalidRequestError(f"The body has {extra} bytes that no 'binary_data_size' accounts for.")
        names = list(map(self._read_output, request.outputs))
        return InferRequest(*self._model, request.id, parameters, checked_tensors(sent), names, "refused")

    def write(self, run: Run) -> tuple[bytes, int | None]:
        """The body, and the length of its JSON if tensors follow that."""
        outputs, binary = [], []
        for tensor in run.read():
            output: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
            if self._is_binary.get(tensor.name, self._all_are_binary):
                output["parameters"] = {"binary_data_size": len(tensor.data)}
                binary.append(tensor.data)
            else:
                output["data"] = _json_values(tensor)
            outputs.append(output)
        head = msgspec.json.encode(
            _identity(run) | {"parameters": run.final_parameters(), "outputs": outputs}
        )
        return b"".join([head, *binary]), len(head) if binary else None

    def _read_input(self, item: InputTensor) -> SentTensor:
        name, datatype, shape, size = item.name, item.datatype, item.shape, item.parameters.binary_data_size
        if (item.data is None) == (size is None):
            raise tensor_error(name, "needs either 'data' or the parameter 'binary_data_size'")
        if size is None:
            return SentTensor(name, datatype, shape, _flattened(name, item.data or [], shape))
        left = len(self._body) - self._offset
        if not 0 <= size <= left:
            raise tensor_error(name, f"has a 'binary_data_size' of {size}, but {left} bytes are left for it")
        self._offset += size
        return SentTensor(name, datatype, shape, self._body[self._offset - size : self._offset])

    def _read_output(self, item: RequestedOutput) -> str:
        if item.parameters.binary_data is not None:
            self._is_binary[item.name] = item.parameters.binary_data
        return item.name


def read_generate(model_name: str, model_version: str, body: bytes, streaming: Streaming) -> InferRequest:
    fields = decode_object(body)
    request = convert({name: fields.get(name) for name in GenerateBody.__struct_fields__}, GenerateBody)
    parameters = request.parameters
    check_counts(parameters=len(parameters) + len(fields))
    for name in fields.keys() - GenerateBody.__struct_fields__:
        if name in parameters:
            raise InvalidRequestError(f"{name[:100]!r} is given both in 'parameters' and outside it.")
        parameters[name] = fields[name]
    inputs = checked_tensors([SentTensor("text_input", "BYTES", [1], [request.text_input])])
    return InferRequest(model_name, model_version, request.id, parameters, inputs, [], streaming)


def generated(run: Run) -> dict[str, Any] | None:
    """Each output is a string, or a list of them for several choices. None if nothing is new."""
    if not (outputs := run.read()):
        return None
    response = _identity(run)
    for tensor in outputs:
        texts = tensor.texts()
        response[tensor.name] = texts[0] if len(texts) == 1 else texts
    if run.is_done:
        response["parameters"] = run.final_parameters()
    return response


def _identity(run: Run) -> dict[str, Any]:
    identity = {"model_name": run.model_name, "model_version": MODEL_VERSION}
    return {**identity, "id": run.id} if run.id else identity


def _checked_json_length(header: bytes | None, body_length: int) -> int:
    if header is None:
        return body_length
    if not (header.isdigit() and len(header) < 20 and 0 < int(header) <= body_length):
        expected = f"from 1 to the body's length, {body_length}"
        raise invalid("Inference-Header-Content-Length", expected, header.decode("latin-1"))
    return int(header)


def _flattened(name: str, data: list[Any], shape: Sequence[int]) -> list[Any]:
    """`data` is flat already, or nested just as the shape says."""
    if not data or not isinstance(data[0], list):
        return data
    rows = [data]
    for size in shape:
        if not all(isinstance(row, list) and len(row) == size for row in rows):
            raise tensor_error(name, "has 'data' that is nested otherwise than its shape")
        rows = list(chain.from_iterable(rows))
    return rows


def _json_values(tensor: Tensor) -> list[str] | msgspec.Raw:
    problem = "which JSON cannot carry: set 'binary_data' for this output"
    if tensor.datatype == "BYTES":
        try:
            return [value.decode() for value in tensor.values()]
        except UnicodeDecodeError:
            raise tensor_error(tensor.name, f"is not UTF-8, {problem}") from None
    pieces = []
    for start in range(0, len(tensor.data), _PIECE_BYTES):
        values = msgspec.structs.replace(tensor, data=tensor.data[start : start + _PIECE_BYTES]).values()
        if not all(map(math.isfinite, values)):
            raise tensor_error(tensor.name, f"holds NaN or infinity, {problem}")
        pieces.append(msgspec.json.encode(values)[1:-1])
    return msgspec.Raw(b"[%b]" % b",".join(pieces))
