"""The options of the small model that drafts for a large one, and what the two must have in common."""

from typing import Literal

from tailrace.backends.interface import BackendInfo
from tailrace.config import DraftTargetDecodingConfig, KvCacheConfig, LlmArgs
from tailrace.errors import ConfigError

# More sequences than this leave a step no free rows to speak of.
DRAFTED_SEQUENCES = 4
STEP_TOKENS = 512
MOST_VOCABULARY_PADDING = 1024


def draft_args(config: DraftTargetDecodingConfig, args: LlmArgs, device: Literal["cpu", "cuda"]) -> LlmArgs:
    cache = args.kv_cache_config
    return LlmArgs(
        model=config.model,
        quantization=config.quantization,
        device=device,
        threads=args.threads,
        skip_tokenizer_init=True,
        max_num_tokens=STEP_TOKENS,
        max_batch_size=min(args.max_batch_size, DRAFTED_SEQUENCES),
        kv_cache_config=KvCacheConfig(
            free_gpu_memory_fraction=cache.free_gpu_memory_fraction / 4,
            reserved_bytes=cache.reserved_bytes,
            max_reuse_bytes=0,
        ),
    )


def check_pair(target: BackendInfo, draft: BackendInfo) -> None:
    if draft.recent:
        raise ConfigError("speculative_model cannot have sliding windows or recurrent state.")
    if abs(draft.vocab_size - target.vocab_size) > MOST_VOCABULARY_PADDING:
        raise ConfigError(
            f"speculative_model has {draft.vocab_size} tokens and the model {target.vocab_size}: "
            "they must share a tokenizer."
        )
