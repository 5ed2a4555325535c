"""Experience replay: each step adds cross-entropy on a batch of stored samples, each on its own domain's head.

It breaks the paper's rule that old data is never seen again, and it puts training samples into the checkpoints.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data import Batch, collate_batch
from support.config import Config, declare_flag
from support.distributed import shard_batches
from train import Step, gather

MIN_STORED_COUNT = 20  # samples of each domain
STORED_FIELDS = ("token_ids", "text_lengths", "grid_sizes", "patches", "labels")  # `memory` has "<field>.<domain>"


def compute_mixed_cross_entropy(heads: Any, features: Tensor, labels: Tensor, head_indices: Tensor) -> Tensor:
    """Eq. 2 with each sample on its own head. Every one of `heads` runs, as DDP requires."""
    loss_sums = []
    for k, head in enumerate(heads):
        head_labels = labels.masked_fill(head_indices != k, -1)
        loss_sums.append(F.cross_entropy(head(features), head_labels, ignore_index=-1, reduction="sum"))
    return torch.stack(loss_sums).sum() / len(labels)


@dataclass(frozen=True)
class ReplayConfig(Config):
    replay_fraction: float = declare_flag(
        0.01, "the share of each domain's training questions to store; 0.1 is 10%", positive=True, maximum=1
    )


class Replay(Step):
    name = "replay"
    used_flags = ("weight", "replay_fraction")  # no other flag of the objective affects it
    config_class = ReplayConfig
    plain_first_domain = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.student.heads.requires_grad_(True)
        if self.t == 0:
            return
        stored = {name: [self.memory[f"{name}.{k}"].cpu() for k in range(self.t)] for name in STORED_FIELDS}
        self.token_ids = torch.cat(stored["token_ids"])
        self.text_lengths = torch.cat(stored["text_lengths"])
        grid_sizes = torch.cat(stored["grid_sizes"])
        flat_images = torch.cat(stored["patches"]).split(grid_sizes.prod(dim=1).tolist())
        self.images = [image.unflatten(0, size) for image, size in zip(flat_images, grid_sizes.tolist(), strict=True)]
        self.stored_labels = torch.cat(stored["labels"]).to(self.student.device)
        head_indices = [torch.full_like(labels, k) for k, labels in enumerate(stored["labels"])]
        self.head_indices = torch.cat(head_indices).to(self.student.device)

    def draw_batch(self) -> Batch:
        """Return this process's shard of a batch of stored samples, drawn with replacement."""
        batch_size = self.args.batch_size
        (indices,) = shard_batches(torch.randint(len(self.images), (batch_size,)), batch_size)
        images = [self.images[index] for index in indices.tolist()]
        batch = collate_batch(indices, self.token_ids[indices], self.text_lengths[indices], images)
        return batch.to(self.student.device)

    def penalty(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        stored_batch = self.draw_batch()
        indices = gather(stored_batch.sample_indices)
        stored_features = gather(self.student(stored_batch))
        old_heads = self.student.heads[: self.t]
        ce = compute_mixed_cross_entropy(
            old_heads, stored_features, self.stored_labels[indices], self.head_indices[indices]
        )
        return {"replay": self.args.weight * ce}

    def end_domain(self) -> None:
        stored_count = max(round(self.args.replay_fraction * len(self.samples)), MIN_STORED_COUNT)
        indices = torch.randperm(len(self.samples))[:stored_count]
        batch = self.samples.load_batch(indices)
        token_ids = self.samples.token_ids[indices]  # at full length, so that the domains can be concatenated
        tensors = (token_ids, batch.text_lengths, batch.grid_sizes, batch.patches, self.samples.labels[indices])
        self.memory.update({f"{name}.{self.t}": tensor for name, tensor in zip(STORED_FIELDS, tensors, strict=True)})
