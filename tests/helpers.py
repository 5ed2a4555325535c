"""Generated inputs, and ways to read, compare and interrupt runs."""

import json
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import train
from data import read_splits
from extras.baselines import METHODS
from model import load_backbone
from support.flags import parse_config

PROJECT_DIRECTORY = Path(__file__).parent.parent
ORDER = ["a", "b", "c"]
IMAGE_SIZES = [(24, 24), (48, 30), (20, 31)]
ROUNDING_TOLERANCE = 1e-3  # of the size of the update
CUDA_BF16_TOLERANCE = 2e-2


def write_image(path, size=(24, 24), seed=0, mode="RGB"):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize(size).convert(mode).save(path)
    return path


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_domain(domain_directory, seed, test_image_count=37):
    """Images of three shapes and questions of several lengths, so that padding differs from batch to batch.

    The stored runs of test_migration.py have the checksums of these files, so their content must never change.
    """
    rng = np.random.default_rng(seed)
    for split, question_count, image_count in (("train", 20, 20), ("test", 37, test_image_count)):
        for i in range(image_count):
            write_image(domain_directory / split / f"{i}.png", IMAGE_SIZES[i % 3], seed=100 * seed + i)
        records = []
        for i in range(question_count):
            question = " ".join(rng.choice(["what", "shape", "colour", "is", "it", "red"], 2 + i % 5))
            answer = f"{domain_directory.name}{i % 5}"
            records.append({"image": f"{split}/{i % image_count}.png", "question": question, "answer": answer})
        write_jsonl(domain_directory / f"{split}.jsonl", records)


def write_official_datasets(data_directory, alternative=False, size=8):
    """All five datasets, as unzipped or in the other layouts that people keep. Record i is answered i % 3."""

    def write_json(path, content):
        (data_directory / path).parent.mkdir(parents=True, exist_ok=True)
        (data_directory / path).write_text(json.dumps(content))

    def write_domain_image(directory, name, mode="RGB"):
        return write_image(data_directory / directory / name, (40, 30), mode=mode).name

    def select_layout(usual, other):
        return other if alternative else usual

    questions = [(i, {"question": "what is it" + " red" * i}, str(i % 3)) for i in range(size)]
    for s, gqa, aqua in (("train", "train", "train"), ("val", "testdev", "test")):
        clevr_directory = select_layout("clevr/CLEVR_v1.0", "clevr")
        names = [
            write_domain_image(f"{clevr_directory}/images/{s}", f"CLEVR_{s}_{i:06}.png", "RGBA") for i in range(size)
        ]
        records = [q | {"image_filename": names[i], "answer": a, "program": [{"inputs": []}]} for i, q, a in questions]
        write_json(f"{clevr_directory}/questions/CLEVR_{s}_questions.json", {"info": {}, "questions": records})

        extra = {"annotations": {"question": {}, "answer": {}}}
        records = {
            f"0{i}": q | extra | {"imageId": write_domain_image("gqa/images", f"n{i}.jpg")[:-4], "answer": a}
            for i, q, a in questions
        }
        write_json(f"gqa/{select_layout('', 'questions1.2/')}{gqa}_balanced_questions.json", records)

        names = [
            write_domain_image(f"vizwiz/{select_layout(s, 'Images')}", f"VizWiz_{s}_{i:08}.jpg") for i in range(size)
        ]
        records = [q | {"image": names[i], "answers": [{"answer": a}] * 10} for i, q, a in questions]
        write_json(f"vizwiz/{select_layout('', 'Annotations/')}{s}.json", records)

        visual = {"need_external_knowledge": False}
        records = [
            q | visual | {"image": write_domain_image("aqua/SemArt/Images", f"{i}-a.jpg"), "answer": a}
            for i, q, a in questions
        ]
        records.insert(1, {"image": "none.jpg", "question": "who", "answer": "x", "need_external_knowledge": True})
        write_json(f"aqua/{select_layout('', 'AQUA/')}{aqua}.json", records)

        stem = f"abstract_v002_{s}2015"
        for i in range(size):
            write_domain_image(select_layout("vqaab", f"vqaab/scene_img_{stem}"), f"{stem}_{i:012}.png", "RGBA")
        records = [q | {"image_id": i, "question_id": 10 * i} for i, q, _ in questions]
        write_json(f"vqaab/{select_layout('', 'Questions/')}OpenEnded_{stem}_questions.json", {"questions": records})
        records = [{"question_id": 10 * i, "answers": [{"answer": a}] * 10} for i, _, a in questions[::-1]]
        write_json(f"vqaab/{select_layout('', 'Annotations/')}{stem}_annotations.json", {"annotations": records})


