from smg_grpc_proto import mlx_engine_pb2

from tailrace.protocols.grpc import GrpcService
from tailrace.service import ModelManager


def kserve_service(models: ModelManager) -> GrpcService:
    return GrpcService(next(iter(mlx_engine_pb2.DESCRIPTOR.services_by_name.values())), {})
