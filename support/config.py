"""The hyperparameters and other flags of train.py. The defaults are the paper's (§5.1).

Each flag is declared once, as a field of `Config`, whose name is its key in results.json.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

PAPER_DOMAINS = ("clevr", "gqa", "vizwiz", "aqua", "vqaab")
PAPER_LIMITS = {"train_limit": 30_000, "test_limit": 5_000}  # questions of each; our estimate, see docs/paper.md

LOGIT_TERMS = ("lwf", "slkd", "scdl")  # weighted by λ_l
FEATURE_TERMS = {"scdf": 0.5, "scdc": 0.5, "fkd": 30.0, "spd": 300.0}  # weighted by λ_f, with these defaults
PAIRWISE_TERMS = ("spd", "scdc")  # they compare the samples of a batch with each other
METHOD_TERMS = {"sft": [], "scd": ["scdl", "scdf", "scdc"]}

# What depends on a flag: every domain, the domains after the first, or no result. Runtime flags are not stored.
Scope = Literal["training", "method", "runtime"]


def declare_flag(default: Any, help: str, scope: Scope = "method", **options: Any) -> Any:
    """Return the dataclass field for one flag.

    Options: `parse` converts the flag's text (default: the type of `default`), `choices` lists the valid values,
    `minimum` and `maximum` bound a number, `positive` requires one above 0, and `terms` lists the loss terms
    without which the flag has no effect.
    """
    return field(default=default, metadata={"help": help, "scope": scope, **options})


@dataclass(frozen=True)
class Config:
    """A run's flags. A method declares more in a subclass; see docs/methods.md."""

    # The objective (§4)
    method: str = declare_flag("scd", "a method, or terms joined by +")
    lambda_l: float = declare_flag(1.0, "weight of the logit terms in Eq. 14", minimum=0, terms=LOGIT_TERMS)
    lambda_f: float | None = declare_flag(
        None, "weight of the feature terms (default: 0.5; 30 for fkd, 300 for spd)", minimum=0, terms=[*FEATURE_TERMS]
    )
    top_c: int = declare_flag(3, "C of Eqs. 7 and 8", minimum=0, terms=["slkd", "scdl"])
    top_k: int = declare_flag(10, "K of section 4.2: words and patches to remove", minimum=0, terms=["scdf", "scdc"])
    tau_max: float = declare_flag(4.0, "maximum temperature of Eq. 11", positive=True, terms=["scdl"])
    tau: float = declare_flag(2.0, "temperature of Eqs. 4 and 9", positive=True, terms=["lwf", "slkd"])
    corrupt: str = declare_flag(
        "attention", "how the K tokens are selected (Fig. 7)", choices=["attention", "random"], terms=["scdf", "scdc"]
    )
    old_heads: str = declare_flag("last", "the old heads to distil on", choices=["last", "all"], terms=LOGIT_TERMS)
    weight: float | None = declare_flag(None, "weight of an added method (default: its own)", minimum=0)

    # Optimization (§5.1)
    backbone: str = declare_flag("dandelin/vilt-b32-mlm", "a ViLT directory or hub name", "training")
    epochs: int = declare_flag(10, "epochs for each domain", "training", positive=True)
    batch_size: int = declare_flag(32, "samples in a step, over all processes", "training", positive=True)
    lr: float = declare_flag(1e-4, "AdamW's peak learning rate", "training", positive=True)
    weight_decay: float = declare_flag(0.01, "AdamW's weight decay", "training", minimum=0)
    clip: float = declare_flag(0.0, "maximum gradient norm; 0 disables clipping", "training", minimum=0)
    seed: int = declare_flag(0, "seed of the new heads and the shuffling", "training", minimum=0)
    precision: str = declare_flag("auto", "auto is bf16 where faster", "training", choices=["auto", "fp32", "bf16"])

    # Data (§5.2). After parsing, each limit is a tuple with one question count, or None, for each domain.
    order: tuple[str, ...] = declare_flag(PAPER_DOMAINS, "domains to learn", "training")
    data: str = declare_flag("data", "the directory with a subdirectory for each domain", "training")
    train_limit: tuple[int | None, ...] = declare_flag(
        None, "a size or 'all', or one for each domain (default: 30000 for the paper's domains, else all)", "training"
    )
    test_limit: tuple[int | None, ...] = declare_flag(None, "the same for testing (default: 5000, or all)", "training")
    validation_size: int = declare_flag(0, "training questions of each domain to hold out", "training", minimum=0)

    # Runtime
    out: Path = declare_flag(None, "the run directory (default: runs/<method>-<order>-seed<seed>)", "runtime")
    workers: int | None = declare_flag(None, "decoding threads (default: up to 12 on a GPU)", "runtime", minimum=0)
    cache_gb: float | None = declare_flag(None, "image cache (default: from the free memory)", "runtime", minimum=0)
    compile: str = declare_flag("off", "auto compiles long GPU runs", "runtime", choices=["auto", "on", "off"])

    # Not flags
    step_class: Any = None  # train.Step, or the subclass that --method names
    terms: tuple[str, ...] = ()  # the loss terms of --method
    given_keys: frozenset[str] = frozenset()  # the flags on the command line
    data_rules: int = 3  # the version of the rules for reading answers and holding questions out; it is stored

    @property
    def is_added_method(self) -> bool:
        """Whether --method names a subclass of train.Step, and not terms of the paper."""
        return bool(self.step_class and self.step_class.name)

    @property
    def evaluation_splits(self) -> list[str]:
        return ["test", "validation"] if self.validation_size else ["test"]

    def get_lambda(self, term: str) -> float:
        """Return the weight of `term`: λ_l for a logit term, and otherwise --lambda-f or the term's default."""
        if term in LOGIT_TERMS:
            return self.lambda_l
        return FEATURE_TERMS[term] if self.lambda_f is None else self.lambda_f
