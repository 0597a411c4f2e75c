"""Loads a checkpoint's native target onto the CPU, and sizes the memory around it."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from tailrace import host
from tailrace.backends.interface import BackendInfo
from tailrace.backends.sizing import Sizes, choose_sizes, guess_cost
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.layers.weights import Weights
from tailrace.models.target import Model
from tailrace.ops.cpu import BLOCK_SIZE, CpuDevice, CpuStore

# Kept out of the KV pool: activations, logits, the tokenizer, and requests being read.
WORKING_BYTES = 256 * 2**20
# Only sets the length of the first few prompt chunks.
GUESSED_MULTIPLY_ADDS_PER_THREAD_SECOND = 40e9

AnyModel = TypeVar("AnyModel", bound=Model)


class Loaded(NamedTuple, Generic[AnyModel]):
    device: CpuDevice
    model: AnyModel
    sizes: Sizes
    kv_dtype: str
    info: BackendInfo


def load_on_cpu(
    build: Callable[[Weights], AnyModel], checkpoint: Checkpoint, args: LlmArgs
) -> Loaded[AnyModel]:
    threads, threads_reason = (args.threads, "as asked") if args.threads else host.default_threads()
    device = CpuDevice(threads)
    store = CpuStore(device, args.quantization or (None if args.dtype == "auto" else args.dtype))
    weights = Weights(checkpoint.tensors(), store)
    model = build(weights)
    weights.refuse_leftovers(model.skipped_tensors)

    formats = [name for name, _ in store.bytes_by_format.most_common()]
    dtype = " + ".join(formats)
    kv_dtype: str = args.kv_cache_config.dtype
    if kv_dtype == "auto":
        # float16 has three more bits than bfloat16, and keys and values do not need the range.
        kv_dtype = "float32" if formats == ["float32"] else "float16"
    weight_bytes, free_bytes = store.bytes_by_format.total(), host.free_memory()
    if weight_bytes + WORKING_BYTES > free_bytes:
        raise ConfigError(
            f"The model needs {host.format_bytes(weight_bytes + WORKING_BYTES)} of memory in {dtype}, "
            f"and {host.format_bytes(free_bytes)} is free within this host's and container's limits."
        )
    block_bytes = device.block_bytes(model.cache_shape, kv_dtype)
    sizes = choose_sizes(
        args,
        model,
        device="cpu",
        block_size=BLOCK_SIZE,
        block_bytes=block_bytes,
        free_bytes=free_bytes - weight_bytes - WORKING_BYTES,
    )
    store.load()

    info = BackendInfo(
        **sizes._asdict(),
        vocab_size=model.vocab_size,
        block_size=BLOCK_SIZE,
        block_bytes=block_bytes,
        cost=guess_cost(model, store.parameters, GUESSED_MULTIPLY_ADDS_PER_THREAD_SECOND * threads),
        summary=(
            f"target {type(model).__name__}, {device.instruction_set}, {threads} thread{'s' * (threads > 1)} "
            f"({threads_reason}), weights {host.format_bytes(weight_bytes)} in {dtype}, "
            f"KV pool up to {host.format_bytes(sizes.block_count * block_bytes)} in {kv_dtype} "
            f"({sizes.block_count * BLOCK_SIZE} tokens), context {sizes.max_seq_len}"
        ),
    )
    return Loaded(device, model, sizes, kv_dtype, info)
