"""Loads a checkpoint's native target onto the CPU, and sizes the memory around it."""

import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from tailrace import host
from tailrace.backends.adapters import AdaptableModules
from tailrace.backends.interface import BackendInfo
from tailrace.backends.kv_range import KvRangeCheck, refusal
from tailrace.backends.mtp import Traces, mtp_module_of
from tailrace.backends.sizing import Sizes, choose_sizes, guess_cost, wanted_context
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.extremes import ExtremeLayers, find_extreme_layers
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.layers.shard import WHOLE
from tailrace.layers.weights import Weights
from tailrace.models.target import Model
from tailrace.ops.caches import FULL, CacheLayout
from tailrace.ops.cpu import BLOCK_SIZE, CpuCache, CpuDevice, CpuStore, EagerOps, Trace

if TYPE_CHECKING:
    from tailrace.backends.ranks.peers import Peers

logger = logging.getLogger(__name__)

# Kept out of the KV pool: activations, logits, the tokenizer, and requests being read.
WORKING_BYTES = 256 * 2**20
# Only sets the length of the first few prompt chunks.
GUESSED_MULTIPLY_ADDS_PER_THREAD_SECOND = 40e9

AnyModel = TypeVar("AnyModel", bound=Model)


class Loaded(NamedTuple, Generic[AnyModel]):
    device: CpuDevice
    model: AnyModel
    traces: Traces[Trace]
    cache: CpuCache
    kv_dtype: str
    info: BackendInfo
    adaptable: AdaptableModules


def open_store(device: CpuDevice, args: LlmArgs, extreme: ExtremeLayers) -> CpuStore:
    return CpuStore(device, args.quantization or (None if args.dtype == "auto" else args.dtype), extreme)


def choose_kv_dtype(args: LlmArgs, store: CpuStore) -> str:
    """Once the store has been given the weights."""
    if args.kv_cache_config.dtype != "auto":
        return args.kv_cache_config.dtype
    # float16 has three more bits than bfloat16, and ordinary keys and values do not need the range.
    return "float32" if store.bytes_by_format.keys() <= {"float32"} else "float16"


def wider_kv_dtype(kv_dtype: str, reason: str) -> str:
    """For a model whose keys or values do not fit `kv_dtype`."""
    if kv_dtype != "float16":
        raise refusal(kv_dtype, reason)
    logger.info("The KV cache is float32, because %s", reason)
    return "float32"


def load_on_cpu(
    build: Callable[[Weights], AnyModel],
    checkpoint: Checkpoint,
    args: LlmArgs,
    peers: "Peers | None" = None,
    draft_bytes: int = 0,
) -> Loaded[AnyModel]:
    threads, threads_reason = (
        (args.threads, "as asked") if args.threads else (peers or host).default_threads()
    )
    device = CpuDevice(threads)
    store = open_store(device, args, find_extreme_layers(checkpoint.tensors().values(), args))
    weights = Weights(checkpoint.tensors(), store, peers.shard if peers else WHOLE, args.quantization)
    model = build(weights)
    mtp_module = mtp_module_of(model, weights, args)
    weights.refuse_leftovers(model.skipped_tensors)

    dtype = " + ".join(name for name, _ in store.bytes_by_format.most_common())
    kv_dtype = choose_kv_dtype(args, store)
    weight_bytes, free_bytes = store.bytes_by_format.total(), host.free_memory()
    needed_bytes, sharers = weight_bytes + WORKING_BYTES, 1
    if peers is not None:
        peers.require_same("kernels and KV type", f"{device.instruction_set} with {kv_dtype}")
        peers.weight_bytes = weight_bytes
        needed_bytes, free_bytes, sharers = peers.host_room(needed_bytes, free_bytes - draft_bytes)
    else:
        free_bytes -= draft_bytes
    if needed_bytes > free_bytes:
        raise ConfigError(
            f"The model needs {host.format_bytes(needed_bytes)} of memory in {dtype}, "
            f"and {host.format_bytes(free_bytes)} is free within this host's and container's limits."
        )
    traces: Traces[Trace] = Traces.of(Trace, model, mtp_module)
    forward, logits, *_ = traces
    layout = CacheLayout.of(traces.caching_nodes, model.cache_shape, wanted_context(args, model))
    size_pool = partial(_size_pool, args, model, layout, (free_bytes - needed_bytes) // sharers, peers)
    sizes = size_pool(kv_dtype)
    agree = peers.first_fault if peers else None
    if not device.passes_self_test(store.bytes_by_format, [kv_dtype], bool(layout.groups[FULL].rows), agree):
        return load_on_cpu(build, checkpoint, args, peers, draft_bytes)
    store.load()
    ranges = KvRangeCheck(model, mtp_module, EagerOps(device).linear)
    if reason := ranges.why_unfit(kv_dtype, peers):
        kv_dtype = wider_kv_dtype(kv_dtype, reason)
        sizes = size_pool(kv_dtype)

    info = BackendInfo(
        **sizes._asdict(),
        vocab_size=model.vocab_size,
        block_size=BLOCK_SIZE,
        cost=guess_cost(
            forward.nodes, logits.nodes if logits else (), GUESSED_MULTIPLY_ADDS_PER_THREAD_SECOND * threads
        ),
        block_format={
            "target": type(model).__qualname__,
            "weight formats": dtype,
            "KV type": kv_dtype,
            "kernels": device.instruction_set,
            "cache layout": repr(layout),
        },
        summary=(
            f"target {type(model).__name__}, {device.instruction_set}, {threads} thread{'s' * (threads > 1)} "
            f"({threads_reason}), weights {host.format_bytes(weight_bytes)} in {dtype}, "
            f"KV pool up to {host.format_bytes(sizes.pool_bytes)} in {kv_dtype} "
            f"({sizes.block_count * BLOCK_SIZE} tokens), context {sizes.max_seq_len}"
        ),
    )
    cache = CpuCache(layout, kv_dtype, sizes.block_counts)
    adaptable = AdaptableModules(weights.places, forward.nodes, partial(ranges.check_adapter, [kv_dtype]))
    return Loaded(device, model, traces, cache, kv_dtype, info, adaptable)


def _size_pool(
    args: LlmArgs, model: Model, layout: CacheLayout, free_bytes: int, peers: "Peers | None", kv_dtype: str
) -> Sizes:
    block_bytes = CpuCache.block_bytes(layout, kv_dtype)
    if peers is not None:
        block_bytes, free_bytes = peers.one_pool(block_bytes, free_bytes)
        layout.align(block_bytes)
    return choose_sizes(
        args, model, device="cpu", block_size=BLOCK_SIZE, block_bytes=block_bytes, free_bytes=free_bytes
    )
