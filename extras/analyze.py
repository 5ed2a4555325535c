"""Each domain's test accuracy by question type, and with a blank image, for a run's latest model.

python -m extras.analyze RUN [--predictions FILE]

The blank image is the counterfactual of section 4.1. What the model scores with it comes from language priors.
The question-only floor is what a lookup table of the training questions scores.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import evaluate
from data import Samples, Split, assign_labels
from model import VQAModel
from storage.checkpoints import load_model
from storage.results import Results, read_results
from storage.splits import open_stored_split
from support.command import build_parser, run_command
from support.errors import UserError
from support.filesystem import convert_write_errors
from support.markdown import format_markdown_table

QUESTION_TYPE_COUNT = 10  # less frequent types are pooled
Prediction = dict[str, Any]  # a line of --predictions


def get_question_type(question: str) -> str:
    """Return the first two words."""
    return " ".join(re.findall(r"[\w']+", question.lower())[:2])


def list_lookup_keys(question: str) -> list[tuple[str, str]]:
    """Return the whole question, its first three words, and a key that all questions share."""
    words = question.lower().split()
    return [("question", " ".join(words)), ("start", " ".join(words[:3])), ("any", "")]


def compute_question_only_floor(train_split: Split, test_split: Split) -> float:
    """Return the accuracy of the most frequent training answer for a question's first lookup key that has one."""
    answer_counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    train_answers, labels = assign_labels(train_split.votes)
    for record, label in zip(train_split.records, labels.tolist(), strict=True):
        for key in list_lookup_keys(record.question):
            answer_counts[key][train_answers[label]] += 1
    answer_by_key = {key: counts.most_common(1)[0][0] for key, counts in answer_counts.items()}
    answers = []
    for record in test_split.records:
        answers.append(next(answer_by_key[key] for key in list_lookup_keys(record.question) if key in answer_by_key))
    return evaluate.score_answers(answers, test_split.votes)


def format_question_only_floor(
    model: VQAModel, results: Results, test_split: Split, data_directory: Path | None
) -> str:
    try:
        train_split, _ = open_stored_split(results, test_split.domain, "train", model.processor, data_directory)
    except UserError:
        return "question-only floor: unknown, since the training files are absent or have changed"
    return f"question-only floor: {compute_question_only_floor(train_split, test_split):.2f}"


def predict_domain(model: VQAModel, split: Split, samples: Samples) -> list[Prediction]:
    """A record's own fields follow ours. One that has the name of ours is prefixed with record_."""
    answers = evaluate.predict_answers(model, samples)
    blank_image_answers = evaluate.predict_answers(model, samples, counterfactual=True)
    columns = zip(split.records, samples.votes, answers, blank_image_answers, strict=True)
    predictions = []
    for record, votes, answer, blank_image_answer in columns:
        prediction = {
            "domain": split.domain,
            "image": record.image,
            "question": record.question,
            "answers": votes,
            "prediction": answer,
            "score": evaluate.score_in_tenths(answer, votes) / 10,
            "blank_image_prediction": blank_image_answer,
        }
        for name, value in record.fields.items():
            if name not in ("image", "question", "answer", "answers"):
                prediction[f"record_{name}" if name in prediction else name] = value
        predictions.append(prediction)
    return predictions


def format_row(label: str, predictions: Sequence[Prediction]) -> list[str]:
    accuracy = 100 * mean(item["score"] for item in predictions)
    blank_scores = [evaluate.score_in_tenths(item["blank_image_prediction"], item["answers"]) for item in predictions]
    return [label, str(len(predictions)), f"{accuracy:.2f}", f"{10 * mean(blank_scores):.2f}"]


def format_domain_table(domain: str, predictions: Sequence[Prediction]) -> str:
    predictions_by_type = defaultdict(list)
    for prediction in predictions:
        predictions_by_type[get_question_type(prediction["question"])].append(prediction)
    groups = sorted(predictions_by_type.items(), key=lambda group: -len(group[1]))
    rows = [[domain, "Questions", "Accuracy", "Blank image"], format_row("(all)", predictions)]
    rows += [format_row(*group) for group in groups[:QUESTION_TYPE_COUNT]]
    if rare_predictions := [prediction for _, group in groups[QUESTION_TYPE_COUNT:] for prediction in group]:
        rows.append(format_row("(other)", rare_predictions))
    return format_markdown_table(rows)


def check_predictions_path(path: Path) -> None:
    """Only an earlier predictions file may be replaced, never a log or a dataset's file."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if b'"blank_image_prediction"' not in file.readline():
                raise UserError(f"--predictions {path} exists and holds other data: choose another file")


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--predictions", type=Path, metavar="FILE", help="a JSON Lines file, one line a question")
    parser.add_argument("--data", type=Path, help="if the datasets have moved")
    with run_command():
        args = parser.parse_args(argv)
        if args.predictions:
            check_predictions_path(args.predictions)
        results = read_results(args.run)
        model = load_model(results)
        all_predictions = []
        for domain in results.finished_domains:
            split, samples = open_stored_split(results, domain, "test", model.processor, args.data)
            predictions = predict_domain(model, split, samples)
            floor = format_question_only_floor(model, results, split, args.data)
            print(f"{format_domain_table(domain, predictions)}\n\n{floor}\n", flush=True)
            all_predictions += predictions
        if args.predictions:
            with convert_write_errors(args.predictions):
                args.predictions.parent.mkdir(parents=True, exist_ok=True)
                args.predictions.write_text("".join(json.dumps(item) + "\n" for item in all_predictions))


if __name__ == "__main__":
    main()
