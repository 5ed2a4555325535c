"""The paper's whole training procedure in one file, on transformers' unmodified ViLT, in float32.

    torchrun -m extras.train_simple --order clevr,gqa,vizwiz,aqua,vqaab

Read it from top to bottom, or copy it and change it. train.py computes the same losses, and adds a faster forward
pass, bf16, caches, compilation, resuming, more checks, the other methods, and runs that the other commands can open.
Sizes: B samples in a batch, L text tokens, T text and image tokens, M feature width.
"""

import argparse
import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import losses
from data import Split, assign_labels, read_splits
from evaluate import format_accuracies, score_answers
from extras.stock_vilt import check_image_headers, load_stock_vilt
from support import distributed
from support.command import build_parser, run_command
from support.distributed import gather, get_device, get_rank, get_world_size, print0, sum_over_ranks
from support.errors import UserError
from support.flags import add_flags, build_run_name, validate_flags
from support.images import open_image
from support.progress import show_progress

# The flags, and the paper's other values (§5.1) ---------------------------------------------------

TRAIN_FLAGS = ["order", "data", "backbone", "epochs", "batch_size", "lr", "top_k", "seed", "train_limit", "test_limit"]
LAMBDA_L = 1.0  # the weight of the logit term in Eq. 14
LAMBDA_F = 0.5  # the weight of the two feature terms
TOP_C = 3  # the number of top answers in Eqs. 7 and 8
TAU_MAX = 4.0  # α + β in Eq. 11
WEIGHT_DECAY = 0.01


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser(__doc__)
    add_flags(parser, TRAIN_FLAGS)
    parser.add_argument("--method", choices=["sft", "scd"], default="scd", help="sft is fine-tuning (default: scd)")
    parser.add_argument("--out", type=Path, help="a new directory (default: runs/simple-<method>-<order>-seed<seed>)")
    args = argparse.Namespace(**validate_flags(vars(parser.parse_args(argv))))
    args.out = args.out or Path("runs", build_run_name(f"simple-{args.method}", args.order, args.seed))
    if args.batch_size % get_world_size():
        raise UserError(f"--batch-size {args.batch_size} does not divide among {get_world_size()} processes")
    return args


# A batch ------------------------------------------------------------------------------------------


def read_domain(args: argparse.Namespace, t: int, processor: Any) -> tuple[Split, Split]:
    """Return the training split and the test split of domain `t`."""
    directory = Path(args.data, args.order[t])
    train_split = read_splits(directory, "train", args.train_limit[t])["train"]
    test_split = read_splits(directory, "test", args.test_limit[t])["test"]
    if len(train_split.records) < args.batch_size:
        raise UserError(f"{directory} has {len(train_split.records)} training samples, fewer than --batch-size")
    for split in (train_split, test_split):
        check_image_headers(split.path_by_image.values(), processor.image_processor)
    return train_split, test_split


def load_batch(processor: Any, split: Split, sample_indices: Tensor) -> Any:
    """Return the samples' token ids and pixels, each padded to one size, with their masks."""
    records = [split.records[index] for index in sample_indices.tolist()]
    images = [open_image(split.path_by_image[record.image]) for record in records]
    questions = [record.question for record in records]
    return processor(
        images, questions, padding=True, truncation=True, return_special_tokens_mask=True, return_tensors="pt"
    )


# The model (§3.2), and its four passes (§4) -------------------------------------------------------


class Model(nn.Module):
    """One encoder for all domains, and one head for each."""

    def __init__(self, vilt: Any) -> None:
        super().__init__()
        self.vilt = vilt
        self.heads = nn.ModuleList()
        self.answers: list[list[str]] = []  # for each head, the answer that each output stands for

    def add_head(self, answers: list[str]) -> None:
        M = self.vilt.config.hidden_size
        head = nn.Sequential(nn.Linear(M, 2 * M), nn.LayerNorm(2 * M), nn.GELU(), nn.Linear(2 * M, len(answers)))
        self.heads.append(head.to(self.vilt.device))
        self.answers.append(answers)

    def forward(self, batch: Any, pixels: Tensor) -> Tensor:
        """Return the features (B, M) of the batch's questions about the images `pixels`."""
        output = self.vilt(batch.input_ids, batch.attention_mask, pixel_values=pixels, pixel_mask=batch.pixel_mask)
        return output.pooler_output


