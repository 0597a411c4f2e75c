"""Files become the pixels that a viewer would show on a white page."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from tailrace.errors import InvalidRequestError
from tailrace.service.images.reader import decode, measure
from tailrace.service.images.sources import ImageSource
from tests.images.pictures import claiming, file_of, picture

SOURCE = ImageSource(None, "image")
PICTURE = picture(0, 64, 48)


def pixels(data):
    width, height = measure(SOURCE, data)
    image = decode(SOURCE, data)
    assert (image.mode, sorted(image.size)) == ("RGB", sorted((width, height)))
    return np.asarray(image)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF"])
def test_the_first_frame_of_a_lossless_file(format):
    for more in {}, {"save_all": True, "append_images": [picture(1, 64, 48)]}:
        assert np.array_equal(pixels(file_of(PICTURE, format, lossless=True, **more)), PICTURE)


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg(mode):
    grey = Image.new("RGB", (16, 16), (90, 90, 90))
    assert np.array_equal(pixels(file_of(grey.convert(mode), "JPEG", quality=100)), grey)


def test_grey_of_any_depth():
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    for array in levels.astype(np.uint8), levels * 257:
        assert np.array_equal(pixels(file_of(Image.fromarray(array))), np.dstack([levels] * 3))
    assert np.array_equal(pixels(file_of(Image.fromarray(levels > 9))), np.dstack([(levels > 9) * 255] * 3))


def test_transparency_shows_white():
    layers = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 51]]], np.uint8))
    for image in (
        layers,
        file_of(layers),
        file_of(layers.convert("LA")),
        file_of(layers, "WEBP", lossless=True),
    ):
        assert pixels(image).tolist() == [[[255] * 3, [0] * 3, [204] * 3]]
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 9, 9, 20, 20, 20])
    deep = Image.fromarray(np.array([[0, 20 * 257]], np.uint16))
    for image, format in (palette, "PNG"), (palette, "GIF"), (deep, "PNG"):
        assert pixels(file_of(image, format, transparency=0)).tolist() == [[[255] * 3, [20] * 3]]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for format in "JPEG", "PNG", "WEBP":
        PICTURE.save(path := tmp_path / format, format, exif=exif)
        with Image.open(path) as opened:
            upright = ImageOps.exif_transpose(opened)
        assert upright.size == ((48, 64) if orientation > 4 else (64, 48))
        assert np.array_equal(pixels(path.read_bytes()), upright)


@pytest.mark.parametrize("format", ["BMP", "TIFF", "ICO", "EPS", "PPM"])
def test_no_other_decoder_is_reachable(format):
    with pytest.raises(InvalidRequestError, match="not a PNG, JPEG, WebP or GIF"):
        measure(SOURCE, file_of(PICTURE, format))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_cut_short(format):
    file = file_of(PICTURE, format)
    with pytest.raises(InvalidRequestError, match="is damaged"):
        pixels(file[: len(file) * 3 // 4])


@pytest.mark.parametrize(
    ("size", "words"), [((8193, 8192), "pixels"), ((60000, 60000), "pixels"), ((2, 401), "times the other")]
)
def test_limits_need_only_the_header(size, words):
    with pytest.raises(InvalidRequestError, match=words):
        measure(SOURCE, claiming(*size))
