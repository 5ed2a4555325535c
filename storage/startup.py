"""Read and check everything that a run needs before its first step, so that no bad file stops it hours later."""

import os

from data import Samples, build_samples
from model import VQAModel
from storage.checksums import find_conflicts
from storage.image_checks import VERIFIED_IMAGES_FILE, ImageVerifier
from storage.migration import migrate_labels
from storage.run import Run, SplitChecksums
from storage.splits import check_split, open_stored_split, read_splits
from support.backbone import load_processor
from support.config import PAPER_LIMITS
from support.distributed import get_device_name, get_world_size, print0
from support.errors import MissingDataError, UserError
from support.flags import describe_objective, format_flag
from support.loader import get_cache_bytes

TRAIN_CACHE_FRACTION = 0.8  # for the one training split in use; the evaluation splits share the rest


def describe_samples(model: VQAModel, samples: Samples, train_samples: Samples | None, verifier: ImageVerifier) -> str:
    """Count the questions that the model cannot read in full, cannot answer, or may answer from memory."""
    max_token_count = model.processor.config.max_position_embeddings
    truncated_count = int((samples.text_lengths > max_token_count).sum())
    word_token_count = int((samples.text_lengths.clamp(max=max_token_count) - 2).sum())
    unknown_share = int((samples.token_ids == model.processor.tokenizer.unk_token_id).sum()) / max(word_token_count, 1)
    parts = [f"{truncated_count} truncated to {max_token_count} tokens", f"{unknown_share:.1%} of tokens are [UNK]"]
    if samples is train_samples:
        return ", ".join(parts)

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


def load_model_and_splits(run: Run) -> tuple[VQAModel, dict[str, Samples], dict[str, list[Samples]]]:
    """Return the model, each remaining domain's training split, and every domain's "test" and "validation" splits."""
    config = run.config
    process_count = f"{get_world_size()} {'process' if get_world_size() == 1 else 'processes'}"
    print0(f"running on {get_device_name()}, {process_count}, {config.precision}\n{describe_objective(config)}")
    if config.batch_size % get_world_size():
        raise UserError(f"--batch-size {config.batch_size} does not divide among {process_count}")

    evaluation_names = ["validation", "test"] if config.validation_size else ["test"]
    names_by_domain = {name: ["train"] * (name in run.remaining_domains) + evaluation_names for name in config.order}
    verifier = ImageVerifier(run.directory)
    splits = read_splits(run.results.settings, names_by_domain, verifier)
    model = run.load_model()

    cache_bytes = get_cache_bytes(config.cache_gb)
    evaluation_fraction = (1 - TRAIN_CACHE_FRACTION) / (len(evaluation_names) * len(config.order))
    train_splits: dict[str, Samples] = {}
    evaluation_splits: dict[str, list[Samples]] = {name: [] for name in evaluation_names}
    checksums: SplitChecksums = {domain: {} for domain in config.order}
    for split in splits:
        cache_fraction = TRAIN_CACHE_FRACTION if split.name == "train" else evaluation_fraction
        samples = build_samples(split, model.processor, config.workers, int(cache_fraction * cache_bytes))
        checksums[split.domain][split.name] = check_split(run.results, split, samples, verifier)
        if split.name == "train":
            train_splits[split.domain] = samples
            if run.resume_state and split.domain in run.current_domains:
                migrate_labels(samples, split, run.resume_state, run.results.settings)
            if len(samples) < config.batch_size:
                counts = f"{len(samples)} training samples, fewer than --batch-size {config.batch_size}"
                raise UserError(f"domain '{split.domain}' has {counts}")
        else:
            evaluation_splits[split.name].append(samples)
        description = describe_samples(model, samples, train_splits.get(split.domain), verifier)
        print0(f"{split.domain} {split.name}: {len(samples)} of {split.available_count} questions, {description}")

    if find_conflicts(run.combine_train_checksums(checksums), run.resume_state):
        raise UserError(
            f"--data: the training split of {', '.join(run.current_domains)} has changed: "
            f"restore it, or delete {run.directory / 'resume.pt'} to restart the domain"
        )
    run.initialize_directory(model, checksums)
    run.write_file(VERIFIED_IMAGES_FILE, verifier.crc_by_signature)
    return model, train_splits, evaluation_splits


def check_finished_run(run: Run) -> None:
    """Refuse --data if it differs from a finished run's data, and name the splits that are absent."""
    limit_flags = " ".join(format_flag(key, run.results.settings[key]) for key in PAPER_LIMITS)
    processor = load_processor(run.directory / "backbone")
    absent_splits = []
    for domain in run.config.order:
        for name in ("train", "test"):
            try:
                open_stored_split(run.results, domain, name, processor, run.config.data)
            except MissingDataError:
                absent_splits.append(f"{domain} {name}")
    print0(f"{run.directory} is already finished, with {limit_flags}: change --out to train again")
    if absent_splits:
        print0(f"the stored matrix was not checked against --data, which lacks files of: {', '.join(absent_splits)}")
