"""A request's choice of adapter: by its model's name, or by `lora_request`. Neither ever loads one."""

from typing import Literal

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.json_fields import JsonFields
from tailrace.service import LoadedAdapter, ServedModel


class _LoraRequest(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: str
    lora_int_id: int | None = None
    lora_path: str | None = None
    lora_ckpt_source: Literal["hf"] = "hf"


def take_adapter(model: ServedModel, fields: JsonFields) -> LoadedAdapter | None:
    if (request := fields.take("lora_request", _LoraRequest)) is None:
        return model.adapter
    adapter = model.get().adapters.find(request.lora_name)
    if model.adapter not in (None, adapter):
        message = (
            f"'lora_request' names {adapter.name!r:.200}, but the model is the adapter {model.name!r:.200}."
        )
        raise InvalidRequestError(message, "lora_request")
    if request.lora_path and request.lora_path != adapter.path:  # As text, so that no file is touched.
        message = "'lora_request' cannot load a path: leave out lora_path, or give the one that was loaded."
        raise InvalidRequestError(message, "lora_request")
    return adapter
