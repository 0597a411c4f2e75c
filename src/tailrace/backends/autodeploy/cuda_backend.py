"""The autodeploy backend on a card: which options it takes, and how it fails."""

import torch
from msgspec.structs import replace

from tailrace.backends.autodeploy.backend import AutoDeployBackend
from tailrace.backends.autodeploy.cuda import CudaKernels
from tailrace.backends.cuda.backend import MAKE_ROOM, check_fp8
from tailrace.backends.cuda.faults import NotesFaults
from tailrace.backends.interface import Step, StepResult
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError, DeviceError, TailraceError
from tailrace.ops.cuda import CudaDevice, open_device

# Fewer than a native target's, because room is kept for the logits of every row.
DEFAULT_STEP_TOKENS = 2048


class CudaAutoDeployBackend(NotesFaults, AutoDeployBackend):
    def __init__(self, checkpoint: Checkpoint, args: LlmArgs, device: CudaDevice | None = None) -> None:
        if args.asks_for_graphs:
            raise ConfigError("cuda_graph_config cannot be used: the autodeploy backend captures no graphs.")
        device = device or open_device()
        check_fp8(args, device)
        if args.max_num_tokens is None and args.enable_chunked_prefill:
            args = replace(args, max_num_tokens=max(DEFAULT_STEP_TOKENS, args.max_batch_size))
        kernels = CudaKernels(args, device)
        try:
            super().__init__(checkpoint, args, kernels)
            return
        except (torch.OutOfMemoryError, TailraceError) as error:
            if torch.OutOfMemoryError in (type(error), type(error.__cause__)):
                reason = f"The {device.name} ran out of memory while loading. {MAKE_ROOM}"
            elif kernels.bytes_by_format:  # It has passed the self-check, so the CPU may serve it.
                reason = f"On the {device.name}: {error}"
            else:
                raise
        # Only now has the traceback let go of the tensors. The CPU may go on to serve for days.
        del kernels
        self.close()
        raise DeviceError(reason)

    def submit(self, step: Step) -> None:
        with self._noting_faults():
            super().submit(step)

    def sample(self, masks: dict[int, bytes]) -> None:
        with self._noting_faults():
            super().sample(masks)

    def collect(self) -> StepResult:
        with self._noting_faults():
            return super().collect()

    def close(self) -> None:
        if not self._has_faulted:
            super().close()
            torch.cuda.empty_cache()
