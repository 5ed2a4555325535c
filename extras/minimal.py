"""SCD for quick experiments, on a tiny transformer and generated data. It needs only torch, and losses.py beside it.

    python -m extras.minimal [--seeds N]

A sample is a question token and an "image" of six patch tokens, one of which is an object with six attributes. Each
domain has its own background and head, and asks about its own two attributes. The data is built to show the effect.
"""

import argparse
import copy
from collections.abc import Sequence
from statistics import mean, stdev

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import losses

WIDTH = 32
PATCH_COUNT = 6
DOMAIN_COUNT = 3
ATTRIBUTE_COUNT = 2 * DOMAIN_COUNT
CLASS_COUNT = 4  # values of each attribute
STEP_COUNT = 300
TOP_K = 1
LAMBDA_L = 1.0
LAMBDA_F = 0.5

Samples = tuple[Tensor, Tensor, Tensor]  # questions (B,), images (B, PATCH_COUNT, WIDTH), answers (B,)
Values = dict[str, Tensor]  # a step's terms and its mean α, by name
Matrix = list[list[float]]  # row t has the accuracy on each domain so far, after learning domain t
Log = list[dict[str, float]]  # the values of each step


def generate_samples(domain: int, count: int) -> Samples:
    generator = torch.Generator().manual_seed(0)  # the same vectors in every call
    attribute_vectors = torch.randn(ATTRIBUTE_COUNT, CLASS_COUNT, WIDTH, generator=generator)
    backgrounds = torch.randn(DOMAIN_COUNT, WIDTH, generator=generator)
    attributes = torch.randint(CLASS_COUNT, (count, ATTRIBUTE_COUNT))
    images = 0.5 * torch.randn(count, PATCH_COUNT, WIDTH) + 0.3 * backgrounds[domain]
    images[:, 0] += 0.5 * attribute_vectors[torch.arange(ATTRIBUTE_COUNT), attributes].sum(dim=1)
    questions = torch.randint(2, (count,))
    answers = CLASS_COUNT * questions + attributes[torch.arange(count), 2 * domain + questions]
    return questions, images, answers


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(2, WIDTH)
        self.patches = nn.Linear(WIDTH, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, num_heads=2, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 2 * CLASS_COUNT) for _ in range(DOMAIN_COUNT))

    def forward(self, questions: Tensor, images: Tensor, is_removed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the features (B, WIDTH) and the attention to each patch (B, PATCH_COUNT)."""
        query = self.words(questions)[:, None]
        patches = self.patches(images)
        context, attention = self.attention(query, patches, patches, key_padding_mask=is_removed)
        return self.mlp(query + context)[:, 0], attention[:, 0]


def freeze_copy(student: Model) -> Model:
    """Return the teacher. Without eval(), dropout would make f̂ and b̂ differ by chance, and so lower α."""
    return copy.deepcopy(student).requires_grad_(False).eval()


def compute_loss(student: Model, teacher: Model | None, domain: int, samples: Samples) -> tuple[Tensor, Values]:
    """Return the loss, and the values to report."""
    questions, images, answers = samples
    f, attention = student(questions, images)
    ce = F.cross_entropy(student.heads[domain](f), answers)  # Eq. 2
    if teacher is None:
        return ce, {"ce": ce}

    f_hat, _ = teacher(questions, images)
    b_hat, _ = teacher(questions, torch.zeros_like(images))  # the counterfactual: a blank image
    alpha, beta = losses.self_critical_temperatures(f_hat, b_hat)  # Eq. 11
    z = student.heads[domain - 1](f)
    z_hat = teacher.heads[domain - 1](f_hat)
    scdl = losses.scdl_loss(z, z_hat, alpha, beta)  # Eq. 10

    content_mask = torch.ones_like(attention)  # this model attends to no special token and no padding
    is_removed = losses.select_top_tokens(attention, content_mask, TOP_K)
    f_dot, _ = student(questions, images, is_removed)  # the corrupted pass
    scdf = losses.scdf_loss(f, f_hat, f_dot)  # Eq. 12
    scdc = losses.scdc_loss(f, f_hat, f_dot)  # Eq. 13
    loss = ce + LAMBDA_L * scdl + LAMBDA_F * (scdf + scdc)  # Eq. 14
    return loss, {"ce": ce, "scdl": scdl, "scdf": scdf, "scdc": scdc, "alpha": alpha.mean()}


@torch.no_grad()
def compute_accuracy(model: Model, domain: int) -> float:
    questions, images, answers = generate_samples(domain, 4000)
    features, _ = model(questions, images)
    return 100 * (model.heads[domain](features).argmax(dim=1) == answers).float().mean().item()


def learn_domains(use_scd: bool, seed: int) -> tuple[Matrix, Log]:
    """Return the accuracy matrix, and the log of all domains after the first."""
    torch.manual_seed(seed)
    student = Model()
    matrix = []
    log = []
    for domain in range(DOMAIN_COUNT):
        teacher = freeze_copy(student) if use_scd and domain > 0 else None
        optimizer = torch.optim.AdamW(student.parameters(), lr=5e-3, fused=True)
        for _ in range(STEP_COUNT):
            loss, values = compute_loss(student, teacher, domain, generate_samples(domain, 64))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if domain > 0:
                log.append({name: value.item() for name, value in values.items()})
        matrix.append([compute_accuracy(student, index) for index in range(domain + 1)])
    return matrix, log


# The report ---------------------------------------------------------------------------------------


def compute_forgetting(matrix: Matrix) -> float:
    """Eq. 16."""
    return mean(max(row[i] for row in matrix[i:-1]) - matrix[-1][i] for i in range(DOMAIN_COUNT - 1))


def format_mean(values: Sequence[float]) -> str:
    standard_error = stdev(values) / len(values) ** 0.5
    return f"{mean(values):z.1f} ± {standard_error:.1f}"


def print_report(matrices: Sequence[Matrix], logs: Sequence[Log]) -> None:
    """Print the means over the seeds, each of which has one matrix and one log."""
    for t, rows in enumerate(zip(*matrices, strict=True)):
        print(f"  after domain {t + 1}:", *(f"{mean(accuracies):5.1f}" for accuracies in zip(*rows, strict=True)))
    steps = [values for log in logs for values in log]
    means = [f"{name} {mean(values[name] for values in steps):.3g}" for name in steps[0]]
    print(f"  mean over the steps after domain 1, without weights: {', '.join(means)}")
    accuracies = [mean(matrix[-1]) for matrix in matrices]
    drops = [compute_forgetting(matrix) for matrix in matrices]
    print(f"  average accuracy {format_mean(accuracies)}, forgetting {format_mean(drops)}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=4, help="the number of runs of each method (default: 4)")
    seed_count = parser.parse_args().seeds
    if seed_count < 2:
        parser.error(f"--seeds must be 2 or more for a standard error, not {seed_count}")
    torch.set_num_threads(1)  # the tensors are too small for more
    print(f"Accuracy (%) on generated data: the mean of {seed_count} seeds, ± its standard error.\n")
    for name, use_scd in (("without SCD", False), ("with SCD", True)):
        print(name, flush=True)
        matrices, logs = zip(*(learn_domains(use_scd, seed) for seed in range(seed_count)), strict=True)
        print_report(matrices, logs)


if __name__ == "__main__":
    main()
