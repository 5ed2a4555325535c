"""ViLT with one head per domain, and SCD's two altered inputs: the counterfactual and the corrupted.

transformers loads and holds the weights. The forward pass is ours and gives ViltModel's features with less work:
linear layers see no padding, the last layer computes only [CLS], and the host never waits for the device.
It has no dropout, which is 0 in the released ViLT checkpoints.

Sizes: B samples, L text tokens, N patch positions, T = L + 1 + N tokens, R real tokens in the batch, P patches in
the batch, M feature width, H attention heads of width D. A sample's tokens are laid out as

    [CLS] words [SEP] padding | image class token, patches, padding
"""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from data import Batch
from losses import select_top_tokens
from support.attention import (
    ATTENTION_BACKENDS,
    Packing,
    build_packing,
    compute_attention,
    find_true_indices,
    pad_tokens,
)
from support.backbone import load_vilt
from support.distributed import get_device, resolve_precision
from support.offsets import Offsets
from support.processor import Processor

SPECIAL_TOKEN_COUNT = 3  # [CLS], [SEP] and the image class token


class Tokens(NamedTuple):
    embeddings: Tensor  # (B, T, M)
    attention_mask: Tensor  # (B, T) true for the tokens that the encoder sees
    content_mask: Tensor  # (B, T) true for words and patches
    token_counts: list[int]  # the sums of attention_mask's rows, on the host


# The paper's model and its altered inputs ---------------------------------------------------------


