"""The identity of a split and of a backbone, as stored in results.json. These computations must never change."""

__lazy_modules__ = ["numpy"]  # printing stored results needs none

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from support.answers import Votes, find_majority_answers

CONFIG_KEYS = ("num_attention_heads", "hidden_act", "layer_norm_eps")  # those that no weight's shape shows
IMAGE_KEYS = ("size", "size_divisor", "resample", "image_mean", "image_std")
TOKENIZER_KEYS = ("model", "normalizer")


def compute_json_checksum(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def compute_question_checksum(
    image_names: list[str], image_indices: Any, token_ids: Any, question_votes: Sequence[Votes], is_training: bool
) -> int:
    """Return the CRC-32 of a split's image names, token ids and answers.

    A question contributes its first majority answer: once in training, and otherwise ten times or as its ten votes.
    """
    answers_by_votes = {}
    for votes in set(question_votes):
        majority_answer = find_majority_answers(votes)[0]
        if is_training:
            answers_by_votes[votes] = [majority_answer]
        else:
            answers_by_votes[votes] = list(votes) if len(votes) == 10 else [majority_answer] * 10
    answers = sorted({answer for group in answers_by_votes.values() for answer in group})
    label_by_answer = {answer: label for label, answer in enumerate(answers)}
    labels_by_votes = {
        votes: [label_by_answer[answer] for answer in group] for votes, group in answers_by_votes.items()
    }
    labels = np.array([labels_by_votes[votes] for votes in question_votes], np.int64)

    checksum = compute_json_checksum([image_names, answers])
    for array in (image_indices.numpy(), token_ids.numpy(), labels):
        checksum = zlib.crc32(array.data, checksum)
    return checksum


def compute_content_checksum(image_checksums: list[int], question_votes: Sequence[Votes]) -> int:
    """Return the CRC-32 of what compute_question_checksum omits: the image files' bytes, and every vote."""
    return compute_json_checksum([image_checksums, question_votes])


def compute_weight_checksum(parameters: Iterable[Any]) -> int:
    return sum(zlib.crc32(parameter.detach().cpu().contiguous().numpy().data) for parameter in parameters) % 2**32


def compute_processor_checksum(backbone_directory: Path) -> int:
    """Return the CRC-32 of the settings in a run's backbone/ that affect the model's output."""
    keys_by_file = {
        "config.json": CONFIG_KEYS,
        "preprocessor_config.json": IMAGE_KEYS,
        "tokenizer.json": TOKENIZER_KEYS,
    }
    values = []
    for file_name, keys in keys_by_file.items():
        content = json.loads((backbone_directory / file_name).read_bytes())
        values.append([content.get(key) for key in keys])
    return compute_json_checksum(values)


def find_conflicts[Key](first: Mapping[Key, Any], second: Mapping[Key, Any]) -> list[Key]:
    """Return the keys that both have, with different values. What a run did not store matches anything."""
    return [key for key in first if key in second and first[key] != second[key]]


def get_split_checksums(results: Mapping[str, Any], domain: str, name: str) -> dict[str, int]:
    """Return those of the "questions" and "content" checksums that results.json has for a domain's split `name`."""
    domain_index = results["order"].index(domain)
    lists = {key: values for key, values in results["checksums"].items() if isinstance(values, list)}
    entries = {key: values[domain_index] for key, values in lists.items() if domain_index < len(values)}
    if "data" in entries:
        entries["train"] = entries["data"] ^ entries.get("test", 0)
    checksums = {"questions": entries.get(name), "content": entries.get(f"{name}_content")}
    return {kind: checksum for kind, checksum in checksums.items() if checksum is not None}


def build_domain_entries(checksums_by_split: Mapping[str, Mapping[str, int]]) -> dict[str, int]:
    """Return one domain's entry in each list of results["checksums"]: the inverse of get_split_checksums."""
    entries = {name: checksums["questions"] for name, checksums in checksums_by_split.items()}
    entries["data"] = entries.pop("train") ^ entries["test"]
    return entries | {f"{name}_content": checksums["content"] for name, checksums in checksums_by_split.items()}
