"""A run's .pt files, and the model that a checkpoint holds."""

import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from data import collate_batch
from model import VQAModel
from storage.migration import migrate_answers
from storage.results import Results, read_run_file
from support.backbone import build_uninitialized_vilt, load_processor
from support.distributed import get_device, resolve_precision
from support.errors import UserError
from support.processor import Processor

UNRESTORABLE_CAUSE = (
    "the method changed the model in a way that a checkpoint does not hold, such as by hooks or new modules; "
    "docs/methods.md shows how to give a domain parameters that are stored"
)


def load_torch_file(file: BinaryIO) -> Any:
    """A .pt file is a zip archive, whose CRCs torch.load does not check."""
    if corrupt_member := zipfile.ZipFile(file).testzip():
        raise ValueError(f"wrong CRC-32 in {corrupt_member}")
    file.seek(0)
    return torch.load(file, map_location="cpu")


def get_checkpoint_path(results: Results, domain_count: int) -> Path:
    return results.directory / f"{domain_count}-{results['order'][domain_count - 1]}.pt"


def read_checkpoint(results: Results, domain_count: int) -> dict[str, Any]:
    checkpoint = read_run_file(get_checkpoint_path(results, domain_count), load_torch_file)
    for domain, answers in checkpoint["answers"].items():
        checkpoint["answers"][domain] = migrate_answers(answers, results.settings)
    return checkpoint


def build_model(processor: Processor, precision: str, checkpoint: dict[str, Any] | None = None) -> VQAModel:
    """Return the model of `checkpoint` on this process's device, or without one, an uninitialized model."""
    vilt = build_uninitialized_vilt(processor.config)
    model = VQAModel(vilt, processor, use_bf16=resolve_precision(precision) == "bf16")
    if checkpoint:
        for k, (domain, answers) in enumerate(checkpoint["answers"].items()):
            model.add_head(domain, answers)
            model.offsets[k].allocate_offsets(checkpoint["model"], f"offsets.{k}.")
        try:
            model.load_state_dict(checkpoint["model"])
        except RuntimeError:  # other keys or shapes
            raise UserError(f"cannot restore the run's model: {UNRESTORABLE_CAUSE}") from None
    return model.to(get_device())


def load_model(results: Results, domain_count: int | None = None) -> VQAModel:
    """Return the model that gave the run's accuracies after `domain_count` domains (default: all finished)."""
    checkpoint = read_checkpoint(results, domain_count or len(results.finished_domains))
    if checkpoint.get("unrestorable"):
        raise UserError(f"cannot restore the model of {results.directory}: {UNRESTORABLE_CAUSE}")
    return build_model(load_processor(results.directory / "backbone"), results.settings["precision"], checkpoint)


@torch.no_grad()
def is_restorable(model: VQAModel, checkpoint: dict[str, Any]) -> bool:
    """Return whether the model of `checkpoint` gives the logits of `model` on a probe input, for every domain."""
    try:
        restored_model = build_model(model.processor, "bf16" if model.use_bf16 else "fp32", checkpoint)
    except UserError:
        return False
    p = model.processor.config.patch_size
    patches = torch.randint(256, (2, 2, p, p, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    token_ids, text_lengths = model.processor.tokenize_questions(["what is it?"])
    batch = collate_batch(torch.arange(1), token_ids, text_lengths, [patches]).to(model.device)
    for domain in model.answers_by_domain:
        logits, restored_logits = (candidate.compute_logits(batch, domain) for candidate in (model, restored_model))
        if not torch.allclose(logits, restored_logits, atol=1e-5):
            return False
    return True
