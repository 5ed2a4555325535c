"""A command line → a Config, and a Config → text."""

import argparse
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from support.command import build_parser
from support.config import FEATURE_TERMS, LOGIT_TERMS, METHOD_TERMS, PAIRWISE_TERMS, PAPER_DOMAINS, PAPER_LIMITS, Config
from support.errors import UserError

TERMS = (*LOGIT_TERMS, *FEATURE_TERMS)
MAX_RUN_NAME_BYTES = 255  # the longest file name on common file systems
Limits = tuple[int | None, ...]  # one question count for each domain; None is no limit

# Single flags -------------------------------------------------------------------------------------


def parse_domain_order(text: str) -> tuple[str, ...]:
    """Parse --order. The paper's five names are case-insensitive; other names are directory names."""
    names = [name.strip() for name in text.split(",") if name.strip()]
    has_duplicates = len({name.lower() for name in names}) < len(names)
    has_paths = any(name == ".." or Path(name).name != name for name in names)  # such as . or a/b
    if not names or has_duplicates or has_paths:
        raise UserError(f"--order needs names of subdirectories of --data, each once and not as a path, not '{text}'")
    return tuple(name.lower() if name.lower() in PAPER_DOMAINS else name for name in names)


def parse_limits(text: str) -> Limits:
    try:
        return tuple(None if size.strip() == "all" else int(size) for size in text.lower().split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers or 'all', not '{text}'") from None


def normalize_method_name(text: str) -> str:
    return text.lower().replace(" ", "")


PARSERS = {  # for the flags of Config that are not parsed by the type of their default
    "order": parse_domain_order,
    "method": normalize_method_name,
    "backbone": lambda text: text.rstrip("/"),
    "train_limit": parse_limits,
    "test_limit": parse_limits,
    "lambda_f": float,
    "weight": float,
    "cache_gb": float,
    "workers": int,
    "out": Path,
}


def get_flags(config_class: type[Config] = Config) -> dict[str, dict[str, Any]]:
    """Return each flag's default and declare_flag's other arguments, by field name."""
    return {item.name: {"default": item.default, **item.metadata} for item in fields(config_class) if item.metadata}


def add_flags(parser: argparse.ArgumentParser, keys: Sequence[str], config_class: type[Config] = Config) -> None:
    """Add the flags of the fields `keys` to `parser`."""
    flags = get_flags(config_class)
    for key in keys:
        flag = flags[key]
        default = flag["default"]
        help_text = flag["help"] if default is None else f"{flag['help']} (default: {format_value(default)})"
        options = {"type": flag.get("parse", PARSERS.get(key, type(default))), "choices": flag.get("choices")}
        if isinstance(default, bool):
            options = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(get_flag_name(key), default=default, help=help_text.replace("%", "%%"), **options)


def resolve_limits(key: str, limits: Limits | None, order: Sequence[str]) -> Limits:
    """Return one limit for each domain of `order`. Without `limits`, only the paper's domains are limited."""
    if limits is None:
        return tuple(PAPER_LIMITS[key] if domain in PAPER_DOMAINS else None for domain in order)
    if len(limits) not in (1, len(order)) or any(limit is not None and limit < 1 for limit in limits):
        raise UserError(f"{get_flag_name(key)} needs one positive integer or 'all', or one for each domain")
    return limits * (len(order) // len(limits))


def validate_flags(values: Mapping[str, Any], config_class: type[Config] = Config) -> dict[str, Any]:
    """Check the range of each parsed flag, and return the values with one limit for each domain."""
    for key, flag in get_flags(config_class).items():
        value = values.get(key)
        if value is None:
            continue
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{get_flag_name(key)} must be finite, not {value}")
        if flag.get("positive") and value <= 0:
            raise UserError(f"{get_flag_name(key)} must be above 0, not {value}")
        if "minimum" in flag and value < flag["minimum"]:
            raise UserError(f"{get_flag_name(key)} must be {flag['minimum']} or more, not {value}")
        if "maximum" in flag and value > flag["maximum"]:
            raise UserError(
                f"{get_flag_name(key)} must be at most {flag['maximum']}, not {value}: it is {flag['help']}"
            )
    return dict(values) | {key: resolve_limits(key, values[key], values["order"]) for key in PAPER_LIMITS}


# The whole command line ---------------------------------------------------------------------------


def expand_terms(names: str | Sequence[str]) -> tuple[str, ...]:
    """Replace each method in `names`, a list or a string joined by +, with its terms."""
    names = names.split("+") if isinstance(names, str) else names
    normalized_names = [normalize_method_name(name) for name in names]
    return tuple(dict.fromkeys(term for name in normalized_names for term in METHOD_TERMS.get(name, [name])))


def build_run_name(method: str, order: Sequence[str], seed: int) -> str:
    """Return the default name of the run directory. A checksum replaces an order that is too long for a file name."""
    name = f"{method}-{'-'.join(order)}-seed{seed}"
    encoded_name = name.encode(errors="replace")
    if len(encoded_name) <= MAX_RUN_NAME_BYTES:
        return name
    return f"{method}-{len(order)}-domains-{zlib.crc32(encoded_name):08x}-seed{seed}"


def parse_config(
    argv: Sequence[str] | None, default_step: Any, step_classes: Sequence[Any] = (), description: str | None = None
) -> Config:
    """Parse a command line. --method names one of `step_classes`, or terms for `default_step`."""
    classes_by_name = {normalize_method_name(step_class.name): step_class for step_class in step_classes}
    method_choices = f"{', '.join([*METHOD_TERMS, *classes_by_name])}, or terms joined by +: {' '.join(TERMS)}"
    method_parser = build_parser(None, add_help=False, exit_on_error=False)
    add_flags(method_parser, ["method"])
    try:
        method = method_parser.parse_known_args(argv)[0].method
        step_class = classes_by_name.get(method, default_step)
        flags = get_flags(step_class.config_class)
        parser = build_parser(description, epilog=f"methods: {method_choices}", exit_on_error=False)
        add_flags(parser, list(flags), step_class.config_class)
        namespace = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(flags)))  # None: not given
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None
    given_values = {key: value for key, value in vars(namespace).items() if value is not None}
    defaults = {key: flag["default"] for key, flag in flags.items()}
    values = validate_flags(defaults | given_values, step_class.config_class)

    if method in classes_by_name:
        terms = expand_terms(step_class.terms)
        if unknown_terms := sorted(set(terms) - set(TERMS)):
            raise UserError(f"{step_class.__name__}.terms has '{unknown_terms[0]}': choose from scd {' '.join(TERMS)}")
        values["weight"] = given_values.get("weight", step_class.weight)
    else:
        terms = expand_terms(method)
        if not set(terms) <= set(TERMS):
            raise UserError(f"unknown --method '{method}': choose {method_choices}")
        if "weight" in given_values:
            raise UserError(f"--weight does not apply to {method}: use --lambda-l or --lambda-f")

    values["out"] = values["out"] or Path("runs", build_run_name(method, values["order"], values["seed"]))
    return step_class.config_class(**values, step_class=step_class, terms=terms, given_keys=frozenset(given_values))


