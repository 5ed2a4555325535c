"""Accuracy and forgetting of trained runs.

python evaluate.py RUN                                the accuracy matrix, from RUN/results.json
python evaluate.py RUN --recompute                    the same, tested again from the checkpoints
python evaluate.py RUN RUN ... [--reference RUN ...]  the paper's Table 1, in Markdown
python evaluate.py RUN --domain vizwiz --image photo.jpg --question "what is this?"
"""

__lazy_modules__ = ["torch", "data", "model", "support.distributed", "support.splits"]  # stored results need no torch

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev

import torch

from data import Samples, collate_batch
from model import VQAModel
from support.answers import Votes, find_majority_answers, normalize_answer
from support.comparison import describe_reference_differences, find_reference, group_by_order, group_by_settings
from support.config import build_parser
from support.distributed import init_distributed, print0, sum_over_ranks
from support.errors import UserError, exit_on_error
from support.markdown import format_markdown_table
from support.readers import check_question
from support.run_files import Results, get_domain_index, load_checkpoint, read_finished_runs, read_results
from support.splits import open_stored_split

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
    head = model.get_head(samples.domain)
    output_indices = torch.zeros(len(samples), dtype=torch.long, device=model.device)
    with torch.no_grad():
        for batch in samples.iterate_shard("evaluation"):
            output_indices[batch.sample_indices] = head(model(batch, counterfactual)).argmax(dim=1)
    answers = [normalize_answer(answer) for answer in model.answers_by_domain[samples.domain]]
    return [answers[index] for index in sum_over_ranks(output_indices).tolist()]


def compute_accuracy(model: VQAModel, samples: Samples) -> float:
    """Return the mean score in percent."""
    score_tenths = sum(map(score_in_tenths, predict_answers(model, samples), samples.votes))
    return 10 * score_tenths / len(samples)


def forgetting(matrix: AccuracyMatrix) -> list[float]:
    """For each domain but the last, its best earlier accuracy minus its final one. Eq. 16 is the mean."""
    return [max(row[i] for row in matrix[i:-1]) - matrix[-1][i] for i in range(len(matrix) - 1)]


def compute_backward_transfer(matrix: AccuracyMatrix) -> list[float]:
    """For each domain but the last, its final accuracy minus its accuracy when just learned. Not in the paper."""
    return [matrix[-1][i] - matrix[i][i] for i in range(len(matrix) - 1)]


# Using a run's checkpoints ------------------------------------------------------------------------


def recompute_matrix(run_directory: Path, results: Results, split: str, data_directory: Path | None) -> AccuracyMatrix:
    """Compute the matrix again, from each checkpoint and the run's own `split`."""
    splits: list[Samples] = []
    matrix = []
    for stored_row in results["accuracy"]:
        model, _ = load_checkpoint(run_directory, results, len(stored_row))
        for domain in results["order"][len(splits) : len(stored_row)]:
            _, samples = open_stored_split(run_directory, results, (domain, split), model.processor, data_directory)
            splits.append(samples)
        matrix.append([compute_accuracy(model, samples) for samples in splits])
    return matrix


def answer_question(run_directory: Path, domain: str, image_path: Path, question: str) -> str:
    """Return the five most probable answers of the run's latest model, with their probabilities."""
    check_question("--question", question)
    results = read_results(run_directory)
    domain = results["order"][get_domain_index(results, domain)]
    model, _ = load_checkpoint(run_directory, results)
    token_ids, text_lengths = model.processor.tokenize_questions([question])
    batch = collate_batch(torch.arange(1), token_ids, text_lengths, [model.processor.load_patches(image_path)])
    with torch.no_grad():
        logits = model.get_head(domain)(model(batch.to(model.device)))[0]
    ranking = sorted(zip(logits.softmax(dim=0).tolist(), model.answers_by_domain[domain], strict=True), reverse=True)
    return "\n".join(f"{probability:7.2%}  {answer}" for probability, answer in ranking[:5])


# Tables -------------------------------------------------------------------------------------------


