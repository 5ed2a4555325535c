"""Convert each run's log.jsonl and accuracies to TensorBoard events in RUN/tensorboard. Needs tensorboard.

python -m extras.tensorboard_log RUN ... && tensorboard --logdir runs

The x axis counts steps over all domains. Repeating the command replaces the events, also during training.
"""

from collections.abc import Sequence
from pathlib import Path

from extras.log_file import read_log
from extras.optional_packages import require_package
from storage.log import STEP_FIELDS
from storage.results import MATRIX_KEYS, read_results_file
from support.command import build_parser, run_command

with require_package("tensorboard"):
    from torch.utils.tensorboard import SummaryWriter


def write_events(run_directory: Path) -> Path:
    results = read_results_file(run_directory)
    log = read_log(run_directory / "log.jsonl")
    output_directory = run_directory / "tensorboard"
    for path in output_directory.glob("events.out.tfevents.*"):
        path.unlink()
    last_step_by_domain = {}
    with SummaryWriter(str(output_directory), max_queue=10_000) as writer:
        for step_number, line in enumerate(log, start=1):
            last_step_by_domain[line["domain"]] = step_number
            writer.add_scalar("lr", line["lr"], step_number)
            for name in line.keys() - set(STEP_FIELDS):
                writer.add_scalar(f"loss/{name}", line[name], step_number)
        for key in MATRIX_KEYS.values():
            for step_number, accuracies in zip(last_step_by_domain.values(), results.get(key, []), strict=False):
                for domain, accuracy in zip(results["order"], accuracies, strict=False):
                    writer.add_scalar(f"{key}/{domain}", accuracy, step_number)
    return output_directory


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    with run_command():
        for run_directory in parser.parse_args(argv).runs:
            print(f"wrote {write_events(run_directory)}")


if __name__ == "__main__":
    main()
