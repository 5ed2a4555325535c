"""Subsets and unions of data.Samples."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from data import Samples


def select_samples(samples: Samples, indices: list[int]) -> Samples:
    """Return the samples at `indices`. They share the answers and the image cache of `samples`."""
    tensor_names = ("image_indices", "token_ids", "text_lengths", "labels")
    tensors = {name: getattr(samples, name)[indices] for name in tensor_names}
    return replace(samples, votes=[samples.votes[index] for index in indices], **tensors)


def concatenate_samples(splits: Sequence[Samples], name: str) -> Samples:
    """Return all `splits` as one domain, `name`. Each label indexes its own split's answers."""
    image_paths: list[str] = []
    image_indices = []
    for samples in splits:
        image_indices.append(samples.image_indices + len(image_paths))
        image_paths += samples.image_paths
    return replace(
        splits[0],
        domain=name,
        image_paths=image_paths,
        image_indices=torch.cat(image_indices),
        token_ids=torch.cat([samples.token_ids for samples in splits]),
        text_lengths=torch.cat([samples.text_lengths for samples in splits]),
        votes=[votes for samples in splits for votes in samples.votes],
        labels=torch.cat([samples.labels for samples in splits]),
    )
