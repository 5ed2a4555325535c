"""Which stored runs are comparable: groups that differ only in the seed, and the flags that set groups apart."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

from storage.checksums import find_conflicts, get_split_checksums
from storage.migration import describe_older_rules, get_comparable_settings
from storage.results import Results
from support.config import PAPER_LIMITS
from support.errors import UserError
from support.flags import format_flag, get_flag_name, get_flags

PATH_KEYS = ("backbone", "data")  # compared by checksums, since files may move
SUBSET_KEYS = {*PAPER_LIMITS, "validation_size", "held_out_by_image"}  # these explain a difference in the data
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


def find_differing_keys(first: Attributes, second: Attributes) -> list[str]:
    keys = list(dict.fromkeys(key for key, *_ in find_conflicts(first, second)))
    return [key for key in keys if key != "data"] if SUBSET_KEYS.intersection(keys) else keys


def find_differing_flags(run: Results, other: Results) -> list[str]:
    """Return the training flags in which `run` differs from `other`, on the domains that both have."""
    keys = find_differing_keys(get_attributes(run), get_attributes(other))
    flags = get_flags()
    flag_names = [get_flag_name(key) for key in keys if key in flags and flags[key]["scope"] == "training"]
    return flag_names + ["the held-out split"] * ("held_out_by_image" in keys)


def select_shared_keys(run: Results) -> set[str]:
    """Return the keys in which `run` is compared with other methods. The rest are compared within its method."""
    flags = get_flags()
    method_keys = {key for key, flag in flags.items() if flag["scope"] == "method"}
    default_keys = {key for key in method_keys if run.settings.get(key) == flags[key]["default"]}
    return flags.keys() - default_keys - {"lambda_f", "weight"}


def build_run_labels(runs: Sequence[Results]) -> list[str]:
    """Return each run's method, followed by the flags whose values differ among `runs`, which share their domains."""
    attributes = [get_attributes(run) for run in runs]
    differences = [[find_differing_keys(first, second) for second in attributes] for first in attributes]

    def describe_setting(index: int, key: str) -> str:
        run = runs[index]
        if key in PAPER_LIMITS:
            return format_flag(key, [attributes[index][key, domain] for domain in runs[0]["order"]])
        if key not in PATH_KEYS:
            return format_flag(key, run.settings[key])
        variants = [tuple(key in keys for keys in row) for row in differences]  # equal for runs with the same files
        number = list(dict.fromkeys(variants)).index(variants[index]) + 1
        return f"{format_flag(key, runs[variants.index(variants[index])].settings.get(key))} (#{number})"

    names = []
    for index, run in enumerate(runs):
        shared_keys = select_shared_keys(run)
        keys = set()
        for other, differing_keys in zip(runs, differences[index], strict=True):
            keys |= {key for key in differing_keys if key in shared_keys or other["method"] == run["method"]}
        parts = [describe_setting(index, key) for key in sorted(keys - {"held_out_by_image"})]
        names.append(" ".join(dict.fromkeys([run["method"], *parts, *describe_older_rules(run.settings)])))
    return names


def group_by_order(runs: Sequence[Results]) -> list[list[Results]]:
    orders = dict.fromkeys(tuple(run["order"]) for run in runs)
    return [[run for run in runs if tuple(run["order"]) == order] for order in orders]


def group_by_settings(runs: Sequence[Results]) -> dict[str, list[Results]]:
    """Group `runs` that differ only in `seed` and in the order of the same domains. A repeated run counts once."""
    if any(set(run["order"]) != set(runs[0]["order"]) for run in runs):
        raise UserError("every RUN must have the same domains, in any order: omit the others")
    groups: dict[str, dict[tuple[Any, ...], Results]] = {}
    for run, name in zip(runs, build_run_labels(runs), strict=True):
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


def describe_reference_differences(run: Results, references: Sequence[Sequence[Results]]) -> str:
    """Return the note for a figure whose Reference was trained differently from `run`, or ""."""
    flags = [flag for group in references for flag in find_differing_flags(run, group[0])]
    return f" (Reference differs in {', '.join(dict.fromkeys(flags))})" if flags else ""
