"""How each family of models writes its calls. History, grammars and detection all come from these."""

from collections.abc import Callable, Iterable

import msgspec

from tailrace.text.cursor import Read
from tailrace.text.tools.reading import (
    DEEPSEEK_CALL,
    DEEPSEEK_CALL_END,
    DEEPSEEK_CALLS,
    DEEPSEEK_CALLS_END,
    DEEPSEEK_SEPARATOR,
    CallReader,
)


class CallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """Calls are `trigger lead call (separator call)* end`, and each is `head arguments tail`."""

    trigger: str
    lead: str = ""
    head: str
    """With NAME for the tool's name."""
    tail: str = ""
    separator: str
    end: str = ""
    other_markers: tuple[str, ...] = ()
    """Like the trigger, these may be tokens of their own."""
    read: Callable[[CallReader], Read[None]]
    unmarked: bool = False
    """An output that begins with a call needs no trigger."""
    short_ids: bool = False
    """The templates take only call ids of nine letters and digits."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.trigger, *self.other_markers

    @property
    def opening(self) -> str:
        return self.lead if self.unmarked else self.trigger + self.lead

    def head_of(self, name: str) -> str:
        return self.head.replace("NAME", name)

    def write(self, calls: Iterable[tuple[str, str]], mark: Callable[[str], str] = str) -> str:
        """From each call's name and arguments. `mark` is applied to all the text but those."""
        head, tail = mark(self.head), mark(self.tail)
        written = (head.replace("NAME", name) + arguments + tail for name, arguments in calls)
        return mark(self.opening) + mark(self.separator).join(written) + mark(self.end)


HERMES = CallFormat(
    trigger="<tool_call>",
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    separator="\n<tool_call>",
    other_markers=("</tool_call>",),
    read=CallReader.hermes,
)
_LLAMA3 = CallFormat(
    trigger="<|python_tag|>",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    separator="; ",
    read=CallReader.llama,
    unmarked=True,
)
_MISTRAL = CallFormat(
    trigger="[TOOL_CALLS]",
    lead="[",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    separator=", ",
    end="]",
    other_markers=("[ARGS]", "[CALL_ID]"),
    read=CallReader.mistral,
    short_ids=True,
)
DEEPSEEK_V3 = CallFormat(
    trigger=DEEPSEEK_CALLS,
    head=f"{DEEPSEEK_CALL}function{DEEPSEEK_SEPARATOR}NAME\n```json\n",
    tail=f"\n```{DEEPSEEK_CALL_END}",
    separator="\n",
    end=DEEPSEEK_CALLS_END,
    other_markers=(DEEPSEEK_CALL, DEEPSEEK_SEPARATOR, DEEPSEEK_CALL_END, DEEPSEEK_CALLS_END),
    read=CallReader.deepseek,
)
FORMATS = {
    "hermes": HERMES,
    "qwen3": HERMES,
    "mistral": _MISTRAL,
    "mistral_v11": msgspec.structs.replace(
        _MISTRAL, lead="", head="NAME[ARGS]", tail="", separator="[TOOL_CALLS]", end=""
    ),
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v31": msgspec.structs.replace(
        DEEPSEEK_V3, head=f"{DEEPSEEK_CALL}NAME{DEEPSEEK_SEPARATOR}", tail=DEEPSEEK_CALL_END, separator=""
    ),
    # Last, since plain JSON could be part of another format.
    "llama3": _LLAMA3,
}
