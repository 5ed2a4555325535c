"""Draw the toy benchmark: five tiny VQA domains, and an untrained ViLT small enough to learn them.

    python -m extras.toy DIRECTORY      writes DIRECTORY/data and DIRECTORY/backbone, always the same

Both are ordinary inputs for train.py. The toy was tuned to show forgetting and its reduction by SCD in minutes,
so its figures say nothing about the paper's.
"""

__lazy_modules__ = ["transformers"]

import json
import random
import re
import shlex
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFilter

from support.command import build_parser, run_command

PATCH_SIZE = 8
IMAGE_SIZE = 24  # an image is 3 x 3 patches, and each shape sits inside one
SPLIT_SIZES = {"train": 8000, "test": 1000}  # questions, two for each image

COLORS = {
    "red": (230, 30, 30),
    "green": (30, 200, 40),
    "blue": (40, 60, 240),
    "yellow": (245, 235, 30),
    "purple": (170, 30, 220),
    "cyan": (30, 225, 230),
    "orange": (255, 140, 0),
    "white": (250, 250, 250),
}
SHAPES = {  # six rows of six pixels
    "square": "###### ###### ###### ###### ###### ######",
    "cross": "..##.. ..##.. ###### ###### ..##.. ..##..",
    "ring": "###### #....# #....# #....# #....# ######",
    "triangle": "#..... ##.... ###... ####.. #####. ######",
    "bar": "...... ...... ###### ###### ...... ......",
    "pillar": "..##.. ..##.. ..##.. ..##.. ..##.. ..##..",
    "diamond": "..##.. .####. ###### ###### .####. ..##..",
}
DOMAINS = ["toy-flat", "toy-meadow", "toy-night", "toy-canvas", "toy-cartoon"]
QUESTION_TEMPLATES = [  # the count, a colour's presence, the side, the shape, the colour: a line for each domain
    "how many objects are there|is any object {}|which side are they on|what shape is it|what colour is it",
    "many things in the field|any {} thing outside|side of the field|shape on the grass|colour on the grass",
    "tell me how many please|can you see any {}|tell me the side please|tell me its shape|tell me its colour",
    "many figures were painted|was any {} painted|painted at which side|shape depicted here|colour the artist used",
    "so many toys to count|got any {} toys|the toys sit what side|toys have a shape|toys have a colour",
]


def draw_background(domain: str, rng: random.Random) -> Image.Image:
    pixels = np.empty((IMAGE_SIZE, IMAGE_SIZE, 3))
    if domain == "toy-meadow":
        horizon = rng.randrange(8, 16)
        pixels[:horizon], pixels[horizon:] = (120, 180, 250), (60, 150, 50)
    elif domain == "toy-canvas":
        pixels[:] = (200, 170, 120)
        pixels[:, rng.randrange(4) :: 4] = (120, 80, 40)
    else:
        pixels[:] = {"toy-flat": (128, 128, 128), "toy-night": (20, 20, 35), "toy-cartoon": (255, 225, 200)}[domain]
    # Blended with grey: at full contrast, new images tell the teacher too little about the old ones.
    pixels = 128 + 0.3 * (pixels - 128) + [rng.uniform(-8, 8) for _ in range(3)]
    return Image.fromarray(pixels.astype(np.uint8))


