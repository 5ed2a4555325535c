"""Records → samples → batches, and the fixed subsets.

Sizes: N samples in a split, B in a batch, L text tokens, P patches in a batch, p pixels on a patch's side.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from support.answers import Votes, find_majority_answers, normalize_votes
from support.dataset_layouts import CURRENT_RULES, Annotations, DataRules, read_annotations, resolve_image_path
from support.distributed import INFERENCE_BATCH_SIZES, get_device, shard_for_inference
from support.errors import UserError
from support.images import ImageSource
from support.loader import ImageCache, get_default_worker_count, map_in_threads
from support.processor import Processor
from support.progress import show_progress
from support.records import Record, check_question

# The fixed subsets: random, yet the same for every method and seed --------------------------------


def permute_indices(size: int) -> list[int]:
    return np.random.RandomState(0).permutation(size).tolist()


def select_subset(size: int, limit: int | None, excluded_indices: Collection[int] = ()) -> list[int]:
    """Return `limit` of `size` indices."""
    indices = [index for index in permute_indices(size) if index not in excluded_indices]
    return sorted(indices[:limit])


def select_validation_indices(groups: Sequence[Hashable], minimum_count: int) -> list[int]:
    """Return the indices of whole groups, until there are `minimum_count`. `groups` has each index's group."""
    indices_by_group = defaultdict(list)
    for index in reversed(permute_indices(len(groups))):
        indices_by_group[groups[index]].append(index)
    held_out_indices: list[int] = []
    for indices in indices_by_group.values():
        if len(held_out_indices) < minimum_count:
            held_out_indices += indices
    return held_out_indices


def select_records(
    annotations: Annotations, limit: int | None, validation_size: int = 0, image_ids: Sequence[Hashable] = ()
) -> tuple[list[Record], list[Record]]:
    """Return at most `limit` records, and `validation_size` more on images that the former omit.

    `image_ids` identifies each record's image. It is needed only with a `validation_size`.
    """
    records = annotations.records
    held_out_indices = select_validation_indices(image_ids, validation_size)
    if len(held_out_indices) == len(records):
        raise UserError(
            f"--validation-size {validation_size} holds out the images of all {len(records)} questions "
            f"of {annotations.path}: lower it"
        )
    indices = select_subset(len(records), limit, set(held_out_indices))
    validation_indices = sorted(held_out_indices[:validation_size])
    return [records[index] for index in indices], [records[index] for index in validation_indices]


# Records → a split --------------------------------------------------------------------------------


class Split(NamedTuple):
    domain: str
    name: str  # "train", "validation" or "test"
    records: list[Record]
    votes: list[Votes]  # of each record, normalized
    path_by_image: dict[str, str]  # for each distinct `record.image`, in order of first use
    available_count: int  # the questions in the annotation file


def build_split(directory: Path, annotations: Annotations, name: str, records: list[Record]) -> Split:
    """Normalize the votes of `records`, a subset of `annotations`, and locate their images."""
    votes = [normalize_votes(record.votes, keep_empty=annotations.has_ten_annotators) for record in records]
    images = dict.fromkeys(record.image for record in records)
    path_by_image = {image: resolve_image_path(directory, annotations, image) for image in images}
    return Split(directory.name, name, records, votes, path_by_image, len(annotations.records))


def read_splits(
    directory: Path, source: str, limit: int | None = None, validation_size: int = 0, rules: DataRules = CURRENT_RULES
) -> dict[str, Split]:
    """Read the "train" or "test" file of the domain in `directory`, as `source` says.

    Returns the split of that name and, with a `validation_size`, the split "validation".
    """
    annotations = read_annotations(directory, source, rules.checks_answers)
    image_ids = rules.identify_images(directory, annotations) if validation_size else ()
    records, validation_records = select_records(annotations, limit, validation_size, image_ids)
    splits = {source: build_split(directory, annotations, source, records)}
    if validation_size:
        splits["validation"] = build_split(directory, annotations, "validation", validation_records)
    return splits


def assign_labels(question_votes: Sequence[Votes]) -> tuple[list[str], Tensor]:
    """Eq. 2's label is a question's most voted answer, or the first listed of a tie.

    Returns the sorted answers that are some question's label, and each question's index into them (N,).
    """
    majority_by_votes = {votes: find_majority_answers(votes)[0] for votes in set(question_votes)}
    answers = sorted(set(majority_by_votes.values()))
    label_by_answer = {answer: label for label, answer in enumerate(answers)}
    return answers, torch.tensor([label_by_answer[majority_by_votes[votes]] for votes in question_votes])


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


@dataclass(eq=False)
class Samples:
    """One split of one domain, tokenized. Images are decoded when a batch needs them, and cached."""

    domain: str
    image_paths: list[str]
    image_indices: Tensor  # (N,) into image_paths
    token_ids: Tensor  # (N, 40)
    text_lengths: Tensor  # (N,) before truncation
    votes: list[Votes]  # what evaluation scores against
    answers: list[str]  # one head output for each
    labels: Tensor  # (N,) into answers
    image_cache: ImageCache
    worker_count: int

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


def build_samples(split: Split, processor: Processor, worker_count: int | None = None, cache_bytes: int = 0) -> Samples:
    index_by_image = {image: index for index, image in enumerate(split.path_by_image)}
    token_ids, text_lengths = processor.tokenize_questions([record.question for record in split.records])
    answers, labels = assign_labels(split.votes)
    return Samples(
        domain=split.domain,
        image_paths=list(split.path_by_image.values()),
        image_indices=torch.tensor([index_by_image[record.image] for record in split.records]),
        token_ids=token_ids,
        text_lengths=text_lengths,
        votes=split.votes,
        answers=answers,
        labels=labels,
        image_cache=ImageCache(processor.load_patches, cache_bytes),
        worker_count=get_default_worker_count() if worker_count is None else worker_count,
    )


# Questions outside a dataset ----------------------------------------------------------------------


def iterate_question_batches(
    processor: Processor, images: Sequence[ImageSource], questions: Sequence[str]
) -> Iterator[Batch]:
    """Return an iterator of batches on the CPU, in order. Question i is about image i."""
    if isinstance(images, ImageSource) or isinstance(questions, str):
        raise UserError("images and questions must be lists, also for a single question")
    images, questions = list(images), list(questions)
    if len(images) != len(questions):
        raise UserError(f"got {len(images)} images for {len(questions)} questions: pass one image for each question")
    for index, question in enumerate(questions):
        check_question(f"questions[{index}]", question)
    token_ids, text_lengths = processor.tokenize_questions(questions)

    def load_batch(indices: Tensor) -> Batch:
        patches = []
        for index in indices.tolist():
            try:
                patches.append(processor.load_patches(images[index]))
            except UserError as error:
                raise UserError(f"images[{index}]: {error}") from None
        return collate_batch(indices, token_ids[indices], text_lengths[indices], patches)

    batch_indices = torch.arange(len(questions)).split(INFERENCE_BATCH_SIZES[get_device().type]) if questions else ()
    return map_in_threads(load_batch, batch_indices, get_default_worker_count())
