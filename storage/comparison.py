"""Which stored runs are comparable: groups that differ only in the seed, and the flags that set groups apart."""

import functools
from collections.abc import Sequence
from statistics import mean
from typing import Any

from storage.checksums import find_conflicts, get_split_checksums
from storage.migration import describe_older_rules, get_comparable_settings
from storage.results import Results
from support.config import PAPER_LIMITS
from support.errors import UserError
from support.flags import format_flag, get_flag_name, get_flags, resolve_limits

PATH_KEYS = ("backbone", "data")  # compared by checksums, since files may move
SUBSET_KEYS = {  # the settings that select each split from its file
    "train": ("train_limit", "validation_size", "held_out_by_image"),
    "validation": ("validation_size", "held_out_by_image"),
    "test": ("test_limit",),
}
Attributes = dict[tuple[str, ...], Any]  # by a setting's key, followed by a domain or a checksum's name where needed


def get_attributes(run: Results) -> Attributes:
    """Return what `run` has stored about its training, apart from its order, method and seed."""
    attributes: Attributes = {}
    for key, value in get_comparable_settings(run.settings).items():
        if key in PAPER_LIMITS:
            attributes |= {(key, domain): limit for domain, limit in zip(run["order"], value, strict=True)}
        elif key not in ("order", "method", "seed", *PATH_KEYS):
            attributes[key,] = value
    for name in sorted({"backbone", "processor"} & run["checksums"].keys()):
        attributes["backbone", name] = run["checksums"][name]
    for domain in run["order"]:
        for name in ("train", "validation", "test"):
            checksums = get_split_checksums(run, domain, name)
            attributes |= {("data", domain, name, kind): checksum for kind, checksum in checksums.items()}
    return attributes


def find_differences(first: Attributes, second: Attributes) -> list[tuple[str, ...]]:
    """Return the attributes that differ, except the checksums of a split that the two runs select differently."""
    conflicts = find_conflicts(first, second)

    def is_selected_differently(domain: str, split: str) -> bool:
        return any((key,) in conflicts or (key, domain) in conflicts for key in SUBSET_KEYS[split])

    return [name for name in conflicts if name[0] != "data" or not is_selected_differently(name[1], name[2])]


def find_differing_flags(run: Results, other: Results) -> list[str]:
    """Return the training flags in which `run` differs from `other`, on the domains that both have."""
    keys = dict.fromkeys(key for key, *_ in find_differences(get_attributes(run), get_attributes(other)))
    flags = get_flags()
    flag_names = [get_flag_name(key) for key in keys if key in flags and flags[key]["scope"] == "training"]
    return flag_names + ["the held-out split"] * ("held_out_by_image" in keys)


def get_flag_values(run: Results, order: Sequence[str]) -> dict[str, Any]:
    """Return the flags of `run` that a label may show, with its limits as they would be typed for `order`."""
    settings = get_comparable_settings(run.settings)
    for key in PAPER_LIMITS:
        settings[key] = tuple(settings[key][run["order"].index(domain)] for domain in order)
    omitted_keys = ("order", "method", "seed", "held_out_by_image", *PATH_KEYS)
    return {key: value for key, value in settings.items() if key not in omitted_keys}


def describe_flags(runs: Sequence[Results], order: Sequence[str]) -> list[list[str]]:
    """For each run: the flags that affect its method and are not its defaults, except those that all runs share."""
    common_flags = get_flags()
    common_defaults = {key: flag["default"] for key, flag in common_flags.items()}
    common_defaults |= {key: resolve_limits(key, None, order) for key in PAPER_LIMITS}
    defaults_by_method: dict[str, dict[str, Any]] = {}
    for run in runs:  # a method's first run sets its defaults, so that one label has one meaning
        defaults_by_method[run["method"]] = run["defaults"] | defaults_by_method.get(run["method"], {})

    all_changed_flags = []  # for each run, the text of each flag that is not at its default
    for run in runs:
        defaults = common_defaults | defaults_by_method[run["method"]]
        values = get_flag_values(run, order).items()
        all_changed_flags.append({key: format_flag(key, value) for key, value in values if value != defaults.get(key)})

    @functools.cache
    def is_shared(key: str, text: str) -> bool:
        """A run that did not store one of train.py's flags matches any value of it."""
        return all(
            changed_flags.get(key) == text or (key in common_flags and key not in get_comparable_settings(run.settings))
            for run, changed_flags in zip(runs, all_changed_flags, strict=True)
        )

    method_keys = {key for key, flag in common_flags.items() if flag["scope"] == "method"}
    all_flags = []
    for run, changed_flags in zip(runs, all_changed_flags, strict=True):
        keys = sorted(changed_flags.keys() - (method_keys - run["defaults"].keys()))
        all_flags.append([changed_flags[key] for key in keys if not is_shared(key, changed_flags[key])])
    return all_flags


