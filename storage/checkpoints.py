"""A run's .pt files, and the model that a checkpoint holds."""

from pathlib import Path
from typing import Any

from model import VQAModel
from storage.migration import migrate_answers
from storage.results import Results, read_run_file
from support.backbone import build_uninitialized_vilt, load_processor
from support.distributed import get_device, resolve_precision
from support.errors import UserError
from support.processor import Processor

UNRESTORABLE_MESSAGE = (
    "cannot restore the model, since the method left a hook, a module or a replaced function on it, which no "
    "checkpoint holds. Remove that in end_domain, and use offsets or self.memory for what must last (docs/methods.md). "
    "If this stopped a run, repeat its command, which continues after the last epoch"
)


def get_checkpoint_path(results: Results, domain_count: int) -> Path:
    return results.directory / f"{domain_count}-{results['order'][domain_count - 1]}.pt"


def read_checkpoint(results: Results, domain_count: int) -> dict[str, Any]:
    checkpoint = read_run_file(get_checkpoint_path(results, domain_count))
    for domain, answers in checkpoint["answers"].items():
        checkpoint["answers"][domain] = migrate_answers(answers, results.settings)
    return checkpoint


def get_model_state(model: VQAModel) -> dict[str, Any]:
    """Return the keys of a checkpoint that `build_model` reads."""
    frozen_names = [name for name, parameter in model.vilt.named_parameters() if not parameter.requires_grad]
    return {"model": model.state_dict(), "answers": model.answers_by_domain, "frozen": frozen_names}


def build_model(processor: Processor, precision: str, checkpoint: dict[str, Any] | None = None) -> VQAModel:
    """Return the model of `checkpoint` on this process's device, or without one, an uninitialized model."""
    if checkpoint and checkpoint.get("unrestorable"):  # up to 0.4.0, such a run went on
        raise UserError(UNRESTORABLE_MESSAGE)
    vilt = build_uninitialized_vilt(processor.config)
    model = VQAModel(vilt, processor, use_bf16=resolve_precision(precision) == "bf16")
    if checkpoint:
        for k, (domain, answers) in enumerate(checkpoint["answers"].items()):
            model.add_head(domain, answers)
            model.offsets[k].allocate_offsets(checkpoint["model"], f"offsets.{k}.")
        try:
            model.load_state_dict(checkpoint["model"])
        except RuntimeError:  # other keys or shapes
            raise UserError(UNRESTORABLE_MESSAGE) from None
        if "frozen" in checkpoint:
            for name, parameter in vilt.named_parameters():
                parameter.requires_grad_(name not in checkpoint["frozen"])
    return model.to(get_device())


def load_model(results: Results, domain_count: int | None = None) -> VQAModel:
    """Return the model that gave the run's accuracies after `domain_count` domains (default: all finished)."""
    checkpoint = read_checkpoint(results, domain_count or len(results.finished_domains))
    return build_model(load_processor(results.directory / "backbone"), results.settings["precision"], checkpoint)
