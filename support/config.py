"""The flags of train.py. Each is declared once, as a field of `Config`.

Field names are the keys of `settings` in results.json. A key that a stored run lacks takes the field's default,
so the default of a new field must reproduce the earlier behaviour, unless the field sets `if_not_stored`.
"""

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from support.datasets import DATASETS
from support.errors import UserError

LOGIT_TERMS = ("lwf", "slkd", "scdl")  # weighted by λ_l
DEFAULT_FEATURE_WEIGHTS = {"scdf": 0.5, "scdc": 0.5, "fkd": 30.0, "spd": 300.0}  # the default λ_f of each feature term
TERMS = (*LOGIT_TERMS, *DEFAULT_FEATURE_WEIGHTS)
METHOD_TERMS = {"sft": [], "scd": ["scdl", "scdf", "scdc"]}

# What depends on a flag: every domain, the domains after the first, or no result. Runtime flags are not stored.
Scope = Literal["training", "method", "runtime"]
Limits = tuple[int | None, ...]  # one sample count for each domain; None is no limit


def declare_flag(default: Any, help: str, scope: Scope = "method", **options: Any) -> Any:
    """Return the dataclass field for one flag.

    Options: `parse` converts the flag's text (default: the type of `default`), `choices` lists the valid values,
    `minimum` is the smallest valid number, `positive` requires a number above 0, and `if_not_stored` is the value
    for a stored run that lacks the key.
    """
    return field(default=default, metadata={"help": help, "scope": scope, **options})


def parse_domain_order(text: str) -> tuple[str, ...]:
    """Parse --order. The paper's five names are case-insensitive; other names are directory names."""
    names = [name.strip() for name in text.split(",") if name.strip()]
    has_duplicates = len({name.lower() for name in names}) < len(names)
    if not names or has_duplicates or "/" in text:
        raise UserError(f"--order needs domain names, each once and without a slash, not '{text}'")
    return tuple(name.lower() if name.lower() in DATASETS else name for name in names)


def parse_limits(text: str) -> Limits:
    try:
        return tuple(None if size.strip() == "all" else int(size) for size in text.lower().split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers or 'all', not '{text}'") from None


def normalize_method_name(text: str) -> str:
    return text.lower().replace(" ", "")


def strip_trailing_slash(text: str) -> str:
    return text.rstrip("/")


@dataclass(frozen=True)
class Config:
    """A run's flags. A method declares more in a subclass; see docs/methods.md."""

    order: tuple[str, ...] = declare_flag(tuple(DATASETS), "domains to learn", "training", parse=parse_domain_order)
    data: str = declare_flag("data", "the directory with a subdirectory for each domain", "training")
    backbone: str = declare_flag(
        "dandelin/vilt-b32-mlm", "a ViLT directory or hub name", "training", parse=strip_trailing_slash
    )
    epochs: int = declare_flag(10, "epochs for each domain", "training", positive=True)
    batch_size: int = declare_flag(32, "samples in a step, over all processes", "training", positive=True)
    lr: float = declare_flag(1e-4, "AdamW's peak learning rate", "training", positive=True)
    seed: int = declare_flag(0, "seed of the new heads and the shuffling", "training", minimum=0)
    clip: float = declare_flag(0.0, "maximum gradient norm; 0 disables clipping", "training", minimum=0)
    precision: str = declare_flag("auto", "auto is bf16 where faster", "training", choices=["auto", "fp32", "bf16"])
    train_limit: Limits = declare_flag(
        (None,), "size of a fixed random subset: one, or one for each domain", "training", parse=parse_limits
    )
    test_limit: Limits = declare_flag((None,), "the same for the test splits", "training", parse=parse_limits)
    validation_size: int = declare_flag(0, "training questions of each domain to hold out", "training", minimum=0)

    method: str = declare_flag("scd", "a method, or terms joined by +", parse=normalize_method_name)
    lambda_l: float = declare_flag(1.0, "weight of the logit terms in Eq. 14", minimum=0)
    lambda_f: float | None = declare_flag(
        None, "weight of the feature terms in Eq. 14 (default: 0.5; 30 for fkd, 300 for spd)", parse=float, minimum=0
    )
    weight: float | None = declare_flag(None, "weight of an added method (default: its own)", parse=float, minimum=0)
    top_c: int = declare_flag(3, "C of Eqs. 7 and 8", minimum=0)
    top_k: int = declare_flag(10, "K of section 4.2: the number of words and patches to remove", minimum=0)
    tau_max: float = declare_flag(4.0, "maximum temperature of Eq. 11", positive=True)
    tau: float = declare_flag(2.0, "temperature of Eqs. 4 and 9", positive=True)
    corrupt: str = declare_flag("attention", "how the K tokens are selected (Fig. 7)", choices=["attention", "random"])
    old_heads: str = declare_flag("last", "the old heads that logit terms distil on", choices=["last", "all"])

    out: Path = declare_flag(
        None, "the run directory (default: runs/<method>-<order>-seed<seed>)", "runtime", parse=Path
    )
    workers: int | None = declare_flag(
        None,
        "image decoding threads for each process (default: up to 12 on a GPU, else 0)",
        "runtime",
        parse=int,
        minimum=0,
    )
    cache_gb: float | None = declare_flag(
        None, "image cache of each process (default: from the available memory)", "runtime", parse=float, minimum=0
    )
    compile: str = declare_flag("off", "auto compiles long GPU runs", "runtime", choices=["auto", "on", "off"])

    # Not flags: parse_config derives these from --method.
    step_class: Any = None
    term_weights: Mapping[str, float] = field(default_factory=dict)

    def get_settings(self) -> dict[str, Any]:
        """Return the values of the stored flags, as JSON types."""
        settings = {}
        for key, flag in get_flags(type(self)).items():
            value = getattr(self, key)
            if flag["scope"] != "runtime":
                settings[key] = convert_to_json(value)
        return settings


def convert_to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, Path) else value


