"""Loads a checkpoint's native target onto the GPU, and gives the KV pool the memory that is left."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tailrace.backends.adapters import AdaptableModules
from tailrace.backends.cuda.faults import NotesFaults
from tailrace.backends.cuda.ranges import settle_in_range
from tailrace.backends.cuda.runner import Runner
from tailrace.backends.cuda.self_test import run_self_test
from tailrace.backends.drafting import check_pair, open_draft
from tailrace.backends.interface import Adapter, Backend, BackendInfo, OpProfile, Step, StepResult, Work
from tailrace.backends.mtp import Traces, mtp_module_of
from tailrace.backends.multimodal import MultimodalInputs
from tailrace.backends.sizing import choose_sizes, guess_cost
from tailrace.backends.slots import placed
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.extremes import find_extreme_layers
from tailrace.config import DraftTargetDecodingConfig, LlmArgs
from tailrace.errors import ConfigError, DeviceError
from tailrace.host import format_bytes
from tailrace.layers.shard import WHOLE
from tailrace.layers.weights import Weights
from tailrace.models import NoTarget, resolve_target
from tailrace.ops.cuda import BLOCK_SIZE, CudaDevice, CudaStore, Pools, Trace, open_device
from tailrace.ops.cuda.cache import FP8

if TYPE_CHECKING:
    from tailrace.backends.ranks.peers import Peers
    from tailrace.checkpoint.lora.adapter import Updates

logger = logging.getLogger(__name__)

# Kept out of the KV pool: kernels' code, graphs, and the small uploads of each step.
WORKING_BYTES = 512 * 2**20
# Only sets the length of the first few prompt chunks.
GUESSED_MULTIPLY_ADDS_PER_MULTIPROCESSOR_SECOND = 1e12

MAKE_ROOM = (
    "Free the GPU's memory, or ask for less: quantization, or a lower max_num_tokens, max_batch_size "
    "or max_seq_len. Device 'cpu' uses the host's memory instead."
)


def check_fp8(args: LlmArgs, device: CudaDevice) -> None:
    if "fp8" in (args.quantization, args.kv_cache_config.dtype) and not device.has_fp8:
        raise DeviceError(f"FP8 needs compute capability 9.0 (Hopper), which the {device.name} lacks.")


class CudaBackend(NotesFaults, Backend):
    def __init__(
        self,
        checkpoint: Checkpoint,
        args: LlmArgs,
        device: CudaDevice | None = None,
        peers: "Peers | None" = None,
    ) -> None:
        device = device or open_device()
        self._results: deque[Callable[[], StepResult]] = deque()
        try:
            is_first_rank = peers is None or peers.shard.rank == 0
            if isinstance(args.speculative_config, DraftTargetDecodingConfig) and is_first_rank:
                self.draft_model = CudaBackend(*open_draft(args.speculative_config, args, "cuda"), device)
            self._load(checkpoint, args, device, peers)
            if self.draft_model is not None:
                check_pair(self.info, self.draft_model.info)
            return
        except torch.OutOfMemoryError:
            reason = f"The {device.name} ran out of memory while loading. {MAKE_ROOM}"
        except DeviceError as error:
            reason = str(error)
        # Only now has the traceback let go of the tensors. The CPU may go on to serve for days.
        self.close()
        raise DeviceError(reason)

    def load_adapter(self, key: bytes, updates: "Updates") -> Adapter:
        assert self.runner.adapters is not None
        try:
            return Adapter(key, self.runner.adapters.load(self.runner.adaptable.by_matrix(updates)))
        except torch.OutOfMemoryError:
            raise DeviceError(
                "The GPU has no room for the adapter. Unload another, or lower free_gpu_memory_fraction."
            ) from None

    def submit(self, step: Step) -> None:
        with self._noting_faults():
            self._step, self._sample = step, self.runner.start(step)
        if not step.is_masked:
            self.sample({})

    def sample(self, masks: dict[int, bytes]) -> None:
        with self._noting_faults():
            for slot, mask, first_position in placed(masks, self._step) if masks else ():
                self.runner.sampler.restrict(slot, np.frombuffer(mask, np.int32).copy(), first_position)
            self._results.append(self.__dict__.pop("_sample")())

    def collect(self) -> StepResult:
        with self._noting_faults():
            result = self._results[0]()
        self._results.popleft()
        return result

    def encode_image(self, inputs: dict[str, Any]) -> Any:
        return self.runner.multimodal.encode(inputs)

    def read_blocks(self, group: int, blocks: Sequence[int]) -> bytes:
        with self._noting_faults():
            return self.runner.pools.read_blocks(group, blocks)

    def write_blocks(self, group: int, blocks: Sequence[int], data: bytes) -> None:
        with self._noting_faults():
            self.runner.pools.write_blocks(group, blocks, data)

    def work(self) -> Work:
        return self.runner.meter.work()

    def profile(self, step: Step) -> list[OpProfile]:
        return self.runner.profile(step)

    def close(self) -> None:
        if not self._has_faulted:
            self._results.clear()
            if self.draft_model is not None:
                self.draft_model.close()
            for name in "_step", "_sample", "runner", "mtp":
                self.__dict__.pop(name, None)
            gc.collect()
            torch.cuda.empty_cache()

    def _load(self, checkpoint: Checkpoint, args: LlmArgs, device: CudaDevice, peers: "Peers | None") -> None:
        check_fp8(args, device)
        try:
            target = resolve_target(checkpoint.config, args, device.capability)
        except NoTarget as error:
            # If the CPU has none either, the device is not the cause.
            resolve_target(checkpoint.config, args)
            raise DeviceError(str(error)) from None
        extreme = find_extreme_layers(checkpoint.tensors().values(), args)
        store = CudaStore(device, None if args.dtype == "auto" else args.dtype, args.quantization, extreme)
        weights = Weights(checkpoint.tensors(), store, peers.shard if peers else WHOLE, args.quantization)
        model = target(checkpoint.config, weights)
        mtp_module = mtp_module_of(model, weights, args)
        weights.refuse_leftovers(model.skipped_tensors)
        traces: Traces[Trace] = Traces.of(Trace, model, mtp_module)
        forward, logits, *_ = traces
        assert logits is not None
        stacks = [stack for trace in traces if trace for stack in trace.stacks()]
        settle = partial(store.settle, forward.matrices("table") + logits.matrices()[-1:], stacks)
        dtype, check_adapter = settle_in_range(settle, model, mtp_module, extreme, args, peers)

        sizes_by_format, free_bytes = store.bytes_by_format(), device.free_bytes()
        formats = " + ".join(name for name, _ in sizes_by_format.most_common())
        if peers is not None:
            peers.require_same("card and type of activations", f"{device.name} with {dtype}")
            peers.weight_bytes = sizes_by_format.total()
        if (needed := sizes_by_format.total() + WORKING_BYTES) > free_bytes:
            raise DeviceError(
                f"The model needs {format_bytes(needed)} of memory in {formats}, "
                f"and the {device.name} has {format_bytes(free_bytes)} free. {MAKE_ROOM}"
            )
        store.load()
        multimodal = MultimodalInputs(
            checkpoint, model, args, str(device.place), str(dtype).removeprefix("torch.")
        )
        adaptable = AdaptableModules(weights.places, forward.nodes, check_adapter)
        runner = Runner(
            device, model, traces, dtype, args, multimodal, adaptable, peers.communicator if peers else None
        )

        kv_dtype = FP8 if args.kv_cache_config.dtype == "fp8" else dtype
        layout = runner.sequences.layout
        block_bytes = Pools.block_bytes(layout, kv_dtype)
        spare_bytes = sum(block_bytes.values())
        if (free_bytes := device.free_bytes() - WORKING_BYTES - spare_bytes) < 2 * spare_bytes:
            raise DeviceError(f"The model leaves the {device.name} no room for a KV cache. {MAKE_ROOM}")
        if peers is not None:
            block_bytes, free_bytes = peers.one_pool(block_bytes, free_bytes)
            layout.align(block_bytes)
        try:
            sizes = choose_sizes(
                args,
                model,
                device="cuda",
                block_size=BLOCK_SIZE,
                block_bytes=block_bytes,
                free_bytes=free_bytes,
            )
        except ConfigError as error:  # The host may have the room that the GPU lacks.
            raise DeviceError(str(error)) from None
        logger.info("Compiling kernels for the %s, unless an earlier start has cached them", device.name)
        runner.prepare(Pools(device, layout, kv_dtype, sizes.block_counts), kv_dtype)
        run_self_test(device, runner)

        rate = GUESSED_MULTIPLY_ADDS_PER_MULTIPROCESSOR_SECOND * device.multiprocessors
        kv_name = str(kv_dtype).removeprefix("torch.")
        self.runner, self.mtp = runner, runner.mtp_runner
        self.info = BackendInfo(
            **sizes._asdict(),
            vocab_size=model.vocab_size,
            block_size=BLOCK_SIZE,
            cost=guess_cost(forward.nodes, logits.nodes, rate),
            summary=(
                f"target {target.__name__}, {device.name}, "
                f"weights {format_bytes(sizes_by_format.total())} in {formats}, "
                f"KV pool {format_bytes(sizes.pool_bytes)} in {kv_name} "
                f"({sizes.block_count * BLOCK_SIZE} tokens), context {sizes.max_seq_len}"
            ),
            device="cuda",
            steps_in_flight=1 if args.disable_overlap_scheduler or args.asked_speculation else 2,
            copies_blocks=True,
            adaptable=adaptable.shapes,
            block_format={
                "target": target.__qualname__,
                "weight formats": f"{formats}, computed in {dtype}",
                "KV type": kv_name,
                "kernels": device.kernel_set,
                "cache layout": repr(layout),
            },
            **multimodal.info,
        )
