"""Self-attention over packed tokens: the real tokens of all samples as the R rows of one matrix.

Sizes: B samples, T token positions in a sample, M feature width, H attention heads of width D.
Every shape is known on the host, so nothing here synchronises with the device.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

PER_SAMPLE_ATTENTION_THRESHOLD = 2**14  # above this T·M, a CPU is faster on one sample at a time, which fits its cache
# Without cuDNN, which torch prefers on recent GPUs. It builds a plan for each batch shape, and our shapes vary. It is
# also reported to give NaN gradients with a mask at some lengths (pytorch/pytorch issue 196678).
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Packing(NamedTuple):
    mask: Tensor  # (B, T) true for real tokens
    token_indices: Tensor  # (R,) each row's index among the B·T positions
    row_boundaries: Tensor  # the first row of each sample, then the end of the last; int32
    token_counts: list[int]  # the rows of each sample; empty with padding rows, so that no compiled graph depends on it
    has_padding_rows: bool = False  # as under --compile

    @property
    def cls_indices(self) -> Tensor:
        """The row of each sample's first token, [CLS]. (B,)"""
        return self.row_boundaries[: len(self.mask)].long()


def find_true_indices(mask: Tensor, index_count: int) -> Tensor:
    """Return `index_count` indices into the flattened `mask`: its true entries in order, then false ones."""
    return mask.flatten().logical_not().argsort(stable=True)[:index_count]


def compute_row_boundaries(token_counts: Tensor) -> Tensor:
    """Return the first row of each sample, then the end of the last. (B,) → (B + 1,) int32."""
    return F.pad(token_counts.cumsum(dim=0), (1, 0)).int()


def build_packing(mask: Tensor, token_counts: list[int], padding_row_count: int = 0) -> Packing:
    """Pack the tokens of `mask`. Up to T padding rows may follow, as one more sequence that no sample attends to."""
    row_count = sum(token_counts) + padding_row_count
    token_indices = find_true_indices(mask, row_count)
    row_boundaries = compute_row_boundaries(mask.sum(dim=1))
    if padding_row_count:
        return Packing(mask, token_indices, F.pad(row_boundaries, (0, 1), value=row_count), [], has_padding_rows=True)
    return Packing(mask, token_indices, row_boundaries, token_counts)


def pad_tokens(x: Tensor, packing: Packing) -> Tensor:
    """Scatter packed tokens (R, H, D) into a zero-padded (B, H, T, D) tensor."""
    B, T = packing.mask.shape
    padded = x.new_zeros(B * T, *x.shape[1:]).index_put_((packing.token_indices,), x)
    return padded.unflatten(0, (B, T)).transpose(1, 2)


def supports_flash_attention(query: Tensor) -> bool:
    head_width = query.shape[2]
    has_kernel = query.is_cuda and torch.version.cuda is not None and query.dtype == torch.bfloat16
    return has_kernel and head_width in (32, 64, 128) and torch.cuda.get_device_properties(query.device).major >= 8


def compute_attention(query: Tensor, key: Tensor, value: Tensor, packing: Packing) -> Tensor:
    """Return softmax(q kᵀ / √D) v within each sample. All are (R, H, D). The three branches differ only in speed."""
    _, H, D = query.shape
    T = packing.mask.shape[1]
    if packing.has_padding_rows and supports_flash_attention(query):
        from torch.nn.attention.varlen import varlen_attn  # it imports the compiler, which takes seconds

        boundaries = packing.row_boundaries
        return varlen_attn(query, key, value, boundaries, boundaries, T, T)  # type: ignore[return-value]

    if query.is_cpu and not packing.has_padding_rows and T * H * D > PER_SAMPLE_ATTENTION_THRESHOLD:
        inputs = (x.transpose(0, 1).split(packing.token_counts, dim=1) for x in (query * D**-0.5, key, value))
        outputs = [(q @ k.mT).softmax(dim=-1) @ v for q, k, v in zip(*inputs, strict=True)]  # each (H, tokens, D)
        return torch.cat([output.transpose(0, 1) for output in outputs])

    query, key, value = (pad_tokens(x, packing) for x in (query, key, value))
    output = F.scaled_dot_product_attention(query, key, value, packing.mask[:, None, None])  # (B, H, T, D)
    return output.transpose(1, 2).flatten(0, 1).index_select(0, packing.token_indices)
