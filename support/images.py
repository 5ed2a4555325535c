"""Image files → pixels."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from support.errors import UserError

ImageSource = str | Path | Image.Image
COPY_LOCK = threading.Lock()  # a Pillow image has one file position
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # by default, 1 MB of metadata makes a PNG unreadable


def copy_image(image: Any) -> Image.Image:
    """An image that is not decoded yet is opened again, so that it keeps no pixels and is read as its file would be."""
    with COPY_LOCK:
        if image._im is not None:
            return image.copy()
        if image.fp is None:
            raise ValueError("its file is closed: pass its path, or call load() before closing it")
        image.fp.seek(0)
        reopened_image = Image.open(io.BytesIO(image.fp.read()))
    reopened_image.seek(image.tell())  # the frame
    return reopened_image


@contextmanager
def open_image_file(source: ImageSource) -> Iterator[Image.Image]:
    """Open a file, or a copy of a Pillow image. Any failure to decode it inside the block is a UserError."""
    try:
        with copy_image(source) if isinstance(source, Image.Image) else Image.open(source) as image:
            pixel_limit = Image.MAX_IMAGE_PIXELS if image.format else None  # a copy of decoded pixels has no format
            if pixel_limit and image.width * image.height > pixel_limit:
                raise ValueError(f"{image.width}x{image.height} exceeds limit of {pixel_limit} pixels")
            yield image
    except Exception as error:  # decoders raise many types
        raise UserError(f"cannot read image {source}: {error}") from None


def stretch_to_8_bits(image: Image.Image) -> Image.Image:
    """Map the minimum value to 0 and the maximum to 255. Alpha is kept; a non-finite value becomes 0."""
    values = np.array(image, dtype=np.float64)
    colors = values[..., :-1] if image.mode == "RGBA" else values
    finite_values = colors[np.isfinite(colors)]
    minimum = finite_values.min(initial=np.inf)
    value_range = finite_values.max(initial=-np.inf) - minimum
    colors[...] = 255 * (colors - minimum) / value_range if value_range > 0 else 0
    return Image.fromarray(np.nan_to_num(values, posinf=0, neginf=0).round().astype(np.uint8))


def convert_to_rgb(file: Image.Image) -> Image.Image:
    """Return an RGB image: upright, 8 bits deep, and white where it is transparent."""
    tiles = getattr(file, "tile", ())  # how an unloaded file is encoded
    has_16_bit_color = file.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in tiles)
    file.load()
    with suppress(Exception):  # invalid EXIF data can raise, also after the pixels have been transposed
        ImageOps.exif_transpose(file, in_place=True)
    image = file
    if has_16_bit_color or image.mode.startswith(("I", "F")):
        image = stretch_to_8_bits(image)
    is_opaque_rgba = image.mode == "RGBA" and image.getchannel("A").getextrema()[0] == 255  # as in CLEVR
    if image.has_transparency_data and not is_opaque_rgba:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def open_image(source: ImageSource) -> Image.Image:
    with open_image_file(source) as file:
        return convert_to_rgb(file)
