"""Checks that a run's files hold what an added method computed. The paper's methods always pass them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from data import collate_batch
from model import VQAModel
from storage.checkpoints import build_model, get_model_state
from storage.checksums import compute_weight_checksum
from storage.log import STEP_FIELDS
from support.errors import UserError

# Where torch keeps the hooks of a module or a parameter.
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
GRADIENT_HOOKS = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")


class DomainEnd(NamedTuple):
    """The state in which `end_domain` left the model."""

    keeps_weights: bool = True  # they are still those of the last step
    is_restorable: bool = True  # a checkpoint reproduces it


def merge_terms(terms: dict[str, Tensor], penalty_terms: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the union of the two, each of whose keys must be new to the loss and to log.jsonl."""
    for key in penalty_terms:
        if key in terms or key in STEP_FIELDS:
            raise UserError(f"penalty() returned the key '{key}', which the loss or the log already has: rename it")
    return terms | penalty_terms


def find_parameters(loss: Tensor) -> set[nn.Parameter]:
    """Return the trainable parameters on which `loss` depends, from its autograd graph."""
    visited_nodes: set[Any] = {None}
    pending_nodes: list[Any] = [loss.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if node not in visited_nodes:
            visited_nodes.add(node)
            pending_nodes += [child for child, _ in node.next_functions]
    leaves = [getattr(node, "variable", None) for node in visited_nodes]
    return {leaf for leaf in leaves if isinstance(leaf, nn.Parameter)}


def check_answer_parameters(step: Any, terms: dict[str, Tensor]) -> None:
    """Refuse a cross-entropy that depends on a parameter other than the encoder's, the heads' and the offsets'."""
    student = step.student
    encoder_names = dict(step.teacher.model.vilt.named_parameters())  # as they were before the step's __init__
    stored_parameters = {parameter for name, parameter in student.vilt.named_parameters() if name in encoder_names}
    stored_parameters |= {*student.heads.parameters(), *student.offsets.parameters()}
    answer_loss = terms["ce"] if "ce" in terms else torch.stack(list(terms.values()))
    if own_parameters := find_parameters(answer_loss) - stored_parameters:
        names = [name for name, parameter in step.named_parameters() if parameter in own_parameters]
        raise UserError(
            f"the answers of --method {step.args.method} depend on its own parameter {', '.join(names)}, which "
            "checkpoints do not hold and evaluation does not use: make it an offset of an encoder weight "
            "(docs/methods.md), or keep it out of the term 'ce'"
        )


def find_hooks(model: VQAModel, kinds: tuple[str, ...]) -> set[int]:
    """Return the ids of the hooks of `kinds` on the model's modules and parameters."""
    owners = [*model.modules(), *model.parameters()]
    return {hook_id for owner in owners for kind in kinds for hook_id in getattr(owner, kind, None) or ()}


@torch.no_grad()
def is_restorable(model: VQAModel) -> bool:
    """Return whether a model built from a checkpoint of `model` gives its logits on a probe input, in every domain."""
    try:
        restored_model = build_model(model.processor, "bf16" if model.use_bf16 else "fp32", get_model_state(model))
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


def call_end_domain(step: Any) -> DomainEnd:
    """Call `step.end_domain`, and report what it leaves.

    No checkpoint holds a hook. Only forward hooks from before `end_domain` may remain, if they change no answer:
    they read activations for this step, and the next step registers its own.
    """
    if not step.args.is_added_method:
        step.end_domain()
        return DomainEnd()
    student = step.student
    reading_hooks = find_hooks(student, FORWARD_HOOKS)
    checksum = compute_weight_checksum(student.parameters())
    step.end_domain()
    has_lasting_hooks = not find_hooks(student, FORWARD_HOOKS + GRADIENT_HOOKS) <= reading_hooks
    keeps_weights = compute_weight_checksum(student.parameters()) == checksum
    return DomainEnd(keeps_weights, is_restorable=not has_lasting_hooks and is_restorable(student))
