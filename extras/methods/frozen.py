"""A frozen encoder: from the second domain on, only the new head trains. It cannot forget."""

from dataclasses import dataclass
from typing import Any

from support.config import Config, declare_flag
from train import Step


@dataclass(frozen=True)
class UnweightedConfig(Config):
    weight: float | None = declare_flag(None, "unused", terms=[])


class Frozen(Step):
    name = "frozen"
    config_class = UnweightedConfig
    plain_first_domain = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.t:
            self.student.vilt.requires_grad_(False)
