"""See forgetting, and how SCD reduces it, on a laptop: draw five toy domains, and learn them with each method.

Nothing is downloaded. Any other flag goes to train.py.
"""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path

import evaluate
import train
from extras import baselines, toy
from storage.results import read_results
from storage.run import Run
from support.command import build_parser, run_command
from support.flags import parse_config

# The best weights on the toy, where they differ from the defaults, which are for ViLT-B.
TOY_WEIGHT_FLAGS = {
    "fkd": ["--lambda-f", "300"],
    "spd": ["--lambda-f", "30000"],
    "ewc": ["--weight", "100"],
    "alasso": ["--weight", "100"],
    "irg": ["--weight", "30"],
}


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

        toy.write_toy(args.out / "toy")
        print("Accuracy (%) on toy domains, tuned to show the effect. These are not the paper's figures.", flush=True)
        for config in configs:
            with contextlib.redirect_stdout(io.StringIO()), Run(config) as run:  # progress is on stderr
                train.train_sequence(run)
            print("\n" + evaluate.format_matrix(read_results(config.out)), flush=True)


if __name__ == "__main__":
    main()
