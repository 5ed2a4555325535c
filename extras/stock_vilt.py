"""Load transformers' own ViLT and processor, and check that the processor can read some images."""

__lazy_modules__ = ["transformers"]

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

from support.backbone import load_vilt
from support.errors import UserError
from support.images import open_image_file


def load_stock_vilt(name_or_path: str | Path) -> tuple[Any, Any]:
    """Return a ViltModel and a ViltProcessor that give the model the tokens and the patches that train.py does."""
    vilt, _ = load_vilt(name_or_path)
    vilt.config.max_image_length = -1  # a positive one would drop random patches
    processor = transformers.ViltProcessor.from_pretrained(name_or_path)
    processor.tokenizer.model_max_length = vilt.config.max_position_embeddings  # for truncation=True
    processor.tokenizer.split_special_tokens = True  # "[SEP]" in a question is text
    return vilt, processor


def check_image_headers(paths: Iterable[str], image_processor: Any) -> None:
    """Refuse a missing file, an unknown format, and a shape that `image_processor` would resize to no pixels."""
    max_long_side = int(1333 / 800 * image_processor.size["shortest_edge"])
    for path in paths:
        with open_image_file(path) as image:
            width, height = image.size
        if max_long_side * min(width, height) / max(width, height) + 0.5 < image_processor.size_divisor:
            raise UserError(f"transformers cannot resize {path}, of {width}x{height} pixels: pad it, or use train.py")
