"""Read and check everything that a run needs before its first step, so that no bad file stops it hours later."""

import os
from collections import Counter

from data import Samples, Split, build_samples
from model import VQAModel
from storage.checkpoints import read_checkpoint
from storage.checksums import find_conflicts
from storage.image_checks import VERIFIED_IMAGES_FILE, ImageVerifier
from storage.migration import migrate_labels
from storage.run import Run, SplitChecksums
from storage.splits import check_split, open_stored_split, read_verified_splits
from support.backbone import load_processor
from support.config import PAPER_LIMITS
from support.distributed import get_device_name, get_world_size, print0
from support.errors import MissingDataError, UserError
from support.flags import describe_objective, format_flag
from support.loader import get_cache_bytes

TRAIN_CACHE_FRACTION = 0.8  # for the one training split in use; the evaluation splits share the rest
LISTED_ANSWER_COUNT = 5  # enough to reveal answers that are the letters or indices of options


def describe_samples(model: VQAModel, samples: Samples, train_samples: Samples | None, verifier: ImageVerifier) -> str:
    """Count the questions that the model cannot read in full, cannot answer, or may answer from memory."""
    max_token_count = model.processor.config.max_position_embeddings
    truncated_count = int((samples.text_lengths > max_token_count).sum())
    word_token_count = int((samples.text_lengths.clamp(max=max_token_count) - 2).sum())
    unknown_share = int((samples.token_ids == model.processor.tokenizer.unk_token_id).sum()) / max(word_token_count, 1)
    parts = [f"{truncated_count} truncated to {max_token_count} tokens", f"{unknown_share:.1%} of tokens are [UNK]"]
    if samples is train_samples:
        top_labels = Counter(samples.labels.tolist()).most_common(LISTED_ANSWER_COUNT)
        shares = [f"{samples.answers[label][:30]!r} {count / len(samples):.0%}" for label, count in top_labels]
        return f"{', '.join(parts)}; most frequent answers: {', '.join(shares)}"

    head_answers = set(train_samples.answers if train_samples else model.answers_by_domain[samples.domain])
    parts.append(f"{sum(map(head_answers.isdisjoint, samples.votes))} with answers absent from training")
    if train_samples:  # by content, so that a copied file counts too
        train_images, images = (
            [(verifier.crc_by_path[path], os.path.getsize(path)) for path in split.image_paths]
            for split in (train_samples, samples)
        )
        shared_images = set(train_images) & set(images)
        shared_count = sum(images[index] in shared_images for index in samples.image_indices.tolist())
        parts.append(f"{shared_count} whose image is in training")
    return ", ".join(parts)


def has_normalized_labels(run: Run, samples: Samples) -> bool:
    """Return whether the current domain's saved head, if it has one, is of a release after 0.1.0."""
    if run.resume_state:
        return run.resume_state["normalized_labels"]
    is_shared = run.results.get("stale_memory")
    return not is_shared or read_checkpoint(run.results, 1)["answers"][samples.domain] == samples.answers


def read_run_splits(run: Run) -> list[Split]:
    """Read each remaining domain's training split and every domain's evaluation splits, and verify their images."""
    args = run.args
    process_count = f"{get_world_size()} {'process' if get_world_size() == 1 else 'processes'}"
    print0(f"running on {get_device_name()}, {process_count}, {args.precision}\n{describe_objective(args)}")
    if args.batch_size % get_world_size():
        raise UserError(f"--batch-size {args.batch_size} does not divide among {process_count}")
    names_by_domain = {
        name: ["train"] * (name in run.remaining_domains) + args.evaluation_splits for name in args.order
    }
    return read_verified_splits(run.results.settings, names_by_domain, run.image_verifier)


def prepare_samples(
    run: Run, model: VQAModel, splits: list[Split]
) -> tuple[dict[str, Samples], dict[str, list[Samples]]]:
    """Tokenize `splits`, check them against the saved work, and make the run directory's first write.

    Returns the training samples by domain, and all domains' evaluation samples by split name. `splits` is emptied,
    which frees the annotation records.
    """
    args = run.args
    verifier = run.image_verifier
    cache_bytes = get_cache_bytes(args.cache_gb)
    evaluation_fraction = (1 - TRAIN_CACHE_FRACTION) / (len(args.evaluation_splits) * len(args.order))
    train_samples: dict[str, Samples] = {}
    evaluation_samples: dict[str, list[Samples]] = {name: [] for name in args.evaluation_splits}
    checksums: SplitChecksums = {domain: {} for domain in args.order}
    for split in splits:
        cache_fraction = TRAIN_CACHE_FRACTION if split.name == "train" else evaluation_fraction
        samples = build_samples(split, model.processor, args.workers, int(cache_fraction * cache_bytes))
        checksums[split.domain][split.name] = check_split(run.results, split, samples, verifier)
        if split.name == "train":
            train_samples[split.domain] = samples
            if split.domain in run.current_domains and not has_normalized_labels(run, samples):
                run.has_normalized_labels = False
                migrate_labels(samples, split, run.results.settings)
            if len(samples) < args.batch_size:
                counts = f"{len(samples)} training samples, fewer than --batch-size {args.batch_size}"
                raise UserError(f"domain '{split.domain}' has {counts}")
        else:
            evaluation_samples[split.name].append(samples)
        description = describe_samples(model, samples, train_samples.get(split.domain), verifier)
        print0(f"{split.domain} {split.name}: {len(samples)} of {split.available_count} questions, {description}")

    if find_conflicts(run.combine_train_checksums(checksums), run.resume_state):
        raise UserError(
            f"--data: the training split of {', '.join(run.current_domains)} has changed: "
            f"restore it, or delete {run.directory / 'resume.pt'} to restart the domain"
        )
    run.initialize_directory(model, checksums)
    run.write_file(VERIFIED_IMAGES_FILE, verifier.crc_by_signature)
    splits.clear()
    return train_samples, evaluation_samples


def check_finished_run(run: Run) -> None:
    """Refuse --data if it differs from a finished run's data, and name the splits that are absent."""
    limit_flags = " ".join(format_flag(key, run.results.settings[key]) for key in PAPER_LIMITS)
    processor = load_processor(run.directory / "backbone")
    absent_splits = []
    for domain in run.args.order:
        for name in ("train", "test"):
            try:
                open_stored_split(run.results, domain, name, processor, run.args.data)
            except MissingDataError:
                absent_splits.append(f"{domain} {name}")
    print0(f"{run.directory} is already finished, with {limit_flags}: change --out to train again")
    if absent_splits:
        print0(f"the stored matrix was not checked against --data, which lacks files of: {', '.join(absent_splits)}")
