"""Everything that differs in a run that an earlier release stored. Such a run continues under its own rules."""

__lazy_modules__ = ["data"]  # results.json is read without torch

import re
from pathlib import Path
from typing import Any

from data import Samples, Split, assign_labels
from storage.checksums import compute_processor_checksum
from support.answers import convert_to_text, normalize_answer
from support.config import PAPER_LIMITS, Config
from support.dataset_layouts import CURRENT_RULES, DataRules, identify_by_name
from support.flags import TERMS, expand_terms, get_defaults

# The value that a setting had before it was stored. These are facts about past releases: never change one.
MISSING_SETTINGS = {"validation_size": 0, "weight_decay": 0.01, "data_rules": 1}
MISSING_SETTINGS_BY_METHOD: dict[str, dict[str, Any]] = {
    "ewc": {"fisher_samples": 1000},
    "scd-plus": {"update_scale": 1.0},
}
# Up to 0.3.0 a run did not store its method's defaults. These are 0.3.0's, for the methods of extras/.
DEFAULTS_BY_METHOD: dict[str, dict[str, Any]] = {
    "ewc": {"weight": 1000, "fisher_samples": 1000},
    "alasso": {"weight": 10000},
    "irg": {"weight": 3},
    "ecd": {"weight": 1000},
    "dkd-like": {"weight": 1000},
    "mbp-like": {"weight": 100},
    "frozen": {},
    "joint": {},
    "replay": {"weight": 1, "replay_fraction": 0.01},
    "lora": {"weight": 32, "rank": 8},
    "scd-plus": {"weight": 30, "update_scale": 10, "lambda_l": 1, "top_c": 3, "tau_max": 4},
}


def migrate_defaults(defaults: dict[str, Any] | None, method: str) -> dict[str, Any]:
    """Any flag may affect a user's method, but 0.4.0 stored only the defaults of those that its terms use."""
    if method in DEFAULTS_BY_METHOD:
        return defaults or get_defaults(Config()) | DEFAULTS_BY_METHOD[method]
    if set(expand_terms(method)) <= set(TERMS):
        return defaults or get_defaults(Config(terms=expand_terms(method)))
    return get_defaults(Config(terms=TERMS)) | {"weight": None} | (defaults or {})


def migrate_results(results: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Add the keys that an older results.json lacks."""
    method = results["method"]
    no_limits = {key: [None] * len(results["order"]) for key in PAPER_LIMITS}
    settings = no_limits | MISSING_SETTINGS | MISSING_SETTINGS_BY_METHOD.get(method, {}) | results["settings"]
    if settings.get("replay_fraction", 0) > 1 and method == "replay":  # it stored every sample, as 1 does
        settings["replay_fraction"] = 1.0
    results["defaults"] = migrate_defaults(results.get("defaults"), method)
    checksums = results.get("checksums", {})
    if "processor" not in checksums and (run_directory / "backbone" / "tokenizer.json").exists():
        checksums["processor"] = compute_processor_checksum(run_directory / "backbone")
    if set(expand_terms(method)) <= set(TERMS):
        results.setdefault("plain_first_domain", True)
    return results | {"settings": settings, "checksums": checksums}


def migrate_resume_state(state: dict[str, Any]) -> dict[str, Any]:
    """0.1.0 saved only after whole epochs, and did not normalize the answers."""
    return {"batch_index": 0, "normalized_labels": False} | state


def migrate_memory(memory: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2.0, scd-plus stored each symmetric matrix whole, not its upper triangle."""
    if settings["method"] != "scd-plus":
        return memory
    return {key: x[x.new_ones(x.shape).triu().bool()] if x.dim() == 2 else x for key, x in memory.items()}


def get_comparable_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that tables compare. The checksums show where the rules for answers made a difference."""
    comparable_settings = {key: value for key, value in settings.items() if key != "data_rules"}
    if settings.get("precision") == "auto":  # 0.1.0 did not store what it resolved to
        del comparable_settings["precision"]
    if settings["validation_size"]:
        comparable_settings["held_out_by_image"] = holds_out_by_image(settings)
    return comparable_settings


def describe_older_rules(settings: dict[str, Any]) -> list[str]:
    """Return the parts of a table's label that set a run apart from what its method means today."""
    labels = []
    if settings["method"] == "scd-plus" and settings["update_scale"] == 1:
        labels.append("--update-scale 1.0")
    if settings["validation_size"] and not holds_out_by_image(settings):
        labels.append("(held out by question)")
    return labels


# data_rules 1, up to 0.2.0, and 2, in 0.3.0 --------------------------------------------------------


def get_data_rules(settings: dict[str, Any]) -> DataRules:
    """Both accepted any answer. Rules 1 held out single questions, and rules 2 images by their names."""
    older_rules = {
        1: DataRules(checks_answers=False, identify_images=lambda _, annotations: range(len(annotations.records))),
        2: DataRules(checks_answers=False, identify_images=identify_by_name),
    }
    return older_rules.get(settings["data_rules"], CURRENT_RULES)


def may_predate_router_checksums(settings: dict[str, Any]) -> bool:
    """0.3.0 stored no checksum in router.json. Beside a later run, such a file is another run's."""
    return settings["data_rules"] < 3


def holds_out_by_image(settings: dict[str, Any]) -> bool:
    return settings["data_rules"] > 1


def migrate_answers(answers: list[str], settings: dict[str, Any]) -> list[str]:
    """Rules 1 removed all trailing zeros of a decimal. A head from 0.1.0 has its answers as written."""
    if settings["data_rules"] > 1:
        return answers
    is_decimal = re.compile(r"-?\d+\.\d+").fullmatch
    return [text.rstrip("0").removesuffix(".") if is_decimal(text) else normalize_answer(text) for text in answers]


def migrate_split(split: Split, settings: dict[str, Any]) -> Split:
    """Rules 1 read a list that is written as text under `answer` as one answer, and counted padding as votes."""
    if settings["data_rules"] > 1:
        return split
    records = []
    for record in split.records:
        is_text = isinstance(record.fields.get("answer"), str) and not record.fields.get("answers")
        records.append(record._replace(votes=(convert_to_text(record.fields["answer"]),)) if is_text else record)
    votes = [tuple(migrate_answers(list(record.votes), settings)) for record in records]
    return split._replace(records=records, votes=votes)


def migrate_labels(samples: Samples, split: Split, settings: dict[str, Any]) -> None:
    """A head that 0.1.0 began, in resume.pt or a shared first domain, has an output for each answer as written."""
    written_answers, samples.labels = assign_labels([record.votes for record in split.records])
    samples.answers = migrate_answers(written_answers, settings)
