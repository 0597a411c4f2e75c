"""What the gateway asks of a worker as it registers and watches it."""

from contextlib import suppress

from smg_grpc_proto.generated import trtllm_service_pb2 as proto

from tailrace.errors import UnavailableError
from tailrace.protocols.grpc import Context
from tailrace.protocols.smg.kv_events import has_kv_events
from tailrace.protocols.smg.served import first_model, loaded_model
from tailrace.service import ModelManager, ModelService
from tailrace.types import MAX_COUNT
from tailrace.version import __version__


async def health_check(models: ModelManager, message: object, context: Context) -> proto.HealthCheckResponse:
    # Fails until there is a model: on any answer, the gateway would register us without one for good.
    loaded_model(models)
    try:
        models.check_ready()
        first_model(models)
    except UnavailableError as error:
        return proto.HealthCheckResponse(status=str(error))
    return proto.HealthCheckResponse(status="OK")


async def model_info(models: ModelManager, message: object, context: Context) -> proto.GetModelInfoResponse:
    service = loaded_model(models)
    info = service.info
    return proto.GetModelInfoResponse(
        model_id=models.first_name,
        max_input_len=info.max_seq_len - (info.task == "generate"),
        max_seq_len=info.max_seq_len,
        max_batch_size=service.args.max_batch_size,
        vocab_size=info.vocab_size,
        hidden_size=_dimension(service, "hidden_size"),
        num_layers=_dimension(service, "num_hidden_layers"),
        num_heads=_dimension(service, "num_attention_heads"),
        supported_features=_features(service),
    )


async def server_info(models: ModelManager, message: object, context: Context) -> proto.GetServerInfoResponse:
    tensor = pipeline = 1
    with suppress(UnavailableError):
        args = loaded_model(models).args
        tensor, pipeline = args.tensor_parallel_size, args.pipeline_parallel_size
    return proto.GetServerInfoResponse(
        version=__version__,
        backend="tailrace",
        tensor_parallel_size=tensor,
        pipeline_parallel_size=pipeline,
        context_parallel_size=1,
        world_size=tensor * pipeline,
    )


def _dimension(service: ModelService, key: str) -> int:
    """0 where the config leaves it to the family's default."""
    value = service.config.get(key)
    return value if isinstance(value, int) and 0 < value <= MAX_COUNT else 0


def _features(service: ModelService) -> list[str]:
    generates = service.info.task == "generate"
    features = {
        "embedding": service.info.task == "embed",
        "guided_decoding": generates and service.tokenizer is not None,
        "kv_events": has_kv_events(service),
    }
    return [name for name, is_there in features.items() if is_there]