class VQAModel(nn.Module):
    """The encoder m(v, q; θ) and the classifiers c(·; φ) of §3.2.  Logits are `heads[k](model(batch))`."""

    def __init__(self, vilt: Any, processor: Processor, use_bf16: bool = False) -> None:
        super().__init__()
        self.vilt = vilt
        self.heads = nn.ModuleList()
        self.answers_by_domain: dict[str, list[str]] = {}  # in the order of `heads`
        self.offsets: Any = nn.ModuleList()  # each domain's own changes to `vilt`; none in the paper's methods
        self.encoder_function = run_encoder  # --compile supplies a compiled one
        self.use_bf16 = use_bf16  # for the encoder's matrix products; features, heads and losses stay float32
        self.processor = processor
        self.pixel_mean = nn.Buffer(255 * torch.tensor(processor.image_processor.image_mean), persistent=False)
        self.pixel_std = nn.Buffer(255 * torch.tensor(processor.image_processor.image_std), persistent=False)
        for name, parameter in vilt.named_parameters():
            if name.endswith("key.bias"):  # softmax cancels it, so Adam would train it on rounding noise
                parameter.requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def add_head(self, domain: str, answers: list[str]) -> None:
        """Append ViLT's VQA classifier, with one output for each of a new domain's `answers`."""
        M = self.vilt.config.hidden_size
        head = nn.Sequential(nn.Linear(M, 2 * M), nn.LayerNorm(2 * M), nn.GELU(), nn.Linear(2 * M, len(answers)))
        self.heads.append(head.to(self.device))
        self.answers_by_domain[domain] = answers
        self.offsets.append(Offsets())

    def get_head_index(self, domain: str) -> int:
        return list(self.answers_by_domain).index(domain)

    def apply_offsets(self, k: int) -> AbstractContextManager[None]:
        """Inside the block, the encoder is that of domain `k`."""
        return self.offsets[k].apply_to(self.vilt)

    def compute_logits(self, batch: Batch, domain: str, counterfactual: bool = False) -> Tensor:
        """Answer as a question of `domain`. Returns a logit for each of its answers."""
        k = self.get_head_index(domain)
        with self.apply_offsets(k):
            return self.heads[k](self(batch, counterfactual))

    def forward(self, batch: Batch, counterfactual: bool = False) -> Tensor:
        features, _ = self.encode(self.embed_batch(batch, counterfactual))
        return features

    def normalize_patches(self, batch: Batch) -> Tensor:
        """Convert the patches (P, p, p, 3) from uint8 to ViLT's range of −1 to 1."""
        return (batch.patches - self.pixel_mean) / self.pixel_std

    def embed_batch(self, batch: Batch, counterfactual: bool = False) -> Tokens:
        """Embed words and patches. The counterfactual (§4.1) has an image of the same size, zero once normalised."""
        if counterfactual:
            return embed_tokens(self, batch, torch.zeros_like(batch.patches, dtype=self.pixel_mean.dtype))
        return embed_tokens(self, batch, self.normalize_patches(batch))

    def encode(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """Return the features (B, M), and the last layer's attention from [CLS] to each token (B, T).

        §4.2 averages the last layer's attention maps. We average over heads and take the row of [CLS],
        since no other row reaches the prediction.
        """
        packing = build_packing(tokens.attention_mask, tokens.token_counts)
        with sdpa_kernel(ATTENTION_BACKENDS):
            return self.encoder_function(self, tokens.embeddings, packing)


def corrupt_tokens(tokens: Tokens, scores: Tensor, top_k: int) -> Tokens:
    """The corrupted input (v̇, q̇) of §4.2: without the K words and patches whose `scores` (B, T) are highest.

    They are masked, so the others keep their positions. [CLS], [SEP] and the image class token always stay.
    """
    is_kept = ~select_top_tokens(scores, tokens.content_mask, top_k)
    token_counts = [max(count - top_k, SPECIAL_TOKEN_COUNT) for count in tokens.token_counts]
    return Tokens(tokens.embeddings, tokens.attention_mask & is_kept, tokens.content_mask & is_kept, token_counts)


def draw_random_scores(batch: Batch, tokens: Tokens) -> Tensor:
    """Fig. 7's control: uniformly random scores (B, T), so that `corrupt_tokens` removes random tokens.

    Each sample has its own generator, so its scores are the same however the batch is divided among processes.
    """
    seed = int(torch.randint(2**31, ()))
    sample_scores = [
        np.random.default_rng([seed, sample_index]).random(token_count)
        for sample_index, token_count in zip(batch.sample_index_list, tokens.token_counts, strict=True)
    ]
    mask = tokens.attention_mask
    packed_scores = torch.from_numpy(np.concatenate(sample_scores)).float().to(mask.device, non_blocking=True)
    return packed_scores.new_zeros(mask.shape).masked_scatter(mask, packed_scores)


def load_backbone(name_or_path: str | Path, precision: str = "auto") -> VQAModel:
    """Return a model without heads on this process's device, from a ViLT directory or a Hugging Face hub name."""
    vilt, processor = load_vilt(name_or_path)
    return VQAModel(vilt, processor, use_bf16=resolve_precision(precision) == "bf16").to(get_device())


# ViLT's forward pass ------------------------------------------------------------------------------


def embed_tokens(model: VQAModel, batch: Batch, pixels: Tensor) -> Tokens:
    """Embed the batch's words, and its patches as the normalized `pixels` (P, p, p, 3)."""
    embeddings = model.vilt.embeddings
    B, L = batch.token_ids.shape
    N = batch.max_patch_count
    text_type, image_type = embeddings.token_type_embeddings.weight[:2]
    text = embeddings.text_embeddings(batch.token_ids) + text_type  # (B, L, M)

    conv = embeddings.patch_embeddings.projection  # its stride equals its size, so it is one matrix product
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.use_bf16):
        patches = F.linear(pixels.flatten(1), conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)  # (P, M)

    is_patch = torch.arange(N, device=model.device) < batch.grid_sizes.prod(dim=1, keepdim=True)  # (B, N)
    positions = interpolate_positions(embeddings.position_embeddings[0, 1:], batch.grid_sizes, N)  # (B, N, M)
    patch_indices = find_true_indices(is_patch, len(patches))  # (P,) among the B·N
    image = positions.flatten(0, 1).index_add(0, patch_indices, patches.to(positions.dtype)).view(B, N, -1)
    image_class = (embeddings.cls_token + embeddings.position_embeddings[:, :1]).expand(B, 1, -1)
    image = torch.cat([image_class, image], dim=1) + image_type  # (B, 1 + N, M)

    position = torch.arange(L + 1, device=model.device)
    text_length = batch.text_lengths[:, None]
    attention_mask = torch.cat([(position < text_length) | (position == L), is_patch], dim=1)
    content_mask = torch.cat([(position > 0) & (position < text_length - 1), is_patch], dim=1)
    return Tokens(torch.cat([text, image], dim=1), attention_mask, content_mask, batch.token_counts)


