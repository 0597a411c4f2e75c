"""Images as requests give them, still unread."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tailrace.errors import InvalidRequestError
from tailrace.text.messages import image_mark, text_of
from tailrace.types import invalid, require_neutral

# The model's processor always gets the whole image, and chooses the resolution itself.
DETAILS = ("auto", "high")


class ImageSource(msgspec.Struct, frozen=True):
    """It may stand as a part of a message's content."""

    data: Any
    """A URL, a file's bytes or a PIL image."""
    param: str

    def error(self, problem: str) -> InvalidRequestError:
        return InvalidRequestError(f"The image at '{self.param}' {problem}.", self.param)


def take_images(messages: Sequence[Any]) -> tuple[Sequence[Any], list[ImageSource]]:
    """Content with images becomes a string with their marks, which can be moved and joined as any text."""
    sources: list[ImageSource] = []
    marked = list(messages) if isinstance(messages, list | tuple) else []
    for index, message in enumerate(marked):
        if not isinstance(message, Mapping) or not isinstance(parts := message.get("content"), list | tuple):
            continue
        if all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
            continue
        places = [f"messages[{index}].content[{at}]" for at in range(len(parts))]
        found = list(map(_source_of, parts, places))
        if not any(found):
            continue
        pieces = []
        for at, source in enumerate(found):
            if source is None:
                gap = "\n" if at and found[at - 1] is None else ""
                pieces.append(gap + text_of(parts[at], places[at]))
            else:
                pieces.append(image_mark(len(sources)))
                sources.append(source)
        marked[index] = {**message, "content": "".join(pieces)}
    return marked if sources else messages, sources


def multi_modal_sources(data: object) -> list[ImageSource]:
    if data is None:
        return []
    if not isinstance(data, Mapping) or not data.keys() <= {"image"}:
        raise invalid("multi_modal_data", "a dict with the one key 'image'", data)
    images = data.get("image", ())
    images = images if isinstance(images, list | tuple) else [images]
    return [ImageSource(image, f"multi_modal_data.image[{at}]") for at, image in enumerate(images)]


def _source_of(part: object, where: str) -> ImageSource | None:
    """The dicts are OpenAI's, transformers' and vLLM's forms, from the Python API."""
    match part:
        case ImageSource():
            return part
        case {"type": "image_url", "image_url": {"url": data, **inner}, **rest}:
            require_neutral(f"{where}.image_url.detail", inner.pop("detail", None), *DETAILS)
            rest |= inner
        case (
            {"type": "image_url", "image_url": data, **rest}
            | {"type": "image", "image": data, **rest}
            | {"type": "image", "url": data, **rest}
            | {"type": "image_pil", "image_pil": data, **rest}
        ):
            pass
        case {"type": "image" | "image_url" | "image_pil"}:
            raise invalid(where, '{"type": "image", "image": ...} or an image_url part', part)
        case _:
            return None
    for name, value in rest.items():
        require_neutral(f"{where}.{name}", value)
    return ImageSource(data, where)
