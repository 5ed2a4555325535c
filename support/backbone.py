"""Load pretrained models with transformers, from a directory or the Hugging Face hub."""

__lazy_modules__ = ["transformers", "transformers.initialization"]  # they take seconds, which --help must not wait for

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from support.errors import UserError, get_first_line
from support.processor import Processor


def configure_transformers() -> None:
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or weights in a .bin file are downloaded twice
    transformers.logging.set_verbosity_error()  # it would list the unused language-model head
    transformers.logging.disable_progress_bar()


@contextmanager
def convert_loading_errors(flag: str, name_or_path: str | Path) -> Iterator[None]:
    """Raise any failure inside the block as a UserError that names `flag`."""
    try:
        yield
    except Exception as error:  # the hub, safetensors and transformers each have their own types
        reason = get_first_line(error)
        raise UserError(f"cannot load {flag} {name_or_path} (a directory or hub name): {reason}") from None


def load_pretrained(model_class: Any, name_or_path: str | Path) -> Any:
    """Load float32 weights. A missing weight is an error, since transformers would initialise it at random."""
    configure_transformers()
    model, loading_info = model_class.from_pretrained(name_or_path, dtype=torch.float32, output_loading_info=True)
    missing_keys = sorted(key for key in loading_info["missing_keys"] if not key.endswith("num_batches_tracked"))
    if missing_keys:
        raise ValueError(f"{len(missing_keys)} weights are missing, such as {missing_keys[0]}")
    return model


def load_processor(name_or_path: str | Path) -> Processor:
    configure_transformers()
    with convert_loading_errors("--backbone", name_or_path):
        config = transformers.AutoConfig.from_pretrained(name_or_path)
        if config.model_type != "vilt":
            raise ValueError(f"it is a {config.model_type} model, not ViLT")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name_or_path)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers builds an empty one without files
            raise ValueError("it has no tokenizer files")
        return Processor(config, tokenizer, transformers.ViltImageProcessorPil.from_pretrained(name_or_path))


def load_vilt(name_or_path: str | Path) -> tuple[Any, Processor]:
    """Return a pretrained ViltModel and its processor."""
    processor = load_processor(name_or_path)
    with convert_loading_errors("--backbone", name_or_path):
        processor.check_image_settings()
        return load_pretrained(transformers.ViltModel, name_or_path).eval(), processor


def build_uninitialized_vilt(config: Any) -> Any:
    with no_init_weights():
        return transformers.ViltModel(config).eval()
