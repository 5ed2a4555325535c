"""Load pretrained models with transformers, from a directory or the Hugging Face hub."""

__lazy_modules__ = ["transformers", "transformers.initialization"]  # they take seconds, which --help must not wait for

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from support.errors import UserError, get_first_line
from support.processor import Processor

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
MERGE_REMEDY = "merge any adapter into the weights and save them again"
PROCESSOR_REMEDY = "add the original model's, with ViltProcessor.from_pretrained(ORIGINAL).save_pretrained(DIRECTORY)"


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
    """Load float32 weights. transformers would initialise a missing weight at random, and drop an unknown one.

    Both are errors. Only a task head, which lies outside the model's own modules, may be dropped.
    """
    configure_transformers()
    model, loading_info = model_class.from_pretrained(name_or_path, dtype=torch.float32, output_loading_info=True)
    missing_keys = sorted(key for key in loading_info["missing_keys"] if not key.endswith("num_batches_tracked"))
    if missing_keys:
        raise ValueError(f"{len(missing_keys)} weights are missing, such as {missing_keys[0]}")
    own_modules = {model.base_model_prefix, *dict(model.named_children())}
    if dropped_keys := sorted(key for key in loading_info["unexpected_keys"] if key.split(".")[0] in own_modules):
        raise ValueError(f"{len(dropped_keys)} weights would be dropped, such as {dropped_keys[0]}: {MERGE_REMEDY}")
    return copy.deepcopy(model)  # its weights are mapped from the file, at an alignment that can change the rounding


def load_processor(name_or_path: str | Path) -> Processor:
    configure_transformers()
    with convert_loading_errors("--backbone", name_or_path):
        config = transformers.AutoConfig.from_pretrained(name_or_path)
        if config.model_type != "vilt":
            raise ValueError(f"it is a {config.model_type} model, not ViLT")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name_or_path)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers builds an empty one without files
            raise ValueError(f"it has no tokenizer files: {PROCESSOR_REMEDY}")
        try:
            return Processor(config, tokenizer, transformers.ViltImageProcessorPil.from_pretrained(name_or_path))
        except OSError:
            raise ValueError(f"it has no valid preprocessor_config.json: {PROCESSOR_REMEDY}") from None


def check_no_adapter_files(name_or_path: str | Path) -> None:
    for file_name in ADAPTER_FILES:
        with suppress(OSError):  # raised if the file does not exist
            if transformers.utils.cached_file(name_or_path, file_name):
                raise ValueError(f"its {file_name} would be ignored: {MERGE_REMEDY}, or remove the adapter's files")


def load_vilt(name_or_path: str | Path) -> tuple[Any, Processor]:
    """Return a pretrained ViltModel and its processor."""
    processor = load_processor(name_or_path)
    with convert_loading_errors("--backbone", name_or_path):
        processor.check_settings()
        check_no_adapter_files(name_or_path)
        return load_pretrained(transformers.ViltModel, name_or_path).eval(), processor


def build_uninitialized_vilt(config: Any) -> Any:
    with no_init_weights():
        return transformers.ViltModel(config).eval()
