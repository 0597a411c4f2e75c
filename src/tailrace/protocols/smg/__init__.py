"""`trtllm.TrtllmService`, which the SMG gateway calls: token ids in, token ids out."""

from functools import partial

from smg_grpc_proto.generated import trtllm_service_pb2

from tailrace.protocols.grpc import GrpcService, WriteLimiter
from tailrace.protocols.smg.calls import Calls
from tailrace.protocols.smg.info import health_check, model_info, send_kv_events, send_tokenizer, server_info
from tailrace.service import ModelManager


def smg_service(models: ModelManager, limiter: WriteLimiter) -> GrpcService:
    calls = Calls(models, limiter)
    return GrpcService(
        trtllm_service_pb2.DESCRIPTOR.services_by_name["TrtllmService"],
        {
            "Generate": calls.generate,
            "Embed": calls.embed,
            "Abort": calls.abort,
            "HealthCheck": partial(health_check, models),
            "GetModelInfo": partial(model_info, models),
            "GetServerInfo": partial(server_info, models),
            "GetTokenizer": partial(send_tokenizer, models),
            "SubscribeKvEvents": partial(send_kv_events, models),
        },
        probes=["HealthCheck"],
        long_lived=["SubscribeKvEvents"],
    )