def parse_flags(flags, methods=METHODS):
    return parse_config(list(map(str, flags)), train.Step, methods)


def read_split(directory, name, limit=None):
    return read_splits(directory, name, limit)[name]


def read_results_json(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def load_weights(run_directory, name="3-c.pt"):
    return torch.load(run_directory / name, map_location="cpu")["model"]


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock"}


def parse_table(text):
    """Return the cells of a Markdown table by their row's label."""
    rows = [[cell.strip() for cell in line[1:-1].split(" | ")] for line in text.splitlines() if line.startswith("|")]
    return {row[0]: row[1:] for row in rows}


def load_published_case(name):
    case = json.loads((PROJECT_DIRECTORY / "tests/published_values.json").read_text())[name]
    return {key: torch.tensor(value, dtype=torch.float64) for key, value in case.items() if key != "source"}


def load_initial_weights(run_directory):
    """Return the weights that the run started from, with the heads that it drew. Offsets are left out."""
    results = read_results_json(run_directory)
    model = load_backbone(results["settings"]["backbone"], "fp32")
    checkpoint_path = max(run_directory.glob("[0-9]-*.pt"))
    for k, (domain, answers) in enumerate(torch.load(checkpoint_path, map_location="cpu")["answers"].items()):
        if k == 0 or results["method"] != "joint":
            train.seed_generator(results["seed"], k, 0)
        model.add_head(domain, answers)
    return model.cpu().state_dict()


def compute_relative_error(actual, expected, checkpoint_name):
    """Return the distance between two runs' weights, as a fraction of the distance that training moved them."""
    actual_weights, expected_weights = (load_weights(run, checkpoint_name) for run in (actual, expected))
    assert actual_weights.keys() == expected_weights.keys()
    error = sum((actual_weights[key] - weight).abs().sum() for key, weight in expected_weights.items())
    if error == 0:
        return 0
    initial_weights = load_initial_weights(expected)
    return error / sum((expected_weights[key] - weight).abs().sum() for key, weight in initial_weights.items())


def assert_same_run(actual, expected, tolerance=0.0, checkpoint_name="3-c.pt"):
    """Exact by default on a CPU. A GPU's sums have no fixed order, so there the runs agree up to rounding."""
    if torch.cuda.is_available():
        is_bf16 = read_results_json(expected)["settings"]["precision"] == "bf16"
        tolerance = max(tolerance, CUDA_BF16_TOLERANCE if is_bf16 else ROUNDING_TOLERANCE)
    assert compute_relative_error(actual, expected, checkpoint_name) <= tolerance
    assert read_results_json(actual)["accuracy"] == read_results_json(expected)["accuracy"]
    for line, expected_line in zip(read_jsonl(actual / "log.jsonl"), read_jsonl(expected / "log.jsonl"), strict=True):
        assert line.pop("domain") == expected_line.pop("domain")
        assert line == pytest.approx(expected_line, rel=tolerance / 10, abs=tolerance / 10)


@contextmanager
def interrupt_after(step_count, signal_number=None):
    """After `step_count` steps, send `signal_number` to this process, or by default abort without saving."""
    get_lr_multiplier = train.get_lr_multiplier
    remaining_steps = iter(range(step_count))

    def count_step(*args):
        if next(remaining_steps, None) is None:
            if signal_number is None:
                raise KeyboardInterrupt
            signal.raise_signal(signal_number)
        return get_lr_multiplier(*args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt) as exception_info:
        patch.setattr(train, "get_lr_multiplier", count_step)
        yield exception_info
