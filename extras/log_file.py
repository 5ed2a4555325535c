"""Read a run's log.jsonl, which storage/log.py writes."""

import json
from pathlib import Path
from typing import Any

from support.errors import UserError


def read_log(path: Path) -> list[dict[str, Any]]:
    complete_lines = path.read_bytes().split(b"\n")[:-1]  # training may be writing the last line
    try:
        return [json.loads(line) for line in complete_lines]
    except ValueError as error:
        raise UserError(f"{path} is corrupt: {error}") from None
