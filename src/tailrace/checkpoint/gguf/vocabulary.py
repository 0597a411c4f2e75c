"""The token table, the stop tokens and the sampling settings in GGUF metadata."""

from enum import IntEnum
from types import GenericAlias
from typing import Annotated, Any, TypeVar

from msgspec import Meta

from tailrace.checkpoint.files import Settings
from tailrace.checkpoint.model_config import GenerationDefaults
from tailrace.errors import CheckpointError

T = TypeVar("T")

_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file has room for one end-of-sequence id, so llama.cpp knows the others by their text.
_END_TEXTS = frozenset(
    {
        *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>"),
        *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>"),
        *("<end_of_turn>", "<end_of_utterance>", "<|return|>", "<|call|>"),
        *("<turn|>", "<|tool_response>", "<|observation|>", "[e~[", "[EOS]", "[EOT]"),
        *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    }
)

# What llama.cpp assumes for each kind of tokenizer. The separator's key is spelled so in the format.
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102, "padding": 0},
    "t5": {"unknown": 2, "eos": 1, "padding": 0},
}

_SAMPLING = "general.sampling"

# Keys that change which tokens llama.cpp generates, each with the value that turns it off.
_NOT_IMPLEMENTED: dict[str, Any] = {
    f"{_SAMPLING}.mirostat": 0,
    f"{_SAMPLING}.sequence": "",
    f"{_SAMPLING}.xtc_probability": 0,
}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """Empty for a file that has no tokenizer."""

    def __init__(self, metadata: Settings) -> None:
        self._metadata = metadata
        kind = str(metadata.get("tokenizer.ggml.model"))
        self._default_ids = _DEFAULT_IDS.get(kind, {})
        self.tokens: list[str] = metadata.value("tokenizer.ggml.tokens", list[str], [])
        self.types: list[int] = self._column("token_type", int, TokenType.NORMAL)
        if kind == "bert":
            self.tokens = list(map(_word_piece, self.tokens, self.types))
        if kind == "t5" and TokenType.UNKNOWN in self.types:  # T5's default would be XLM-RoBERTa's </s>.
            self._default_ids = self._default_ids | {"unknown": self.types.index(TokenType.UNKNOWN)}

    def scores(self) -> list[float]:
        return self._column("scores", float, 0.0)

    def role_id(self, role: str) -> int | None:
        """For a role such as `bos`. As in llama.cpp, an id outside the table counts as none."""
        default = self._default_ids.get(role)
        token_id: int | None = self._metadata.value(
            f"tokenizer.ggml.{role}_token_id", Annotated[int, Meta(ge=-1)], default
        )
        return token_id if token_id is not None and 0 <= token_id < (len(self.tokens) or 2**31) else None

    def end_lookalikes(self) -> list[int]:
        """Tokens whose text is a well-known end marker, whichever type the file gives them."""
        return sorted(map(self.tokens.index, _END_TEXTS.intersection(self.tokens)))

    def end_ids(self) -> tuple[int, ...]:
        """Every token that ends a generation."""
        by_text = {self.tokens[token_id]: token_id for token_id in self.end_lookalikes()}
        # Qwen has this one as ordinary text, where it closes an HTML tag.
        # Gemma 4 has it as a tag of its own, with the same meaning.
        if "</s>" in by_text and (self.types[by_text["</s>"]] == TokenType.NORMAL or "<turn|>" in by_text):
            del by_text["</s>"]
        # In gpt-oss's format this one ends a message, and a turn has several.
        inner = by_text.get("<|end|>") if by_text.keys() >= {"<|return|>", "<|call|>"} else None
        ids = [*map(self.role_id, _END_ROLES), *by_text.values()]
        return tuple(dict.fromkeys(each for each in ids if each is not None and each != inner))

    def _column(self, name: str, kind: type[T], default: T) -> list[T]:
        key, count = f"tokenizer.ggml.{name}", len(self.tokens)
        if key not in self._metadata:
            return [default] * count
        values: list[T] = self._metadata.value(key, GenericAlias(list, kind))
        if len(values) < count:
            raise CheckpointError(
                f"{self._metadata.origin}: {key} has {len(values)} entries for {count} tokens."
            )
        return values[:count]


def _word_piece(token: str, kind: int) -> str:
    """The converter marks the start of a word, where WordPiece marks each continuation."""
    if token.startswith("▁"):
        return token[1:]
    is_special = kind == TokenType.CONTROL or (len(token) > 2 and token[0] + token[-1] == "[]")
    return token if is_special else f"##{token}"


def read_generation(metadata: Settings) -> GenerationDefaults:
    def number(name: str, **limits: Any) -> float | None:
        value = metadata.value(f"{_SAMPLING}.{name}", Annotated[float, Meta(**limits)], None)
        # Stored as float32, in which 0.6 becomes 0.6000000238.
        return None if value is None else max(0.0, float(f"{value:.7g}"))

    unsupported = [key for key, off in _NOT_IMPLEMENTED.items() if metadata.get(key, off) != off]
    penalty = number("penalty_repeat", gt=0, le=1e30)
    # How many recent tokens the penalty looks at, where -1 is all of them.
    window = metadata.value(f"{_SAMPLING}.penalty_last_n", int, -1)
    if window > 0 and penalty not in (None, 1):
        unsupported.append(f"{_SAMPLING}.penalty_last_n")
    top_k = metadata.value(f"{_SAMPLING}.top_k", Annotated[int, Meta(le=2**31 - 1)], None)
    suppressed = metadata.value("tokenizer.ggml.suppress_tokens", list[int], [])
    return GenerationDefaults(
        eos_token_ids=Vocabulary(metadata).end_ids(),
        temperature=number("temp", le=1e30),
        top_k=None if top_k is None else max(0, top_k),
        top_p=number("top_p", ge=0, le=1),
        min_p=number("min_p", ge=0, le=1),
        repetition_penalty=penalty if window else None,
        suppressed_token_ids=frozenset(id for id in suppressed if id >= 0),
        unsupported=tuple(unsupported),
        origin=metadata.origin,
    )
