"""Accuracy and forgetting of trained runs.

python evaluate.py RUN                                the accuracy matrix, from RUN/results.json
python evaluate.py RUN --recompute                    the same, tested again from the checkpoints
python evaluate.py RUN RUN ... [--reference RUN ...]  the paper's Table 1, in Markdown
python evaluate.py RUN --domain vizwiz --image photo.jpg --question "what is this?"
"""

__lazy_modules__ = [  # stored results are printed without torch, and training needs no tables
    "torch",
    "data",
    "model",
    "storage.checkpoints",
    "storage.splits",
    "storage.tables",
    "support.distributed",
    "support.images",
]

import argparse
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from statistics import mean

import torch

from data import Samples, iterate_question_batches
from model import VQAModel
from storage.checkpoints import load_model
from storage.results import Results, find_domain, read_finished_runs, read_results
from storage.splits import open_stored_split
from storage.tables import format_comparison_tables
from support.answers import Votes, find_majority_answers
from support.command import build_parser, get_extra_command, run_command
from support.distributed import init_distributed, print0, sum_over_ranks
from support.errors import UserError
from support.images import ImageSource
from support.markdown import format_markdown_table
from support.records import check_question

AccuracyMatrix = list[list[float]]  # percent; [t][i] is the accuracy on domain i after learning domain t

# The metrics (appendix, "Evaluation Metrics") -----------------------------------------------------


def score_in_tenths(prediction: str, votes: Votes) -> int:
    """Score one prediction from 0 to 10. Without exactly ten votes, any answer tied for the most votes is correct.

    The ten-answer rule leaves out each annotator in turn and scores min(matches / 3, 1) on the other nine.
    That averages to 0.3 for each matching vote, up to 1.
    """
    if len(votes) == 10:
        return min(3 * votes.count(prediction), 10)
    return 10 if prediction in find_majority_answers(votes) else 0


def predict_answers(model: VQAModel, samples: Samples, counterfactual: bool = False) -> list[str]:
    """Return the most probable answer to each sample, by its domain's head. The ranks share the batches."""
    output_indices = torch.zeros(len(samples), dtype=torch.long, device=model.device)
    with torch.no_grad():
        for batch in samples.iterate_shard("evaluation"):
            logits = model.compute_logits(batch, samples.domain, counterfactual)
            output_indices[batch.sample_indices] = logits.argmax(dim=1)
    answers = model.answers_by_domain[samples.domain]
    return [answers[index] for index in sum_over_ranks(output_indices).tolist()]


def score_answers(answers: Sequence[str], question_votes: Sequence[Votes]) -> float:
    """Return the mean score in percent."""
    return 10 * sum(map(score_in_tenths, answers, question_votes)) / len(question_votes)


def compute_accuracy(model: VQAModel, samples: Samples) -> float:
    return score_answers(predict_answers(model, samples), samples.votes)


def compute_accuracies(model: VQAModel, splits: dict[str, list[Samples]]) -> dict[str, list[float]]:
    """Return a row of the matrix, over the domains learned so far, for "test" and for "validation" if it is used."""
    learned_count = len(model.heads)
    return {name: [compute_accuracy(model, samples) for samples in splits[name][:learned_count]] for name in splits}


def forgetting(matrix: AccuracyMatrix) -> list[float]:
    """For each domain but the last, its best earlier accuracy minus its final one. Eq. 16 is the mean."""
    return [max(row[i] for row in matrix[i:-1]) - matrix[-1][i] for i in range(len(matrix) - 1)]


def compute_metrics(matrix: AccuracyMatrix) -> dict[str, float]:
    """Return a run's means over its domains. The last two are not in the paper."""
    metrics = {"accuracy": mean(matrix[-1])}
    if len(matrix) > 1:
        metrics["forgetting"] = mean(forgetting(matrix))  # Eq. 16
        metrics["backward transfer"] = mean(matrix[-1][i] - matrix[i][i] for i in range(len(matrix) - 1))
        metrics["just learned"] = mean(row[-1] for row in matrix)
    return metrics


def format_accuracies(matrix: AccuracyMatrix, order: Sequence[str], method: str, seed: int) -> str:
    """Format a row of accuracies after each domain, each domain's forgetting, and the means."""
    metrics = compute_metrics(matrix)
    domains = order[: len(matrix[-1])]
    rows = [[f"{method}, seed {seed}", *domains]]
    for t, accuracies in enumerate(matrix):
        learned = domains[t] if len(accuracies) == t + 1 else "all"
        rows.append([f"after {learned}", *(f"{accuracy:.2f}" for accuracy in accuracies)])
    summary = f"average accuracy {metrics['accuracy']:.2f}"
    if len(matrix) > 1:
        rows.append(["forgetting", *(f"{value:z.2f}" for value in forgetting(matrix))])
        summary += f", forgetting (Eq. 16) {metrics['forgetting']:z.2f}"
        summary += f", backward transfer {metrics['backward transfer']:z.2f}"
    return f"{format_markdown_table(rows)}\n\n{summary}"