def run_teacher(teacher: Model, batch: Any) -> tuple[Tensor, Tensor]:
    """Passes 1 and 2 (§4.1). Returns f̂, and the feature b̂ of the same question on a blank image."""
    f_hat = teacher(batch, batch.pixel_values)
    b_hat = teacher(batch, torch.zeros_like(batch.pixel_values))
    return f_hat, b_hat


def run_student(student: Model, batch: Any, top_k: int) -> tuple[Tensor, Tensor]:
    """Passes 3 and 4 (§4.2). Returns f, and the feature ḟ without the words and patches that f attends to most."""
    # ViLT shuffles the patches whenever it embeds an image, so both passes must share one embedding.
    image, image_mask, _ = student.vilt.embeddings.visual_embed(batch.pixel_values, batch.pixel_mask, -1)
    text, text_mask = batch.input_ids, batch.attention_mask
    output = student.vilt(text, text_mask, image_embeds=image, pixel_mask=image_mask, output_attentions=True)

    L = text.shape[1]
    attention = output.attentions[-1][:, :, 0].mean(dim=1)  # (B, T): the last layer's, from [CLS], over its heads
    content_mask = torch.cat([batch.special_tokens_mask == 0, image_mask == 1], dim=1)  # (B, T): words and patches
    content_mask[:, L] = False  # the image's class token
    is_removed = losses.select_top_tokens(attention, content_mask, top_k)

    text_mask = text_mask.masked_fill(is_removed[:, :L], 0)
    image_mask = image_mask.masked_fill(is_removed[:, L:], 0)
    corrupted_output = student.vilt(text, text_mask, image_embeds=image, pixel_mask=image_mask)
    return output.pooler_output, corrupted_output.pooler_output


# The loss (§4.3) ----------------------------------------------------------------------------------


def compute_terms(student: Model, teacher: Model | None, batch: Any, labels: Tensor, top_k: int) -> dict[str, Tensor]:
    """Return the terms of Eq. 14,  L = L_ce + λ_l · L_scdl + λ_f · (L_scdf + L_scdc).

    With several processes, each encodes a shard of the batch, and `gather` joins the shards: Eq. 13 needs all samples.
    """
    new_head = student.heads[-1]
    if teacher is None:
        f = gather(student(batch, batch.pixel_values))
        return {"ce": F.cross_entropy(new_head(f), gather(labels))}

    f_hat, b_hat = map(gather, run_teacher(teacher, batch))
    f, f_dot = map(gather, run_student(student, batch, top_k))
    alpha, beta = losses.self_critical_temperatures(f_hat, b_hat, TAU_MAX)  # Eq. 11
    z = student.heads[-2](f)  # the previous domain's head, which trains too
    z_hat = teacher.heads[-1](f_hat)  # the teacher's copy of that head
    has_choice = z.shape[1] > 1  # a head with one answer has nothing to distil

    ce = F.cross_entropy(new_head(f), gather(labels))  # Eq. 2
    scdl = losses.scdl_loss(z, z_hat, alpha, beta, TOP_C) if has_choice else torch.zeros_like(ce)  # Eq. 10
    scdf = losses.scdf_loss(f, f_hat, f_dot)  # Eq. 12
    scdc = losses.scdc_loss(f, f_hat, f_dot)  # Eq. 13
    return {"ce": ce, "scdl": LAMBDA_L * scdl, "scdf": LAMBDA_F * scdf, "scdc": LAMBDA_F * scdc}


# The epochs (§5.1) --------------------------------------------------------------------------------


def seed_generator(seed: int, t: int, epoch: int) -> None:
    """Every process draws the same head, at epoch 0, and the same order of samples. So does train.py."""
    torch.manual_seed(int(np.random.SeedSequence([seed, t, epoch]).generate_state(1)[0]))


