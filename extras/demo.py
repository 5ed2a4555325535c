"""See forgetting, and how SCD reduces it, on a laptop: draw five toy domains, and learn them with each method.

Nothing is downloaded. Any other flag goes to train.py. A repeated command resumes its runs or, if the code has changed
since, moves them to OUT/previous and trains again.
"""

import contextlib
import io
import itertools
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

import evaluate
import train
from extras import baselines, toy
from storage.results import Results, read_results, read_results_file
from storage.run import Run
from support.command import build_parser, get_extra_command, run_command
from support.config import Config
from support.errors import UserError
from support.filesystem import hold_lock
from support.flags import parse_config
from support.markdown import format_markdown_table

# The best weights on the toy, where they differ from the defaults, which are for ViLT-B.
TOY_WEIGHT_FLAGS = {
    "fkd": ["--lambda-f", "300"],
    "spd": ["--lambda-f", "30000"],
    "ewc": ["--weight", "100"],
    "alasso": ["--weight", "100"],
    "irg": ["--weight", "30"],
}
SOURCE_PATTERNS = ["data.py", "evaluate.py", "losses.py", "model.py", "train.py", "storage/*.py", "support/*.py"]
SOURCE_PATTERNS += ["extras/demo.py", "extras/toy.py", "extras/methods/*.py"]
CHECKSUM_FILE = "source_checksum.txt"  # in a run's directory


def list_source_files() -> list[Path]:
    """Return the files that a run's results depend on."""
    project_directory = Path(train.__file__).parent
    return sorted(path for pattern in SOURCE_PATTERNS for path in project_directory.glob(pattern))


def prepare_run_directory(directory: Path, source_checksum: str) -> None:
    """Move away a toy run that other code began, and mark `directory` as belonging to this code."""
    checksum_path = directory / CHECKSUM_FILE
    if (directory / "results.json").exists():
        if toy.has_checksum(checksum_path, source_checksum):
            print(f"\n{directory} is a run of this same code: its finished domains are not trained again", flush=True)
            return
        if not set(read_results_file(directory)["order"]) <= set(toy.DOMAINS):
            raise UserError(f"{directory} holds a run on other domains than the toy's: change --out")
        with hold_lock(directory / "run.lock"):  # refuses a run that is in progress
            candidates = (directory.parent / "previous" / f"{directory.name}-{number}" for number in itertools.count(1))
            destination = next(path for path in candidates if not path.exists())
        destination.parent.mkdir(exist_ok=True)
        directory.rename(destination)
        print(f"\nthe code has changed since {directory} was trained: moved it to {destination}", flush=True)
    directory.mkdir(parents=True, exist_ok=True)
    checksum_path.write_text(source_checksum)


def format_comparison(runs: Sequence[Results]) -> str:
    rows = [["Method", "Accuracy", "Forgetting"]]
    for results in runs:
        metrics = evaluate.compute_metrics(results["accuracy"])
        values = [f"{metrics[key]:z.1f}" for key in ("accuracy", "forgetting") if key in metrics]
        rows.append([results["method"], *values])
    return format_markdown_table(rows)


def describe_next_steps(configs: Sequence[Config]) -> str:
    lines = [
        "Accuracy is the mean over all domains at the end. Forgetting is the mean drop from a domain's best accuracy.",
        "Read next: docs/walkthrough.md, then losses.py, then extras/train_simple.py.",
    ]
    for config in configs:
        if config.method == "scd":
            lines.append(f"See SCD at work on this run: {get_extra_command('explain')} {shlex.quote(str(config.out))}")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default="runs/demo", help="runs go to OUT/<method> (default: runs/demo)")
    parser.add_argument("--seed", type=int, default=0, help="for the heads and the shuffling; the toy never changes")
    parser.add_argument("--methods", default="sft,scd", help="values of --method, with commas (default: sft,scd)")
    parser.add_argument("--reverse", action="store_true", help="learn the domains in the opposite order")
    with run_command():
        args, train_flags = parser.parse_known_args(argv)
        order = ",".join(toy.DOMAINS[::-1] if args.reverse else toy.DOMAINS)
        toy_flags = ["--order", order, "--seed", str(args.seed), *toy.get_train_flags(args.out / "toy")]
        configs = []
        for method in args.methods.lower().replace(",", " ").split():
            method_flags = ["--method", method, "--out", str(args.out / method)]
            flags = [*toy_flags, *TOY_WEIGHT_FLAGS.get(method, []), *train_flags, *method_flags]
            configs.append(parse_config(flags, train.Step, baselines.METHODS))

        source_checksum = toy.compute_source_checksum(list_source_files())  # now, since the user may edit them later
        torch.set_num_threads(1)  # more threads sum in another order, which changes the results, and are no faster
        toy.write_toy(args.out / "toy")
        print("Accuracy (%) on toy domains, tuned to show the effect. These are not the paper's figures.", flush=True)
        runs = []
        for config in configs:
            prepare_run_directory(config.out, source_checksum)
            with contextlib.redirect_stdout(io.StringIO()), Run(config) as run:  # progress is on stderr
                train.train_sequence(run)
            runs.append(read_results(config.out))
            print("\n" + evaluate.format_matrix(runs[-1]), flush=True)
        print(f"\n{format_comparison(runs)}\n\n{describe_next_steps(configs)}")


if __name__ == "__main__":
    main()