def generate_scene(domain: str, rng: random.Random) -> tuple[Image.Image, list[tuple[str, str]]]:
    """One to three shapes of one kind, and two (question, answer) pairs about them."""
    domain_index = DOMAINS.index(domain)
    palette = [list(COLORS)[(2 * domain_index + i) % 8] for i in range(6)]
    shape = list(SHAPES)[(3 * domain_index + rng.randrange(3)) % 7]
    count = rng.randint(1, 3)
    colors = [rng.choice(palette)] * count if rng.random() < 0.5 else rng.choices(palette, k=count)
    side = rng.choice(["left", "right", None, None])
    cells = rng.sample([(x, y) for x in {"left": [0], "right": [2], None: [0, 1, 2]}[side] for y in range(3)], count)

    image = draw_background(domain, rng)
    draw = ImageDraw.Draw(image)
    shape_pixels = [(x, y) for y, row in enumerate(SHAPES[shape].split()) for x, dot in enumerate(row) if dot == "#"]
    for (column, row), color in zip(cells, colors, strict=True):
        points = [(PATCH_SIZE * column + 1 + x, PATCH_SIZE * row + 1 + y) for x, y in shape_pixels]
        if domain == "toy-cartoon":
            draw.point([(x + i, y + j) for x, y in points for i, j in ((-1, 0), (1, 0), (0, -1), (0, 1))], (60, 60, 60))
        draw.point(points, COLORS[color])
    if domain == "toy-night":
        image = image.filter(ImageFilter.GaussianBlur(0.6))

    queried_color = rng.choice(colors if rng.random() < 0.5 else [c for c in palette if c not in colors])
    answers = [
        str(count),
        "yes" if queried_color in colors else "no",
        side,
        shape,
        colors[0] if len(set(colors)) == 1 else None,
    ]
    questions = [template.format(queried_color) + "?" for template in QUESTION_TEMPLATES[domain_index].split("|")]
    pairs = [(question, answer) for question, answer in zip(questions, answers, strict=True) if answer]
    return image, rng.sample(pairs, 2)


def write_domain(data_directory: Path, domain: str) -> None:
    for split, size in SPLIT_SIZES.items():
        rng = random.Random(f"{domain} {split}")
        lines = []
        (data_directory / domain / split).mkdir(parents=True, exist_ok=True)
        for i in range(size // 2):
            image, pairs = generate_scene(domain, rng)
            image.save(data_directory / domain / split / f"{i}.bmp")
            lines += [json.dumps({"image": f"{split}/{i}.bmp", "question": q, "answer": a}) + "\n" for q, a in pairs]
        (data_directory / domain / f"{split}.jsonl").write_text("".join(lines))


def write_backbone(directory: Path, shortest_edge: int = IMAGE_SIZE, **sizes: Any) -> None:
    """A ViLT directory with random weights. By default: 2 layers of width 48, with the toy's vocabulary."""
    transformers.logging.disable_progress_bar()
    words = sorted({*re.findall(r"\w+", " ".join(QUESTION_TEMPLATES)), *COLORS, "?"})
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    default_sizes = dict(hidden_size=48, num_hidden_layers=2, num_attention_heads=4, intermediate_size=96)
    config = transformers.ViltConfig(
        **default_sizes | dict(image_size=IMAGE_SIZE, patch_size=PATCH_SIZE, vocab_size=len(vocabulary)) | sizes
    )
    torch.manual_seed(0)
    vilt = transformers.ViltModel(config)
    for module in vilt.modules():  # ViLT's own initialisation (std 0.02, no positions) learns the toy far more slowly
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Embedding):
            module.reset_parameters()
    torch.nn.init.normal_(vilt.embeddings.position_embeddings, std=0.2)
    vilt.save_pretrained(directory)
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(directory)
    images = transformers.ViltImageProcessorPil(size={"shortest_edge": shortest_edge}, size_divisor=config.patch_size)
    images.save_pretrained(directory)


def compute_source_checksum(paths: Iterable[Path]) -> str:
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in paths)):08x}"


def has_checksum(marker_path: Path, source_checksum: str) -> bool:
    return marker_path.exists() and marker_path.read_text() == source_checksum


def write_toy(directory: Path) -> None:
    """Draw the toy, unless this version of the file has drawn it in `directory`."""
    marker_path = directory / "complete"
    source_checksum = compute_source_checksum([Path(__file__)])
    if not has_checksum(marker_path, source_checksum):
        marker_path.unlink(missing_ok=True)
        for domain in DOMAINS:
            write_domain(directory / "data", domain)
        write_backbone(directory / "backbone")
        marker_path.write_text(source_checksum)


def get_train_flags(directory: Path) -> list[str]:
    """What train.py needs to learn the toy in that directory."""
    hyperparameter_flags = ["--epochs", "3", "--lr", "1e-3", "--clip", "1", "--top-k", "2", "--precision", "fp32"]
    return ["--data", str(directory / "data"), "--backbone", str(directory / "backbone"), *hyperparameter_flags]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("directory", type=Path)
    with run_command():
        directory = parser.parse_args().directory
        write_toy(directory)
        print(shlex.join(["python", "train.py", "--order", ",".join(DOMAINS), *get_train_flags(directory)]))


if __name__ == "__main__":
    main()
