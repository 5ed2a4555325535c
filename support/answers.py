"""Which spellings are the same answer, and which of a question's votes is its label."""

import math
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence

Votes = tuple[str, ...]  # one answer, or one for each annotator; "" is a missing vote


def convert_to_text(value: str | float) -> str:
    """Return a JSON value as lower-case NFC text with single spaces. Stored checksums depend on this spelling."""
    if isinstance(value, bool):
        value = "yes" if value else "no"
    elif isinstance(value, float):
        value = "" if math.isnan(value) else str(value).removesuffix(".0")  # pandas writes an empty cell as NaN
    words = str(value).lower().split()
    return sys.intern(unicodedata.normalize("NFC", " ".join(words)))


def normalize_answer(text: str) -> str:
    """Give booleans and decimals that were written as text the spelling of their values: true → yes, 2.0 → 2."""
    if re.fullmatch(r"-?\d+\.\d+", text):
        return text.rstrip("0").removesuffix(".")
    return {"true": "yes", "false": "no"}.get(text, text)


def normalize_votes(votes: Votes) -> Votes:
    return tuple(normalize_answer(vote) for vote in votes)


def find_majority_answers(votes: Votes) -> list[str]:
    """Return the answers that are tied for the most votes, in the order of their first votes."""
    vote_counts = Counter(vote for vote in votes if vote)
    top_count = max(vote_counts.values())
    return [answer for answer, count in vote_counts.items() if count == top_count]


def find_scoring_answers(votes: Votes) -> list[str]:
    """Return the answers that earn a score: any of ten votes, and otherwise the majority answers."""
    return list(votes) if len(votes) == 10 else find_majority_answers(votes)


def assign_labels(question_votes: Sequence[Votes]) -> tuple[list[str], list[int]]:
    """Return the sorted majority answers, and each question's index into them. A tie goes to the first listed."""
    majority_by_votes = {votes: find_majority_answers(votes)[0] for votes in set(question_votes)}
    answers = sorted(set(majority_by_votes.values()))
    label_by_answer = {answer: label for label, answer in enumerate(answers)}
    return answers, [label_by_answer[majority_by_votes[votes]] for votes in question_votes]
