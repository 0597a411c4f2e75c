"""The backend of a native target that reads whole texts, packed side by side with no padding."""

import numpy as np
from msgspec.structs import replace

from tailrace.backends.cpu.loading import Cpu
from tailrace.backends.interface import Backend, OpProfile, Step, StepResult, Work
from tailrace.backends.loader import load_model
from tailrace.backends.slots import SlotTable, lay_out
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.pooling import Mode
from tailrace.config import LlmArgs
from tailrace.layers.weights import Weights
from tailrace.models.target import EncoderTarget
from tailrace.ops.cpu import BLOCK_SIZE, Plan
from tailrace.ops.cpu.device import reserve
from tailrace.ops.interface import Floats, Integers

STEP_TOKENS = 512


class EncoderBackend(Backend):
    def __init__(self, target: type[EncoderTarget], checkpoint: Checkpoint, args: LlmArgs) -> None:
        self._pooling = pooling = checkpoint.pooling

        def build(weights: Weights) -> EncoderTarget:
            model = target(checkpoint.config, weights)
            model.default_context = int(min(model.default_context, pooling.max_tokens))
            return model

        longest = args.max_seq_len or min(
            checkpoint.config.value("max_position_embeddings", int, 0), pooling.max_tokens
        )
        args = replace(
            args,
            enable_chunked_prefill=False,
            max_num_tokens=args.max_num_tokens or int(max(STEP_TOKENS, longest)),
            kv_cache_config=replace(args.kv_cache_config, max_reuse_bytes=0),
        )
        cpu = Cpu(checkpoint, args)
        loaded = load_model(cpu, build, checkpoint, args)
        model, info = loaded.model, loaded.info
        self._modes = (pooling.modes if target.task == "embed" else ()) or (model.pooling_mode,)
        size = len(self._modes) * model.hidden_size if target.task == "embed" else 1
        size = min(size, pooling.dimensions or size)
        self.info = replace(
            info, task=target.task, encoding_size=size, reuses_blocks=False, copies_blocks=False, adaptable={}
        )
        self._last_type = min(model.token_types - 1, 1)
        self._plan: Plan | None = Plan(cpu.kernels, loaded.traces.forward, info.max_num_tokens, cpu.cache)
        self._head: Plan | None = None
        if target.task == "rerank":
            assert loaded.traces.logits is not None
            self._head = Plan(cpu.kernels, loaded.traces.logits, args.max_batch_size)
        self._table = SlotTable(
            reserve(args.max_batch_size, info.max_seq_len, np.int32),
            reserve(args.max_batch_size, -(-info.max_seq_len // BLOCK_SIZE), np.int32)[None],
        )

    def submit(self, step: Step) -> None:
        assert self._plan is not None, "The backend is closed."
        rows = lay_out(step)
        firsts = np.flatnonzero(rows.positions == 0).astype(np.int32)
        seconds = np.array([each.second_text or each.prompt_length for each in step.new_sequences])
        types = (rows.positions >= seconds.repeat(rows.counts)) * np.int32(self._last_type)
        batch = self._table.apply(step, rows)
        single_rows = self._single_rows(batch.ids, firsts, rows.counts)
        wanted = np.arange(len(types), dtype=np.int32) if single_rows is None else single_rows
        values = self._plan.run_step(
            batch._replace(wanted=wanted, types=types, ends=rows.counts.repeat(rows.counts))
        )
        with np.errstate(all="ignore"):
            if single_rows is None:
                values = np.hstack([_pool(mode, values, firsts, rows.counts) for mode in self._modes])
            if self._head is not None:
                values = self._head.run_rows(values)
            if self.info.task == "rerank" and self._pooling.has_sigmoid:
                values = np.exp(-np.logaddexp(np.float32(0), -values))
            if self.info.task == "embed" and self._pooling.normalizes:
                values = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)
        values = values[:, : self.info.encoding_size]
        encoded = zip(values.astype("<f4", copy=False), np.isfinite(values).min(axis=1), strict=True)
        self._result = StepResult(
            [], encodings=[row.tobytes() if is_finite else None for row, is_finite in encoded]
        )

    def _single_rows(self, ids: Integers, firsts: Integers, counts: Integers) -> Integers | None:
        """Each text's row, if pooling reads only one. The last layer then skips most work on the others."""
        if self._modes == ("cls",):
            return firsts
        if self._modes != ("lasttoken",):
            return None
        if (padding := self._pooling.padding_id) is None:
            return (firsts + counts - 1).astype(np.int32)
        rows = np.where(ids != padding, np.arange(len(ids)), 0)
        return np.asarray(np.maximum(np.maximum.reduceat(rows, firsts), firsts), np.int32)

    def sample(self, masks: dict[int, bytes]) -> None:
        raise NotImplementedError("An encoder samples no tokens.")

    def collect(self) -> StepResult:
        return self._result

    def work(self) -> Work:
        raise NotImplementedError("An encoder's steps are not metered.")

    def profile(self, step: Step) -> list[OpProfile]:
        raise NotImplementedError("An encoder's steps are not metered.")

    def close(self) -> None:
        self._plan = self._head = None


def _pool(mode: Mode, hidden: Floats, firsts: Integers, counts: Integers) -> Floats:
    """One text at a time, so that the order of a sum depends on no other text."""
    pooled = np.empty((len(firsts), hidden.shape[1]), np.float32)
    for out, first, count in zip(pooled, firsts.tolist(), counts.tolist(), strict=True):
        text = hidden[first : first + count]
        match mode:
            case "cls" | "lasttoken":
                out[:] = text[0 if mode == "cls" else -1]
            case "max":
                out[:] = text.max(axis=0)
            case "mean" | "mean_sqrt_len_tokens":
                out[:] = text.sum(axis=0) / (count if mode == "mean" else count**0.5)
            case "weightedmean":
                weights = np.arange(1, count + 1, dtype=np.float32)
                out[:] = (text * weights[:, None]).sum(axis=0) / weights.sum()
    return pooled