# A Config → what results.json stores --------------------------------------------------------------


def get_settings(config: Config) -> dict[str, Any]:
    """Return the values that results.json stores, as JSON types."""
    settings: dict[str, Any] = {"data_rules": config.data_rules}
    for key, flag in get_flags(type(config)).items():
        value = getattr(config, key)
        if flag["scope"] != "runtime":
            settings[key] = (
                list(value) if isinstance(value, tuple) else str(value) if isinstance(value, Path) else value
            )
    feature_weights = {config.get_lambda(term) for term in config.terms if term in FEATURE_TERMS}
    if len(feature_weights) == 1:  # store the value in effect, so that typing the default gives the same run
        settings["lambda_f"] = feature_weights.pop()
    return settings


def find_unused_keys(config: Config) -> list[str]:
    """Return the flags that have no effect. An added method may read any, unless its own class has `used_flags`."""
    flags = {key: flag for key, flag in get_flags(type(config)).items() if flag["scope"] == "method"}
    if config.is_added_method:
        used_keys = vars(config.step_class).get("used_flags", flags)
    else:
        used_keys = [key for key, flag in flags.items() if {*flag.get("terms", ())} & {*config.terms}]
    return [key for key in flags if key not in ("method", *used_keys)]


def get_defaults(config: Config) -> dict[str, Any]:
    """Return the method's default for each stored flag that affects it."""
    weight = config.step_class.weight if config.is_added_method else None
    settings = get_settings(type(config)(terms=config.terms, weight=weight))
    omitted_keys = {"order", "method", "seed", "data_rules", *PAPER_LIMITS, *find_unused_keys(config)}
    return {key: value for key, value in settings.items() if key not in omitted_keys}


# A Config → text ----------------------------------------------------------------------------------


def get_flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def format_value(value: Any) -> str:
    """Return a setting's value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return ",".join("all" if item is None else str(item) for item in value)
    return str(value)


def format_flag(key: str, value: Any) -> str:
    if value is None:
        return f"no {get_flag_name(key)}"
    if key in PAPER_LIMITS and len(set(value)) == 1:
        value = value[:1]
    return f"{get_flag_name(key)} {format_value(value)}"


def describe_objective(config: Config) -> str:
    """Return the loss terms with their weights, and the given flags and the terms that have no effect."""
    unused_keys = find_unused_keys(config)
    text = " + ".join(["objective: ce", *(f"{config.get_lambda(term):g} * {term}" for term in config.terms)])
    if config.weight is not None and "weight" not in unused_keys:
        text += f", and {config.method} at --weight {config.weight:g}"
    if flag_names := [get_flag_name(key) for key in unused_keys if key in config.given_keys]:
        text += f"\nno effect under --method {config.method}: {', '.join(flag_names)}"
    pairwise_terms = [*(term for term in config.terms if term in PAIRWISE_TERMS), *config.step_class.pairwise_terms]
    if config.batch_size == 1 and pairwise_terms:
        text += f"\nno effect under --batch-size 1, which has no samples to compare: {', '.join(pairwise_terms)}"
    return text
