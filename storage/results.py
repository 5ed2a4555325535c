"""Read a run's results.json, and the format that it shares with the run's other files. See docs/stored-files.md."""

__lazy_modules__ = ["torch"]  # printing stored results needs none

import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch

from storage.migration import migrate_results
from support.errors import UserError, get_first_line
from support.filesystem import convert_write_errors, open_atomically

FORMAT_VERSION = 1
MATRIX_KEYS = {"test": "accuracy", "validation": "validation_accuracy"}  # each split's matrix in results.json
TOP_LEVEL_SETTINGS = ("order", "method", "seed")  # the other settings are under "settings"


class Results(dict[str, Any]):
    """The content of the results.json in `directory`. Its `accuracy` is the matrix of `split`."""

    def __init__(self, directory: Path, content: dict[str, Any], split: str = "test") -> None:
        super().__init__(content)
        self.directory = directory
        self.split = split

    def select_split(self, split: str) -> Self:
        return type(self)(self.directory, self | {"accuracy": self[MATRIX_KEYS[split]]}, split)

    def describe_matrix(self) -> str:
        """Name the matrix's split, and say if the run has domains left to learn."""
        progress = f"; the run is unfinished, after {len(self.finished_domains)} of {len(self['order'])} domains"
        return f"{self.split} accuracy (%){progress if self.finished_domains != self['order'] else ''}"

    @property
    def finished_domains(self) -> list[str]:
        return self["order"][: len(self["accuracy"][-1])] if self["accuracy"] else []

    @property
    def settings(self) -> dict[str, Any]:
        return {key: self[key] for key in TOP_LEVEL_SETTINGS} | self["settings"]

    def set_settings(self, settings: dict[str, Any]) -> None:
        self.update({key: settings[key] for key in TOP_LEVEL_SETTINGS})
        self["settings"] = {key: value for key, value in settings.items() if key not in TOP_LEVEL_SETTINGS}


def write_run_file(path: Path, content: dict[str, Any]) -> None:
    """Replace the .pt or .json file at `path` completely or not at all."""
    with convert_write_errors(path), open_atomically(path) as file:
        if path.suffix == ".pt":
            torch.save(content, file)
        else:
            file.write(json.dumps(content, indent=1).encode())
        file.flush()
        os.fsync(file.fileno())


def load_torch_file(file: BinaryIO) -> Any:
    """A .pt file is a zip archive, whose CRCs torch.load does not check."""
    if corrupt_member := zipfile.ZipFile(file).testzip():
        raise ValueError(f"wrong CRC-32 in {corrupt_member}")
    file.seek(0)
    return torch.load(file, map_location="cpu")


def read_run_file(path: Path, remedy: str = "restore it, or use a new --out") -> dict[str, Any]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    with file:
        try:
            content = load_torch_file(file) if path.suffix == ".pt" else json.load(file)
            version = content["format"]
        except Exception as error:  # the parsers raise many types
            raise UserError(f"{path} is corrupt ({get_first_line(error)}): {remedy}") from None
    if version != FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this release reads format {FORMAT_VERSION}")
    return content


def read_results_file(run_directory: Path) -> Results:
    content = read_run_file(run_directory / "results.json")
    if missing_keys := {*TOP_LEVEL_SETTINGS, "settings", "accuracy"} - content.keys():
        raise UserError(f"{run_directory / 'results.json'} has no '{min(missing_keys)}' field")
    return Results(run_directory, migrate_results(content, run_directory))


def read_results(run_directory: Path, split: str = "test") -> Results:
    """Read a run that has finished at least one domain. `accuracy` is the matrix of `split`."""
    results = read_results_file(run_directory)
    if not results["accuracy"]:
        raise UserError(f"{run_directory} has not finished a domain yet")
    if MATRIX_KEYS[split] not in results:
        raise UserError(f"--validation: {run_directory} was trained without --validation-size")
    return results.select_split(split)


def read_finished_runs(run_directories: Sequence[Path], split: str = "test") -> list[Results]:
    """Read runs that are to be compared."""
    runs = [read_results(run_directory, split) for run_directory in run_directories]
    for results in runs:
        if results.finished_domains != results["order"]:
            raise UserError(
                f"{results.directory} has not finished: resume it, omit it, or repeat its command with "
                f"--order {','.join(results.finished_domains)} to drop the unfinished domains"
            )
    return runs


def find_domain(learned_domains: Sequence[str], name: str) -> str:
    """Return the one of `learned_domains` that `name` spells, in any letter case."""
    for domain in learned_domains:
        if domain.lower() == name.strip().lower():
            return domain
    raise UserError(f"unknown domain '{name}': this run has learned {', '.join(learned_domains)}")