def train_domain(student: Model, processor: Any, split: Split, args: argparse.Namespace) -> None:
    t = len(student.heads)
    has_teacher = args.method == "scd" and t > 0
    teacher = copy.deepcopy(student).requires_grad_(False).eval() if has_teacher else None
    answers, labels = assign_labels(split.votes)  # each question's most voted answer
    seed_generator(args.seed, t, 0)
    student.add_head(answers)

    optimizer = torch.optim.AdamW(student.parameters(), weight_decay=WEIGHT_DECAY)
    for epoch in range(1, args.epochs + 1):
        seed_generator(args.seed, t, epoch)
        batch_indices = distributed.shard_batches(torch.randperm(len(labels)), args.batch_size)
        batch_count = len(batch_indices)
        for i, sample_indices in enumerate(show_progress(batch_indices, f"{split.domain} epoch {epoch}", batch_count)):
            if epoch == 1:  # the learning rate rises for one epoch, and then falls to 0
                lr = args.lr * (i + 1) / batch_count
            else:
                lr = args.lr * (args.epochs + 1 - epoch - i / batch_count) / (args.epochs - 1)
            optimizer.param_groups[0]["lr"] = lr

            batch = load_batch(processor, split, sample_indices).to(get_device())
            terms = compute_terms(student, teacher, batch, labels[sample_indices].to(get_device()), args.top_k)
            loss = torch.stack(list(terms.values())).sum()  # Eq. 14
            if not loss.isfinite():
                raise UserError(f"the loss is {loss.item()} in epoch {epoch} of {split.domain}: use a lower --lr")
            loss.backward()
            for parameter in student.parameters():  # the mean over processes; older heads have no gradient
                if parameter.grad is not None:
                    parameter.grad = sum_over_ranks(parameter.grad) / get_world_size()
            optimizer.step()
            optimizer.zero_grad()

            if get_rank() == 0:
                position = {"domain": split.domain, "epoch": epoch, "step": (epoch - 1) * batch_count + i + 1, "lr": lr}
                with (args.out / "log.jsonl").open("a") as log:
                    print(json.dumps(position | {name: term.item() for name, term in terms.items()}), file=log)
        print0(f"{split.domain} epoch {epoch}: " + ", ".join(f"{name} {term:.4g}" for name, term in terms.items()))


# The domains (§3.1), and the accuracy matrix (§5) -------------------------------------------------


@torch.no_grad()
def compute_accuracy(model: Model, k: int, processor: Any, split: Split, batch_size: int) -> float:
    """Score head `k` on `split`. Each process answers some of the batches."""
    predictions = torch.zeros(len(split.records), dtype=torch.long, device=get_device())
    for sample_indices in distributed.shard_for_inference(torch.arange(len(split.records)), batch_size):
        batch = load_batch(processor, split, sample_indices).to(get_device())
        predictions[sample_indices] = model.heads[k](model(batch, batch.pixel_values)).argmax(dim=1)
    answers = [model.answers[k][index] for index in sum_over_ranks(predictions).tolist()]
    return score_answers(answers, split.votes)


def train_sequence(args: argparse.Namespace) -> None:
    print0(f"running on {distributed.get_device_name()}")
    vilt, processor = load_stock_vilt(args.backbone)
    student = Model(vilt).to(get_device())
    train_splits, test_splits = zip(*(read_domain(args, t, processor) for t in range(len(args.order))), strict=True)
    if get_rank() == 0:
        args.out.mkdir(parents=True, exist_ok=True)
        if any(args.out.iterdir()):
            raise UserError(f"{args.out} is not empty, and this script does not resume: change --out")
        (args.out / "log.jsonl").touch(exist_ok=False)  # from here on, another command refuses the directory

    matrix = []  # row t has the accuracy on each domain so far, after learning domain t
    for t, domain in enumerate(args.order):
        train_domain(student, processor, train_splits[t], args)
        if get_rank() == 0:
            torch.save({"model": student.state_dict(), "answers": student.answers}, args.out / f"{t + 1}-{domain}.pt")
        matrix.append([compute_accuracy(student, k, processor, test_splits[k], args.batch_size) for k in range(t + 1)])
        print0(f"test accuracy (%):\n\n{format_accuracies(matrix, args.order, args.method, args.seed)}\n")


def main(argv: Sequence[str] | None = None) -> None:
    with run_command(), distributed.init_distributed():
        train_sequence(parse_flags(argv))


if __name__ == "__main__":
    main()
