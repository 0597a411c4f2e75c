"""An inference request, whichever transport brought it."""

from typing import Any, Literal, NamedTuple

from tailrace.errors import InvalidRequestError
from tailrace.protocols.kserve.tensors import Tensor

MAX_ID_LENGTH = 1024
MAX_ITEMS = 1024

Streaming = Literal["refused", "if_asked", "by_default"]


class InferRequest(NamedTuple):
    model_name: str
    model_version: str
    id: str
    parameters: dict[str, Any]
    """Without those that only concern the transport."""
    inputs: dict[str, Tensor]
    outputs: list[str]
    """Empty for the model's usual ones."""
    streaming: Streaming
    """What the call that brought it can do."""


def check_counts(**counts: int) -> None:
    """For a transport to call before it reads the items."""
    for name, count in counts.items():
        if count > MAX_ITEMS:
            raise InvalidRequestError(f"The request has {count} {name}; the limit is {MAX_ITEMS}.", name)