def format_matrix(results: Results) -> str:
    table = format_accuracies(results["accuracy"], results["order"], results["method"], results["seed"])
    return f"{results.describe_matrix()}:\n\n{table}"


def format_matrices(results: Results, splits: Sequence[str]) -> str:
    return "\n\n".join(format_matrix(results.select_split(split)) for split in splits)


# Using a run's checkpoints ------------------------------------------------------------------------


def recompute_matrix(results: Results, split: str, data_directory: Path | None) -> AccuracyMatrix:
    """Compute the matrix again, from each checkpoint and the run's own `split`."""
    splits: list[Samples] = []
    matrix = []
    for stored_row in results["accuracy"]:
        model = load_model(results, len(stored_row))
        for domain in results["order"][len(splits) : len(stored_row)]:
            _, samples = open_stored_split(results, domain, split, model.processor, data_directory)
            splits.append(samples)
        matrix.append([compute_accuracy(model, samples) for samples in splits])
    return matrix


def load_run(run_directory: str | Path) -> VQAModel:
    """Return a run's model after its last finished domain, on the GPU if there is one."""
    return load_model(read_results(Path(run_directory)))


def answer_questions(
    model: VQAModel, domain: str, images: Sequence[ImageSource], questions: Sequence[str]
) -> list[dict[str, float]]:
    """Answer each question about its image, which is a path or a Pillow image, with the head of `domain`.

    Returns, for each question, the probability of every answer of that domain, from the most probable down.
    """
    domain = find_domain(list(model.answers_by_domain), domain)
    answers = model.answers_by_domain[domain]
    distributions = []
    for batch in iterate_question_batches(model.processor, images, questions):
        with torch.no_grad():
            logits = model.compute_logits(batch.to(model.device), domain)
        for probabilities in logits.softmax(dim=1).tolist():
            distribution = dict.fromkeys(answers, 0.0)
            for answer, probability in zip(answers, probabilities, strict=True):
                distribution[answer] += probability  # a head from 0.1.0 may have several outputs for one answer
            distributions.append(dict(sorted(distribution.items(), key=itemgetter(1), reverse=True)))
    return distributions


def format_top_answers(model: VQAModel, domain: str, image_path: Path, question: str) -> str:
    """List the five most probable answers to one question."""
    (distribution,) = answer_questions(model, domain, [image_path], [question])
    return "\n".join(f"{probability:7.2%}  {answer}" for answer, probability in list(distribution.items())[:5])


# The command --------------------------------------------------------------------------------------


def format_runs(args: argparse.Namespace) -> str:
    """Format the matrix of one run, or a table for each order of several."""
    split = "validation" if args.validation else "test"
    directories = args.runs + args.reference
    runs = read_finished_runs(directories, split) if len(directories) > 1 else [read_results(directories[0], split)]
    if args.recompute:
        for results in runs:
            results["accuracy"] = recompute_matrix(results, split, args.data)
    if len(runs) == 1:
        return format_matrix(runs[0])
    return format_comparison_tables(runs[: len(args.runs)], runs[len(args.runs) :], split, compute_metrics)


def format_answers(args: argparse.Namespace) -> str:
    if None in (args.image, args.question) or len(args.runs) > 1 or args.recompute or args.reference or args.validation:
        raise UserError("a question takes one RUN, all of --domain, --image and --question, and no other flag")
    if args.domain is None:
        raise UserError(f"pass --domain, or use {get_extra_command('router')} with these arguments to infer the domain")
    check_question("--question", args.question)
    return format_top_answers(load_run(args.runs[0]), args.domain, args.image, args.question)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a directory that train.py wrote")
    parser.add_argument("--reference", nargs="+", type=Path, default=[], metavar="RUN", help="single-domain runs")
    parser.add_argument("--validation", action="store_true", help="use the split that --validation-size held out")
    parser.add_argument("--recompute", action="store_true", help="test the checkpoints again")
    parser.add_argument("--data", type=Path, help="for --recompute, if the datasets have moved")
    parser.add_argument("--domain", help="the domain whose answers to choose from")
    parser.add_argument("--image", type=Path, help="the image file to ask about")
    parser.add_argument("--question", help="the question to answer")
    with run_command():
        args = parser.parse_args(argv)
        if args.data and not args.recompute:
            raise UserError("--data applies only to --recompute: add --recompute, or remove --data")
        if (args.domain, args.image, args.question) != (None, None, None):
            print(format_answers(args))
        elif args.recompute:
            with init_distributed():
                print0(format_runs(args))
        else:
            print(format_runs(args))


if __name__ == "__main__":
    main()