def get_flags(config_class: type[Config] = Config) -> dict[str, dict[str, Any]]:
    """Return each flag's default and declare_flag's other arguments, by field name."""
    return {item.name: {"default": item.default, **item.metadata} for item in fields(config_class) if item.metadata}


def get_stored_settings(results: Mapping[str, Any], config_class: type[Config] = Config) -> dict[str, Any]:
    """Return the settings of a results.json, with `order`, `method`, `seed` and the keys that it lacks."""
    settings = {}
    for key, flag in get_flags(config_class).items():
        if flag["scope"] != "runtime":
            settings[key] = convert_to_json(flag.get("if_not_stored", flag["default"]))
    settings |= results["settings"]
    settings |= {key: results[key] for key in ("order", "method", "seed")}
    for key in ("train_limit", "test_limit"):
        settings[key] = list(expand_limits(key, tuple(settings[key]), len(results["order"])))
    return settings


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
    return f"{get_flag_name(key)} {format_value(value)}"


def build_parser(description: str | None, **options: Any) -> argparse.ArgumentParser:
    formatter_class = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=description, formatter_class=formatter_class, **options)


def add_flags(parser: argparse.ArgumentParser, keys: Sequence[str], config_class: type[Config] = Config) -> None:
    """Add the flags of the fields `keys` to `parser`."""
    flags = get_flags(config_class)
    for key in keys:
        flag = flags[key]
        default = flag["default"]
        help_text = flag["help"] if default is None else f"{flag['help']} (default: {format_value(default)})"
        options = {"type": flag.get("parse", type(default)), "choices": flag.get("choices")}
        if isinstance(default, bool):
            options = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(get_flag_name(key), default=default, help=help_text.replace("%", "%%"), **options)


def expand_limits(key: str, limits: Limits, domain_count: int) -> Limits:
    """Return one limit for each domain."""
    if len(limits) not in (1, domain_count) or any(limit is not None and limit < 1 for limit in limits):
        raise UserError(f"{get_flag_name(key)} needs one positive integer or 'all', or one for each domain")
    return limits * (domain_count // len(limits))


def validate_flags(values: Mapping[str, Any], config_class: type[Config] = Config) -> dict[str, Any]:
    """Check the range of each parsed flag, and return the values with one limit for each domain."""
    flags = get_flags(config_class)
    validated = dict(values)
    for key, value in values.items():
        if key not in flags or value is None:
            continue
        if isinstance(value, float) and not math.isfinite(value):
            raise UserError(f"{get_flag_name(key)} must be finite, not {value}")
        if flags[key].get("positive") and value <= 0:
            raise UserError(f"{get_flag_name(key)} must be above 0, not {value}")
        if "minimum" in flags[key] and value < flags[key]["minimum"]:
            raise UserError(f"{get_flag_name(key)} must be {flags[key]['minimum']} or more, not {value}")
        if flags[key].get("parse") is parse_limits:
            validated[key] = expand_limits(key, value, len(values["order"]))
    return validated


def expand_terms(names: str | Sequence[str]) -> list[str]:
    """Replace each method in `names`, a list or a string joined by +, with its terms."""
    names = names.split("+") if isinstance(names, str) else names
    normalized_names = [normalize_method_name(name) for name in names]
    return [term for name in normalized_names for term in METHOD_TERMS.get(name, [name])]


def resolve_weights(config: Config, terms: Sequence[str]) -> Config:
    """Set `term_weights`, and `lambda_f` if the terms share one default, so that typing the default is the same run."""
    default_weights = {DEFAULT_FEATURE_WEIGHTS[term] for term in terms if term in DEFAULT_FEATURE_WEIGHTS}
    lambda_f = config.lambda_f
    if lambda_f is None and len(default_weights) == 1:
        lambda_f = default_weights.pop()
    term_weights = {}
    for term in terms:
        if term in LOGIT_TERMS:
            term_weights[term] = config.lambda_l
        else:
            term_weights[term] = DEFAULT_FEATURE_WEIGHTS[term] if lambda_f is None else lambda_f
    return replace(config, lambda_f=lambda_f, term_weights=term_weights)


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
        config_class = step_class.config_class
        parser = build_parser(description, epilog=f"methods: {method_choices}", exit_on_error=False)
        add_flags(parser, list(get_flags(config_class)), config_class)
        values = validate_flags(vars(parser.parse_args(argv)), config_class)
    except argparse.ArgumentError as error:
        raise UserError(str(error)) from None

    if method in classes_by_name:
        terms = expand_terms(step_class.terms)
        if unknown_terms := sorted(set(terms) - set(TERMS)):
            raise UserError(f"{step_class.__name__}.terms has '{unknown_terms[0]}': choose from scd {' '.join(TERMS)}")
        if values["weight"] is None:
            values["weight"] = step_class.weight
    else:
        terms = expand_terms(method)
        if not set(terms) <= set(TERMS):
            raise UserError(f"unknown --method '{method}': choose {method_choices}")
        if values["weight"] is not None:
            raise UserError(f"--weight does not apply to {method}: use --lambda-l or --lambda-f")
    if values["out"] is None:
        values["out"] = Path("runs", f"{method}-{'-'.join(values['order'])}-seed{values['seed']}")
    return resolve_weights(config_class(**values, step_class=step_class), terms)
