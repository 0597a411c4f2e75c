"""The KV pool on the card."""

import torch
from torch import Tensor

from tailrace.ops.cuda.device import CudaDevice
from tailrace.ops.cuda.kernels.common import KV_BLOCK
from tailrace.ops.interface import CacheShape

BLOCK_SIZE: int = KV_BLOCK.value
FP8 = torch.float8_e4m3fn


class KvCache:
    """FP8 has a scale for each token of each head. One block more than `blocks` takes padding rows."""

    def __init__(self, device: CudaDevice, shape: CacheShape, dtype: torch.dtype, blocks: int) -> None:
        self.shape = shape
        self.spare_block = blocks
        rows = (shape.layers, 2, blocks + 1, shape.heads, BLOCK_SIZE)
        stored = device.empty(*rows, shape.head_dim, dtype=dtype)
        scales = device.empty(*rows, dtype=torch.float32) if dtype == FP8 else None
        self.layers: list[tuple[Tensor | None, ...]] = [
            (*stored[layer], *((None, None) if scales is None else scales[layer]))
            for layer in range(shape.layers)
        ]
        """Keys, values, and the scales of each."""

    @staticmethod
    def block_bytes(shape: CacheShape, dtype: torch.dtype) -> int:
        head_bytes = shape.head_dim * dtype.itemsize + 4 * (dtype == FP8)
        return shape.layers * 2 * shape.heads * BLOCK_SIZE * head_bytes
