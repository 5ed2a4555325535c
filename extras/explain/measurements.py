"""What a run's teacher and student compute on test questions. Nothing here needs matplotlib.

The student of a domain is the run's checkpoint after that domain, and its teacher is the checkpoint before.
Sizes: N samples, A answers of the previous domain, C top answers, p pixels on a patch's side.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import losses
from data import Samples, permute_indices
from extras.sample_sets import select_samples
from model import VQAModel, corrupt_tokens, draw_random_scores
from storage.checkpoints import load_model
from storage.log import STEP_FIELDS
from storage.results import Results, find_domain
from storage.splits import open_stored_split
from support.errors import UserError

EXAMPLE_QUANTILES = (0.05, 0.3, 0.8, 0.98)  # of α: two samples with a low one, and two with a high one


class Inspection(NamedTuple):
    """The teacher's outputs on one domain's test questions."""

    results: Results
    samples: Samples
    old_domain: str  # the previous domain, whose head is distilled
    old_answers: list[str]  # (A,)
    teacher_logits: Tensor  # (N, A)
    blank_logits: Tensor  # (N, A) the teacher's, with a blank image
    alpha: Tensor  # (N,)
    beta: Tensor  # (N,)


class Example(NamedTuple):
    """One question's way through SCD."""

    words: list[str]  # the question's tokens
    patches: Tensor  # (height, width, p, p, 3)
    is_word_removed: list[bool]
    is_patch_removed: Tensor  # (height, width)
    answer: str  # the dataset's
    teacher_answer: tuple[str, float]  # with its probability
    blank_answer: tuple[str, float]  # the teacher's, with a blank image
    alpha: float
    beta: float
    ranked_answers: list[str]  # (A,) from the teacher's best to its worst
    irk: Tensor  # (2, C + 1) Eq. 7 at α, for the teacher and the student
    drk: Tensor  # (2, A − C) Eq. 8 at β, likewise


def is_joint_run(results: Results) -> bool:
    """Return whether the run learned several domains at once, so that its matrix has one row."""
    return len(results["accuracy"][0]) > 1


def check_is_sequential(results: Results) -> None:
    if is_joint_run(results):
        raise UserError(f"{results.directory} is a joint run, which has no sequence of domains and no teacher")


def find_later_domain(results: Results, name: str | None) -> str:
    """Return the finished domain that `name` spells (default: the last). It must have had a teacher."""
    check_is_sequential(results)
    domains = results.finished_domains
    domain = find_domain(domains, name) if name else domains[-1]
    if domain == domains[0]:
        remedy = f"choose from {', '.join(domains[1:])}" if domains[1:] else "train a second domain first"
        raise UserError(f"{domain} is the run's first domain, which has no teacher: {remedy}")
    return domain


def skip_shown_images(samples: Samples, indices: Iterable[int], shown_images: set[bytes]) -> Iterator[int]:
    """Yield those of `indices` whose image is new to `shown_images`, and add it. Copies of a file are one image."""
    for index in indices:
        content = Path(samples.image_paths[samples.image_indices[index]]).read_bytes()
        if content not in shown_images:
            shown_images.add(content)
            yield index


@torch.no_grad()
def inspect_domain(results: Results, domain: str, data_directory: Path | None, limit: int | None = None) -> Inspection:
    """Run the teacher of `domain` on its test questions, or on `limit` of them, each about another image."""
    t = results["order"].index(domain)
    old_domain = results["order"][t - 1]
    teacher = load_model(results, t)
    _, samples = open_stored_split(results, domain, "test", teacher.processor, data_directory)
    if limit:
        indices = skip_shown_images(samples, permute_indices(len(samples)), set())
        samples = select_samples(samples, sorted(itertools.islice(indices, limit)))
    f_hat, b_hat = torch.zeros(2, len(samples), teacher.vilt.config.hidden_size, device=teacher.device)
    with teacher.apply_offsets(t - 1):
        for batch in samples.iterate_shard("teacher"):
            f_hat[batch.sample_indices] = teacher(batch)
            b_hat[batch.sample_indices] = teacher(batch, counterfactual=True)
    alpha, beta = losses.self_critical_temperatures(f_hat, b_hat, results.settings["tau_max"])
    outputs = (teacher.heads[t - 1](f_hat), teacher.heads[t - 1](b_hat), alpha, beta)
    return Inspection(results, samples, old_domain, teacher.answers_by_domain[old_domain], *(x.cpu() for x in outputs))


