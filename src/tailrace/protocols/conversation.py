"""Gathers a protocol's blocks or items into the messages that chat templates expect."""

import base64

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.protocols.schemas import Json
from tailrace.service import ImageSource

Piece = str | ImageSource

MAX_MESSAGES = 100_000

_PACKED_PREFIX = "tailrace:"


class _Message(msgspec.Struct, omit_defaults=True):
    role: str
    pieces: list[Piece] = []
    reasoning: list[str] = []
    calls: list[Json] = []
    call_id: str | None = None


class Conversation(msgspec.Struct):
    """Neighbours of one role become one message, since many templates insist that roles take turns."""

    _messages: list[_Message] = []
    _call_ids: set[str] = set()

    def add_text(self, role: str, text: str) -> None:
        self.add_content(role, [text])

    def add_content(self, role: str, pieces: list[Piece]) -> None:
        self._open(role).pieces.extend(piece for piece in pieces if piece)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._open("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._open("assistant").calls.append(call)
        self._call_ids.add(call_id)

    def add_result(self, call_id: str, pieces: list[Piece], param: str) -> None:
        if call_id not in self._call_ids:
            raise InvalidRequestError(
                f"'{param}' is {call_id[:100]!r}, but no earlier call has that id.", param
            )
        self._messages.append(_Message("tool", pieces, call_id=call_id))

    def messages(self, system: str = "") -> list[Json]:
        messages = list(map(_for_template, self._messages))
        if system and messages and messages[0]["role"] == "system":
            messages[0]["content"] = f"{system}\n{messages[0]['content']}"
        elif system:
            messages.insert(0, {"role": "system", "content": system})
        return messages

    def _open(self, role: str) -> _Message:
        if not self._messages or self._messages[-1].role != role:
            self._messages.append(_Message(role))
        return self._messages[-1]


def pack_reasoning(text: str) -> str:
    """For reasoning and summaries, in the fields that clients send back without reading. It hides nothing."""
    return _PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str, param: str) -> str:
    try:
        if packed.startswith(_PACKED_PREFIX):
            return base64.b64decode(packed.removeprefix(_PACKED_PREFIX), validate=True).decode()
    except ValueError:
        pass
    raise InvalidRequestError(f"'{param}' was not written by Tailrace, so the model cannot read it.", param)


def _for_template(message: _Message) -> Json:
    extras = {"reasoning_content": "\n".join(message.reasoning), "tool_calls": message.calls}
    texts = [piece for piece in message.pieces if isinstance(piece, str)]
    content = "\n".join(texts) if len(texts) == len(message.pieces) else list(message.pieces)
    fields = {"role": message.role, "content": content}
    if message.call_id is not None:
        fields["tool_call_id"] = message.call_id
    return fields | {name: value for name, value in extras.items() if value}
