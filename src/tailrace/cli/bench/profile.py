"""`tailrace bench profile`."""

from pathlib import Path
from typing import Any

import click

from tailrace.bench.options import StepShape
from tailrace.cli.bench.shared import ENGINE_FLAGS, FILE, Model, Whole
from tailrace.cli.flags import parameters
from tailrace.config import LlmArgs

# No tokenizer or scheduler takes part.
_FLAGS = tuple(
    flag
    for flag in ENGINE_FLAGS
    if flag.key
    in (
        *("revision", "trust_remote_code", "backend", "modeling_v2", "device", "dtype", "quantization"),
        *("threads", "tensor_parallel_size", "pipeline_parallel_size"),
        *("max_seq_len", "free_gpu_memory_fraction", "kv_cache_dtype"),
    )
)
_CONTEXT_TOKENS_PER_STEP = 512


@click.command(params=parameters(LlmArgs, _FLAGS), context_settings={"show_default": True})
@click.option("--batch", type=Whole(1), default=1, help="Sequences in the step.")
@click.option("--new_tokens", type=Whole(1), default=1, help="Tokens that each computes; 1 is a decode step.")
@click.option("--context", type=Whole(0), default=0, help="Tokens that each already has in the KV cache.")
@click.option("--repeats", type=Whole(1), default=20, help="Runs of the step, of which the median is taken.")
@click.option("--report_json", type=FILE, help="Save the profile.")
@click.pass_obj
def profile(
    model: Model,
    /,
    batch: int,
    new_tokens: int,
    context: int,
    repeats: int,
    report_json: Path | None,
    **given: Any,
) -> None:
    """Time each op of one step."""
    defaults = {"max_batch_size": batch, "max_num_tokens": max(batch * new_tokens, _CONTEXT_TOKENS_PER_STEP)}
    args = model.args(_FLAGS, given, defaults)

    from tailrace.bench.profile import profile_step

    shape = StepShape(batch=batch, new_tokens=new_tokens, context=context)
    profile_step(model.name, args, shape, repeats, report_json)
