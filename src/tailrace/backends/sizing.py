"""Settles the context length, the step size and the KV pool from the options and the free memory."""

import logging
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tailrace.backends.interface import StepCost
from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.host import format_bytes

if TYPE_CHECKING:
    from tailrace.models.target import Model

logger = logging.getLogger(__name__)

BYTES_PER_WEIGHT = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "q8_0": 34 / 32, "q4_0": 18 / 32}
DEFAULT_STEP_TOKENS = {"cpu": 512, "cuda": 8192}
# On the CPU only blocks in use take memory. A GPU's pool is allocated whole, so all of it may as well cache.
DEFAULT_REUSE_BYTES = {"cpu": 2 * 2**30, "cuda": 2**62}


class Contexts(Protocol):
    default_context: int
    longest_context: int


class Sizes(NamedTuple):
    max_seq_len: int
    max_num_tokens: int
    block_count: int


def reusable_blocks(args: LlmArgs, device: str, block_bytes: int) -> int:
    asked = args.kv_cache_config.max_reuse_bytes
    return (DEFAULT_REUSE_BYTES[device] if asked is None else asked) // block_bytes


def wanted_context(args: LlmArgs, model: Contexts) -> int:
    context = args.max_seq_len or model.default_context
    if context > model.longest_context:
        raise ConfigError(
            f"max_seq_len is {context}, but the model's context ends at {model.longest_context} tokens."
        )
    return context


def step_tokens(args: LlmArgs, device: str, context: int) -> int:
    default = (
        max(DEFAULT_STEP_TOKENS[device], args.max_batch_size) if args.enable_chunked_prefill else context
    )
    return args.max_num_tokens or default


def choose_sizes(
    args: LlmArgs, model: Contexts, *, device: str, block_size: int, block_bytes: int, free_bytes: int
) -> Sizes:
    """`free_bytes` is what is left beside the weights."""
    context = wanted_context(args, model)
    cache = args.kv_cache_config
    free_bytes = max(0, free_bytes - cache.reserved_bytes)
    memory = "free memory that is not set aside" if cache.reserved_bytes else "free memory"
    block_limits = {
        f"the {format_bytes(free_bytes)} of {memory}": int(free_bytes * cache.free_gpu_memory_fraction)
        // block_bytes
    }
    if cache.max_tokens is not None:
        block_limits["kv_cache_config.max_tokens"] = cache.max_tokens // block_size
    if cache.max_bytes is not None:
        block_limits["kv_cache_config.max_bytes"] = cache.max_bytes // block_bytes
    cause, blocks = min(block_limits.items(), key=lambda limit: limit[1])
    if blocks < 1:
        raise ConfigError(f"One KV block ({block_size} tokens, {block_bytes} bytes) does not fit in {cause}.")
    context = _lower(args, context, blocks * block_size, f"the KV pool that fits in {cause}")

    tokens = step_tokens(args, device, context)
    if not args.enable_chunked_prefill:
        context = _lower(args, context, tokens, "max_num_tokens, without chunked prefill,")

    usable = args.max_batch_size * -(-context // block_size) + reusable_blocks(args, device, block_bytes)
    return Sizes(context, tokens, min(blocks, usable, 2**31 - 2))


def guess_cost(model: "Model", parameters: int, multiply_adds_per_s: float) -> StepCost:
    head = model.vocab_size * model.hidden_size
    return StepCost(
        per_token=max(parameters - head, 1) / multiply_adds_per_s,
        per_attended_position=2 * model.cache_shape.layers * model.query_width / multiply_adds_per_s,
        per_logits_row=head / multiply_adds_per_s,
    )


def _lower(args: LlmArgs, context: int, limit: int, cause: str) -> int:
    """A request that could never run must be refused at the door, so the advertised limit comes down."""
    if context <= limit:
        return context
    if args.max_seq_len is not None:
        raise ConfigError(f"max_seq_len is {args.max_seq_len}, but {cause} allows only {limit} tokens.")
    logger.warning(
        "max_seq_len is lowered from %d to %d tokens, which is all that %s allows", context, limit, cause
    )
    return limit
