"""A domain's directory → records: one function for each dataset layout.

The paper's datasets are tested on val (testdev for GQA, test for AQUA), whose answers are in the official archives.
"""

import hashlib
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from support.errors import MissingDataError, UserError
from support.file_formats import iterate_entries
from support.records import Record, check_answers, get_field, parse_question, parse_record, parse_votes

GQA_PROGRAM_FIELDS = ("semantic", "semanticStr", "annotations", "entailed", "equivalent", "groups")  # gigabytes


class Annotations(NamedTuple):
    path: Path
    records: list[Record]
    image_directories: list[str]  # relative to the domain's directory
    has_ten_annotators: bool = False  # so an empty answer is a vote, not padding


def find_annotation_file(directory: Path, name: str, *subdirectories: str) -> Path:
    """Return the file `name` in `directory`, or in the first of `subdirectories` that has it."""
    candidate_paths = [directory / subdirectory / name for subdirectory in ("", *subdirectories)]
    for path in candidate_paths:
        if path.is_file():
            return path
    raise MissingDataError(f"expected {' or '.join(map(str, candidate_paths))}")


def read_clevr(directory: Path, split: str) -> Annotations:
    official_split = "train" if split == "train" else "val"
    name = f"CLEVR_{official_split}_questions.json"
    path = find_annotation_file(directory, name, "CLEVR_v1.0/questions", "questions")
    entries = iterate_entries(path, "questions", dropped_fields=["program"])
    records = [parse_record(location, entry, "image_filename") for location, entry in entries]
    return Annotations(path, records, [f"CLEVR_v1.0/images/{official_split}", f"images/{official_split}"])


def read_gqa(directory: Path, split: str) -> Annotations:
    official_split = "train" if split == "train" else "testdev"
    path = find_annotation_file(directory, f"{official_split}_balanced_questions.json", "questions1.2", "questions")
    entries = iterate_entries(path, dropped_fields=GQA_PROGRAM_FIELDS)
    records = [parse_record(location, entry, "imageId", ".jpg") for location, entry in entries]
    return Annotations(path, records, ["images"])


def read_vizwiz(directory: Path, split: str) -> Annotations:
    official_split = "train" if split == "train" else "val"
    path = find_annotation_file(directory, f"{official_split}.json", "Annotations")
    records = [parse_record(location, entry) for location, entry in iterate_entries(path)]
    return Annotations(path, records, [official_split, "Images"], has_ten_annotators=True)


def read_aqua(directory: Path, split: str) -> Annotations:
    """Keep the visual questions only: the others have nearly one distinct answer each."""
    path = find_annotation_file(directory, f"{split}.json", "AQUA")
    records = []
    for location, entry in iterate_entries(path):
        if not get_field(location, entry, "need_external_knowledge", int):
            records.append(parse_record(location, entry))
    return Annotations(path, records, ["SemArt/Images"])


def read_vqa_files(questions_path: Path, answers_path: Path, image_pattern: str) -> list[Record]:
    """Join VQA's two files on `question_id`. `image_pattern` formats an `image_id` as a file name."""
    answers_by_question_id = {}
    for location, entry in iterate_entries(answers_path, "annotations"):
        question_id = get_field(location, entry, "question_id", int)
        answers_by_question_id[question_id] = parse_votes(location, entry), entry
    records = []
    for location, entry in iterate_entries(questions_path, "questions"):
        question_id = get_field(location, entry, "question_id", int)
        if question_id not in answers_by_question_id:
            raise UserError(f"{location}: question_id {question_id} has no answer in {answers_path}")
        image = image_pattern.format(get_field(location, entry, "image_id", int))
        votes, answer_entry = answers_by_question_id[question_id]
        records.append(Record(image, parse_question(location, entry), votes, answer_entry | entry))
    return records


def read_vqaab(directory: Path, split: str) -> Annotations:
    official_split = "train2015" if split == "train" else "val2015"
    stem = f"abstract_v002_{official_split}"
    answers_path = find_annotation_file(directory, f"{stem}_annotations.json", "Annotations")
    path = find_annotation_file(directory, f"OpenEnded_{stem}_questions.json", "Questions")
    records = read_vqa_files(path, answers_path, stem + "_{:012}.png")
    image_directories = ["", f"scene_img_{stem}", f"Images/abstract_v002/{official_split}"]
    return Annotations(path, records, image_directories, has_ten_annotators=True)