def interpolate_positions(table: Tensor, grid_sizes: Tensor, patch_count: int) -> Tensor:
    """Resize ViLT's square table of position embeddings (side², M) to each grid (B, 2). Returns (B, N, M).

    This is bilinear interpolation with aligned corners, as one matrix product for all image sizes.
    """
    grid_side = round(len(table) ** 0.5)
    patch_index = torch.arange(patch_count, device=table.device)
    width = grid_sizes[:, 1:]
    coordinates = torch.stack([patch_index // width, patch_index % width], dim=2)  # (B, N, 2): row and column
    table_coordinates = coordinates * (grid_side - 1) / (grid_sizes[:, None] - 1).clamp(min=1)
    distances = (table_coordinates[..., None] - torch.arange(grid_side, device=table.device)).abs()
    row_weights, column_weights = (1 - distances).clamp(min=0).to(table.dtype).unbind(dim=2)  # each (B, N, side)
    return (row_weights[..., :, None] * column_weights[..., None, :]).flatten(2) @ table


def run_encoder(model: VQAModel, embeddings: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    """Apply ViLT's layers and its pooler. Returns the outputs of `VQAModel.encode`."""
    *layers, last_layer = model.vilt.encoder.layer
    x = embeddings.flatten(0, 1).index_select(0, packing.token_indices)  # (R, M)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=model.use_bf16):
        for layer in layers:
            x = run_layer(layer, x, packing)
        x, attention = run_last_layer(last_layer, x, packing)
    features = model.vilt.pooler.dense(model.vilt.layernorm(x)).tanh()
    return features, attention.detach().mean(dim=1)


def run_layer(layer: Any, x: Tensor, packing: Packing) -> Tensor:
    """Apply one transformer layer to packed tokens (R, M)."""
    projections = layer.attention.attention
    head_shape = (projections.num_attention_heads, -1)
    hidden = layer.layernorm_before(x)
    query = projections.query(hidden).unflatten(1, head_shape)  # (R, H, D)
    key = projections.key(hidden).unflatten(1, head_shape)
    value = projections.value(hidden).unflatten(1, head_shape)
    return add_residuals(layer, x, compute_attention(query, key, value, packing))


def run_last_layer(layer: Any, x: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    """Apply the last layer with [CLS] as the only query. Returns its state (B, M) and its attention (B, H, T)."""
    projections = layer.attention.attention
    head_shape = (projections.num_attention_heads, -1)
    cls_indices = packing.cls_indices
    hidden = layer.layernorm_before(x)
    query = projections.query(hidden.index_select(0, cls_indices)).unflatten(1, head_shape)[:, :, None]  # (B, H, 1, D)
    key = pad_tokens(projections.key(hidden).unflatten(1, head_shape), packing)  # (B, H, T, D)
    value = pad_tokens(projections.value(hidden).unflatten(1, head_shape), packing)
    scores = query @ key.mT * query.shape[-1] ** -0.5
    attention = scores.masked_fill(~packing.mask[:, None, None], -torch.inf).softmax(dim=-1, dtype=x.dtype)
    return add_residuals(layer, x.index_select(0, cls_indices), attention @ value), attention[:, :, 0]


def add_residuals(layer: Any, x: Tensor, attention_output: Tensor) -> Tensor:
    """Add the attention's output and then the MLP's to the residual stream `x`."""
    x = x + layer.attention.output.dense(attention_output.flatten(1))
    return x + layer.output.dense(layer.intermediate(layer.layernorm_after(x)))
