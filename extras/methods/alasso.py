"""ALASSO, a competitor in Table 1. Like EWC, it penalises changes of the encoder's weights θ."""

import torch
from torch import Tensor

from data import Batch
from extras.methods.ewc import flatten_encoder_parameters, flatten_tensors, get_encoder_parameters
from train import Step


def compute_alasso_curvature(d: Tensor, omega: Tensor, a: float = 1.8, epsilon: float = 1e-6) -> Tensor:
    """φ / d²:  a |Ω| + ε on the side of the anchor that training did not visit, and |Ω| on the other.

    d is θ minus the anchor. Ω's sign is the direction in which the weight last moved (down while Ω = 0).
    """
    is_overestimated = torch.where(omega > 0, d > 0, d < 0)
    return torch.where(is_overestimated, a * omega.abs() + epsilon, omega.abs())


def compute_alasso_importance(d: Tensor, omega: Tensor, path_integral: Tensor, xi: float = 0.1) -> Tensor:
    """The signed Ω after a domain:  max(|Ω|, (w − |Ω| d²) / (d² + ξ)), with the sign of d.

    w, the `path_integral`, is the decrease in cross-entropy that is due to each weight. |Ω| d² is c′ φ(a′, ε′) at
    the authors' defaults, a′ = c′ = 1 and ε′ = 0.
    """
    magnitude = torch.maximum(omega.abs(), (path_integral - omega.abs() * d**2) / (d**2 + xi))
    return torch.where(d >= 0, magnitude, -magnitude)


class ALASSO(Step):
    """Asymmetric loss approximation with single-side overestimation (Park et al., 2019):  c Σ_i φ_i."""

    name = "alasso"
    weight = 10000.0
    used_flags = ("weight",)  # no other flag of the objective affects it
    plain_first_domain = False  # w accumulates over the first domain's steps too

    def compute_displacement(self) -> Tensor:
        """Return d = θ − anchor. The first call sets the anchor."""
        theta = flatten_encoder_parameters(self.student)
        if not self.memory:
            self.memory.update(anchor=theta.detach(), omega=torch.zeros_like(theta), path=torch.zeros_like(theta))
        return theta - self.memory["anchor"]

    def penalty(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        d = self.compute_displacement()
        self.half_gradient = self.args.weight * compute_alasso_curvature(d, self.memory["omega"]) * d.detach()
        return {"alasso": (self.half_gradient * (2 * d - d.detach())).sum()}  # c φ, in value and in gradient

    @torch.no_grad()
    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """w ← w − g Δθ, where g is the unclipped gradient of the cross-entropy alone."""
        parameters = get_encoder_parameters(self.student)
        g = flatten_tensors(parameter.grad for parameter in parameters if parameter.grad is not None)
        if self.t:
            g -= 2 * self.half_gradient
        previous_displacement = self.compute_displacement()
        super().update(optimizer)
        self.memory["path"] -= g * (self.compute_displacement() - previous_displacement)

    @torch.no_grad()
    def end_domain(self) -> None:
        omega = compute_alasso_importance(self.compute_displacement(), self.memory["omega"], self.memory["path"])
        self.memory.update(anchor=flatten_encoder_parameters(self.student), omega=omega, path=torch.zeros_like(omega))
