"""The hooks that torch keeps on modules and parameters."""

from collections.abc import Iterable

HOOK_KINDS = ("_forward", "_forward_pre", "_backward", "_backward_pre", "_post_accumulate_grad")


def find_hook_ids(owners: Iterable[object]) -> set[int]:
    return {hook_id for owner in owners for kind in HOOK_KINDS for hook_id in getattr(owner, f"{kind}_hooks", ()) or ()}
