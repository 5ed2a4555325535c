"""Image files → pixels."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from support.errors import UserError

ImageSource = str | Path | Image.Image
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # by default, 1 MB of metadata makes a PNG unreadable


@contextmanager
def open_image_file(path: str | Path) -> Iterator[ImageFile.ImageFile]:
    """Open an image. Any failure to decode it inside the block is a UserError."""
    try:
        with Image.open(path) as image:
            if Image.MAX_IMAGE_PIXELS and image.width * image.height > Image.MAX_IMAGE_PIXELS:
                raise ValueError(f"{image.width}x{image.height} exceeds limit of {Image.MAX_IMAGE_PIXELS} pixels")
            yield image
    except Exception as error:  # decoders raise many types
        raise UserError(f"cannot read image {path}: {error}") from None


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
    """Read a file, or convert a copy of a Pillow image."""
    if isinstance(source, Image.Image):
        return convert_to_rgb(source.copy())
    with open_image_file(source) as file:
        return convert_to_rgb(file)
