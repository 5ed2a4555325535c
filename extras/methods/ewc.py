"""EWC, a competitor in Table 1. It penalises changes of the encoder's weights, as one flat vector θ."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch, Samples
from model import VQAModel
from support.config import Config, declare_flag
from support.distributed import sum_over_ranks
from train import Step


def get_encoder_parameters(model: VQAModel) -> list[Tensor]:
    return [parameter for parameter in model.vilt.parameters() if parameter.requires_grad]


def flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.nn.utils.parameters_to_vector(tensor.contiguous() for tensor in tensors)


def flatten_encoder_parameters(model: VQAModel) -> Tensor:
    return flatten_tensors(get_encoder_parameters(model))


def estimate_fisher(model: VQAModel, samples: Samples, sample_count: int, seed: int) -> Tensor:
    """H_i = mean over samples of (∂ log p(y | x) / ∂θ_i)², with y drawn from the newest head's own p.

    Gradients are squared one sample at a time: in a batch they would cancel first.
    """
    parameters = get_encoder_parameters(model)
    uniform_draws = torch.rand(len(samples), generator=torch.Generator().manual_seed(seed)).to(model.device)
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for batch in samples.iterate_shard("Fisher", sample_count, batch_size=1):
        log_p = model.heads[-1](model(batch))[0].log_softmax(dim=0)
        cumulative_p = log_p.exp().cumsum(dim=0)
        y = (cumulative_p[:-1] < uniform_draws[batch.sample_indices]).sum(dim=0, keepdim=True)
        gradients = torch.autograd.grad(log_p.gather(0, y), parameters)
        for total, gradient in zip(totals, gradients, strict=True):
            total.addcmul_(gradient, gradient)
    return sum_over_ranks(flatten_tensors(totals)) / min(sample_count, len(samples))


@dataclass(frozen=True)
class EWCConfig(Config):
    fisher_samples: int = declare_flag(1000, "samples of each domain for the Fisher information", positive=True)


class EWC(Step):
    """Elastic weight consolidation (Kirkpatrick et al., 2017):  (λ/2) Σ_k Σ_i H_k,i (θ_i − θ*_k,i)².

    A sum of parabolas is a parabola, so two vectors serve any number of old domains k: the
    curvature Σ H_k and the minimiser Σ H_k θ*_k / Σ H_k. Only a constant is lost.
    """

    name = "ewc"
    weight = 1000.0
    used_flags = ("weight", "fisher_samples")  # no other flag of the objective affects it
    config_class = EWCConfig

    def penalty(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        theta = flatten_encoder_parameters(self.student)
        squared_displacement = F.mse_loss(theta, self.memory["anchor"], reduction="none")  # fewer temporaries
        return {"ewc": self.args.weight / 2 * (self.memory["fisher"] * squared_displacement).sum()}

    def end_domain(self) -> None:
        theta = flatten_encoder_parameters(self.student).detach()
        domain_fisher = estimate_fisher(self.student, self.samples, self.args.fisher_samples, self.args.seed)
        total_fisher = domain_fisher + self.memory.get("fisher", 0)
        anchor = self.memory.get("anchor", theta).lerp(theta, (domain_fisher / total_fisher).nan_to_num())
        self.memory.update(fisher=total_fisher, anchor=anchor)
