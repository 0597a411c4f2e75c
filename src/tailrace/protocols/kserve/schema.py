"""The part of `inference.GRPCInferenceService` that we serve, as a descriptor made at import.

It has a pool of its own, because tritonclient and kserve put the same names in the default one.
"""

from typing import Any

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

_PACKAGE = "inference"
_MODEL = {"name": (1, "string"), "version": (2, "string")}
_TENSOR = {"name": (1, "string"), "datatype": (2, "string"), "shape": (3, "list int64")}
_FILLED_TENSOR = _TENSOR | {"parameters": (4, "map InferParameter"), "contents": (5, "InferTensorContents")}
_INFER = {
    "model_name": (1, "string"),
    "model_version": (2, "string"),
    "id": (3, "string"),
    "parameters": (4, "map InferParameter"),
}
_CHOICES = {
    "bool_param": (1, "choice bool"),
    "int64_param": (2, "choice int64"),
    "string_param": (3, "choice string"),
}
_CHANGE = {
    "repository_name": (1, "string"),
    "model_name": (2, "string"),
    "parameters": (3, "map ModelRepositoryParameter"),
}
_PORT = {"name": (1, "string"), "data_type": (2, "DataType")}

# Each field has its number and its type. A nested message comes after its parent.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "ServerLiveRequest": {},
    "ServerLiveResponse": {"live": (1, "bool")},
    "ServerReadyRequest": {},
    "ServerReadyResponse": {"ready": (1, "bool")},
    "ModelReadyRequest": _MODEL,
    "ModelReadyResponse": {"ready": (1, "bool")},
    "ServerMetadataRequest": {},
    "ServerMetadataResponse": _MODEL | {"extensions": (3, "list string")},
    "ModelMetadataRequest": _MODEL,
    "ModelMetadataResponse": {
        "name": (1, "string"),
        "versions": (2, "list string"),
        "platform": (3, "string"),
        "inputs": (4, "list ModelMetadataResponse.TensorMetadata"),
        "outputs": (5, "list ModelMetadataResponse.TensorMetadata"),
    },
    "ModelMetadataResponse.TensorMetadata": _TENSOR,
    "ModelConfigRequest": _MODEL,
    "ModelConfigResponse": {"config": (1, "ModelConfig")},
    "ModelConfig": {
        "name": (1, "string"),
        "platform": (2, "string"),
        "max_batch_size": (4, "int32"),
        "input": (5, "list ModelInput"),
        "output": (6, "list ModelOutput"),
        "backend": (17, "string"),
        "model_transaction_policy": (19, "ModelTransactionPolicy"),
    },
    "ModelInput": _PORT | {"dims": (4, "list int64"), "optional": (8, "bool")},
    "ModelOutput": _PORT | {"dims": (3, "list int64")},
    "ModelTransactionPolicy": {"decoupled": (1, "bool")},
    "InferParameter": _CHOICES | {"double_param": (4, "choice double"), "uint64_param": (5, "choice uint64")},
    "InferTensorContents": {
        "bool_contents": (1, "list bool"),
        "int_contents": (2, "list int32"),
        "int64_contents": (3, "list int64"),
        "uint_contents": (4, "list uint32"),
        "uint64_contents": (5, "list uint64"),
        "fp32_contents": (6, "list float"),
        "fp64_contents": (7, "list double"),
        "bytes_contents": (8, "list bytes"),
    },
    "ModelInferRequest": {
        **_INFER,
        "inputs": (5, "list ModelInferRequest.InferInputTensor"),
        "outputs": (6, "list ModelInferRequest.InferRequestedOutputTensor"),
        "raw_input_contents": (7, "list bytes"),
    },
    "ModelInferRequest.InferInputTensor": _FILLED_TENSOR,
    "ModelInferRequest.InferRequestedOutputTensor": {
        "name": (1, "string"),
        "parameters": (2, "map InferParameter"),
    },
    "ModelInferResponse": {
        **_INFER,
        "outputs": (5, "list ModelInferResponse.InferOutputTensor"),
        "raw_output_contents": (6, "list bytes"),
    },
    "ModelInferResponse.InferOutputTensor": _FILLED_TENSOR,
    "ModelStreamInferResponse": {"error_message": (1, "string"), "infer_response": (2, "ModelInferResponse")},
    "RepositoryIndexRequest": {"repository_name": (1, "string"), "ready": (2, "bool")},
    "RepositoryIndexResponse": {"models": (1, "list RepositoryIndexResponse.ModelIndex")},
    "RepositoryIndexResponse.ModelIndex": _MODEL | {"state": (3, "string"), "reason": (4, "string")},
    "ModelRepositoryParameter": _CHOICES | {"bytes_param": (4, "choice bytes")},
    "RepositoryModelLoadRequest": _CHANGE,
    "RepositoryModelLoadResponse": {},
    "RepositoryModelUnloadRequest": _CHANGE,
    "RepositoryModelUnloadResponse": {},
}
# In the order of their numbers.
_DATA_TYPES = (
    *("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "STRING", "BF16"),
)
_UNARY_METHODS = (
    *("ServerLive", "ServerReady", "ModelReady", "ServerMetadata", "ModelMetadata", "ModelConfig"),
    *("ModelInfer", "RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload"),
)


def _add_field(message: DescriptorProto, owner: str, name: str, number: int, declared: str) -> None:
    form, _, kind = declared.rpartition(" ")
    field = message.field.add(name=name, number=number)
    field.label = "LABEL_REPEATED" if form in ("list", "map") else "LABEL_OPTIONAL"
    if form == "choice":
        if not message.oneof_decl:
            message.oneof_decl.add(name="parameter_choice")
        field.oneof_index = 0
    elif form == "map":
        entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
        _add_field(entry, owner, "key", 1, "string")
        _add_field(entry, owner, "value", 2, kind)
        kind = f"{owner}.{entry.name}"
    if kind.islower():
        field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type = "TYPE_ENUM" if kind == "DataType" else "TYPE_MESSAGE"
        field.type_name = f".{_PACKAGE}.{kind}"


def _file() -> FileDescriptorProto:
    file = FileDescriptorProto(name="tailrace/kserve.proto", package=_PACKAGE, syntax="proto3")
    values = [{"name": f"TYPE_{name}", "number": number} for number, name in enumerate(_DATA_TYPES)]
    file.enum_type.add(name="DataType", value=values)
    added: dict[str, DescriptorProto] = {}
    for path, fields in _MESSAGES.items():
        parent, _, name = path.rpartition(".")
        added[path] = (added[parent].nested_type if parent else file.message_type).add(name=name)
        for field_name, (number, declared) in fields.items():
            _add_field(added[path], path, field_name, number, declared)
    methods = file.service.add(name="GRPCInferenceService").method
    for name in _UNARY_METHODS:
        stem = f".{_PACKAGE}.{name}"
        methods.add(name=name, input_type=f"{stem}Request", output_type=f"{stem}Response")
    methods.add(
        name="ModelStreamInfer",
        input_type=f".{_PACKAGE}.ModelInferRequest",
        output_type=f".{_PACKAGE}.ModelStreamInferResponse",
        client_streaming=True,
        server_streaming=True,
    )
    return file


_POOL = DescriptorPool()
_POOL.AddSerializedFile(_file().SerializeToString())
SERVICE = _POOL.FindServiceByName(f"{_PACKAGE}.GRPCInferenceService")


def message_class(name: str) -> Any:
    return GetMessageClass(_POOL.FindMessageTypeByName(f"{_PACKAGE}.{name}"))
