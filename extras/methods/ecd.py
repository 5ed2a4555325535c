"""ECD, a competitor in Table 1, in our adaptation to VQA. F is the student's features (B, M), and F̂ the teacher's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch
from train import Step


def compute_cosine_matrix(features: Tensor) -> Tensor:
    unit = F.normalize(features, dim=1)
    return unit @ unit.T


def compute_correlation_kl(student_features: Tensor, teacher_features: Tensor, tau: float = 4) -> Tensor:
    """K(F̂, F) = τ² · mean over rows of KL(P(F̂) ‖ P(F)),  P = softmax(cosine similarities / τ)."""
    pair = student_features.double(), teacher_features.detach().double()  # K can be below float32's rounding
    log_p, log_p_hat = ((compute_cosine_matrix(f) / tau).log_softmax(dim=1) for f in pair)
    return tau**2 * F.kl_div(log_p, log_p_hat, reduction="batchmean", log_target=True).to(student_features.dtype)


class ECD(Step):
    """Estimation-based correlation distillation (Chen et al., 2021):  K(F̂, F) + Σ_k K(F̂ ⊙ (1 + U_k), F).

    Uniform noise U_k stands in for each model older than the teacher, with the bounds of the authors'
    one example.
    """

    name = "ecd"
    weight = 1000.0
    used_flags = ("weight",)  # no other flag of the objective affects it
    pairwise_terms = ("ecd",)

    def penalty(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        f_hat = self.teacher.recall_features(batch)
        noise = torch.empty(self.t - 1, *f_hat.shape).uniform_(-0.0443, 0.2230)
        older_features = f_hat * (1 + noise.to(f_hat.device, non_blocking=True))
        kl = torch.stack([compute_correlation_kl(features, target) for target in (f_hat, *older_features)])
        return {"ecd": self.args.weight * kl.sum()}
