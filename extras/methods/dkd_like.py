"""A reconstruction of DKD, a competitor in Table 1. K is ECD's divergence; F and F̂ are as there."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch
from extras.methods.ecd import compute_correlation_kl
from train import Step, gather


class DKDLike(Step):
    """Our reconstruction of dual distillation (Chen et al., 2022), from its outline:  K(F̂, F) + 0.1 K(F_E, F).

    The second teacher E is an expert: a copy that learns the new domain alongside, with cross-entropy
    alone, and is dropped afterwards.
    """

    name = "dkd-like"
    weight = 1000.0
    used_flags = ("weight",)  # no other flag of the objective affects it
    pairwise_terms = ("old", "new")
    plain_first_domain = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.t:
            self.expert = copy.deepcopy(self.student)

    def penalty(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        f_expert = gather(self.expert(batch))
        return {
            "old": self.args.weight * compute_correlation_kl(features, self.teacher.recall_features(batch)),
            "new": self.args.weight * 0.1 * compute_correlation_kl(features, f_expert),
            "expert_ce": F.cross_entropy(self.expert.heads[self.t](f_expert), self.get_labels(batch)),
        }

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        if self.t and self.args.clip:
            torch.nn.utils.clip_grad_norm_(self.expert.parameters(), self.args.clip)
        super().update(optimizer)
