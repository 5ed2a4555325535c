"""The hooks that torch keeps on modules and parameters."""

from collections.abc import Iterable
from typing import Any

MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
PARAMETER_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def find_hook_ids(owners: Iterable[Any], attributes: tuple[str, ...] = MODULE_HOOKS) -> set[int]:
    return {hook_id for owner in owners for name in attributes for hook_id in getattr(owner, name) or ()}
