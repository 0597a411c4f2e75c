"""Settles the context length, the step size and the KV pool from the options and the free memory."""

import logging
from typing import NamedTuple

from tailrace.config import LlmArgs
from tailrace.errors import ConfigError
from tailrace.host import format_bytes

logger = logging.getLogger(__name__)

DEFAULT_STEP_TOKENS = 512


class Sizes(NamedTuple):
    max_seq_len: int
    max_num_tokens: int
    block_count: int


def choose_sizes(
    args: LlmArgs,
    *,
    default_context: int,
    longest_context: int,
    block_size: int,
    block_bytes: int,
    free_bytes: int,
) -> Sizes:
    """`free_bytes` is what is left beside the weights."""
    context = args.max_seq_len or default_context
    if context > longest_context:
        raise ConfigError(
            f"max_seq_len is {context}, but the model's context ends at {longest_context} tokens."
        )

    cache = args.kv_cache_config
    block_limits = {
        f"the {format_bytes(free_bytes)} of free memory": int(free_bytes * cache.free_gpu_memory_fraction)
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

    if args.enable_chunked_prefill:
        step_tokens = args.max_num_tokens or max(DEFAULT_STEP_TOKENS, args.max_batch_size)
    else:
        step_tokens = args.max_num_tokens or context
        context = _lower(args, context, step_tokens, "max_num_tokens, without chunked prefill,")

    usable = args.max_batch_size * -(-context // block_size) + cache.max_reuse_bytes // block_bytes
    return Sizes(context, step_tokens, min(blocks, usable, 2**31 - 1))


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
