"""Each domain's test accuracy by question type, and with a blank image, for a run's latest model.

python -m extras.analyze RUN [--predictions FILE]

The blank image is the counterfactual of section 4.1. What the model scores with it comes from language priors.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import evaluate
from model import VQAModel
from support.config import build_parser
from support.errors import UserError, exit_on_error
from support.markdown import format_markdown_table
from support.run_files import Results, get_finished_domains, load_checkpoint, read_results, report_write_errors
from support.splits import open_stored_split

QUESTION_TYPE_COUNT = 10  # less frequent types are pooled
Prediction = dict[str, Any]  # a line of --predictions


def get_question_type(question: str) -> str:
    """Return the first two words."""
    return " ".join(re.findall(r"[\w']+", question.lower())[:2])


def predict_domain(
    model: VQAModel, run_directory: Path, results: Results, domain: str, data_directory: Path | None
) -> list[Prediction]:
    split, samples = open_stored_split(run_directory, results, (domain, "test"), model.processor, data_directory)
    answers = evaluate.predict_answers(model, samples)
    blank_image_answers = evaluate.predict_answers(model, samples, counterfactual=True)
    columns = zip(split.records, samples.votes, answers, blank_image_answers, strict=True)
    return [
        {
            "domain": domain,
            "image": record.image,
            "question": record.question,
            "answers": votes,
            "prediction": answer,
            "score": evaluate.score_in_tenths(answer, votes) / 10,
            "blank_image_prediction": blank_image_answer,
        }
        for record, votes, answer, blank_image_answer in columns
    ]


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
    with exit_on_error():
        args = parser.parse_args(argv)
        if args.predictions:
            check_predictions_path(args.predictions)
        results = read_results(args.run)
        model, _ = load_checkpoint(args.run, results)
        all_predictions = []
        for domain in get_finished_domains(results):
            predictions = predict_domain(model, args.run, results, domain, args.data)
            print(format_domain_table(domain, predictions) + "\n", flush=True)
            all_predictions += predictions
        if args.predictions:
            with report_write_errors(args.predictions):
                args.predictions.parent.mkdir(parents=True, exist_ok=True)
                args.predictions.write_text("".join(json.dumps(item) + "\n" for item in all_predictions))


if __name__ == "__main__":
    main()
