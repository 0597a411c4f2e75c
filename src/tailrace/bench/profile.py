"""Where the time of one step goes, op by op."""

import random
import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from tailrace.backends import load_backend, measure_limits, open_checkpoint
from tailrace.backends.interface import Backend, BackendInfo, NewSequence, OpProfile, Sampling, Step, Work
from tailrace.bench.options import StepShape
from tailrace.bench.output_files import check_outputs, write_json
from tailrace.bench.report import utilization
from tailrace.bench.tables import profile_tables, progress, show
from tailrace.bench.targets.engine import describe_engine
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.ops.caches import CacheSpec


def profile_step(model: str, args: LlmArgs, shape: StepShape, repeats: int, report_json: Path | None) -> None:
    check_outputs({"--report_json": report_json})
    if args.engine_process:
        raise ConfigError("A profile runs no engine, so the option 'engine_process' cannot be used.")
    if args.world_size > 1:
        raise ConfigError(
            "A profile is of one device: leave out tensor_parallel_size and pipeline_parallel_size."
        )
    if args.lora_config and args.lora_config.adapters:
        raise ConfigError("A profile runs no adapter, so the option 'lora_config.lora_dir' cannot be used.")
    with closing(load_backend(open_checkpoint(args), args)) as backend:
        if backend.info.task != "generate":
            raise ConfigError("Only a model that generates text can be profiled.")
        _check_fit(shape, backend.info, args)
        *filling, step = build_steps(shape, backend.info)
        with progress("Steps", len(filling) + 1 + repeats) as advance:
            for each in *filling, step:
                _run(backend, each)
                advance()
            # Running it again writes the same keys and values to the same places.
            step = msgspec.structs.replace(step, new_sequences=[], new_blocks=[])
            seconds, profiles = [], []
            for _ in range(repeats):
                seconds.append(_run(backend, step))
                profiles.append(backend.profile(step))
                advance()
    ops, median = median_ops(profiles), statistics.median(seconds)
    limits = measure_limits(args.threads, backend.info.device)
    total = _total(ops)
    report = {
        "engine": describe_engine(model, args, backend.info.summary),
        "step": msgspec.structs.asdict(shape)
        | {"repeats": repeats, "tokens_per_s": shape.batch * shape.new_tokens / median},
        "roofline": utilization(total.work, median, limits),
        "ops": [op_record(op, total.seconds) for op in ops],
        "total": op_record(total, total.seconds),
    }
    try:
        if report_json:
            write_json(report_json, report)
    finally:
        show(profile_tables(report))


def build_steps(shape: StepShape, info: BackendInfo) -> list[Step]:
    """Steps that compute each sequence's context from random tokens, and last the step to measure.

    The context is really computed: memory that was never written reads faster than a real cache.
    """
    draws, length = random.Random(0), shape.context + shape.new_tokens
    slots, blocks = list(range(shape.batch)), -(-length // info.block_size)
    steps = [
        Step(slots=[slot], starts=[start], counts=[min(info.max_num_tokens, shape.context - start)])
        for slot in slots
        for start in range(0, shape.context, info.max_num_tokens)
    ]
    starts, counts = [shape.context] * shape.batch, [shape.new_tokens] * shape.batch
    steps.append(Step(slots=slots, starts=starts, counts=counts, sampled=slots))
    steps[0].new_sequences = [
        NewSequence(slot, draws.choices(range(info.vocab_size), k=length), length, Sampling())
        for slot in slots
    ]
    for index, group in enumerate(info.cache_groups):
        own = _blocks_in_use(shape, group.spec, info.block_size)
        steps[0].new_blocks += [
            (index, slot, 0, [slot * own + place % own for place in range(blocks)]) for slot in slots
        ]
    return steps


def _blocks_in_use(shape: StepShape, spec: CacheSpec, block_size: int) -> int:
    """The blocks that one sequence uses in the measured step. Earlier steps cycle through the same ones."""
    end = -(-(shape.context + shape.new_tokens) // block_size)
    if spec.kind == "state":
        return min(end, spec.blocks_while_decoding(block_size))
    return end - spec.first_block(shape.context, block_size)


def median_ops(profiles: Sequence[Sequence[OpProfile]]) -> list[OpProfile]:
    """From several profiles of one step. The slowest op comes first."""
    by_name = (sorted(ops, key=lambda op: op.name) for ops in profiles)
    medians = [
        msgspec.structs.replace(runs[0], seconds=statistics.median(op.seconds for op in runs))
        for runs in zip(*by_name, strict=True)
    ]
    return sorted(medians, key=lambda op: -op.seconds)


def op_record(op: OpProfile, total_seconds: float) -> dict[str, Any]:
    billions_per_s = 1e-9 / op.seconds if op.seconds else 0.0
    return {
        "name": op.name,
        "calls": op.calls,
        "seconds": op.seconds,
        "share": op.seconds / total_seconds,
        **msgspec.structs.asdict(op.work),
        "gb_per_s": op.work.bytes_read * billions_per_s,
        "gop_per_s": (op.work.float_ops + op.work.int8_ops) * billions_per_s,
    }


def _total(ops: Sequence[OpProfile]) -> OpProfile:
    calls, seconds = sum(op.calls for op in ops), sum(op.seconds for op in ops)
    return OpProfile(name="total", calls=calls, seconds=seconds, work=sum((op.work for op in ops), Work()))


def _check_fit(shape: StepShape, info: BackendInfo, args: LlmArgs) -> None:
    length = shape.context + shape.new_tokens
    blocks = [shape.batch * _blocks_in_use(shape, group.spec, info.block_size) for group in info.cache_groups]
    for what, needed, limit, most in (
        ("sequences", shape.batch, "max_batch_size", args.max_batch_size),
        ("tokens in one step", shape.batch * shape.new_tokens, "max_num_tokens", info.max_num_tokens),
        ("positions, with the token that it samples", length + 1, "max_seq_len", info.max_seq_len),
        *(
            (
                "blocks for windows or states" if index else "KV blocks",
                blocks[index],
                "the pool",
                each.block_count,
            )
            for index, each in enumerate(info.cache_groups)
        ),
    ):
        if needed > most:
            raise ConfigError(f"The step needs {needed} {what}, but {limit} allows {most}.")


def _run(backend: Backend, step: Step) -> float:
    start = time.perf_counter()
    backend.submit(step)
    backend.collect()
    return time.perf_counter() - start
