"""What the engine asks of a backend. Everything here is plain numbers.

A running sequence has a slot. The backend keeps each slot's tokens, blocks and sampling
settings, and a step carries only what changed. The backend appends the tokens it samples.
"""

from array import array
from collections.abc import Iterable
from typing import Any, Literal, Protocol

import msgspec

from tailrace.config import LlmArgs, NGramDecodingConfig, SpeculativeConfig

Task = Literal["generate", "embed", "rerank"]

MAX_ALTERNATIVES = 64
"""The most that `Sampling.logprobs` may be."""


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """How one sequence picks tokens. Values are already checked; the defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0
    """0 means no cut."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    """Minus infinity bans a token. Only a checkpoint's suppressed tokens have that bias."""
    seed: int = 0
    """Unsigned, 64 bits. With `choice` and the position, it fixes every random draw."""
    choice: int = 0
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    """End the sequence, and cannot be drawn before `min_tokens`. EOS ids belong here too."""
    logprobs: int | None = None
    """How many alternatives to report beside each generated token; None reports nothing."""
    prompt_logprobs: int | None = None


class TokenScore(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Log-probabilities under the model's raw distribution, before bias, penalties and temperature."""

    logprob: float
    rank: int
    """1 is the likeliest."""
    top: bytes = b""
    """The likeliest tokens' ids as int32, then their logprobs as float32. Lists take six times the memory."""

    @classmethod
    def of(
        cls, logprob: float, rank: int, top_ids: Iterable[int], top_logprobs: Iterable[float]
    ) -> "TokenScore":
        return cls(logprob, rank, array("i", top_ids).tobytes() + array("f", top_logprobs).tobytes())

    @property
    def top_ids(self) -> list[int]:
        return array("i", self.top[: len(self.top) // 2]).tolist()

    @property
    def top_logprobs(self) -> list[float]:
        return array("f", self.top[len(self.top) // 2 :]).tolist()


class Image(msgspec.Struct, frozen=True):
    """One image of a prompt."""

    key: bytes
    """A cryptographic hash of all that `inputs` were made from."""
    rows: list[int]
    """The positions of its placeholders, in order. No other image's lie between them."""
    inputs: dict[str, Any]
    """What the checkpoint's processor made of it, as arrays."""
    encoded: Any = None
    """From `encode_image`. The engine fills it in."""


class Adapter(msgspec.Struct, frozen=True, weakref=True):
    """A LoRA adapter, from a backend's `load_adapter`. Its memory is freed once nothing refers to this."""

    key: bytes
    """A cryptographic hash of its weights."""
    weights: Any
    """The backend's own."""


class Admission(msgspec.Struct):
    """A sequence takes over a slot. After a preemption, `tokens` runs past the prompt."""

    slot: int
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    second_text: int | None = None
    """For an encoder: where the second text of a pair begins."""
    images: tuple[Image, ...] = ()
    adapter: Adapter | None = None


class Step(msgspec.Struct):
    """Chunk i computes `counts[i]` tokens of `slots[i]` from position `starts[i]`."""

    admissions: list[Admission] = []
    new_blocks: list[tuple[int, int, list[int]]] = []
    """(slot, first index in its block table, block ids)."""
    slots: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    sampled: list[int] = []
    """The chunks whose last row gives a new token."""
    scored: list[tuple[int, int, int]] = []
    """(chunk, first, end): report the scores of the prompt tokens at positions first to end - 1."""
    is_masked: bool = False
    """If so, `submit` stops before the logits, and `sample` follows."""
    new_recent_blocks: list[tuple[int, int, list[int]]] = []
    """Like `new_blocks`, of the `RecentPool`."""
    copies: list[tuple[int, int]] = []
    """(from, to): blocks that are copied, in this order, before anything is computed."""
    recent_copies: list[tuple[int, int]] = []
    drafts: list[list[int]] = []
    """If any, by chunk: guesses at the tokens after its first, which `counts` includes. Then every row is
    sampled, and `sampled` has each chunk once for each of its rows."""


class StepResult(msgspec.Struct):
    tokens: list[int]
    """One for each of `Step.sampled`; NO_TOKEN where the logits were not finite."""
    scores: dict[int, TokenScore] = {}
    """By index into `tokens`, for the sequences that ask."""
    prompt_scores: list[list[TokenScore] | None] = []
    """One for each of `Step.scored`; None where the logits were not finite."""
    encodings: list[bytes | None] = []
    """From an encoder: each chunk's float32 values; None where they were not finite."""


NO_TOKEN = -1


class StepCost(msgspec.Struct, frozen=True):
    """A first guess at a step's time, in seconds. The engine scales it by what it measures."""

    per_token: float
    per_attended_position: float
    per_logits_row: float


class Work(msgspec.Struct, frozen=True):
    """The least that some steps need: weights and KV read once a step, and two operations a multiply-add."""

    bytes_read: float = 0
    float_ops: float = 0
    int8_ops: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.bytes_read + other.bytes_read,
            self.float_ops + other.float_ops,
            self.int8_ops + other.int8_ops,
        )

    def __sub__(self, other: "Work") -> "Work":
        return Work(
            self.bytes_read - other.bytes_read,
            self.float_ops - other.float_ops,
            self.int8_ops - other.int8_ops,
        )


class OpProfile(msgspec.Struct):
    """All of a step's calls to one kind and shape of op."""

    name: str
    calls: int = 0
    seconds: float = 0
    work: Work = Work()


class Limits(msgspec.Struct, frozen=True):
    """The device's best rates, on loops that do nothing else."""

    read_bytes_per_s: float
    float_ops_per_s: float
    int8_ops_per_s: float


class RecentPool(msgspec.Struct, frozen=True, kw_only=True):
    """A second pool of blocks, which a sequence holds only for its latest positions."""

    window: int
    """The positions that a token reads of them; 0 if they hold recurrent states."""
    per_sequence: int
    """The most that a sequence holds while it decodes."""
    block_count: int
    block_bytes: int
    reusable: int
    """The most that are kept only for reuse."""


class BackendInfo(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: int
    max_seq_len: int
    """Prompt plus output. Lowered to what the KV pool can hold."""
    max_num_tokens: int
    block_size: int
    block_count: int
    block_bytes: int
    recent: RecentPool | None = None
    cost: StepCost
    summary: str
    """For the start-up line: target, instruction set, threads and memory."""
    device: str = "cpu"
    steps_in_flight: int = 1
    """2 if a step can be submitted while the one before it runs."""
    task: Task = "generate"
    """Unless it generates, each sequence is one chunk that reuses no block and wants no token."""
    encoding_size: int = 0
    reuses_blocks: bool = True
    """False if blocks only count memory, and hold nothing that another sequence could use."""
    copies_blocks: bool = False
    """Whether a step may have `copies`."""
    image_token: int | None = None
    """The placeholder, if the backend has `encode_image(inputs)`. That is safe beside a step."""
    why_no_images: str = "This model does not read images."
    keeps_images_whole: bool = False
    """If so, no chunk may end within an image, so each image must fit in `max_num_tokens`."""
    adaptable: dict[str, tuple[int, int]] = {}
    """The outputs and inputs of each module that `load_adapter` takes. That is safe beside a step."""
    block_format: dict[str, str] = {}
    """All but the checkpoint that decides a block's bytes, if it has `read_blocks` and `write_blocks`."""
    guesses_cheaply: bool = False
    """Whether wrong guesses have been measured to cost under 2% here."""

    @property
    def has_states(self) -> bool:
        return self.recent is not None and not self.recent.window

    def speculation(self, args: LlmArgs) -> SpeculativeConfig | None:
        is_by_default = args.speculative_config == "auto" and self.guesses_cheaply
        return NGramDecodingConfig() if is_by_default else args.asked_speculation


class Predictor(Protocol):
    """The `predictor` of a backend that runs the checkpoint's prediction layer over each step's rows."""

    def guess(self, slots: list[int], positions: list[int], is_first: bool) -> list[int]:
        """The tokens two after these positions. A first guess is from sampled rows of the latest step.

        A further one is from the positions after those of the guess before, which must have their blocks.
        """


class Backend(Protocol):
    info: BackendInfo

    def submit(self, step: Step) -> None: ...

    def sample(self, masks: dict[int, bytes]) -> None:
        """Finishes the masked step submitted last. A slot draws token i only if its mask has bit i.

        A slot with drafts has a mask for each of its rows, end to end.
        """

    def collect(self) -> StepResult:
        """The result of the oldest step not yet collected, once it is done."""

    def work(self) -> Work:
        """Of all steps so far."""

    def profile(self, step: Step) -> list[OpProfile]:
        """Runs the step, timing each op."""

    def close(self) -> None:
        """Frees the weights and the KV pool."""
