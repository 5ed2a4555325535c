"""An annotation file's entries → records: an image, a question and its votes."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from support.answers import Votes, convert_to_text, find_majority_answers, normalize_votes
from support.errors import UserError

MAX_QUESTION_LENGTH = 10_000  # characters; the tokenizer needs about 200 bytes of memory for each
VOTE_TYPES = (str, int, float, type(None))
OPTION_FIELD = re.compile(r"(?:.*[_ ])?(?:option|choice|candidate)s?([_ ]?\w)?|([a-e])", re.I)  # choices, option_a, A
OPTION_SEPARATOR = re.compile(r"""[,;|\n]|['"] ['"]""")  # in a list that is written as text
OPTION_MARKUP = re.compile(r"""^[\[{'" ]*(\(?[a-z]['"]?[.):]|\(?\d+[.):] )?['" ]*|[]}'" ]+$""")  # quotes, or "a. "
OPTION_LABEL = re.compile(r"\(?(?:[a-z]|(?P<index>\d\d?))[.)]?")  # b, (b), b. or an index
STRING_LITERAL = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""


class Record(NamedTuple):
    image: str  # relative to one of the split's image directories
    question: str
    votes: Votes  # as written; "" is an empty vote
    fields: dict[str, Any]  # the entry in the annotation file


def get_field(location: str, entry: Any, name: str, expected_type: Any = str) -> Any:
    """Return entry[name], which must exist and be of `expected_type`."""
    if not isinstance(entry, dict) or name not in entry:
        raise UserError(f"{location}: no '{name}' field")
    if not isinstance(entry[name], expected_type):
        raise UserError(f"{location}: '{name}' cannot be {json.dumps(entry[name], default=repr):.60}")
    return entry[name]


def check_question(location: str, question: str) -> None:
    if not isinstance(question, str):
        raise UserError(f"{location}: the question must be text, not {question!r:.60}")
    if len(question) > MAX_QUESTION_LENGTH:
        raise UserError(f"{location}: the question has {len(question)} characters: shorten it to {MAX_QUESTION_LENGTH}")
    if not question.strip():
        raise UserError(f"{location}: the question is empty: add its text or remove the record")


def parse_list_text(location: str, text: str) -> list[Any] | None:
    """Parse a JSON list, or a Python list as pandas writes it. Returns None if `text` is not a list."""
    if not text.startswith(("[", "{")):
        return None
    structure = re.sub(STRING_LITERAL, "'", text)  # each string as one quotation mark
    if re.fullmatch(r"\{'(,\s*')*\}", structure):
        raise UserError(f"{location}: {text:.60} is a set, which has no repeated votes: write a list")
    if re.fullmatch(r"\['(\s+')+\]", structure):  # as NumPy writes it; Python would join the strings
        raise UserError(f"{location}: the list {text:.60} has no commas between its items: add them")
    python_text = re.sub(rf"({STRING_LITERAL})|\bnan\b|<NA>", lambda match: match[1] or "None", text)
    for parse, source in ((json.loads, text), (ast.literal_eval, python_text)):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if isinstance(value := parse(source), list):
                return value
    return None


def parse_field_votes(location: str, entry: dict[str, Any], name: str) -> Votes:
    """Parse the field `answer` or `answers`. Either may hold a list, or a list as text; only `answer` one value."""
    value = entry.get(name)
    values = parse_list_text(location, value) if isinstance(value, str) else value
    if not isinstance(values, list):
        values = [value]
        is_empty = value in (None, "") or value != value  # the last is true for NaN
        if name == "answers" and not is_empty:
            raise UserError(f'{location}: \'answers\' must be a list such as ["yes", "no"], not {value!s:.60}')
    entries = [item if isinstance(item, dict) else {"answer": item} for item in values]
    return tuple(convert_to_text(get_field(location, item, "answer", VOTE_TYPES)) for item in entries)


def parse_votes(location: str, entry: dict[str, Any]) -> Votes:
    if "answer" not in entry and "answers" not in entry:
        raise UserError(f"{location}: no 'answer' field")
    vote_lists = [parse_field_votes(location, entry, name) for name in ("answers", "answer") if name in entry]
    vote_lists = [votes for votes in vote_lists if any(votes)]
    if not vote_lists:
        raise UserError(f"{location}: the answer is empty: add its value or remove the record")
    if len(vote_lists) == 2:
        majority_answers, (answer, *_) = (find_majority_answers(normalize_votes(votes)) for votes in vote_lists)
        if answer not in majority_answers:
            raise UserError(f"{location}: 'answer' ({answer:.60}) is not the most voted of 'answers': keep one field")
    return vote_lists[0]


def check_single_answer(location: str, entry: dict[str, Any]) -> None:
    """Refuse an `answer` that may be several votes, or one answer with several parts."""
    if len(set(normalize_votes(parse_field_votes(location, entry, "answer")))) > 1:
        text = entry["answer"] if isinstance(entry["answer"], str) else json.dumps(entry["answer"], ensure_ascii=False)
        raise UserError(
            f"{location}: 'answer' is one answer, but it has several values. If they are votes, or each is correct, "
            "rename the field to 'answers'. If together they are one answer, write "
            f'"answers": {json.dumps([text], ensure_ascii=False)}'
        )


def find_options(entry: dict[str, Any]) -> dict[str, list[str]]:
    """Return the texts of a record's options by field. A field holds several, or one if its name has a label."""
    options_by_field = {}
    for name, value in entry.items():
        if match := OPTION_FIELD.fullmatch(name):
            items = list(value.values()) if isinstance(value, dict) else value
            items = OPTION_SEPARATOR.split(value) if isinstance(value, str) else items
            texts = map(convert_to_text, items if isinstance(items, list) else [items])
            options = list(normalize_votes(tuple(OPTION_MARKUP.sub("", text) for text in texts)))
            if len(options) > 1 or (options and match.lastindex):
                options_by_field[name] = options
    return options_by_field


def is_option_label(answer: str, options_by_field: dict[str, list[str]]) -> bool:
    """Return whether `answer` is a letter or an index, and no option's text. Fields named A to E have no index."""
    label = OPTION_LABEL.fullmatch(answer)
    if not label or any(answer in options for options in options_by_field.values()):
        return False
    indexed_count = sum(len(options) for name, options in options_by_field.items() if len(name) > 1)
    return not label["index"] or max(int(label["index"]), 1) <= indexed_count


def check_answers(record_by_location: dict[str, Record]) -> None:
    """Refuse a file with an ambiguous `answer`, or in which most records with several options answer with a label."""
    question_count = 0
    examples = []
    for location, record in record_by_location.items():
        check_single_answer(location, record.fields)
        options_by_field = find_options(record.fields)
        if sum(map(len, options_by_field.values())) > 1:
            question_count += 1
            if is_option_label(answer := normalize_votes(record.votes)[0], options_by_field):
                examples.append(f"{location}: the answer '{answer}' labels an option of {', '.join(options_by_field)}")
    if len(examples) > question_count / 2:
        raise UserError(
            f"{examples[0]}. Of the file's {question_count} records with options, {len(examples)} answer with a letter "
            "or an index, and the model never sees the options: write the correct option's text as the answer or, "
            "if these are the real answers, remove the options' field"
        )


def parse_question(location: str, entry: Any) -> str:
    question = get_field(location, entry, "question")
    check_question(location, question)
    return question


def parse_record(location: str, entry: Any, image_field: str = "image", suffix: str = "") -> Record:
    image = get_field(location, entry, image_field, (str, int))
    return Record(f"{image}{suffix}", parse_question(location, entry), parse_votes(location, entry), entry)
