"""Records → samples → batches, and the fixed subsets.

Sizes: N samples in a split, B in a batch, L text tokens, P patches in a batch, p pixels on a patch's side.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from support.answers import assign_labels, normalize_votes
from support.checksums import compute_question_checksum
from support.distributed import get_device, shard_for_inference
from support.errors import MissingDataError, UserError
from support.loader import ImageCache, get_default_worker_count, map_in_threads
from support.processor import Processor
from support.progress import show_progress
from support.readers import Annotations, Record, read_annotations, resolve_image_path

# Records → a split --------------------------------------------------------------------------------


class Split(NamedTuple):
    domain: str
    name: str  # "train", "validation" or "test"
    records: list[Record]
    path_by_image: dict[str, str]  # for each distinct `record.image`, in order of first use


def select_subset(size: int, limit: int | None, held_out_count: int = 0) -> list[int]:
    """Return `limit` of `size` indices: random, yet the same for every method and seed.

    They are the start of one fixed permutation. Its last `held_out_count` indices are never selected.
    """
    permutation = np.random.RandomState(0).permutation(size)
    return sorted(permutation[: size - held_out_count][:limit].tolist())


def select_records(annotations: Annotations, name: str, limit: int | None, validation_size: int = 0) -> list[Record]:
    """Return the records of the split `name`. "validation" is the `validation_size` records that "train" omits."""
    size = len(annotations.records)
    if validation_size >= size:
        raise UserError(f"--validation-size {validation_size} must be below the {size} questions of {annotations.path}")
    if name == "validation":
        indices = sorted(set(range(size)) - set(select_subset(size, None, validation_size)))
    else:
        indices = select_subset(size, limit, validation_size)
    return [annotations.records[index] for index in indices]


def read_split(directory: Path, name: str, limit: int | None = None) -> Split:
    """Read the "train" or "test" split of the domain in `directory`."""
    return build_split(directory, read_annotations(directory, name), name, limit)


def build_split(
    directory: Path, annotations: Annotations, name: str, limit: int | None, validation_size: int = 0
) -> Split:
    """Select the split's subset of `annotations` and locate its images."""
    records = select_records(annotations, name, limit, validation_size)
    path_by_image = {}
    missing_paths = []
    for image in dict.fromkeys(record.image for record in records):
        if path := resolve_image_path(directory, annotations, image):
            path_by_image[image] = path
        else:
            missing_paths.append(os.path.join(directory, annotations.image_directories[0], image))
    if missing_paths:
        raise MissingDataError(f"{len(missing_paths)} missing image(s), such as {', '.join(missing_paths[:3])}")
    return Split(directory.name, name, records, path_by_image)


# Samples → batches --------------------------------------------------------------------------------


class Batch(NamedTuple):
    sample_indices: Tensor  # (B,) each sample's index in its split
    token_ids: Tensor  # (B, L) padded
    text_lengths: Tensor  # (B,) text tokens before the padding, including [CLS] and [SEP]
    patches: Tensor  # (P, p, p, 3) uint8: each image's patches row by row, without padding
    grid_sizes: Tensor  # (B, 2) each image's height and width in patches
    # On the host, because reading them from a GPU would wait for all queued work:
    sample_index_list: list[int]
    token_counts: list[int]  # each sample's text tokens, image class token and patches
    max_patch_count: int

    def to(self, device: torch.device) -> Self:
        tensors: dict[str, Any] = {name: item for name, item in self._asdict().items() if isinstance(item, Tensor)}
        return self._replace(**{name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()})


def collate_batch(sample_indices: Tensor, token_ids: Tensor, text_lengths: Tensor, images: Sequence[Tensor]) -> Batch:
    """Combine the Processor's outputs for some samples into one batch on the CPU."""
    text_lengths = text_lengths.clamp(max=token_ids.shape[1])
    token_ids = token_ids[:, : int(text_lengths.max())].long()
    grid_sizes = torch.tensor([image.shape[:2] for image in images])
    patch_counts = grid_sizes.prod(dim=1)
    token_counts = text_lengths + 1 + patch_counts

    patches_shape = (int(patch_counts.sum()), *images[0].shape[2:])
    patches = torch.empty(patches_shape, dtype=torch.uint8, pin_memory=torch.cuda.is_available())
    torch.cat([image.flatten(0, 1) for image in images], out=patches)
    host_values = sample_indices.tolist(), token_counts.tolist(), int(patch_counts.max())
    return Batch(sample_indices, token_ids, text_lengths, patches, grid_sizes, *host_values)


class Samples:
    """One split of one domain, tokenized. Images are decoded when a batch needs them, and cached."""

    def __init__(
        self, split: Split, processor: Processor, worker_count: int | None = None, cache_bytes: int = 0
    ) -> None:
        self.domain = split.domain
        self.worker_count = get_default_worker_count() if worker_count is None else worker_count
        self.image_cache = ImageCache(processor.load_patches, cache_bytes)

        index_by_image = {image: index for index, image in enumerate(split.path_by_image)}
        self.image_paths = list(split.path_by_image.values())
        self.image_indices = torch.tensor([index_by_image[record.image] for record in split.records])  # (N,)
        questions = [record.question for record in split.records]
        self.token_ids, self.text_lengths = processor.tokenize_questions(questions)  # (N, 40) and (N,)

        written_votes = [record.votes for record in split.records]
        normalized_votes = {votes: normalize_votes(votes) for votes in set(written_votes)}
        self.votes = [normalized_votes[votes] for votes in written_votes]  # what evaluation scores against
        self.answers, labels = assign_labels(self.votes)  # one head output for each of `answers`
        self.labels = torch.tensor(labels)  # (N,) Eq. 2's target: the most voted answer

        is_training = split.name == "train"
        self.checksum = compute_question_checksum(
            list(index_by_image), self.image_indices, self.token_ids, written_votes, is_training
        )

    def __len__(self) -> int:
        return len(self.token_ids)

    def load_batch(self, sample_indices: Tensor) -> Batch:
        paths = [self.image_paths[index] for index in self.image_indices[sample_indices].tolist()]
        patches_by_path = {path: self.image_cache.get_patches(path) for path in set(paths)}
        images = [patches_by_path[path] for path in paths]
        return collate_batch(sample_indices, self.token_ids[sample_indices], self.text_lengths[sample_indices], images)

    def iterate_batches(self, batch_indices: Sequence[Tensor]) -> Iterator[Batch]:
        """Yield one batch on the device for each tensor of sample indices."""
        device = get_device()
        for batch in map_in_threads(self.load_batch, batch_indices, self.worker_count):
            yield batch.to(device)

    def iterate_shard(
        self, description: str, limit: int | None = None, batch_size: int | None = None
    ) -> Iterator[Batch]:
        """Yield this rank's batches of one inference pass over all samples, or over a fixed subset of `limit`.

        Questions about the same image are adjacent, so the image is decoded once even without the cache.
        """
        sample_indices = torch.tensor(select_subset(len(self), limit))
        image_order = self.image_indices[sample_indices].argsort(stable=True)
        batch_indices = shard_for_inference(sample_indices[image_order], batch_size)
        return show_progress(self.iterate_batches(batch_indices), f"{self.domain} {description}", len(batch_indices))
