"""Finds a checkpoint's chat templates, puts messages in the form that they expect, and renders them."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from tailrace.checkpoint import Settings, is_present, read_text
from tailrace.errors import ConfigError, InvalidRequestError
from tailrace.text.control_tokens import ControlTokens, unmarked

if TYPE_CHECKING:
    import jinja2

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# The image placeholder is random, so that a request's text cannot imitate it.
_MARK = f"<image {os.urandom(16).hex()} "
_MARKS = re.compile(rf"{_MARK}(\d+)>")

# Appended to a message that is to be continued, to find where it ends in the rendered text. The
# space shows whether the template trims the message.
_END_MARK = "TAILRACE_END_OF_FINAL_MESSAGE "
_GGUF_PREFIX = "tokenizer.chat_template."
_SEPARATOR = re.compile(r"""split\(\s*['"]([^'"]+)""")


def prepare_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Returns copies of the messages, without null fields and with the content as one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequestError("messages must be a list of at least one message.", "messages")
    return [_prepare(message, f"messages[{index}]") for index, message in enumerate(messages)]


def image_mark(number: int) -> str:
    """Returns the placeholder that stands for an image in a message's text until the template runs."""
    return f"{_MARK}{number}>"


def marked_images(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """Returns the numbers of the images, in the order in which they appear in the messages."""
    contents = (each for message in messages if isinstance(each := message.get("content"), str))
    return [int(number) for content in contents for number in _MARKS.findall(content)]


def texts_around_images(content: str) -> list[str]:
    return _MARKS.split(content)[::2]


def with_parts(message: dict[str, Any], even_for_text: bool) -> dict[str, Any]:
    """Turns content into a list of parts, which templates need for images and some need for text too."""
    if (content := message.get("content")) is None or not (even_for_text or _MARK in content):
        return message
    parts = []
    for at, text in enumerate(texts_around_images(content)):
        parts += [{"type": "image"}] if at else []
        parts += [{"type": "text", "text": text}] if text or not content else []
    return message | {"content": parts}


def _prepare(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequestError(f"{where} must be an object with a 'role' string.", "messages")
    fields = {key: value for key, value in message.items() if value is not None}
    content = fields.get("content", "")
    if isinstance(content, list | tuple):
        parts = (text_of(part, f"{where}.content[{index}]") for index, part in enumerate(content))
        fields["content"] = "\n".join(parts)
    elif not isinstance(content, str):
        raise InvalidRequestError(f"{where}.content must be a string or a list of text parts.", "messages")
    # Clients and templates differ on this field's name, so it is offered under all the usual ones.
    if reasoning := [fields[key] for key in _REASONING_KEYS if key in fields]:
        offered = {"thinking": reasoning[0]} | fields | {"reasoning_content": reasoning[0]}
        return offered | {"reasoning": fields.get("reasoning", reasoning[0])}
    return fields


def text_of(part: Any, where: str) -> str:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise InvalidRequestError(
                f"{where} has type {kind[:40]!r}, but this model takes only 'text' parts.", "messages"
            )
    raise InvalidRequestError(f'{where} must have the form {{"type": "text", "text": "..."}}.', "messages")


class _Template:
    def __init__(self, source: str, origin: str | Path) -> None:
        self.source = source
        self._origin = str(origin)
        self._compiled: dict[ControlTokens | None, jinja2.Template] = {}
        self._needs_parts: bool | None = None

    def compiled(self, control: ControlTokens | None) -> "jinja2.Template":
        if control not in self._compiled:
            from tailrace.text.sandbox import compile_template

            self._compiled[control] = compile_template(self.source, self._origin, control)
        return self._compiled[control]

    def run(
        self, messages: list[dict[str, Any]], variables: dict[str, Any], control: ControlTokens | None
    ) -> str:
        # An empty template is not an error at load time, since plain prompts need none.
        if not self.source.strip():
            raise InvalidRequestError(f"The chat template in {Path(self._origin).name} is empty.", "messages")
        template = self.compiled(control)
        if self._needs_parts is None:
            self._needs_parts = "image" in self.source and _drops_strings(template)
        return _run(template, [with_parts(each, self._needs_parts) for each in messages], variables)


def _drops_strings(template: "jinja2.Template") -> bool:
    """Whether the template silently drops content that is a plain string, as LLaVA's does."""

    def shows(as_parts: bool) -> bool:
        message = with_parts({"role": "user", "content": "probe_text"}, as_parts)
        try:
            return "probe_text" in _run(template, [message], {"bos_token": "", "eos_token": ""})
        except InvalidRequestError:
            return False

    return not shows(as_parts=False) and shows(as_parts=True)


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class ChatTemplates:
    """A checkpoint may have several, by name: `default` serves chats and `tool_use` those with tools."""

    def __init__(self, by_name: dict[str, _Template], override: str | None) -> None:
        self._by_name = by_name
        if override is not None:
            self._by_name = {"default": _resolve_override(override, self._by_name)}

    @classmethod
    def from_folder(cls, folder: Path, settings: Settings, override: str | None) -> Self:
        return cls(_find(folder, settings), override)

    @classmethod
    def from_gguf(cls, metadata: Settings, override: str | None) -> Self:
        by_name = {}
        for key in metadata:
            if f"{key}.".startswith(_GGUF_PREFIX) and (source := metadata.value(key, str)):
                by_name[key[len(_GGUF_PREFIX) :] or "default"] = _Template(source, metadata.origin)
        return cls(by_name, override)

    def __bool__(self) -> bool:
        return bool(self._by_name)

    def mention(self, text: str) -> bool:
        return any(text in template.source for template in self._by_name.values())

    def quote(self, word: str) -> bool:
        """Whether a template has the word as a string of its own, as it does for a role that it knows."""
        return self.mention(f"'{word}'") or self.mention(f'"{word}"')

    def find_all(self, pattern: re.Pattern[str]) -> list[str]:
        return [each for template in self._by_name.values() for each in pattern.findall(template.source)]

    def separators(self) -> set[str]:
        """The strings at which the templates split a text."""
        return set(self.find_all(_SEPARATOR))

    def default_source(self) -> str | None:
        return self._by_name["default"].source if "default" in self._by_name else None

    def compile(self, control: ControlTokens | None) -> None:
        for name in self._by_name.keys() & {"default", "tool_use"}:
            self._by_name[name].compiled(control)

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: dict[str, Any],
        continue_final_message: bool,
        control: ControlTokens | None,
    ) -> str:
        template = self._choose(has_tools=variables["tools"] is not None)
        prepared = prepare_messages(messages)
        if not continue_final_message:
            return template.run(prepared, variables, control)
        final = prepared[-1].get("content")
        if final is None:
            raise InvalidRequestError("The final message has no content to continue.", "messages")
        prepared[-1]["content"] = final + _END_MARK
        text, mark, rest = template.run(prepared, variables, control).rpartition(_END_MARK.rstrip())
        if not mark or texts_around_images(final)[-1].strip() not in text:
            raise InvalidRequestError(
                "The final message cannot be continued: the chat template changes it or leaves it out.",
                "messages",
            )
        return text if rest.startswith(" ") else text.rstrip()

    def _choose(self, has_tools: bool) -> _Template:
        name = "tool_use" if has_tools and "tool_use" in self._by_name else "default"
        if name in self._by_name:
            return self._by_name[name]
        if self._by_name:
            problem = f"has chat templates named {', '.join(self._by_name)}, but no default. Choose one"
        else:
            problem = "has no chat template. Send a plain prompt, or give a template"
        raise InvalidRequestError(f"This model {problem} with the `chat_template` option.", "messages")


def _run(template: "jinja2.Template", messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
    try:
        return template.render(variables | {"messages": messages})
    # A template is a program, and may raise any exception on input that it does not expect.
    except Exception as error:
        problem = f"The chat template refused the messages: {unmarked(str(error))}"
        raise InvalidRequestError(problem, "messages") from None


def template_files(folder: Path) -> dict[str, Path]:
    files = {"default": path} if is_present(path := folder / "chat_template.jinja") else {}
    return files | {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}


def _find(folder: Path, settings: Settings) -> dict[str, _Template]:
    """Template files win over tokenizer_config.json."""
    if files := template_files(folder):
        return {name: _Template(read_text(path), path) for name, path in files.items()}
    found = settings.value("chat_template", str | list[_NamedTemplate] | dict[str, str] | None, None)
    if isinstance(found, list):
        found = {entry.name: entry.template for entry in found}
    elif not isinstance(found, dict):
        found = {"default": found} if found else {}
    return {name: _Template(source, settings.origin) for name, source in found.items()}


def _resolve_override(override: str, by_name: dict[str, _Template]) -> _Template:
    if override in by_name:
        return by_name[override]
    path = os.path.expanduser(override)
    is_file = os.path.exists(path)
    source = read_text(Path(path)) if is_file else override
    # Text with no Jinja in it would give every conversation the same prompt.
    if "{{" in source or "{%" in source:
        return _Template(source, path if is_file else "the `chat_template` option")
    if is_file:
        raise ConfigError(f"The chat_template file {path} holds no Jinja template.")
    raise ConfigError(f"chat_template {override!r} is neither a file that exists nor a Jinja template.")
