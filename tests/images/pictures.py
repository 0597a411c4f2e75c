"""Pictures, and the ways that requests carry them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image


def picture(seed, width=200, height=150):
    """Coarse noise, so that it is still itself once a processor has shrunk it."""
    cells = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST)


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def claiming(width, height):
    """A PNG whose header lies, so that decoding it could only report damage."""
    file = file_of(picture(0))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def url_of(image):
    return image if isinstance(image, str) else f"data:image/png;base64,{base64_of(image)}"


def user(*pieces):
    """In transformers' form, which `LLM.chat` takes too."""
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each}
        for each in pieces
    ]
    return {"role": "user", "content": parts}


def chat_part(image, **fields):
    return {"type": "image_url", "image_url": {"url": url_of(image), **fields}}


def responses_part(image):
    return {"type": "input_image", "image_url": url_of(image), "detail": "auto"}


def anthropic_block(image):
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": base64_of(image)},
    }


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
