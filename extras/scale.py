"""Time and memory to load generated annotations of CLEVR's and GQA's sizes, and a tenth of them (Linux).

python -m extras.scale [--backbone DIRECTORY]      needs 1 GB of disk; the backbone supplies the tokenizer
"""

import json
import random
import tempfile
import time
from pathlib import Path

from data import build_samples, read_splits
from extras.benchmark.trials import run_in_subprocess
from extras.toy import QUESTION_TEMPLATES
from support.backbone import load_processor
from support.command import build_parser, run_command
from support.flags import add_flags
from support.markdown import format_markdown_table

# Questions, images, words in a question, and answers.
DATASET_SIZES = {"clevr": (700_000, 70_000, 18, 28), "gqa": (943_000, 72_000, 9, 1_800)}
WORDS = " ".join(QUESTION_TEMPLATES).replace("|", " ").replace("{}", "").split()


def write_annotations(domain_directory: Path, fraction: float) -> None:
    """Write records of about 1 KB, mostly the program, each with a different question. Images are empty files."""
    question_count, full_image_count, word_count, answer_count = DATASET_SIZES[domain_directory.name]
    image_count = int(full_image_count * fraction)
    is_clevr = domain_directory.name == "clevr"
    image_directory = domain_directory / ("images/train" if is_clevr else "images")
    image_directory.mkdir(parents=True)
    for index in range(image_count):
        (image_directory / f"{index}.jpg").touch()

    rng = random.Random(0)
    program = [{"inputs": [index], "function": "filter_material", "value_inputs": ["rubber"]} for index in range(11)]
    file_name = "CLEVR_train_questions.json" if is_clevr else "train_balanced_questions.json"
    with (domain_directory / file_name).open("w") as file:
        file.write('{"questions": [' if is_clevr else "{")
        for index in range(int(question_count * fraction)):
            question = " ".join(rng.choices(WORDS, k=word_count))
            image_id = str(index % image_count)
            record: dict[str, object] = {"question": question, "answer": str(index % answer_count)}
            record |= {"image_filename": f"{image_id}.jpg"} if is_clevr else {"imageId": image_id}
            record["program" if is_clevr else "semantic"] = program
            separator = "," if index else ""
            key = "" if is_clevr else f'"{index}": '
            file.write(separator + key + json.dumps(record))
        file.write("]}" if is_clevr else "}")


def read_memory_gb(field_name: str) -> float:
    kibibytes = Path("/proc/self/status").read_text().split(f"{field_name}:")[1].split()[0]
    return int(kibibytes) * 1024 / 1e9


def measure_loading(domain_directory: Path, backbone: str) -> list[str]:
    processor = load_processor(backbone)
    initial_gb = read_memory_gb("VmRSS")
    start_time = time.perf_counter()
    samples = build_samples(read_splits(domain_directory, "train")["train"], processor)
    seconds = time.perf_counter() - start_time
    memory_cells = [f"{read_memory_gb(field_name) - initial_gb:.2f} GB" for field_name in ("VmHWM", "VmRSS")]
    return [domain_directory.name, f"{len(samples):,}", f"{seconds:.1f} s", *memory_cells]


def main() -> None:
    parser = build_parser(__doc__)
    add_flags(parser, ["backbone"])
    with run_command():
        backbone = parser.parse_args().backbone
        rows = [["Domain", "Records", "Time", "Peak", "Kept"]]
        for domain in DATASET_SIZES:
            for fraction in (0.1, 1):
                with tempfile.TemporaryDirectory() as temporary_directory:
                    write_annotations(Path(temporary_directory, domain), fraction)
                    rows.append(run_in_subprocess(measure_loading, Path(temporary_directory, domain), backbone))
        print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