def describe_files(runs: Sequence[Results]) -> list[list[str]]:
    """For each run: --backbone and --data if their contents differ among `runs`, with a number for each content."""
    attributes = [get_attributes(run) for run in runs]
    differences = [[find_differences(first, second) for second in attributes] for first in attributes]
    all_flags: list[list[str]] = [[] for _ in runs]
    for key in PATH_KEYS:
        # The runs that each run differs from. This is equal for runs with the same files.
        variants = [tuple(any(name[0] == key for name in names) for names in row) for row in differences]
        for number, variant in enumerate(dict.fromkeys(variants), start=1):
            first_index = variants.index(variant)
            splits = sorted({name[2] for names in differences[first_index] for name in names if name[0] == "data"})
            subject = f"{' and '.join(splits)} data " if key == "data" else ""
            flag = f"{format_flag(key, runs[first_index].settings.get(key))} ({subject}#{number})"
            for flags, run_variant in zip(all_flags, variants, strict=True):
                if run_variant == variant and any(variant):
                    flags.append(flag)
    return all_flags


def build_run_labels(runs: Sequence[Results], order: Sequence[str]) -> list[str]:
    """Return each run's method, followed by what sets it apart among `runs`, which have the domains of `order`."""
    labels = []
    for run, flags, files in zip(runs, describe_flags(runs, order), describe_files(runs), strict=True):
        labels.append(" ".join(dict.fromkeys([run["method"], *flags, *files, *describe_older_rules(run.settings)])))
    return labels


def group_by_order(runs: Sequence[Results]) -> list[list[Results]]:
    orders = dict.fromkeys(tuple(run["order"]) for run in runs)
    return [[run for run in runs if tuple(run["order"]) == order] for order in orders]


def group_by_settings(runs: Sequence[Results]) -> dict[str, list[Results]]:
    """Group `runs` that differ only in `seed` and in the order of the same domains. A repeated run counts once."""
    if any(set(run["order"]) != set(runs[0]["order"]) for run in runs):
        raise UserError("every RUN must have the same domains, in any order: omit the others")
    groups: dict[str, dict[tuple[Any, ...], Results]] = {}
    labels = build_run_labels(runs, runs[0]["order"]) if runs else []
    for run, name in zip(runs, labels, strict=True):
        first_run = groups.setdefault(name, {}).setdefault((run["seed"], *run["order"]), run)
        if first_run["accuracy"] != run["accuracy"]:
            raise UserError(f"two runs of {name} with seed {run['seed']} have different results: pass one of them")
    return {name: list(group.values()) for name, group in groups.items()}


def find_references(reference_runs: Sequence[Results], runs: Sequence[Results], split: str) -> list[list[Results]]:
    """Return Table 1's Reference for each domain of `runs`: runs on it alone, scored on the same `split`."""
    references = []
    for domain in runs[0]["order"]:
        groups = list(group_by_settings([run for run in reference_runs if run["order"] == [domain]]).values())
        if len(groups) != 1:
            raise UserError(f"--reference needs runs of --order {domain} alone, all with the same settings")
        checksums = get_split_checksums(groups[0][0], domain, split)
        if any(find_conflicts(get_split_checksums(run, domain, split), checksums) for run in runs):
            raise UserError(f"--reference: the runs were not all tested on the same questions and images of {domain}")
        references.append(groups[0])
    return references


def compute_reference_accuracies(references: Sequence[Sequence[Results]]) -> list[float]:
    return [mean(run["accuracy"][0][0] for run in group) for group in references]


def find_reference_differences(run: Results, references: Sequence[Sequence[Results]]) -> str:
    """List the training flags in which Reference differs from `run`."""
    return ", ".join(dict.fromkeys(flag for group in references for flag in find_differing_flags(run, group[0])))
