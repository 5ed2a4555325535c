"""The hooks that torch keeps on modules and parameters."""

from collections.abc import Iterable

HOOK_ATTRIBUTES = ["_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"]
HOOK_ATTRIBUTES += ["_post_accumulate_grad_hooks"]  # only parameters have these


def find_hook_ids(owners: Iterable[object]) -> set[int]:
    return {hook_id for owner in owners for name in HOOK_ATTRIBUTES for hook_id in getattr(owner, name, ()) or ()}
