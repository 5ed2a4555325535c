"""Answer without the domain label: recognise a question's domain from its tokens and its image's colours.

python -m extras.router RUN ...                                   accuracy with and without the label
python -m extras.router RUN --image photo.jpg --question "what is this?"

Each domain has one summary, fitted on its own training split and stored in RUN/router.json: token counts for naive
Bayes, and a Gaussian over fifteen colour statistics. A question goes to the domain with the highest sum of the two
log-likelihoods. No model is involved and no sample is stored, so it suits a run of any method.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor

import evaluate
from data import Samples, select_subset
from extras.router_file import Summary, compute_data_checksum, read_summaries, write_router_file
from extras.sample_sets import select_samples
from model import VQAModel
from storage.checkpoints import load_model
from storage.results import Results, read_results
from storage.splits import open_stored_split
from support.command import build_parser, run_command
from support.distributed import get_cpu_count
from support.errors import UserError
from support.loader import map_in_threads
from support.markdown import format_markdown_table
from support.processor import Processor
from support.progress import show_progress
from support.records import check_question

TOKEN_PSEUDOCOUNT = 0.01
MIN_VARIANCE = 1e-5  # of a statistic of pixels from 0 to 1; grey images would make the covariance singular
MAX_IMAGE_COUNT = 2000  # of each domain, for the Gaussian


def compute_color_statistics(patches: Tensor) -> Tensor:
    """(height, width, p, p, 3) uint8 → (15,). For each channel: the mean, the standard deviations of the pixels and
    of the patch means, and the mean absolute difference between neighbouring pixels, down and across.
    """
    values = patches.permute(4, 0, 2, 1, 3).contiguous().float() / 255  # (3, height, p, width, p)
    pixels = values.flatten(3, 4).flatten(1, 2)
    statistics = [
        pixels.mean(dim=(1, 2)),
        pixels.std(dim=(1, 2), correction=0),
        values.mean(dim=(2, 4)).std(dim=(1, 2), correction=0),
        pixels.diff(dim=1).abs().mean(dim=(1, 2)),
        pixels.diff(dim=2).abs().mean(dim=(1, 2)),
    ]
    return torch.cat(statistics).double()


def read_color_statistics(paths: Sequence[str | Path], processor: Processor) -> Tensor:
    rows = map_in_threads(lambda path: compute_color_statistics(processor.load_patches(path)), paths, get_cpu_count())
    return torch.stack(list(show_progress(rows, "colour statistics", len(paths))))


def build_word_mask(token_ids: Tensor, text_lengths: Tensor) -> Tensor:
    """(N, L): true for the tokens between [CLS] and [SEP]."""
    position = torch.arange(token_ids.shape[1])
    return (position > 0) & (position < text_lengths.clamp(max=token_ids.shape[1])[:, None] - 1)


def fit_summary(samples: Samples, processor: Processor) -> Summary:
    words = samples.token_ids[build_word_mask(samples.token_ids, samples.text_lengths)]
    token_ids, counts = words.unique(return_counts=True)
    paths = [samples.image_paths[index] for index in select_subset(len(samples.image_paths), MAX_IMAGE_COUNT)]
    colors = read_color_statistics(paths, processor)
    return {
        "token_counts": dict(zip(map(str, token_ids.tolist()), counts.tolist(), strict=True)),
        "image_count": len(paths),
        "mean": colors.mean(dim=0).tolist(),
        "covariance": colors.T.cov(correction=0).tolist(),
    }


def compute_log_likelihoods(
    summary: Summary,
    token_ids: Tensor,
    text_lengths: Tensor,
    colors: Tensor,
    vocabulary_size: int,
    added_variance: float,
) -> Tensor:
    """Return log p(question | domain) + log p(image | domain) for each sample. (N,)"""
    counts = torch.full((vocabulary_size,), TOKEN_PSEUDOCOUNT, dtype=torch.float64)
    counts[list(map(int, summary["token_counts"]))] += torch.tensor(list(summary["token_counts"].values()))
    token_log_probabilities = (counts / counts.sum()).log()[token_ids] * build_word_mask(token_ids, text_lengths)
    mean_colors, covariance = (torch.tensor(summary[key], dtype=torch.float64) for key in ("mean", "covariance"))
    gaussian = torch.distributions.MultivariateNormal(mean_colors, covariance + added_variance * torch.eye(15))
    return token_log_probabilities.sum(dim=1) + gaussian.log_prob(colors)


def predict_domains(
    summaries: dict[str, Summary], token_ids: Tensor, text_lengths: Tensor, colors: Tensor, processor: Processor
) -> list[str]:
    """Return each sample's most likely domain.

    A Gaussian that was fitted on few images is too narrow, and would overrule the words. So all Gaussians are widened
    by a variance that falls with the smallest image count. It is the same for all, or it would favour some domains.
    """
    image_count = min(summary.get("image_count", MAX_IMAGE_COUNT) for summary in summaries.values())
    inputs = (token_ids, text_lengths, colors, processor.config.vocab_size, MIN_VARIANCE + 1 / image_count**2)
    log_likelihoods = torch.stack([compute_log_likelihoods(summary, *inputs) for summary in summaries.values()])
    domains = list(summaries)
    return [domains[index] for index in log_likelihoods.argmax(dim=0).tolist()]


def update_summaries(results: Results, processor: Processor, data_directory: Path | None) -> dict[str, Summary]:
    """Return the summary of each finished domain, after fitting and storing those that router.json lacks."""
    summaries = read_summaries(results)
    for domain in results.finished_domains:
        if domain not in summaries:
            _, samples = open_stored_split(results, domain, "train", processor, data_directory)
            summaries[domain] = fit_summary(samples, processor) | {"checksum": compute_data_checksum(results, domain)}
            write_router_file(results, summaries)
    return {domain: summaries[domain] for domain in results.finished_domains}


def evaluate_domain(model: VQAModel, samples: Samples, summaries: dict[str, Summary]) -> list[float]:
    """Return the percentage of `samples` that are recognised, and their accuracy with and without the label."""
    colors = read_color_statistics(samples.image_paths, model.processor)[samples.image_indices]
    domains = predict_domains(summaries, samples.token_ids, samples.text_lengths, colors, model.processor)
    answers = evaluate.predict_answers(model, samples)
    labeled_accuracy = evaluate.score_answers(answers, samples.votes)
    for other_domain in set(domains) - {samples.domain}:
        indices = [index for index, domain in enumerate(domains) if domain == other_domain]
        other_samples = replace(select_samples(samples, indices), domain=other_domain)
        other_answers = evaluate.predict_answers(model, other_samples)
        for index, answer in zip(indices, other_answers, strict=True):
            answers[index] = answer
    recognized_percentage = 100 * domains.count(samples.domain) / len(domains)
    return [recognized_percentage, labeled_accuracy, evaluate.score_answers(answers, samples.votes)]


def evaluate_router(results: Results, model: VQAModel, summaries: dict[str, Summary], data: Path | None) -> str:
    """Return the table, and store its last column for extras.summary."""
    percentages = {}
    for domain in summaries:
        _, samples = open_stored_split(results, domain, "test", model.processor, data)
        percentages[domain] = evaluate_domain(model, samples, summaries)
    write_router_file(results, summaries, [row[-1] for row in percentages.values()])
    means = [mean(column) for column in zip(*percentages.values(), strict=True)]
    rows = [[label, *(f"{value:.2f}" for value in row)] for label, row in [*percentages.items(), ("(mean)", means)]]
    return format_markdown_table([["Domain", "Recognised", "Accuracy with the label", "Without"], *rows])


def answer_question(model: VQAModel, summaries: dict[str, Summary], args: argparse.Namespace) -> str:
    token_ids, text_lengths = model.processor.tokenize_questions([args.question])
    colors = read_color_statistics([args.image], model.processor)
    (domain,) = predict_domains(summaries, token_ids, text_lengths, colors, model.processor)
    return f"domain: {domain}\n{evaluate.format_top_answers(model, domain, args.image, args.question)}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN")
    parser.add_argument("--image", type=Path, help="the image file to ask about")
    parser.add_argument("--question", help="the question to answer")
    parser.add_argument("--data", type=Path, help="if the datasets have moved")
    with run_command():
        args = parser.parse_args(argv)
        if (args.image is None) != (args.question is None):
            raise UserError("a question takes both --image and --question")
        if args.image and len(args.runs) > 1:
            raise UserError("a question takes one RUN")
        if args.image:
            check_question("--question", args.question)
        runs = [read_results(run_directory) for run_directory in args.runs]
        for results in runs:
            model = load_model(results)
            summaries = update_summaries(results, model.processor, args.data)
            if args.image:
                print(answer_question(model, summaries, args))
            else:
                table = evaluate_router(results, model, summaries, args.data)
                print(f"{results.directory}, {results.describe_matrix()}:\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
