"""scd-plus, which is not in the paper: Eq. 10 on all old heads, and updates that avoid old inputs.

A linear layer y = W x maps old inputs as before if its update has ΔW x = 0 for them. We keep S = Σ x xᵀ over the
inputs of all finished domains, shrink AdamW's update along the directions where S is large, and enlarge it elsewhere:

    ΔW ← s ΔW (I + w S / S̄)⁻¹,    S̄ = the mean of S's diagonal

w is --weight and s is --update-scale. Dividing by S̄ makes w independent of the layer's width and scale. There is one
S for each distinct input of the linear layers and the patch projection, for any number of domains; `memory` has its
upper triangle. After the first domain the old heads and the rest of the encoder are frozen, except the word embeddings.

The update rule has prior art: orthogonal weights modification (Zeng et al., 2019), conceptor-aided backpropagation
(He and Jaeger, 2018), and projecting Adam's update in Adam-NSCL (Wang et al., 2021). This project's part is its
combination with Eq. 10 on frozen heads, and the choice of S̄, w and s.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from support.config import Config, declare_flag
from support.distributed import sum_over_ranks
from train import Step

GRAM_SAMPLE_COUNT = 1024  # samples of each domain for S


def pack_symmetric(matrix: Tensor) -> Tensor:
    """(n, n) → its upper triangle, row by row."""
    rows, columns = torch.triu_indices(len(matrix), len(matrix), device=matrix.device)
    return matrix[rows, columns]


def unpack_symmetric(triangle: Tensor) -> Tensor:
    size = math.isqrt(2 * len(triangle))
    rows, columns = torch.triu_indices(size, size, device=triangle.device)
    matrix = triangle.new_empty(size, size)
    matrix[rows, columns] = triangle
    matrix[columns, rows] = triangle
    return matrix


def get_input_name(layer_name: str, block_count: int) -> str:
    """Return the layer whose S also serves `layer_name`: a block's query, key and value layers have one input."""
    if layer_name == f"encoder.layer.{block_count - 1}.attention.attention.query":  # its input is [CLS] alone
        return layer_name
    return re.sub(r"\.(query|value)$", ".key", layer_name)


def compute_projector(gram_matrix: Tensor, weight: float) -> Tensor:
    """(I + w S / S̄)⁻¹: near 0 along directions where old inputs are large, and near 1 where they are small."""
    identity = torch.eye(len(gram_matrix), device=gram_matrix.device)
    return torch.linalg.inv(identity + weight * gram_matrix / gram_matrix.diagonal().mean())


@dataclass(frozen=True)
class SCDPlusConfig(Config):
    update_scale: float = declare_flag(10.0, "s, the factor on projected updates", positive=True)


class SCDPlus(Step):
    name = "scd-plus"
    weight = 30.0
    used_flags = ("weight", "update_scale", "lambda_l", "top_c", "tau_max")  # no other flag of the objective
    terms = ("scdl",)
    config_class = SCDPlusConfig
    plain_first_domain = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        vilt = self.student.vilt
        self.layers = {name: layer for name, layer in vilt.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)}
        self.input_names = {name: get_input_name(name, len(vilt.encoder.layer)) for name in self.layers}
        self.old_head_indices = list(range(self.t))
        projectors = {}
        for name, triangle in self.memory.items():
            projector = self.args.update_scale * compute_projector(unpack_symmetric(triangle), self.args.weight)
            projectors[name] = projector.bfloat16() if self.student.use_bf16 else projector
        self.projectors = {name: projectors[key] for name, key in self.input_names.items() if key in projectors}
        if self.t:
            self.student.requires_grad_(False)
            self.student.heads[self.t].requires_grad_(True)
            for layer in (*self.layers.values(), vilt.get_input_embeddings()):
                layer.weight.requires_grad_(True)

    @torch.no_grad()
    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Project AdamW's update. Projecting the gradient would not suffice: Adam rescales each entry."""
        weights = [self.layers[name].weight.flatten(1) for name in self.projectors]
        previous_weights = [weight.clone() for weight in weights]
        super().update(optimizer)
        for weight, previous_weight, projector in zip(weights, previous_weights, self.projectors.values(), strict=True):
            update = torch.sub(weight, previous_weight, out=torch.empty_like(weight, dtype=projector.dtype))
            torch.add(previous_weight, update @ projector, out=weight)

    @torch.no_grad()
    def end_domain(self) -> None:
        """Add this domain's inputs to each layer's S. The encoder runs eagerly here, so it has no padding rows."""
        student = self.student
        layers = {name: self.layers[name] for name in self.input_names.values()}
        gram_matrices = {}
        for layer in layers.values():
            input_width = layer.weight[0].numel()
            gram_matrices[layer] = torch.zeros(input_width, input_width, device=student.device)

        def accumulate_inputs(layer: Any, inputs: tuple[Tensor]) -> None:
            x = inputs[0].flatten(1).float()  # (tokens, width)
            gram_matrices[layer].addmm_(x.T, x)  # in place, which autocast leaves in float32

        hooks = [layer.register_forward_pre_hook(accumulate_inputs) for layer in gram_matrices]
        patch_projection = student.vilt.embeddings.patch_embeddings.projection
        for batch in self.samples.iterate_shard("input statistics", GRAM_SAMPLE_COUNT):
            student(batch)
            pixels = student.normalize_patches(batch).permute(0, 3, 1, 2)
            accumulate_inputs(patch_projection, (pixels,))  # embed_batch uses only its weight, so no hook runs
        for hook in hooks:
            hook.remove()
        old_triangles = self.memory.copy()
        self.memory.clear()
        for name, layer in layers.items():
            self.memory[name] = pack_symmetric(sum_over_ranks(gram_matrices[layer])) + old_triangles.get(name, 0)
