"""See forgetting, and how SCD reduces it, on a laptop: draw five toy domains, and learn them with each method.

Nothing is downloaded. Any other flag goes to train.py.
"""

import contextlib
import io
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

import evaluate
import train
from extras import baselines, toy
from storage.results import Results, read_results
from storage.run import Run
from support.command import build_parser, get_extra_command, run_command
from support.config import Config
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
        "Read next: docs/walkthrough.md, then losses.py, then train.py.",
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

        torch.set_num_threads(1)  # more threads sum in another order, which changes the results, and are no faster
        toy.write_toy(args.out / "toy")
        print("Accuracy (%) on toy domains, tuned to show the effect. These are not the paper's figures.", flush=True)
        runs = []
        for config in configs:
            with contextlib.redirect_stdout(io.StringIO()), Run(config) as run:  # progress is on stderr
                train.train_sequence(run)
            runs.append(read_results(config.out))
            print("\n" + evaluate.format_matrix(runs[-1]), flush=True)
        print(f"\n{format_comparison(runs)}\n\n{describe_next_steps(configs)}")


if __name__ == "__main__":
    main()
