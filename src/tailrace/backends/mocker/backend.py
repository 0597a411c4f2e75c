"""The mocker: reads a model's config without its weights, and runs steps with a simulated GPU's timing."""

import time
from collections import deque
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tailrace.backends.interface import (
    NO_TOKEN,
    Backend,
    BackendInfo,
    OpProfile,
    Step,
    StepCost,
    StepResult,
    Work,
)
from tailrace.backends.mocker.writer import TokenGenerator, read_vocabulary
from tailrace.backends.sizing import choose_sizes
from tailrace.checkpoint import Checkpoint, ModelConfig, resolve_tokenizer
from tailrace.checkpoint.gguf.file_names import choose_model, models_among, parts_of
from tailrace.checkpoint.source import Source
from tailrace.config import KvCacheConfig, LlmArgs
from tailrace.errors import CheckpointError, ConfigError
from tailrace.layers.decoder_spec import Size
from tailrace.layers.rope import read_scaling
from tailrace.ops.caches import FULL

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_UNSTATED_CONTEXT = 8192
_LONGEST_CONTEXT = 2**30

DEFAULT_POOL_TOKENS = 2**20

# The KV pool is simulated, so it must take next to nothing of the memory budget of real models.
_BLOCK_BYTES = 1
# The scheduler divides by a token's cost, so that must not be 0.
_LEAST_TOKEN_SECONDS = 1e-7


class WeightlessCheckpoint(Checkpoint):
    """Opens without downloading weights, and without asking how they are quantized."""

    def __init__(self, source: Source) -> None:
        names = source.file_names()
        if source.gguf_file is not None or "config.json" not in names:
            _refuse_gguf_download(source)
            super().__init__(source)
            return
        self._source = source
        self.name, self.folder, self.tokenizer_origin = source.name, source.folder, source.folder
        self._read_configs()


class Shape(NamedTuple):
    vocab_size: int
    default_context: int
    longest_context: int


def read_shape(config: ModelConfig) -> Shape:
    name = config.architecture
    is_encoder = "bert" in name.lower() or name.endswith(("ForMaskedLM", "Classification"))
    if is_encoder or config.get("is_encoder_decoder"):
        raise CheckpointError(f"The mocker simulates only decoders that generate text, and {name} is none.")
    # A multimodal model keeps its decoder's keys one level down.
    inner = config.value("text_config", dict[str, Any] | None, None)
    text = ModelConfig({**config, **(inner or {})}, config.origin)
    vocab_size = text.value("vocab_size", Annotated[int, msgspec.Meta(ge=2, le=2**24)])
    key = next((key for key in _CONTEXT_KEYS if text.get(key) is not None), None)
    if key is None:
        return Shape(vocab_size, _UNSTATED_CONTEXT, _LONGEST_CONTEXT)
    context = text.value(key, Size)
    try:
        reach = int(read_scaling(text, context).reach())
    except CheckpointError:  # A scaling that no native target has need not stop a simulation.
        reach = 0
    return Shape(vocab_size, context, max(context, reach))


def _refuse_gguf_download(source: Source) -> None:
    names = source.file_names()
    if source.gguf_file is None and not models_among(names):
        return
    parts = parts_of(source.gguf_file or choose_model(source.name, names, None))
    if not all((source.folder / part).exists() for part in parts):
        raise CheckpointError(
            f"{source.name} keeps its config inside its GGUF weights, which are not on this machine, and "
            "this command downloads no weights. Name the model that it was converted from."
        )


class MockerBackend(Backend):
    def __init__(self, checkpoint: Checkpoint, args: LlmArgs) -> None:
        shape, timing = read_shape(checkpoint.config), args.mocker_config
        origin = checkpoint.tokenizer_origin
        if args.tokenizer or args.tokenizer_revision:
            origin = resolve_tokenizer(args.tokenizer or args.model, args.tokenizer_revision)
        self._vocabulary = read_vocabulary(origin, shape.vocab_size, checkpoint.generation.eos_token_ids)

        seconds_per_ms = 1e-3 / args.speedup_ratio if args.speedup_ratio else 0.0
        self._step_seconds = timing.step_ms * seconds_per_ms
        self._token_seconds = timing.token_ms * seconds_per_ms
        self._context_token_seconds = timing.context_token_ms * seconds_per_ms

        block_size = args.kv_cache_config.tokens_per_block
        context = args.max_seq_len or shape.default_context
        pool_tokens = args.kv_cache_config.max_tokens or max(
            DEFAULT_POOL_TOKENS, context + -context % block_size
        )
        sizes = choose_sizes(
            replace(args, kv_cache_config=KvCacheConfig(max_tokens=pool_tokens)),
            shape,
            device="cuda",  # This selects the GPU's default `max_num_tokens`.
            block_size=block_size,
            block_bytes={FULL: _BLOCK_BYTES},
            free_bytes=2**62,
        )
        pace = f"speed-up {args.speedup_ratio:g}" if args.speedup_ratio else "no delay"
        self.info = BackendInfo(
            **sizes._asdict(),
            vocab_size=shape.vocab_size,
            block_size=block_size,
            cost=StepCost(max(self._token_seconds, _LEAST_TOKEN_SECONDS), 0, 0),
            summary=(
                f"mocker of {checkpoint.config.architecture}, no weights, {pace}, "
                f"KV pool of {sizes.block_count * block_size} tokens, context {sizes.max_seq_len}"
            ),
            steps_in_flight=1 if args.disable_overlap_scheduler else 2,
        )
        self._busy_until = 0.0
        self._generators: dict[int, TokenGenerator] = {}
        self._results: deque[tuple[float, StepResult]] = deque()
        self._unsampled = Step()
        time.sleep(timing.startup_seconds)

    def submit(self, step: Step) -> None:
        self._busy_until = max(self._busy_until, time.monotonic()) + self._seconds_of(step)
        for admission in step.new_sequences:
            self._generators[admission.slot] = TokenGenerator(self._vocabulary, admission)
        if step.is_masked:
            self._unsampled = step
        else:
            self._results.append((self._busy_until, self._result_of(step, {})))

    def sample(self, masks: dict[int, bytes]) -> None:
        self._results.append((self._busy_until, self._result_of(self._unsampled, masks)))

    def collect(self) -> StepResult:
        end, result = self._results.popleft()
        if (left := end - time.monotonic()) > 0:
            time.sleep(left)
        return result

    def work(self) -> Work:
        return Work()

    def profile(self, step: Step) -> list[OpProfile]:
        raise ConfigError("The mocker runs no ops, so it cannot be profiled.")

    def close(self) -> None:
        self._generators.clear()
        self._results.clear()

    def _seconds_of(self, step: Step) -> float:
        tokens, context = sum(step.counts), sum(step.starts)
        return self._step_seconds + tokens * self._token_seconds + context * self._context_token_seconds

    def _result_of(self, step: Step, masks: dict[int, bytes]) -> StepResult:
        result, generators = StepResult([]), self._generators
        for chunk in step.sampled:
            slot, position = step.slots[chunk], step.starts[chunk] + step.counts[chunk]
            writer = generators[slot]
            token = writer.write(position, masks.get(slot))
            if (alternatives := writer.sampling.logprobs) is not None and token != NO_TOKEN:
                result.scores[len(result.tokens)] = writer.score(position, token, alternatives)
            result.tokens.append(token)
        for chunk, first, end in step.scored:
            result.prompt_scores.append(generators[step.slots[chunk]].prompt_scores(first, end))
        return result
