"""How a chat model is prompted and how it replies, as its template and the options say."""

from collections.abc import Collection
from functools import cached_property

from tailrace.text.control_tokens import ControlTokens
from tailrace.text.effort import Efforts, derive_efforts
from tailrace.text.harmony import choose_harmony
from tailrace.text.probes import Prober
from tailrace.text.reasoning import STYLES, AnswerFrame, ReasoningStyle, derive_frame, derive_style
from tailrace.text.roles import Roles, derive_roles
from tailrace.text.tokenizer import Tokenizer, special_tokens_in
from tailrace.text.tools.dialect import Dialect, find_dialect


class ChatFormat:
    """Each part is derived when it is first needed, so a plain chat pays for none of the tools' probes."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        control: ControlTokens | None,
        end_ids: Collection[int],
        tool_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        """`control` is what requests render with, and `end_ids` are the tokens that end generation."""
        self._tokenizer = tokenizer
        self._tool_parser = tool_parser
        self._reasoning_parser = reasoning_parser
        self.harmony = choose_harmony(tokenizer, tool_parser, reasoning_parser)
        self._end_ids = {*end_ids, tokenizer.eos_token_id} - {None}
        ends = {
            tokenizer.token_bytes(each).decode(errors="replace") for each in self._end_ids if each is not None
        }
        self._probers = {each: Prober(tokenizer, control, ends - {""}, each) for each in (False, True)}
        self._roles: dict[bool, Roles] = {}
        self._dialects: dict[bool, Dialect] = {}
        self._special_ids: dict[tuple[str, ...], dict[str, int]] = {}

    @property
    def has_reasoning(self) -> bool:
        """Whether this model's reasoning is split from its answer."""
        return self._reasoning_parser != "none" if self.harmony else self.style is not None

    @cached_property
    def style(self) -> ReasoningStyle | None:
        return self._own_style if self._reasoning_parser == "auto" else STYLES.get(self._reasoning_parser)

    @cached_property
    def frame(self) -> AnswerFrame:
        return derive_frame(self._probers[False], self._own_style)

    @cached_property
    def is_framed_by_text(self) -> bool:
        """Whether the frame would show in an answer. Special tokens do not, since they are skipped."""
        text = self.frame.opening + self.frame.closing
        for spelling in special_tokens_in(self._tokenizer, [text]):
            text = text.replace(spelling, "")
        return bool(text.strip())

    @cached_property
    def efforts(self) -> Efforts:
        style = self.style or self._own_style
        return derive_efforts(
            self._probers[False], style, is_harmony=bool(self.harmony), can_close=bool(self.style)
        )

    def roles(self, with_tools: bool) -> Roles:
        if with_tools not in self._roles:
            self._roles[with_tools] = derive_roles(self._probers[with_tools])
        return self._roles[with_tools]

    def dialect(self, with_tools: bool) -> Dialect:
        """A checkpoint may have a second template for chats with tools."""
        if with_tools not in self._dialects:
            prober, other = self._probers[with_tools], None if with_tools else self.dialect(with_tools=True)
            self._dialects[with_tools] = find_dialect(
                prober, self._own_style, self.frame, self._tool_parser, other
            )
        return self._dialects[with_tools]

    def special_ids(self, patterns: tuple[str, ...]) -> dict[str, int]:
        """The special tokens in the patterns, except those that end generation."""
        if patterns not in self._special_ids:
            found = special_tokens_in(self._tokenizer, patterns)
            self._special_ids[patterns] = {
                text: each for text, each in found.items() if each not in self._end_ids
            }
        return self._special_ids[patterns]

    def describe(self) -> dict[str, str]:
        """The formats in words, for the start-up line and `tailrace explain`."""
        if self.harmony:
            calls, reasoning = "harmony", "harmony" if self.has_reasoning else "left in the content"
        else:
            dialect = self.dialect(with_tools=True)
            calls = (
                dialect.format.summary
                if dialect.format
                else "refused, as the template does not show their syntax"
            )
            calls += "" if dialect.shows_tools else ", described by Tailrace as the template shows no tools"
            reasoning = (
                self.style.summary if self.style else "left in the content" if self._own_style else "none"
            )
        if levels := list(self.efforts.levels):
            reasoning += f", at the effort {' or '.join(['none'] * (self.efforts.off is not None) + levels)}"
        return {"Tool calls": calls, "Reasoning": reasoning}

    @cached_property
    def _own_style(self) -> ReasoningStyle | None:
        return None if self.harmony else derive_style(self._probers[False])
