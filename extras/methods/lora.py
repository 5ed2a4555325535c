"""Per-domain low-rank adaptation (Hu et al., 2021). It cannot forget, as long as a question's domain is known.

From the second domain on the encoder is frozen, and each linear layer has W + (α / r) B A for that domain alone.
--weight is α / r, and --rank is r. B starts at 0, and A as nn.Linear's weight does.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from support.config import Config, declare_flag
from train import Step


@dataclass(frozen=True)
class LoRAConfig(Config):
    rank: int = declare_flag(8, "r, the rank of each layer's update", positive=True)


class LoRA(Step):
    name = "lora"
    weight = 32.0
    used_flags = ("weight", "rank")  # no other flag of the objective affects it
    config_class = LoRAConfig
    plain_first_domain = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.t == 0:
            return
        self.student.vilt.requires_grad_(False)
        device = self.student.device
        for name, layer in self.student.vilt.named_modules():
            if isinstance(layer, nn.Linear):
                bound = layer.in_features**-0.5
                a = torch.empty(self.args.rank, layer.in_features).uniform_(-bound, bound).to(device)
                b = torch.zeros(layer.out_features, self.args.rank, device=device)
                self.student.offsets[self.t].add_offset(f"{name}.weight", b, a, scale=self.args.weight)
