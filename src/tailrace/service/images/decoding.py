"""An image file's header, and then its pixels: upright, in 8-bit RGB, on white."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tailrace.service.images import limits
from tailrace.service.images.sources import ImageSource

# Pillow has dozens of other decoders, and some of them run programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def measure(source: ImageSource, data: bytes | Image.Image) -> tuple[int, int]:
    """The width and height, checked. Only the header is read."""
    width, height = _open(source, data).size
    if width * height > limits.MAX_PIXELS:
        raise source.error(f"is {width} by {height}, over the limit of {limits.MAX_PIXELS} pixels")
    if not 0 < max(width, height) <= limits.MAX_ASPECT * min(width, height):
        raise source.error(f"is {width} by {height}: a side may be 1 to {limits.MAX_ASPECT} times the other")
    return width, height


def decode(source: ImageSource, data: bytes | Image.Image) -> Image.Image:
    """Of an animation, the first frame."""
    image = _open(source, data)
    try:
        image.load()
        turn = None
        with suppress(Exception):  # Viewers show a photo whose EXIF is damaged, too.
            turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        image = _in_rgb(image)
    except Exception as error:  # The decoders have no errors in common.
        raise source.error(f"is damaged: {error!s:.200}") from None
    return image if turn is None else image.transpose(turn)


def _open(source: ImageSource, data: bytes | Image.Image) -> Image.Image:
    if isinstance(data, Image.Image):
        return data
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise source.error("is not a PNG, JPEG, WebP or GIF file") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise source.error(f"is over the limit of {limits.MAX_PIXELS} pixels") from None
    except Exception as error:
        raise source.error(f"is damaged: {error!s:.200}") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white rather than scale.
        levels = np.asarray(image)
        grey = (levels.clip(0, 65535) >> 8).astype(np.uint8)
        if isinstance(clear := image.info.get("transparency"), int):
            grey[levels == clear] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer, canvas = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas
