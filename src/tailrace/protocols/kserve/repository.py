"""The repository calls: list, load and unload."""

from collections.abc import Mapping
from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.protocols.kserve.catalog import MODEL_VERSION, why_unready
from tailrace.protocols.kserve.parameters import parse_json
from tailrace.service import ModelManager, ServedModel
from tailrace.types import invalid

MAX_CONFIG_LENGTH = 2**16


def index(models: ModelManager, only_ready: bool) -> list[dict[str, str]]:
    return [entry for entry in map(_entry, models.index()) if entry["state"] == "READY" or not only_ready]


async def load(models: ModelManager, name: str, parameters: Mapping[str, Any]) -> None:
    if any(key.startswith("file:") for key in parameters):
        raise InvalidRequestError(
            "A load cannot carry files. Set 'model' in 'config' to a hub name or a path."
        )
    _check_call(name, parameters, "config")
    options = parameters.get("config", {})
    if isinstance(options, str):
        if len(options) > MAX_CONFIG_LENGTH:
            raise InvalidRequestError(f"'config' is over {MAX_CONFIG_LENGTH} characters.", "config")
        options = parse_json("config", options)
    if not isinstance(options, dict):
        raise invalid("config", "a JSON object of model options", options)
    await models.load(name, options)


async def unload(models: ModelManager, name: str, parameters: Mapping[str, Any]) -> None:
    _check_call(name, parameters, "unload_dependents")
    # An adapter cannot outlive its base, and no other model depends on one, so both values mean the same.
    if not isinstance(value := parameters.get("unload_dependents", False), bool):
        raise invalid("unload_dependents", "true or false", value)
    await models.unload(name)


def _check_call(name: str, parameters: Mapping[str, Any], known: str) -> None:
    if not name:
        raise InvalidRequestError("The request names no model.", "model")
    for key in parameters:
        if key != known:
            raise InvalidRequestError(f"Unknown parameter {key[:100]!r}: this call takes only {known!r}.")


def _entry(model: ServedModel) -> dict[str, str]:
    state, reason = model.state, why_unready(model)
    shown = state.upper() if state in ("loading", "unloading") else "UNAVAILABLE" if reason else "READY"
    return {"name": model.name, "version": MODEL_VERSION, "state": shown, "reason": reason}
