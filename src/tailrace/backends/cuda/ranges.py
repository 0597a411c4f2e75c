"""Keeps a model whose numbers are beyond float16's range out of float16 on a GPU."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch

from tailrace.backends.kv_range import AdapterCheck, KvRangeCheck, refusal
from tailrace.checkpoint.extremes import ExtremeLayers
from tailrace.config import LlmArgs
from tailrace.errors import DeviceError
from tailrace.layers.decoder import MtpModule
from tailrace.models.target import Model
from tailrace.ops.cuda.store import CudaMatrix, multiply_stored
from tailrace.ops.interface import Floats

if TYPE_CHECKING:
    from tailrace.backends.ranks.peers import Peers


def settle_in_range(
    settle: Callable[..., torch.dtype],
    model: Model,
    mtp_module: MtpModule | None,
    extreme: ExtremeLayers,
    args: LlmArgs,
    peers: "Peers | None",
) -> tuple[torch.dtype, AdapterCheck]:
    """`settle` is the store's. Returns the type of the activations, which is also the default KV type."""
    products: dict[tuple[CudaMatrix, int], Floats] = {}

    def multiply(x: Floats, matrix: CudaMatrix) -> Floats:
        """An adapter's check repeats these matmuls, and must not read the model's files again."""
        if (key := (matrix, hash(x.tobytes()))) not in products:
            products[key] = multiply_stored(x, matrix)
        return products[key]

    check, dtype = KvRangeCheck(model, mtp_module, multiply, lambda vector: vector.cpu().numpy()), settle()
    if dtype == torch.float16 and (reason := extreme.reason or check.why_unfit("float16", peers)):
        refuse_asked_float16(args, reason)
        dtype = settle(needs_range=True)
    if reason := check.why_unfit(args.kv_cache_config.dtype, peers):
        raise refusal(args.kv_cache_config.dtype, reason)
    return dtype, partial(
        check.check_adapter, [str(dtype).removeprefix("torch."), args.kv_cache_config.dtype]
    )


def refuse_asked_float16(args: LlmArgs, reason: str) -> None:
    """The CPU's activations are float32, so device 'auto' can still serve the model there."""
    if args.dtype == "float16":
        raise DeviceError(f"dtype 'float16' cannot be used on a GPU: {reason}. Leave it out.")
