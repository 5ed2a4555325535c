"""Checks that a run's files hold what an added method computed. The paper's methods always pass them."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from data import collate_batch
from model import VQAModel
from storage.checkpoints import UNRESTORABLE_MESSAGE, build_model, get_model_state
from storage.checksums import compute_weight_checksum
from storage.log import STEP_FIELDS
from support.errors import UserError
from support.hooks import find_hook_ids


def merge_terms(terms: dict[str, Tensor], penalty_terms: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the union of the two, each of whose keys must be new to the loss and to log.jsonl."""
    for key in penalty_terms:
        if key in terms or key in STEP_FIELDS:
            raise UserError(f"penalty() returned the key '{key}', which the loss or the log already has: rename it")
    return terms | penalty_terms


def mark_penalty_terms(step: Any) -> None:
    """Make `step.penalty` mark its terms in the autograd graph, so that they are known whichever `forward` calls it."""
    penalty = step.penalty

    def compute_marked_terms(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
        terms = penalty(*args, **kwargs)
        for node in filter(None, (term.grad_fn for term in terms.values())):
            node.metadata["is_penalty"] = True
        return terms

    step.penalty = compute_marked_terms


def find_parameters(loss: Tensor) -> set[Tensor]:
    """Return the trainable parameters on which `loss` depends, other than through a term of `penalty`."""
    visited_nodes: set[Any] = {None}
    pending_nodes: list[Any] = [loss.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if node not in visited_nodes and "is_penalty" not in node.metadata:
            visited_nodes.add(node)
            pending_nodes += [child for child, _ in node.next_functions]
    return {node.variable for node in visited_nodes if isinstance(getattr(node, "variable", None), nn.Parameter)}


def find_training_only_tensors(step: Any) -> set[Tensor]:
    """Return the parameters and buffers of the attributes that `step.training_only` lists."""
    prefixes = tuple(f"{attribute}." for attribute in step.training_only)
    return {tensor for name, tensor in step.state_dict(keep_vars=True).items() if f"{name}.".startswith(prefixes)}


def check_answer_parameters(step: Any, terms: dict[str, Tensor]) -> None:
    """Refuse an answer's loss that depends on a parameter which is neither stored nor declared as training-only."""
    student = step.student
    encoder_names = dict(step.teacher.model.vilt.named_parameters())  # as they were before the step's __init__
    stored_parameters = {parameter for name, parameter in student.vilt.named_parameters() if name in encoder_names}
    stored_parameters |= {*student.heads.parameters(), *student.offsets.parameters()}
    answer_loss = terms["ce"] if "ce" in terms else torch.stack(list(terms.values()))
    if own_parameters := find_parameters(answer_loss) - stored_parameters - find_training_only_tensors(step):
        names = [name for name, parameter in step.named_parameters() if parameter in own_parameters]
        raise UserError(
            f"the answer's loss in --method {step.args.method} depends on parameters of its own, which checkpoints "
            "do not hold and evaluation does not use. If the answers need them, make them offsets (docs/methods.md). "
            f"Otherwise list the step's attributes that hold them: training_only = {json.dumps(names)}"
        )


def call_end_domain(step: Any, results: dict[str, Any]) -> None:
    """Call `step.end_domain`, which must leave no new hook. A first domain whose weights it changes is not plain."""
    student = step.student
    hook_ids = find_hook_ids([*student.modules(), *student.parameters()])
    is_plain_first_domain = step.t == 0 and results["plain_first_domain"]
    checksum = compute_weight_checksum(student.parameters()) if is_plain_first_domain else None
    step.end_domain()
    if find_hook_ids([*student.modules(), *student.parameters()]) - hook_ids:
        raise UserError(
            f"end_domain of --method {step.args.method} adds a hook, which no checkpoint holds: register it in "
            "__init__, from tensors in self.memory, and repeat the command, which continues after the last epoch"
        )
    if is_plain_first_domain:
        results["plain_first_domain"] = compute_weight_checksum(student.parameters()) == checksum


@torch.no_grad()
def rebuild_student(step: Any) -> VQAModel:
    """Return the model that the student's checkpoint holds. Under an added method, check that both answer alike."""
    student = step.eval().student
    dropped_tensors = find_training_only_tensors(step)
    weights = {key: x for key, x in student.state_dict(keep_vars=True).items() if x not in dropped_tensors}
    model = build_model(student.processor, step.args.precision, get_model_state(student) | {"model": weights})
    if not step.args.is_added_method:
        return model

    p = model.processor.config.patch_size
    patches = torch.randint(256, (2, 2, p, p, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    token_ids, text_lengths = model.processor.tokenize_questions(["what is it?"])
    batch = collate_batch(torch.arange(1), token_ids, text_lengths, [patches]).to(model.device)
    for domain in model.answers_by_domain:
        logits, expected_logits = (candidate.compute_logits(batch, domain) for candidate in (model, student))
        if not torch.allclose(logits, expected_logits, atol=1e-5, equal_nan=True):
            raise UserError(UNRESTORABLE_MESSAGE)
    return model
