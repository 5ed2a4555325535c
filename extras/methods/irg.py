"""IRG, a competitor in Table 1, in our adaptation to VQA.

F is the student's features (B, M) and z its logits on the previous head. A hat marks the teacher.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch
from model import VQAModel
from support.attention import compute_row_boundaries
from train import Step, gather


def normalize_by_max(distances: Tensor) -> Tensor:
    """Gradient flows through the maximum too. With it held constant, training on the toy collapses."""
    return distances / distances.max().clamp(min=1e-12)


def compute_irg_edges(x: Tensor) -> Tensor:
    """A(X)_ij = ‖x_i − x_j‖², over the largest such value.  (B, M) → (B, B)."""
    return normalize_by_max((x[:, None] - x).square().sum(dim=2))


def compute_irg_transformation(x: Tensor, y: Tensor) -> Tensor:
    """Λ(X, Y)_i = ‖x_i − y_i‖², over the largest such value.  (B, M) twice → (B,)."""
    return normalize_by_max((x - y).square().sum(dim=1))


class IRG(Step):
    """Instance relationship graph (Liu et al., 2019):  0.1 mse(z, ẑ) + 5 mse(A(F), A(F̂)) + 5 mse(Λ, Λ̂).

    Λ compares [CLS] after the middle block and after the last. Hooks record both, so the teacher runs
    in every step and --compile has no effect.
    """

    name = "irg"
    weight = 3.0
    used_flags = ("weight",)  # no other flag of the objective affects it
    pairwise_terms = ("edge", "transformation")
    plain_first_domain = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.old_head_indices = list(range(self.t))[-1:]  # the previous head is distilled and trains, as in SCD
        self.student.heads[-2:].requires_grad_(True)
        self.activations: dict[torch.nn.Module, Tensor] = {}  # the latest input of each hooked layer norm
        for model in (self.student, self.teacher.model) if self.t else ():
            for layer in self.get_hooked_layers(model):
                layer.register_forward_pre_hook(self.record_input)

    def record_input(self, layer: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        self.activations[layer] = inputs[0]

    @staticmethod
    def get_hooked_layers(model: VQAModel) -> tuple[torch.nn.Module, torch.nn.Module]:
        layers = model.vilt.encoder.layer
        return layers[len(layers) // 2].layernorm_before, model.vilt.layernorm

    def compute_transformation(self, model: VQAModel, batch: Batch) -> Tensor:
        # `middle` holds all real tokens, and `last` only [CLS].
        middle, last = (self.activations.pop(layer) for layer in self.get_hooked_layers(model))
        token_counts = torch.tensor(batch.token_counts).to(model.device, non_blocking=True)
        cls_indices = compute_row_boundaries(token_counts)[:-1]
        return compute_irg_transformation(gather(middle.index_select(0, cls_indices)), gather(last))

    def penalty(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        weight = self.args.weight
        f_hat = gather(self.teacher.model(batch))
        transformation = self.compute_transformation(self.student, batch)
        teacher_transformation = self.compute_transformation(self.teacher.model, batch)
        return {
            "vertex": weight * 0.1 * F.mse_loss(*self.compute_old_logits(self.t - 1, features, f_hat)),
            "edge": weight * 5 * F.mse_loss(compute_irg_edges(features), compute_irg_edges(f_hat)),
            "transformation": weight * 5 * F.mse_loss(transformation, teacher_transformation),
        }
