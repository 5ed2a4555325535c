"""Download the paper's datasets into the layout that train.py reads.

python -m extras.download --order clevr,gqa,vizwiz,aqua,vqaab --data data

Only the annotations and the images of the subsets that --train-limit and --test-limit select are fetched.
Repeat the command to resume it. Files that exist are not fetched again.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from extras.download.archives import DATASETS
from extras.download.transfers import SPLITS, Domain, download_domain
from support.command import build_parser, run_command
from support.errors import UserError
from support.filesystem import hold_lock
from support.flags import add_flags, validate_flags


def parse_domains(args: argparse.Namespace) -> list[Domain]:
    flags = validate_flags(vars(args))
    domains = []
    for name, *limits in zip(args.order, flags["train_limit"], flags["test_limit"], strict=True):
        if name not in DATASETS:
            raise UserError(f"--order: no download is known for '{name}': choose from {', '.join(DATASETS)}")
        domains.append(Domain(Path(args.data, name), dict(zip(SPLITS, limits, strict=True)), args.validation_size))
    return domains


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_flags(parser, ["order", "data", "train_limit", "test_limit", "validation_size"])
    parser.add_argument("--mirror", metavar="URL", help="fetch each archive from URL/<domain>/<archive name>")
    with run_command():
        args = parser.parse_args(argv)
        domains = parse_domains(args)
        for name in args.order:
            print(f"{name}: {DATASETS[name].home_page} (terms: {DATASETS[name].terms})", flush=True)
        data_directory = Path(args.data)
        data_directory.mkdir(parents=True, exist_ok=True)
        failures = []
        with hold_lock(data_directory / "download.lock"):
            for domain in domains:
                try:
                    download_domain(domain, args.mirror)
                    print(f"{domain.directory.name}: complete in {domain.directory}", flush=True)
                except UserError as error:
                    failures.append(f"  {domain.directory.name}: {error}")
        if failures:
            raise UserError("\n".join(["these domains are incomplete; repeat the command, or use --mirror", *failures]))


if __name__ == "__main__":
    main()
