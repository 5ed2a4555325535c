"""Whether a command may continue a stored run: a setting may change only if no saved work depends on it."""

from dataclasses import replace
from typing import Any

from storage.checksums import find_conflicts
from storage.results import Results
from support.config import PAPER_LIMITS, Config
from support.errors import UserError
from support.flags import find_unused_keys, format_flag, get_flags, get_settings

PER_DOMAIN_KEYS = ("order", *PAPER_LIMITS)
FIRST_DOMAIN_METHODS = {"__init__", "forward", "get_labels", "update"}  # the methods of Step that a first domain calls


def inherit_settings(config: Config, results: Results) -> Config:
    """Return `config` with the stored values of the data rules and of the flags that have no effect on its method.

    It also gets the stored precision and limits, unless it gives its own.
    """
    stored_settings = results.settings
    changes = {key: stored_settings[key] for key in ["data_rules", *find_unused_keys(config)] if key in stored_settings}
    if config.precision == "auto":
        changes["precision"] = stored_settings["precision"]
    for key in PAPER_LIMITS.keys() - config.given_keys:
        limit_by_domain = dict(zip(results["order"], stored_settings[key], strict=True))
        changes[key] = tuple(map(limit_by_domain.get, config.order, getattr(config, key)))
    return replace(config, **changes)


def get_stored_settings(results: Results, config_class: type[Config]) -> dict[str, Any]:
    """A flag that a method has gained since the run was stored counts as having had its default."""
    return get_settings(config_class()) | results.settings


def find_changed_keys(results: Results, config: Config, started_domain_count: int | None) -> list[str]:
    """Return the settings that differ from the stored ones on the started domains (None: on all). --data may move."""
    all_settings = [get_stored_settings(results, type(config)), get_settings(config)]
    for settings in all_settings:
        settings |= {key: settings[key][:started_domain_count] for key in PER_DOMAIN_KEYS}
        del settings["data"]
    changed_keys = find_conflicts(*all_settings)
    if "order" in changed_keys:  # the limits are compared by index, so their differences would mislead
        return [key for key in changed_keys if key not in PAPER_LIMITS]
    return changed_keys


def find_first_domain_change(step_class: type) -> str:
    """Return why `step_class` may not learn the first domain by plain fine-tuning, or "" if it does."""
    for ancestor in step_class.__mro__:
        if "plain_first_domain" in vars(ancestor):
            return "" if vars(ancestor)["plain_first_domain"] else f"{ancestor.__name__} alters the first domain"
        if overridden_names := sorted(vars(ancestor).keys() & FIRST_DOMAIN_METHODS):
            return f"{ancestor.__name__} overrides {overridden_names[0]} without setting plain_first_domain = True"
    return f"{step_class.__name__} is not a Step"


def check_settings(results: Results, config: Config, started_domain_count: int | None) -> bool:
    """Refuse settings that contradict the saved work. Returns whether the method or its flags change."""
    changed_keys = find_changed_keys(results, config, started_domain_count)
    if not changed_keys:
        return False
    remedy = "pass the stored values, or change --out"
    finished_domains = results.finished_domains
    flags = get_flags(type(config))
    training_keys = [key for key in changed_keys if flags[key]["scope"] == "training"]

    if started_domain_count == 1 and len(config.order) > len(finished_domains):  # the first domain may be shared
        cause = find_first_domain_change(config.step_class)
        if not results.get("plain_first_domain", results["method"] == config.method):
            cause = f"the first domain of {results['method']} is not marked as plain fine-tuning"
        if not cause and not training_keys:
            return True
        if training_keys:
            changed_keys = training_keys
        else:
            remedy = f"the first domain cannot be shared, since {cause}; {remedy}"
    elif changed_keys == ["order"] and list(config.order) == finished_domains:
        remedy = f"to drop the unfinished domain, delete {config.out / 'resume.pt'} and repeat this command"

    stored_flags, requested_flags = (
        " and ".join(format_flag(key, settings[key]) for key in changed_keys)
        for settings in (get_stored_settings(results, type(config)), get_settings(config))
    )
    raise UserError(f"{config.out} was run with {stored_flags}, not {requested_flags}: {remedy}")
