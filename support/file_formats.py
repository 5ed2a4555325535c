"""Annotation files → entries: one function for each file format.

Each function yields (location, entry). The location names the file and the line or record, for error messages.
"""

import csv
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from support.errors import UserError

Entries = Iterator[tuple[str, Any]]
CSV_DELIMITERS = ",;\t|"


def iterate_entries(path: Path, key: str | None = None, dropped_fields: Collection[str] = ()) -> Entries:
    """Read `path` in the format of its suffix. In a JSON file, `key` selects the list of records."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if path.suffix == ".json":
                yield from iterate_json(file, key, dropped_fields)
            elif path.suffix == ".jsonl":
                yield from iterate_json_lines(file)
            else:
                yield from iterate_csv(file)
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def iterate_json_lines(file: TextIO) -> Entries:
    for line_number, line in enumerate(file, start=1):
        location = f"{file.name}, line {line_number}"
        text = line.strip()
        if text.startswith("["):
            raise UserError(f"{location}: found a JSON list, not one object a line: rename the file to end in .json")
        if text:
            try:
                yield location, json.loads(text)
            except json.JSONDecodeError as error:
                raise UserError(f"{location}: invalid JSON: {error.msg}; each line must be one object") from None


def iterate_json(file: TextIO, key: str | None, dropped_fields: Collection[str]) -> Entries:
    """Yield the items of a JSON list, or the values of a JSON object, whose keys become their `question_id`."""

    def drop_fields(entry: dict[str, Any]) -> dict[str, Any]:
        for name in dropped_fields:
            entry.pop(name, None)
        return entry

    try:
        content = json.load(file, object_hook=drop_fields if dropped_fields else None)
    except json.JSONDecodeError as error:
        hint = "; if it has one object a line, rename it to end in .jsonl" if error.msg == "Extra data" else ""
        raise UserError(f"{file.name}: invalid JSON: {error}{hint}") from None
    if key:
        content = content.get(key) if isinstance(content, dict) else None
    if isinstance(content, list):
        yield from ((f"{file.name}, record {number}", entry) for number, entry in enumerate(content, start=1))
        return
    if not isinstance(content, dict) or "question" in content:
        raise UserError(f"{file.name} holds no list of {key or 'records'}")
    if list_keys := [name for name, value in content.items() if isinstance(value, list)]:
        raise UserError(f"{file.name} has a list under the top-level key '{list_keys[0]}': save the records alone")
    for record_id, entry in content.items():
        if isinstance(entry, dict):
            entry.setdefault("question_id", record_id)
        yield f"{file.name}, record {record_id}", entry


def iterate_csv(file: TextIO) -> Entries:
    """Yield the rows under a header line, whose most frequent delimiter is the file's."""
    lines = file.readlines()
    delimiter = max(CSV_DELIMITERS, key="".join(lines[:1]).count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    remedy = f"quote each cell that contains {delimiter!r} or a quotation mark, and double the marks inside it"
    line_count = 0  # before the current row
    try:
        columns = [name.strip().lower() for name in next(reader, [])]
        if "question" not in columns:
            raise UserError(
                f"{file.name}, line 1: expected a header with the columns image, question and answer, "
                "separated by commas, semicolons, tabs or |"
            )
        for name in ("image", "file_name", "question", "answer", "answers"):
            if columns.count(name) > 1:
                raise UserError(f"{file.name}, line 1: the column '{name}' is repeated: remove one")
        line_count = reader.line_num
        for cells in reader:
            location = f"{file.name}, line {line_count + 1}"
            row_lines = [line for line in lines[line_count : reader.line_num] if line.strip()]
            line_count = reader.line_num
            if not "".join(cells).strip():
                continue
            if len(row_lines) > 1 and all(line.count(delimiter) >= len(columns) - 1 for line in row_lines):
                raise UserError(f"{location}: a quotation mark joins the rows up to line {line_count}: {remedy}")
            if len(cells) != len(columns):
                raise UserError(f"{location}: {len(cells)} cells under {len(columns)} columns: {remedy}")
            yield location, {name: cell.strip() for name, cell in zip(columns, cells, strict=True)}
    except csv.Error as error:
        raise UserError(f"{file.name}, line {line_count + 1}: invalid CSV ({error}): {remedy}") from None
