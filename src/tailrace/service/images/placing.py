"""Finds each processed image's placeholders in a prompt."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tailrace.backends.interface import Image
from tailrace.errors import InvalidRequestError


class Processed(NamedTuple):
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
    images: Sequence[Processed],
    param: str,
    is_chat: bool,
    mark: Callable[[str], str],
) -> str:
    """`mark` gives control tokens the form that they have in `text`."""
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


def place(ids: list[int], image_token: int, images: Sequence[Processed], param: str) -> tuple[Image, ...]:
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
        # The total may be right while one image has another's share.
        if [row - rows[0] + image.rows[0] for row in rows] != image.rows:
            problem = f"The placeholders of image {number} are not the {len(rows)} that its processor gives."
            raise InvalidRequestError(problem, param)
        # Such a model tells where a grid ends by the text after it.
        if "image_grid_thw" in image.inputs and ids[rows[-1] + 1 : rows[-1] + 2] in ([], [image_token]):
            problem = (
                f"This model needs a token after the placeholders of image {number}, as its template has."
            )
            raise InvalidRequestError(problem, param)
        placed.append(Image(image.key, rows, image.inputs))
        start += len(rows)
    return tuple(placed)


def after_truncation(images: Sequence[Image], dropped: int) -> list[Image]:
    """Those that are left once so many tokens are taken off the front."""
    if any(image.rows[0] < dropped <= image.rows[-1] for image in images):
        message = "'truncate_prompt_tokens' would cut through an image. Keep more tokens, or fewer."
        raise InvalidRequestError(message, "truncate_prompt_tokens")
    return [
        Image(image.key, [row - dropped for row in image.rows], image.inputs)
        for image in images
        if image.rows[0] >= dropped
    ]
