"""Fig. 8: how far apart domains are, by the maximum mean discrepancy (Eq. 15) of images and of questions.

python -m extras.domain_gap --order clevr,gqa,vizwiz,aqua,vqaab
"""

__lazy_modules__ = ["transformers"]

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps
from torch import Tensor

from data import read_splits
from support.backbone import convert_loading_errors, load_pretrained
from support.command import build_parser, run_command
from support.distributed import get_device
from support.errors import UserError
from support.flags import add_flags
from support.images import open_image
from support.markdown import format_markdown_table
from support.progress import show_progress

# The paper names four of its 20 text features. Ours are four of length and these 16 word counts.
WORD_CLASSES = {
    "prepositions": "of in on at to for with from by about between",
    "conjunctions": "and or but because if while than either both",
    "personal pronouns": "i you he she it we they me him her us them",
    "possessives": "my your his its our their",
    "demonstratives": "this that these those",
    "articles": "a an the",
    "forms of be": "is are was were be been am",
    "forms of do and have": "do does did has have had",
    "modal verbs": "can could will would should may might must",
    "negations": "no not never neither nor",
    "quantifiers": "many much any some all more fewer less number",
    "spatial words": "left right front behind above below under near next top bottom",
    "what and which": "what which",
    "who": "who whom whose",
    "where, when and why": "where when why",
    "how": "how",
}


def extract_question_features(question: str) -> list[float]:
    """Words, characters, mean word length, punctuation marks, then a count for each word class."""
    words = re.findall(r"\w+", question.lower())
    lengths = [
        len(words),
        len(question),
        len("".join(words)) / max(len(words), 1),
        len(re.findall(r"[^\w\s]", question)),
    ]
    return lengths + [sum(map(words.count, class_words.split())) for class_words in WORD_CLASSES.values()]


@torch.no_grad()
def extract_image_features(resnet: Any, paths: Sequence[str]) -> Tensor:
    """ResNet's pooled features, on the largest central square at 224 px with ImageNet's normalisation."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=resnet.device)
    distinct_paths, inverse = np.unique(paths, return_inverse=True)
    path_batches = list(itertools.batched(distinct_paths, 8))
    features = []
    for batch_paths in show_progress(path_batches, "images", len(path_batches)):
        crops = [ImageOps.fit(open_image(path), (224, 224), Image.Resampling.BICUBIC) for path in batch_paths]
        pixels = (torch.from_numpy(np.array(crops)).to(resnet.device) / 255 - mean) / std
        features.append(resnet(pixels.permute(0, 3, 1, 2)).pooler_output.flatten(1).cpu())
    return torch.cat(features)[inverse]


def mmd(x: Tensor, y: Tensor) -> float:
    """Eq. 15:  √( mean k(x, x′) + mean k(y, y′) − 2 mean k(x, y) ),  k(a, b) = exp(−‖a − b‖² / m).

    The paper's left side is a norm and its right side that norm's square; we return the norm. It gives no
    bandwidth. Our m is the median squared distance between distinct points of the two sets together.
    """
    points, inverse = torch.cat([x, y]).double().unique(dim=0, return_inverse=True)
    if len(points) == 1:
        return 0.0
    distances = torch.cdist(points, points).square_()
    is_distinct_pair = torch.ones_like(distances, dtype=torch.bool).triu_(1)
    kernel = distances.div_(-distances[is_distinct_pair].median()).exp_()
    x_weights = inverse[: len(x)].bincount(minlength=len(points)).double() / len(x)
    y_weights = inverse[len(x) :].bincount(minlength=len(points)).double() / len(y)
    difference = x_weights - y_weights
    return float((difference @ kernel @ difference).clamp(min=0).sqrt())


def compute_text_mmd(x: Tensor, y: Tensor) -> float:
    """Each feature is scaled to unit variance over the two domains, or the character count would dominate."""
    scale = torch.cat([x, y]).std(dim=0).clamp(min=1e-6)
    return mmd(x / scale, y / scale)


def format_gap_table(domain_directories: Sequence[Path], split_name: str, sample_count: int, resnet_name: str) -> str:
    splits = [read_splits(directory, split_name, sample_count)[split_name] for directory in domain_directories]
    with convert_loading_errors("--resnet", resnet_name):
        resnet = load_pretrained(transformers.ResNetModel, resnet_name).to(get_device())
    question_features = []
    image_features = []
    for split in splits:
        question_features.append(torch.tensor([extract_question_features(record.question) for record in split.records]))
        image_paths = [split.path_by_image[record.image] for record in split.records]
        image_features.append(extract_image_features(resnet, image_paths))

    def format_cell(row: int, column: int) -> str:
        if row < column:
            return f"{compute_text_mmd(question_features[row], question_features[column]):.2f}"
        return f"{mmd(image_features[row], image_features[column]):.2f}" if row > column else ""

    rows = [["Domain (samples)", *(split.domain for split in splits)]]
    for row, split in enumerate(splits):
        rows.append(
            [f"{split.domain} ({len(split.records)})", *(format_cell(row, column) for column in range(len(splits)))]
        )
    return format_markdown_table(rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_flags(parser, ["order", "data"])
    parser.add_argument("--split", choices=["train", "test"], default="train")
    parser.add_argument("--samples", type=int, default=5000, help="from each domain (default: 5000)")
    parser.add_argument("--resnet", default="microsoft/resnet-50", help="a ResNet directory or hub name")
    with run_command():
        args = parser.parse_args(argv)
        if len(args.order) < 2 or args.samples < 1:
            raise UserError("--order needs at least two domains, and --samples at least 1")
        print(
            format_gap_table([Path(args.data, domain) for domain in args.order], args.split, args.samples, args.resnet)
        )
        print("\nMMD of the questions above the diagonal, and of the images below it.")


if __name__ == "__main__":
    main()
