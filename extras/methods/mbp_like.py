"""A reconstruction of MBP, a competitor in Table 1. It distils rankings of samples and of answers."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from data import Batch
from extras.methods.ecd import compute_cosine_matrix
from train import Step


def compute_soft_ranks(values: Tensor, kappa: float) -> Tensor:
    """R_κ(v)_i = mean_j sigmoid((v_j − v_i) / κ) in each row: about the fraction of values above v_i."""
    return ((values[:, None, :] - values[:, :, None]) / kappa).sigmoid().mean(dim=2)


def drop_diagonal(matrix: Tensor) -> Tensor:
    """(B, B) → (B, B − 1). In the flattened matrix, diagonal entries are B + 1 apart."""
    B = len(matrix)
    return matrix.flatten()[1:].view(B - 1, B + 1)[:, :-1].reshape(B, B - 1)


def compute_ranking_losses(f: Tensor, f_hat: Tensor, z: Tensor, z_hat: Tensor) -> tuple[Tensor, Tensor]:
    """How far the student reorders each sample's neighbours in the batch, and the teacher's top 10 answers."""
    c, c_hat = (compute_soft_ranks(drop_diagonal(compute_cosine_matrix(x)), 0.1) for x in (f, f_hat))
    top_indices = z_hat.topk(min(10, z.shape[1]), dim=1).indices
    r, r_hat = (compute_soft_ranks(x.gather(1, top_indices), 1) for x in (z, z_hat))
    return (c - c_hat).square().sum() / max(c.numel(), 1), F.mse_loss(r, r_hat)  # a batch of one has no neighbours


class MBPLike(Step):
    """Our reconstruction of model behaviour preserving (Liu et al., 2022), from its abstract."""

    name = "mbp-like"
    weight = 100.0
    used_flags = ("weight",)  # no other flag of the objective affects it
    pairwise_terms = ("neighbours",)
    plain_first_domain = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.old_head_indices = list(range(self.t))[-1:]  # the previous head is distilled and trains, as in SCD
        self.student.heads[-2:].requires_grad_(True)

    def penalty(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        f_hat = self.teacher.recall_features(batch)
        z, z_hat = self.compute_old_logits(self.t - 1, features, f_hat)
        neighbor_loss, answer_loss = compute_ranking_losses(features, f_hat, z, z_hat)
        return {"neighbours": self.args.weight * neighbor_loss, "answers": self.args.weight * answer_loss}
