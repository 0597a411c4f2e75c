"""What the server says of itself and its models. Keys are the field names of both transports."""

from typing import Any

from tailrace.errors import InvalidRequestError, ModelNotFoundError, UnavailableError
from tailrace.protocols.kserve.signatures import Port, Signature, signature_of
from tailrace.service import ModelManager, ServedModel
from tailrace.version import __version__

MODEL_VERSION = "1"

_PLATFORM = "tailrace"
_EXTENSIONS = ["binary_tensor_data", "generate", "model_configuration", "model_repository", "parameters"]


def find_model(models: ModelManager, name: str, version: str) -> ServedModel:
    if not name:
        raise InvalidRequestError("The request names no model.", "model")
    model = models.find(name)
    if version not in ("", MODEL_VERSION):
        raise ModelNotFoundError(f"There is no version {version[:100]!r}: every model has only version 1.")
    return model


def why_unready(subject: ModelManager | ServedModel) -> str:
    """Empty if it is ready."""
    try:
        subject.check_ready()
    except UnavailableError as error:
        return str(error)
    return ""


def model_readiness(models: ModelManager, name: str, version: str) -> bool | None:
    """None if there is no such model. The error is dropped: it lists our models, and probes have no key."""
    try:
        return not why_unready(find_model(models, name, version))
    except (InvalidRequestError, ModelNotFoundError):
        return None


def server_metadata() -> dict[str, Any]:
    return {"name": _PLATFORM, "version": __version__, "extensions": _EXTENSIONS}


def model_metadata(model: ServedModel) -> dict[str, Any]:
    inputs, outputs = (
        [{"name": port.name, "datatype": port.datatype, "shape": port.shape} for port in ports]
        for ports in _signature(model)
    )
    return {
        "name": model.name,
        "versions": [MODEL_VERSION],
        "platform": _PLATFORM,
        "inputs": inputs,
        "outputs": outputs,
    }


def model_config(model: ServedModel) -> dict[str, Any]:
    signature = _signature(model)
    return {
        "name": model.name,
        "platform": _PLATFORM,
        "backend": _PLATFORM,
        "max_batch_size": 0,  # Means that shapes have no batch dimension.
        "input": [_configured(port) | {"optional": port.is_optional} for port in signature.inputs],
        "output": [_configured(port) for port in signature.outputs],
        "model_transaction_policy": {"decoupled": not model.is_echo and model.get().info.task == "generate"},
    }


def _signature(model: ServedModel) -> Signature:
    model.check_ready()
    return Signature() if model.is_echo else signature_of(model.get())


def _configured(port: Port) -> dict[str, Any]:
    datatype = "STRING" if port.datatype == "BYTES" else port.datatype
    return {"name": port.name, "data_type": f"TYPE_{datatype}", "dims": port.shape}
