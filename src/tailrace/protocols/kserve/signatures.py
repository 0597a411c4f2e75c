"""The tensors that each kind of model takes and gives."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tailrace.errors import InvalidRequestError
from tailrace.protocols.kserve.tensors import Tensor, tensor_error
from tailrace.service import ModelService


class Port(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    """-1 is any size."""
    is_optional: bool = False
    """An input that may be left out, or an output that comes only on request."""


class Signature(NamedTuple):
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()

    def check_inputs(self, inputs: Mapping[str, Tensor]) -> None:
        names = [port.name for port in self.inputs]
        for name in inputs:
            if name not in names:
                raise tensor_error(name, f"is not an input of this model, which takes {_listed(names)}")
        for port in self.inputs:
            if (tensor := inputs.get(port.name)) is not None:
                _check_fit(tensor, port)
            elif not port.is_optional:
                raise tensor_error(port.name, "is required")

    def output_names(self, requested: list[str]) -> list[str]:
        check_outputs(requested, [port.name for port in self.outputs])
        return requested or [port.name for port in self.outputs if not port.is_optional]


_TEXT = Signature(
    (
        Port("text_input", "BYTES", (1,)),
        Port("streaming", "BOOL", (1,), is_optional=True),
        Port("stream", "BOOL", (1,), is_optional=True),
    ),
    (
        Port("text_output", "BYTES", (-1,)),
        Port("finish_reason", "BYTES", (-1,)),
        Port("token_ids", "INT32", (-1, -1), is_optional=True),
    ),
)
_RERANK = Signature(
    (Port("query", "BYTES", (1,)), Port("documents", "BYTES", (-1,))), (Port("scores", "FP32", (-1,)),)
)


def signature_of(service: ModelService) -> Signature:
    if service.info.task == "embed":
        embedding = Port("embedding", "FP32", (-1, service.info.encoding_size))
        return Signature((Port("text_input", "BYTES", (-1,)),), (embedding,))
    return _RERANK if service.info.task == "rerank" else _TEXT


def check_outputs(requested: list[str], offered: Collection[str]) -> None:
    for name in requested:
        if name not in offered:
            raise tensor_error(name, f"is not an output of this model, which gives {_listed(offered)}")
    if len(set(requested)) < len(requested):
        raise InvalidRequestError("An output is requested twice.", "outputs")


def _check_fit(tensor: Tensor, port: Port) -> None:
    """Clients that batch add a dimension of 1, before or after."""
    count = math.prod(tensor.shape)
    is_vector = tensor.shape in ((count,), (1, count), (count, 1))
    if tensor.datatype != port.datatype or not is_vector or port.shape not in ((-1,), (count,)):
        expected = f"{port.datatype} of shape {list(port.shape)}"
        raise tensor_error(
            port.name, f"must be {expected}, not {tensor.datatype} of shape {list(tensor.shape)}"
        )


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))[:300] or "none"
