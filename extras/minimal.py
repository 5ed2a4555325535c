"""SCD in one file, on a tiny transformer and generated data. It needs only torch, and losses.py beside it.

A sample is a question token and an "image" of six patch tokens, one of which is an object with six attributes. Each
domain has its own background and head, and asks about its own two attributes. The data is built to show the effect.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import losses

WIDTH = 32
PATCH_COUNT = 6
DOMAIN_COUNT = 3
ATTRIBUTE_COUNT = 2 * DOMAIN_COUNT
CLASS_COUNT = 4  # values of each attribute
STEP_COUNT = 400
TOP_K = 1

Samples = tuple[Tensor, Tensor, Tensor]  # questions (B,), images (B, PATCH_COUNT, WIDTH), answers (B,)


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


def compute_loss(student: Model, teacher: Model | None, domain: int, samples: Samples) -> Tensor:
    questions, images, answers = samples
    f, attention = student(questions, images)
    ce = F.cross_entropy(student.heads[domain](f), answers)  # Eq. 2
    if teacher is None:
        return ce

    f_hat, _ = teacher(questions, images)
    b_hat, _ = teacher(questions, torch.zeros_like(images))  # the counterfactual: a blank image
    alpha, beta = losses.self_critical_temperatures(f_hat, b_hat)  # Eq. 11
    z = student.heads[domain - 1](f)
    z_hat = teacher.heads[domain - 1](f_hat)
    scdl = losses.scdl_loss(z, z_hat, alpha, beta)  # Eq. 10

    top_indices = attention.topk(TOP_K, dim=1).indices
    is_removed = torch.zeros_like(attention, dtype=torch.bool).scatter(1, top_indices, True)
    f_dot, _ = student(questions, images, is_removed)  # the corrupted pass
    scdf = losses.scdf_loss(f, f_hat, f_dot)  # Eq. 12
    scdc = losses.scdc_loss(f, f_hat, f_dot)  # Eq. 13
    return ce + 1.0 * scdl + 0.5 * (scdf + scdc)  # Eq. 14


@torch.no_grad()
def compute_accuracy(model: Model, domain: int) -> float:
    questions, images, answers = generate_samples(domain, 4000)
    features, _ = model(questions, images)
    return 100 * (model.heads[domain](features).argmax(dim=1) == answers).float().mean().item()


def learn_domains(use_scd: bool, seed: int = 0) -> list[list[float]]:
    """Return the accuracy matrix: row t has the accuracy on each domain so far, after learning domain t."""
    torch.manual_seed(seed)
    student = Model()
    matrix = []
    for domain in range(DOMAIN_COUNT):
        teacher = freeze_copy(student) if use_scd and domain > 0 else None
        optimizer = torch.optim.AdamW(student.parameters(), lr=5e-3)
        for _ in range(STEP_COUNT):
            compute_loss(student, teacher, domain, generate_samples(domain, 64)).backward()
            optimizer.step()
            optimizer.zero_grad()
        matrix.append([compute_accuracy(student, index) for index in range(domain + 1)])
    return matrix


def main() -> None:
    torch.set_num_threads(1)  # the tensors are too small for more
    for name, use_scd in (("without SCD", False), ("with SCD", True)):
        matrix = learn_domains(use_scd)
        drops = [max(row[i] for row in matrix[i:-1]) - matrix[-1][i] for i in range(DOMAIN_COUNT - 1)]  # Eq. 16
        print(
            f"{name}: average accuracy {sum(matrix[-1]) / DOMAIN_COUNT:.1f}, forgetting {sum(drops) / len(drops):.1f}"
        )


if __name__ == "__main__":
    main()