def read_own_domain(directory: Path, split: str, checks_answers: bool) -> Annotations:
    """Read a file of records, a Hugging Face imagefolder, or VQA v2's two files."""
    coco_split = "train2014" if split == "train" else "val2014"
    record_paths = [directory / f"{split}{suffix}" for suffix in (".jsonl", ".json", ".csv", ".tsv")]
    metadata_paths = [directory / split / name for name in ("metadata.jsonl", "metadata.csv")]
    vqa_path = directory / f"v2_OpenEnded_mscoco_{coco_split}_questions.json"
    paths = [path for path in (*record_paths, *metadata_paths, vqa_path) if path.is_file()]
    if not paths:
        raise MissingDataError(f"expected {record_paths[0]}, or another format of docs/datasets.md")
    if len(paths) > 1:
        raise UserError(f"both {paths[0]} and {paths[1]} could be the {split} split: move or rename one")

    path = paths[0]
    if path == vqa_path:
        answers_path = find_annotation_file(directory, f"v2_mscoco_{coco_split}_annotations.json")
        records = read_vqa_files(path, answers_path, f"COCO_{coco_split}_{{:012}}.jpg")
        return Annotations(path, records, [coco_split], has_ten_annotators=True)
    image_field = "file_name" if path in metadata_paths else "image"
    entries = iterate_entries(path)
    record_by_location = {location: parse_record(location, entry, image_field) for location, entry in entries}
    if checks_answers:
        check_answers(record_by_location)
    return Annotations(path, list(record_by_location.values()), [split if path in metadata_paths else ""])


READERS = {"clevr": read_clevr, "gqa": read_gqa, "vizwiz": read_vizwiz, "aqua": read_aqua, "vqaab": read_vqaab}


def read_annotations(directory: Path, split: str, checks_answers: bool = True) -> Annotations:
    """Read the "train" or "test" split of the domain in `directory`."""
    reader = READERS.get(directory.name)
    annotations = reader(directory, split) if reader else read_own_domain(directory, split, checks_answers)
    if not annotations.records:
        raise UserError(f"{annotations.path} holds no questions to use")
    return annotations


def list_candidate_paths(annotations: Annotations, image: str) -> list[str]:
    """Return the path of a record's `image` in each image directory, relative to the domain's directory."""
    return [posixpath.join(parent, image.replace("\\", "/")) for parent in annotations.image_directories]


def resolve_image_path(directory: Path, annotations: Annotations, image: str) -> str:
    """Return the first candidate path of a record's `image` that exists or, if none does, the first."""
    paths = [os.path.join(directory, path) for path in list_candidate_paths(annotations, image)]
    return next(filter(os.path.isfile, paths), paths[0])


def identify_by_name(directory: Path, annotations: Annotations) -> Sequence[Hashable]:
    return [record.image for record in annotations.records]


def identify_images(directory: Path, annotations: Annotations) -> Sequence[Hashable]:
    """Return a value for each record that is equal where the image files have the same bytes, under any name.

    The paper's datasets name each image once, and are downloaded by subset, so their names serve.
    """
    names = identify_by_name(directory, annotations)
    if directory.name in READERS:
        return names
    path_by_name = {name: resolve_image_path(directory, annotations, str(name)) for name in set(names)}
    size_by_name = {name: os.path.getsize(path) for name, path in path_by_name.items() if os.path.isfile(path)}
    size_counts = Counter(size_by_name.values())
    digest_by_name = {}
    for name, size in size_by_name.items():
        if size_counts[size] > 1:  # a file whose size is unique has no copy
            digest_by_name[name] = hashlib.sha256(Path(path_by_name[name]).read_bytes()).digest()
    return [digest_by_name.get(name, name) for name in names]


class DataRules(NamedTuple):
    """Today's rules for reading a domain. storage/migration.py has those of older runs."""

    checks_answers: bool = True
    identify_images: Callable[[Path, Annotations], Sequence[Hashable]] = identify_images


CURRENT_RULES = DataRules()
