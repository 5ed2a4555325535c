"""Open the splits that a run uses, and check that they are the data that it was trained and tested on."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from data import Samples, Split, build_samples, read_splits
from storage.checksums import compute_content_checksum, compute_question_checksum, find_conflicts, get_split_checksums
from storage.image_checks import ImageVerifier
from storage.migration import get_data_rules, holds_out_by_image, migrate_split
from storage.results import Results
from support.command import get_extra_command
from support.config import PAPER_DOMAINS, PAPER_LIMITS
from support.errors import MissingDataError, UserError
from support.flags import format_flag
from support.processor import Processor

MAX_LISTED_ERROR_COUNT = 20  # for each domain


def format_download_command(settings: dict[str, Any], domains: Sequence[str]) -> str:
    parts = [get_extra_command("download"), "--order", ",".join(domains), "--data", shlex.quote(settings["data"])]
    for key, default_limit in PAPER_LIMITS.items():
        limits = [settings[key][settings["order"].index(domain)] for domain in domains]
        if key == "train_limit" and settings["validation_size"] and not holds_out_by_image(settings):
            limits = [None]  # the command selects another subset
        if set(limits) != {default_limit}:
            parts.append(format_flag(key, limits))
    if settings["validation_size"]:
        parts.append(format_flag("validation_size", settings["validation_size"]))
    return " ".join(parts)


def combine_errors(settings: dict[str, Any], errors_by_domain: Mapping[str, Sequence[UserError]]) -> UserError:
    """Return one report of the missing and invalid files. It is a MissingDataError if all are missing."""
    lines = [f"--data {settings['data']} has missing or invalid files in {', '.join(errors_by_domain)}"]
    download_domains = []
    for domain, errors in errors_by_domain.items():
        lines += [f"  {domain}: {error}" for error in errors[:MAX_LISTED_ERROR_COUNT]]
        if len(errors) > MAX_LISTED_ERROR_COUNT:
            lines.append(f"  {domain}: and {len(errors) - MAX_LISTED_ERROR_COUNT} more")
        if domain in PAPER_DOMAINS and any(isinstance(error, MissingDataError) for error in errors):
            download_domains.append(domain)
    if download_domains:
        lines += ["Download the paper's datasets with", f"  {format_download_command(settings, download_domains)}"]
    if not all(isinstance(error, MissingDataError) for errors in errors_by_domain.values() for error in errors):
        return UserError("\n".join(lines))
    lines.append(f"The paper's domains are {', '.join(PAPER_DOMAINS)}. This needs no data: {get_extra_command('demo')}")
    return MissingDataError("\n".join(lines))


def read_file_splits(settings: dict[str, Any], domain: str, source: str, names: Sequence[str]) -> list[Split]:
    """Select the splits `names` from the domain's "train" or "test" annotations, which `source` names."""
    limit = settings[f"{source}_limit"][settings["order"].index(domain)]
    validation_size = settings["validation_size"] if source == "train" else 0
    splits = read_splits(Path(settings["data"], domain), source, limit, validation_size, get_data_rules(settings))
    return [migrate_split(splits[name], settings) for name in names]


def read_verified_splits(
    settings: dict[str, Any], names_by_domain: Mapping[str, Sequence[str]], verifier: ImageVerifier
) -> list[Split]:
    """Read each domain's named splits and verify their images. All missing and invalid files are one error."""
    splits = []
    errors: dict[str, list[UserError]] = {domain: [] for domain in names_by_domain}
    for domain, names in names_by_domain.items():
        for source, source_names in (("train", ("train", "validation")), ("test", ("test",))):
            try:
                if selected_names := [name for name in source_names if name in names]:
                    splits += read_file_splits(settings, domain, source, selected_names)
            except UserError as error:
                errors[domain].append(error)
    verifier.verify_files(path for split in splits for path in split.path_by_image.values())
    for domain in errors:
        paths = dict.fromkeys(
            path for split in splits if split.domain == domain for path in split.path_by_image.values()
        )
        errors[domain] += [verifier.error_by_path[path] for path in paths if path in verifier.error_by_path]
    if any(errors.values()):
        raise combine_errors(settings, {domain: errors[domain] for domain in errors if errors[domain]})
    return splits


def check_split(results: Results, split: Split, samples: Samples, verifier: ImageVerifier) -> dict[str, int]:
    """Return the split's checksums, which must equal those that `results` has for it."""
    written_votes = [record.votes for record in split.records]
    image_checksums = [verifier.crc_by_path[path] for path in samples.image_paths]
    checksums = {
        "questions": compute_question_checksum(
            list(split.path_by_image), samples.image_indices, samples.token_ids, written_votes, split.name == "train"
        ),
        "content": compute_content_checksum(image_checksums, split.votes),
    }
    if find_conflicts(checksums, get_split_checksums(results, split.domain, split.name)):
        raise UserError(
            f"--data: the {split.name} questions, answers or images of {split.domain} are not those of "
            f"{results.directory}: pass the original --data, or train with a new --out"
        )
    return checksums


def open_stored_split(
    results: Results, domain: str, name: str, processor: Processor, data_directory: Path | str | None = None
) -> tuple[Split, Samples]:
    """Open a split of a finished domain with the run's limits. It must be unchanged."""
    settings = results.settings | {"data": str(data_directory or results.settings["data"])}
    verifier = ImageVerifier(results.directory)
    (split,) = read_verified_splits(settings, {domain: [name]}, verifier)
    samples = build_samples(split, processor)
    check_split(results, split, samples, verifier)
    return split, samples
