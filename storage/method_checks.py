"""Checks that a run's files hold what an added method computed. The paper's methods always pass them."""

from torch import Tensor

from storage.log import STEP_FIELDS
from support.errors import UserError


def merge_terms(terms: dict[str, Tensor], penalty_terms: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the union of the two, each of whose keys must be new to the loss and to log.jsonl."""
    for key in penalty_terms:
        if key in terms or key in STEP_FIELDS:
            raise UserError(f"penalty() returned the key '{key}', which the loss or the log already has: rename it")
    return terms | penalty_terms