def format_matrix(results: Results) -> str:
    """Format one run: a row of accuracies after each domain, each domain's forgetting, and the means."""
    matrix = results["accuracy"]
    domains = results["order"][: len(matrix[-1])]
    rows = [[f"{results['method']}, seed {results['seed']}", *domains]]
    for t, accuracies in enumerate(matrix):
        learned = domains[t] if len(accuracies) == t + 1 else "all"
        rows.append([f"after {learned}", *(f"{accuracy:.2f}" for accuracy in accuracies)])
    summary = f"average accuracy {mean(matrix[-1]):.2f}"
    if len(matrix) > 1:
        rows.append(["forgetting", *(f"{value:z.2f}" for value in forgetting(matrix))])
        summary += f", forgetting (Eq. 16) {mean(forgetting(matrix)):z.2f}"
        summary += f", backward transfer {mean(compute_backward_transfer(matrix)):z.2f}"
    return f"{format_markdown_table(rows)}\n\n{summary}"


def compute_row_metrics(matrix: AccuracyMatrix, reference_accuracies: list[float]) -> list[float | None]:
    """Return one run's cells of Table 1. A metric without any earlier domain is None."""
    metrics = [matrix[-1], forgetting(matrix), compute_backward_transfer(matrix)]
    if reference_accuracies:
        metrics.append([reference_accuracies[i] - matrix[-1][i] for i in range(len(matrix[-1]) - 1)])
    return [*matrix[-1], *(mean(values) if values else None for values in metrics)]


def format_mean(values: Sequence[float | None]) -> str:
    """Format mean ± sample standard deviation."""
    numbers = [value for value in values if value is not None]
    if len(numbers) > 1:
        return f"{mean(numbers):z.2f} ± {stdev(numbers):.2f}"
    return f"{numbers[0]:z.2f}" if numbers else ""


def format_comparison_table(runs: Sequence[Results], reference_runs: Sequence[Results] = ()) -> str:
    """Format Table 1 for runs of one order: final accuracies and forgetting, as mean ± sd over seeds.

    The paper defines forgetting by Eq. 16, but its Table 1 prints the drop from the Reference row, which is
    one model per domain. Given such `reference_runs`, the table has both.
    """
    order = runs[0]["order"]
    references = [find_reference(domain, reference_runs, runs) for domain in order] if reference_runs else []
    reference_accuracies = [reference.accuracy for reference in references]
    rows = [["Method", "Seeds", *order, "Average", "Forgetting (Eq. 16)", "Backward transfer"]]
    for name, group in group_by_settings(runs).items():
        columns = zip(*(compute_row_metrics(run["accuracy"], reference_accuracies) for run in group), strict=True)
        rows.append([name, str(len(group)), *map(format_mean, columns)])
        rows[-1][-1] += describe_reference_differences(group[0], references)
    if references:
        rows[0].append("Drop from Reference")
        rows.append(
            ["Reference", "", *(f"{value:.2f}" for value in [*reference_accuracies, mean(reference_accuracies)])]
        )
    return format_markdown_table(rows)


def format_runs(args: argparse.Namespace) -> str:
    """Format the matrix of one run, or a table for each order of several."""
    split = "validation" if args.validation else "test"
    directories = args.runs + args.reference
    runs = read_finished_runs(directories, split) if len(directories) > 1 else [read_results(directories[0], split)]
    if args.recompute:
        for run_directory, results in zip(directories, runs, strict=True):
            results["accuracy"] = recompute_matrix(run_directory, results, split, args.data)
    if len(runs) == 1:
        return format_matrix(runs[0])
    reference_runs = runs[len(args.runs) :]
    return "\n\n".join(
        format_comparison_table(group, reference_runs) for group in group_by_order(runs[: len(args.runs)])
    )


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
    with exit_on_error():
        args = parser.parse_args(argv)
        question_flags = (args.domain, args.image, args.question)
        if args.data and not args.recompute:
            raise UserError("--data applies only to --recompute: add --recompute, or remove --data")
        if question_flags != (None, None, None):
            if None in question_flags or len(args.runs) > 1 or args.recompute or args.reference or args.validation:
                raise UserError("a question takes one RUN, all of --domain, --image and --question, and no other flag")
            print(answer_question(args.runs[0], *question_flags))
        elif args.recompute:
            with init_distributed():
                print0(format_runs(args))
        else:
            print(format_runs(args))


if __name__ == "__main__":
    main()
