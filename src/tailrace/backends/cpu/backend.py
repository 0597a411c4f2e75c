"""The backend of a native target that generates on the CPU."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tailrace.backends.cpu.loading import load_on_cpu
from tailrace.backends.cpu.runner import Runner
from tailrace.backends.drafting import check_pair, open_draft
from tailrace.backends.interface import Adapter, Backend, BackendInfo, OpProfile, Step, StepResult, Work
from tailrace.backends.multimodal import MultimodalInputs
from tailrace.backends.slots import placed
from tailrace.checkpoint import Checkpoint
from tailrace.config import DraftTargetDecodingConfig, LlmArgs
from tailrace.models import resolve_target
from tailrace.ops.cpu.store import load_adapter

if TYPE_CHECKING:
    from tailrace.backends.ranks.peers import Peers
    from tailrace.checkpoint.lora.adapter import Updates


class CpuBackend(Backend):
    info: BackendInfo

    def __init__(self, checkpoint: Checkpoint, args: LlmArgs, peers: "Peers | None" = None) -> None:
        build = partial(resolve_target(checkpoint.config, args), checkpoint.config)
        is_first_rank, draft_bytes = peers is None or peers.shard.rank == 0, 0
        if isinstance(args.speculative_config, DraftTargetDecodingConfig) and is_first_rank:
            self.draft_model = CpuBackend(*open_draft(args.speculative_config, args, "cpu"))
            draft_bytes = self.draft_model.info.pool_bytes
        loaded = load_on_cpu(build, checkpoint, args, peers, draft_bytes)
        if self.draft_model is not None:
            check_pair(loaded.info, self.draft_model.info)
        multimodal = MultimodalInputs(checkpoint, loaded.model, args)
        self.info = replace(
            loaded.info,
            copies_blocks=True,
            adaptable=loaded.adaptable.shapes,
            # A rejected draft token costs a recurrent state a whole step.
            drafts_cheaply=not loaded.info.has_states,
            **multimodal.info,
        )
        self.runner = Runner(loaded, args.max_batch_size, multimodal, peers.communicator if peers else None)
        self.mtp = self.runner.mtp_runner

    def encode_image(self, inputs: dict[str, Any]) -> Any:
        return self.runner.multimodal.encode(inputs)

    def read_blocks(self, group: int, blocks: Sequence[int]) -> bytes:
        return self.runner.cache.read_blocks(group, blocks)

    def write_blocks(self, group: int, blocks: Sequence[int], data: bytes) -> None:
        self.runner.cache.write_blocks(group, blocks, data)

    def load_adapter(self, key: bytes, updates: "Updates") -> Adapter:
        return Adapter(key, load_adapter(self.runner.device, self.runner.adaptable.by_matrix(updates)))

    def submit(self, step: Step) -> None:
        # The caller's thread is one of the compute threads, so the work happens here and in `collect`.
        self._step, self._finish = step, self.runner.start(step)

    def sample(self, masks: dict[int, bytes]) -> None:
        for slot, mask, first_position in placed(masks, self._step):
            self.runner.sampler.restrict(slot, mask, first_position)

    def collect(self) -> StepResult:
        return self._finish()

    def work(self) -> Work:
        return self.runner.meter.work()

    def profile(self, step: Step) -> list[OpProfile]:
        return self.runner.profile(step)

    def close(self) -> None:
        if self.draft_model is not None:
            self.draft_model.close()
        for name in "_step", "_finish", "runner", "mtp":
            self.__dict__.pop(name, None)
