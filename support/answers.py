"""Which spellings are the same answer, and which answers of a question have the most votes."""

import math
import re
import sys
import unicodedata
from collections import Counter

Votes = tuple[str, ...]  # one answer, or one for each annotator


def convert_to_text(value: str | float | None) -> str:
    """Return a JSON value as lower-case NFC text with single spaces. Stored checksums depend on this spelling."""
    if isinstance(value, bool):
        value = "yes" if value else "no"
    elif isinstance(value, float):
        value = "" if math.isnan(value) else str(value).removesuffix(".0")  # pandas writes an empty cell as NaN
    words = [] if value is None else str(value).lower().split()
    return sys.intern(unicodedata.normalize("NFC", " ".join(words)))


def normalize_answer(text: str) -> str:
    """Give booleans and integers that were written as text the spelling of their values: true → yes, 2.0 → 2."""
    if re.fullmatch(r"-?\d+\.0", text):
        return text.removesuffix(".0")
    return {"true": "yes", "false": "no"}.get(text, text)


def normalize_votes(votes: Votes, keep_empty: bool = False) -> Votes:
    """Normalize each vote. An empty one is padding, and is removed unless `keep_empty`."""
    return tuple(normalize_answer(vote) for vote in votes if vote or keep_empty)


def find_majority_answers(votes: Votes) -> list[str]:
    """Return the answers that are tied for the most votes, in the order of their first votes."""
    vote_counts = Counter(vote for vote in votes if vote)
    top_count = max(vote_counts.values())
    return [answer for answer, count in vote_counts.items() if count == top_count]
