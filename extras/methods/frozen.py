"""A frozen encoder: from the second domain on, only the new head trains. It cannot forget."""

from typing import Any

from train import Step


class Frozen(Step):
    name = "frozen"
    used_flags = ()  # no flag of the objective affects it
    plain_first_domain = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.t:
            self.student.vilt.requires_grad_(False)
