"""Images as requests give them, and their placeholders in a prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from tailrace.backends.interface import Image
from tailrace.errors import InvalidRequestError
from tailrace.text.chat_template import image_mark, text_of
from tailrace.types import invalid, require_neutral

# The model's processor always gets the whole image, and chooses the resolution itself.
DETAILS = ("auto", "high")


class ImageSource(msgspec.Struct, frozen=True):
    """An image as a request gives it. It can be used as a part of a message's content."""

    data: Any
    """A URL, a file's bytes or a PIL image."""
    param: str

    def error(self, problem: str) -> InvalidRequestError:
        return InvalidRequestError(f"The image at '{self.param}' {problem}.", self.param)


def take_images(messages: Sequence[Any]) -> tuple[Sequence[Any], list[ImageSource]]:
    """Extracts the images, leaving text placeholders that survive when messages are moved or joined."""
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
    """Recognises an image part in the form of OpenAI, transformers or vLLM."""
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


class ProcessedImage(NamedTuple):
    key: bytes
    text: str
    """What its one placeholder expands to."""
    rows: list[int]
    """Where the image's own tokens are among those of `text`."""
    inputs: dict[str, Any]

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


def expand(
    text: str,
    placeholder: str,
    images: Sequence[ProcessedImage],
    param: str,
    is_chat: bool,
    mark: Callable[[str], str],
) -> str:
    """Expands each image's placeholder. `mark` marks control tokens in the same way as in `text`."""
    first, *others = text.split(mark(placeholder))
    if len(others) == len(images):
        return first + "".join(mark(image.text) + after for image, after in zip(images, others, strict=True))
    if not is_chat:
        problem = f"'{param}' has {len(others)} of the placeholder {placeholder}, for {len(images)} images."
    elif len(others) > len(images):
        problem = f"The text holds {placeholder}, which this model keeps for images. Send each as a part."
    else:
        problem = f"This model's chat template shows only {len(others)} of the {len(images)} images."
    raise InvalidRequestError(problem, param)


def place(
    ids: list[int], image_token: int, images: Sequence[ProcessedImage], param: str
) -> tuple[Image, ...]:
    if (count := ids.count(image_token)) != (needed := sum(len(image.rows) for image in images)):
        raise InvalidRequestError(
            f"The prompt has {count} image placeholder tokens (id {image_token}), but its "
            f"{len(images)} images take {needed}.",
            param,
        )
    positions = [at for at, token in enumerate(ids) if token == image_token] if count else []
    placed, start = [], 0
    for number, image in enumerate(images):
        rows = positions[start : start + len(image.rows)]
        # The total can be right even when the placeholders are divided wrongly among the images.
        if [row - rows[0] + image.rows[0] for row in rows] != image.rows:
            problem = f"The placeholders of image {number} are not the {len(rows)} that its processor gives."
            raise InvalidRequestError(problem, param)
        # An M-RoPE model finds the end of an image's grid from the token that follows it.
        if "image_grid_thw" in image.inputs and ids[rows[-1] + 1 : rows[-1] + 2] in ([], [image_token]):
            problem = (
                f"This model needs a token after the placeholders of image {number}, as its template has."
            )
            raise InvalidRequestError(problem, param)
        placed.append(Image(image.key, rows, image.inputs))
        start += len(rows)
    return tuple(placed)


def after_truncation(images: Sequence[Image], dropped: int) -> list[Image]:
    """Returns the images that remain after `dropped` tokens are removed from the start of the prompt."""
    if any(image.rows[0] < dropped <= image.rows[-1] for image in images):
        message = "'truncate_prompt_tokens' would cut through an image. Keep more tokens, or fewer."
        raise InvalidRequestError(message, "truncate_prompt_tokens")
    return [
        Image(image.key, [row - dropped for row in image.rows], image.inputs)
        for image in images
        if image.rows[0] >= dropped
    ]
