from smg_grpc_proto import trtllm_service_pb2

from tailrace.protocols.grpc import GrpcService
from tailrace.service import ModelManager


def smg_service(models: ModelManager) -> GrpcService:
    return GrpcService(trtllm_service_pb2.DESCRIPTOR.services_by_name["TrtllmService"], {})