def select_examples(inspection: Inspection) -> list[int]:
    """For each of EXAMPLE_QUANTILES, return the nearest sample whose image no earlier one has. They are sorted by α."""
    ranking = inspection.alpha.argsort(stable=True)
    shown_images: set[bytes] = set()
    indices: list[int] = []
    for quantile in EXAMPLE_QUANTILES:
        distances = (torch.arange(len(ranking)) - round(quantile * (len(ranking) - 1))).abs()
        nearest_indices = ranking[distances.argsort(stable=True)].tolist()
        indices += itertools.islice(skip_shown_images(inspection.samples, nearest_indices, shown_images), 1)
    return sorted(indices, key=ranking.tolist().index)


def load_student(inspection: Inspection) -> VQAModel:
    return load_model(inspection.results, inspection.results["order"].index(inspection.samples.domain) + 1)


def find_top_answer(logits: Tensor, answers: list[str]) -> tuple[str, float]:
    return answers[int(logits.argmax())], float(logits.softmax(dim=0).max())


@torch.no_grad()
def trace_example(inspection: Inspection, student: VQAModel, index: int) -> Example:
    """Follow the sample at `index` through the student, Eqs. 7 and 8, and the corruption of §4.2."""
    samples = inspection.samples
    settings = inspection.results.settings
    batch = samples.load_batch(torch.tensor([index])).to(student.device)
    with student.apply_offsets(student.get_head_index(samples.domain)):
        tokens = student.embed_batch(batch)
        _, attention = student.encode(tokens)
    scores = attention if settings["corrupt"] == "attention" else draw_random_scores(batch, tokens)
    kept_mask = corrupt_tokens(tokens, scores, settings["top_k"]).content_mask
    is_removed = (~kept_mask)[tokens.content_mask].cpu()  # the words, then the patches
    words = student.processor.tokenizer.convert_ids_to_tokens(batch.token_ids[0, 1:-1].tolist())
    grid_size = batch.grid_sizes[0].tolist()

    z_hat = inspection.teacher_logits[index]
    z = student.compute_logits(batch, inspection.old_domain)[0].cpu()
    ranking = z_hat.argsort(descending=True, stable=True)
    ranked_logits = torch.stack([z_hat, z])[:, ranking]
    alpha = float(inspection.alpha[index])
    beta = float(inspection.beta[index])
    return Example(
        words=words,
        patches=batch.patches.cpu().unflatten(0, grid_size),
        is_word_removed=is_removed[: len(words)].tolist(),
        is_patch_removed=is_removed[len(words) :].view(grid_size),
        answer=samples.answers[samples.labels[index]],
        teacher_answer=find_top_answer(z_hat, inspection.old_answers),
        blank_answer=find_top_answer(inspection.blank_logits[index], inspection.old_answers),
        alpha=alpha,
        beta=beta,
        ranked_answers=[inspection.old_answers[output_index] for output_index in ranking.tolist()],
        irk=losses.irk_log_probs(ranked_logits, alpha, settings["top_c"]).exp(),
        drk=losses.drk_log_probs(ranked_logits, beta, settings["top_c"]).exp(),
    )


def collect_loss_terms(log: list[dict[str, Any]], domain: str) -> dict[str, list[float]]:
    """Return each weighted loss term of `domain`, with its value at every logged step."""
    terms: dict[str, list[float]] = {}
    for line in log:
        for name, value in line.items():
            if line["domain"] == domain and name not in STEP_FIELDS:
                terms.setdefault(name, []).append(value)
    return terms


@torch.no_grad()
def measure_attention(results: Results, data_directory: Path | None, limit: int) -> dict[str, Tensor]:
    """For each domain: the latest model's attention to a sample's words and patches, sorted, then averaged."""
    model = load_model(results)
    weights_by_domain = {}
    for k, domain in enumerate(model.answers_by_domain):
        _, samples = open_stored_split(results, domain, "test", model.processor, data_directory)
        sorted_weights = []
        for batch in samples.iterate_shard("attention", limit):
            with model.apply_offsets(k):
                tokens = model.embed_batch(batch)
                _, attention = model.encode(tokens)
            for weights, is_content in zip(attention.cpu(), tokens.content_mask.cpu(), strict=True):
                sorted_weights.append(weights[is_content].sort(descending=True).values)
        weights_by_domain[domain] = torch.nn.utils.rnn.pad_sequence(sorted_weights, batch_first=True).mean(dim=0)
    return weights_by_domain
