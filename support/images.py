"""Image files → pixels, and the verification of image files before training."""

import hashlib
import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from support.distributed import gather_objects, get_cpu_count, get_rank, get_world_size
from support.errors import UserError
from support.progress import show_progress

PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # by default, 1 MB of metadata makes a PNG unreadable
FILES_PER_TASK = 64
LISTED_FILE_COUNT = 5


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
    colours = values[..., :-1] if image.mode == "RGBA" else values
    finite_values = colours[np.isfinite(colours)]
    minimum = finite_values.min(initial=np.inf)
    value_range = finite_values.max(initial=-np.inf) - minimum
    colours[...] = 255 * (colours - minimum) / value_range if value_range > 0 else 0
    return Image.fromarray(np.nan_to_num(values, posinf=0, neginf=0).round().astype(np.uint8))


def open_image(path: str | Path) -> Image.Image:
    """Return an RGB image: upright, 8 bits deep, and white where it is transparent."""
    with open_image_file(path) as file:
        has_16_bit_colour = file.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in file.tile)
        file.load()
        with suppress(Exception):  # invalid EXIF data can raise, also after the pixels have been transposed
            ImageOps.exif_transpose(file, in_place=True)
        image: Image.Image = file
        if has_16_bit_colour or image.mode.startswith(("I", "F")):
            image = stretch_to_8_bits(image)
        is_opaque_rgba = image.mode == "RGBA" and image.getchannel("A").getextrema()[0] == 255  # as in CLEVR
        if image.has_transparency_data and not is_opaque_rgba:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


class ImageVerifier:
    """Decodes image files and computes their CRC-32. A file whose path, size and times are known is skipped."""

    def __init__(self, crc_by_signature: dict[str, int]) -> None:
        self.crc_by_signature = crc_by_signature

    def verify_file(self, path: str) -> tuple[str, int | UserError]:
        """Return the file's signature, and its CRC-32 or the decoding error."""
        status = os.stat(path)
        identity = repr((os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        signature = hashlib.blake2b(identity.encode(), digest_size=8).hexdigest()
        if signature in self.crc_by_signature:
            return signature, self.crc_by_signature[signature]
        try:
            with open_image_file(path) as image:
                image.draft(None, (1, 1))  # a JPEG is still read to its end, at an eighth of the resolution
                image.load()
        except UserError as error:
            return signature, error
        return signature, zlib.crc32(Path(path).read_bytes())

    def verify_chunk(self, paths: Sequence[str]) -> dict[str, tuple[str, int | UserError]]:
        return {path: self.verify_file(path) for path in paths}

    def compute_checksums(self, paths: Sequence[str]) -> dict[str, int]:
        """Verify `paths` on all ranks and CPUs, and return each file's CRC-32. Unreadable files are one UserError."""
        chunks = list(itertools.batched(paths[get_rank() :: get_world_size()], FILES_PER_TASK))
        outcomes = {}
        executor = ThreadPoolExecutor(get_cpu_count())
        try:
            for chunk in show_progress(executor.map(self.verify_chunk, chunks), "verifying images", len(chunks)):
                outcomes.update(chunk)
        finally:
            executor.shutdown(cancel_futures=True)

        crc_by_path = {}
        errors = []
        for shard in gather_objects(outcomes):
            for path, (signature, outcome) in shard.items():
                if isinstance(outcome, UserError):
                    errors.append(str(outcome))
                else:
                    crc_by_path[path] = outcome
                    self.crc_by_signature[signature] = outcome
        if errors:
            examples = "; ".join(sorted(errors)[:LISTED_FILE_COUNT])
            raise UserError(f"replace {len(errors)} unreadable image(s), or remove their questions: {examples}")
        return crc_by_path
