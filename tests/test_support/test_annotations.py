"""Annotation files as people have them."""

import ast
import csv
import json
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, read_jsonl, read_split, write_image, write_jsonl, write_official_datasets

import evaluate
from data import build_samples
from extras.download.archives import DATASETS
from support.dataset_layouts import read_annotations
from support.errors import UserError

VALID_RECORD = {"image": "x.png", "question": "what is it", "answer": "red"}


@pytest.fixture
def load_samples(tmp_path, model):
    write_image(tmp_path / "x.png")

    def load_samples(records, limit=None):
        write_jsonl(tmp_path / "train.jsonl", records)
        return build_samples(read_split(tmp_path, "train", limit), model.processor)

    return load_samples


@pytest.mark.parametrize("alternative", [False, True])
def test_official_layouts_are_read(tmp_path, model, alternative):
    write_official_datasets(tmp_path, alternative)
    for domain in DATASETS:
        for split in ("train", "test"):
            samples = build_samples(read_split(tmp_path / domain, split), model.processor)
            assert [samples.answers[label] for label in samples.labels] == list("01201201")
            assert samples.text_lengths.tolist() == list(range(5, 13))
            assert len(samples.image_paths) == 8


def write_csv(path, records, encoding="utf-8", **options):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, records[0], **options)
        writer.writeheader()
        writer.writerows(records)


def convert_split(directory, split, file_format):
    records = read_jsonl(directory / f"{split}.jsonl")
    (directory / f"{split}.jsonl").unlink()
    metadata = [
        {"file_name": item["image"].split("/")[1], "question": item["question"], "answer": item["answer"]}
        for item in records
    ]
    match file_format:
        case "json":
            (directory / f"{split}.json").write_text(json.dumps(records, indent=2))
        case "pandas":
            write_csv(
                directory / f"{split}.csv",
                [{"": index} | item | {"answers": [item["answer"]]} for index, item in enumerate(records)],
            )
        case "spreadsheet":
            write_csv(directory / f"{split}.csv", records, "utf-8-sig", delimiter=";")
        case "pipes":
            write_csv(directory / f"{split}.csv", records, delimiter="|")
        case "tsv":
            write_csv(directory / f"{split}.tsv", records, delimiter="\t")
        case "metadata.jsonl":
            write_jsonl(directory / split / file_format, metadata)
        case "metadata.csv":
            write_csv(directory / split / file_format, metadata)
        case "vqa":
            name = "train2014" if split == "train" else "val2014"
            (directory / name).mkdir()
            for path in (directory / split).iterdir():
                path.rename(directory / name / f"COCO_{name}_{int(path.stem):012}.jpg")
            questions = [
                {"question_id": index, "image_id": int(Path(item["image"]).stem), "question": item["question"]}
                for index, item in enumerate(records)
            ]
            answers = [
                {"question_id": index, "answers": [{"answer": item["answer"]}] * 10}
                for index, item in enumerate(records)
            ]
            (directory / f"v2_OpenEnded_mscoco_{name}_questions.json").write_text(json.dumps({"questions": questions}))
            (directory / f"v2_mscoco_{name}_annotations.json").write_text(json.dumps({"annotations": answers[::-1]}))


@pytest.mark.parametrize(
    "file_format", ["json", "pandas", "spreadsheet", "pipes", "tsv", "metadata.jsonl", "metadata.csv", "vqa"]
)
def test_format_gives_same_weights_as_jsonl(run_training, get_direct_run, data_directory, file_format):
    expected_run = get_direct_run("--order", "a")
    for split in ("train", "test"):
        convert_split(data_directory / "a", split, file_format)
    assert_same_run(run_training("--order", "a"), expected_run, checkpoint_name="1-a.pt")


def test_two_candidate_files_are_both_named(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", [VALID_RECORD])
    write_csv(tmp_path / "train.csv", [VALID_RECORD])
    with pytest.raises(UserError, match="both .*train.jsonl and .*train.csv"):
        read_annotations(tmp_path, "train")


@pytest.mark.parametrize(
    "name, template",
    [
        ("train.jsonl", "\ufeff{0}\r\n\r\n  \r\n{0}"),
        ("train.json", "\ufeff[\r\n{0},\r\n\r\n{0}]\r\n"),
        ("train.csv", "\ufeffImage, Question ,Answer\r\n{1}\r\n,,\r\n\r\n{1}"),
    ],
)
def test_bom_crlf_blank_lines_and_unicode_are_read(tmp_path, name, template):
    question = "où, est 猫\u2028?"
    json_line = json.dumps(VALID_RECORD | {"question": question, "answer": "Ёж"}, ensure_ascii=False)
    (tmp_path / name).write_bytes(template.format(json_line, f'x.png,"{question}",Ёж').encode())
    assert [record[:3] for record in read_annotations(tmp_path, "train").records] == [("x.png", question, ("ёж",))] * 2


@pytest.mark.parametrize(
    "spellings, expected",
    [
        ([2, 2.0, "2", "2.0"], "2"),
        ([0, "0.0"], "0"),
        ([100, "100.0"], "100"),
        ([2.5, "2.5"], "2.5"),
        *[([text], text) for text in ("3.10", "9.30", "1.000", "1.0.0")],
        ([True, "True", "TRUE", "yes"], "yes"),
        ([False, "False"], "no"),
        ([" Dark  RED\t"], "dark red"),
        (["Cafe\u0301"], "café"),
    ],
)
def test_answers_are_normalized(load_samples, spellings, expected):
    fields = []
    for value in spellings:
        fields += [{"answer": value}, {"answers": [value]}, {"answers": [{"answer": value}]}]
        fields += [{"answer": value, "answers": None}, {"answer": value, "answers": spellings}]
    assert load_samples([{"image": "x.png", "question": "q"} | field for field in fields]).answers == [expected]


def test_label_is_first_majority_answer(load_samples):
    vote_lists = (["a", "b", "B"], ["d", "c", "c", "d"], ["", "", "e"])
    samples = load_samples([VALID_RECORD | {"answer": None, "answers": votes} for votes in vote_lists])
    assert [samples.answers[label] for label in samples.labels] == samples.answers == ["b", "d", "e"]


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"image": "x.png", "answer": "a"}', "no 'question' field"),
        ('{"image": "x.png", "question": "q"}', "no 'answer' field"),
        ('{"question": "q", "answer": "a"}', "no 'image' field"),
        ('{"image": "x.png", "question": null, "answer": "a"}', "'question' cannot be null"),
        ('{"image": "x.png", "question": " ", "answer": "a"}', "the question is empty"),
        pytest.param(
            json.dumps(VALID_RECORD | {"question": "q" * 10_001}), "the question has 10001 characters", id="long"
        ),
        ('{"image": "x.png", "question": "q", "answer": [["a"]]}', "'answer' cannot be"),
        ('{"image": "x.png", "question": "q", "answers": "abc"}', "'answers' must be a list"),
        ('{"image": "x.png", "question": "q", "answers": []}', "the answer is empty"),
        ('{"image": "x.png", "question": "q", "answer": " "}', "the answer is empty"),
        ('{"image": "x.png", "question": "q", "answer": NaN}', "the answer is empty"),
        (
            '{"image": "x.png", "question": "q", "answer": "a", "answers": ["a", "b", "b"]}',
            "'answer' .a. is not the most",
        ),
        ('{"image": "x.png", ', "invalid JSON"),
        ("[1, 2]", "found a JSON list"),
        ("7", "no 'image' field"),
    ],
)
def test_invalid_jsonl_error_reports_line_number(tmp_path, line, message):
    (tmp_path / "test.jsonl").write_text(f"{json.dumps(VALID_RECORD)}\n\n{line}\n")
    with pytest.raises(UserError, match=f"test.jsonl, line 3: {message}"):
        read_annotations(tmp_path, "test")


@pytest.mark.parametrize(
    "name, content, message",
    [
        (
            "clevr/CLEVR_val_questions.json",
            '{"questions": [{"image_filename": "x", "question": "q"}]}',
            "record 1: no 'answer'",
        ),
        ("clevr/CLEVR_val_questions.json", '{"questions": []}', "holds no questions"),
        ("clevr/CLEVR_val_questions.json", "[]", "holds no list of questions"),
        ("clevr/CLEVR_val_questions.json", '{"questions": [', "invalid JSON.*line 1"),
        ("own/test.json", "{}\n{}\n", "rename it to end in .jsonl"),
        ("own/test.jsonl", '{"question": "é"}', "is not UTF-8"),
        ("own/test.csv", "My questions\nimage,question,answer\n", "line 1: expected a header"),
        ("own/test.csv", "image,question,answer,answer\n", "line 1: the column 'answer' is repeated"),
        ("own/test.csv", "image,question,answer\nx.png,red, or blue?,red\n", "line 2: 4 cells under 3 columns"),
        ("own/test.csv", 'image,question,answer\nx.png,"what,red\n', "line 2: invalid CSV"),
        ("own/test.csv", "image,question,answers\nx.png,what,['a' 'b']\n", "line 2: the list .* has no commas"),
        ("own/test.csv", "image,question,answer\nx.png,what,['a' 'b']\n", "line 2: the list .* has no commas"),
        ("own/test.csv", "image,question,answers\nx.png,what,\"{'a', 'b'}\"\n", "line 2: .* is a set"),
        ("own/test.csv", "image,question,answers\nx.png,what,\"[{'a'}]\"\n", "line 2: 'answer' cannot be"),
        ("own/test.csv", "image,question,answer,note\na.jpg,Red, or blue?,red,\n", "line 2: 5 cells under 4"),
        ("own/test.tsv", 'image\tquestion\tanswer\na\tq\t"\nb\tq\tred\nc\tq\t12"\n', "line 2: .* rows up to line 4"),
        ("own/test.csv", 'image,question,answer\na,"q,x\nb,q",y\n', "line 2: .* rows up to line 3"),
        ("own/test.csv", "image:question:answer\n", "line 1: .* separated by commas"),
        ("own/test.json", '{"version": 1, "data": [{"question": "q"}]}', "under the top-level key 'data'"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, name, content, message):
    path = tmp_path / name
    path.parent.mkdir()
    path.write_bytes(content.encode("latin-1"))
    with pytest.raises(UserError, match=f"{path.name}.*{message}"):
        read_annotations(path.parent, "test")


def test_long_question_is_truncated_with_sep_kept(load_samples, model):
    batch = load_samples([VALID_RECORD | {"question": "red " * 60}]).load_batch(torch.arange(1))
    assert (
        batch.token_ids.tolist() == model.processor.tokenizer(["red " * 60], truncation=True, max_length=40).input_ids
    )


def test_special_tokens_in_questions_stay_text(model):
    token_ids, _ = model.processor.tokenize_questions(["red [SEP] red", "half an emoji \ud83d"])
    assert (token_ids == model.processor.tokenizer.sep_token_id).sum(dim=1).tolist() == [1, 1]


def test_limit_selects_fixed_random_subset(load_samples):
    records = [VALID_RECORD | {"answer": index} for index in range(100)]
    assert load_samples(records, limit=3).answers == ["2", "26", "86"]
    assert len(load_samples(records, limit=1000)) == 100


def test_windows_image_path_is_resolved(load_samples, tmp_path):
    path = write_image(tmp_path / "my images" / "é.png")
    assert load_samples([VALID_RECORD | {"image": "my images\\é.png"}]).image_paths == [str(path)]


@pytest.mark.parametrize("name", ["train.csv", "train.jsonl"])
@pytest.mark.parametrize(
    "value, expected",
    [
        (["tea", "green tea"], ("tea", "green tea")),
        ("['tea', 'green tea']", ("tea", "green tea")),
        ('["tea", 2, true]', ("tea", "2", "yes")),
        (['2" ', "2 inches"], ('2"', "2 inches")),
        (["it's", "nan", "' '"], ("it's", "nan", "' '")),
        (["cat", "", float("nan"), None], ("cat",)),
    ],
)
def test_list_is_votes_in_every_format(tmp_path, name, value, expected):
    records = [{"image": "x.png", "question": "q", "answers": value}]
    (write_csv if name.endswith(".csv") else write_jsonl)(tmp_path / name, records)
    assert read_split(tmp_path, "train").votes == [expected]


def write_record(path, fields):
    (write_csv if path.suffix == ".csv" else write_jsonl)(path, [VALID_RECORD | fields])


@pytest.mark.parametrize("name", ["train.csv", "train.jsonl"])
@pytest.mark.parametrize("answer", ["[1990, 1995]", str(list(range(40))), ["cup", "red"], ["猫", "x" * 80]])
def test_answer_with_several_values_is_refused_and_both_remedies_work(tmp_path, name, answer):
    write_record(tmp_path / name, {"answer": answer})
    with pytest.raises(UserError, match=rf"{name}, line \d: 'answer' is one answer.*rename the field") as error:
        read_split(tmp_path, "train")
    remedy = json.loads("{" + str(error.value).partition("write ")[2] + "}")
    write_record(tmp_path / name, {"answer": None} | remedy)
    assert read_split(tmp_path, "train").votes == [tuple(remedy["answers"])] and len(remedy["answers"]) == 1
    assert ast.literal_eval(remedy["answers"][0]) == ast.literal_eval(str(answer))
    write_record(tmp_path / name, {"answer": None, "answers": answer})
    assert len(read_split(tmp_path, "train").votes[0]) > 1


@pytest.mark.parametrize("name", ["train.csv", "train.jsonl"])
@pytest.mark.parametrize(
    "fields",
    [
        {"options": ["cat", "dog"], "answer": "B"},
        {"options": ["A. cat", "B. dog"], "answer": "(B)"},
        {"options": {"A": "cat", "B": "dog"}, "answer": "B"},
        {"choices": ["cat", "dog"], "answer": 0},
        {"choices": "cat|dog", "answer": "1.0"},
        {"option_a": "cat", "option_b": "dog", "answer": "b"},
        {"A": "cat", "B": "dog", "answer": "B"},
        {"choices": "['cat' 'dog']", "answer": 2},
        {"choices": ["cat", "dog"], "correct_choice": 1, "answer": 1},
        {"choice1": "cat", "choice2": "dog", "answer": 1},
    ],
)
def test_answer_that_labels_an_option_is_refused_and_both_remedies_work(tmp_path, name, fields):
    write_record(tmp_path / name, fields)
    with pytest.raises(UserError, match=r"line \d: the answer .* write the correct option's text .* remove the opt"):
        read_split(tmp_path, "train")
    write_record(tmp_path / name, fields | {"answer": "dog"})
    assert read_split(tmp_path, "train").votes == [("dog",)]
    write_record(tmp_path / name, {"answer": fields["answer"]})
    assert len(read_split(tmp_path, "train").votes) == 1


@pytest.mark.parametrize("label_count, text_count", [(1, 9), (5, 5), (6, 5)])
def test_file_is_refused_only_if_most_records_with_options_have_labels(tmp_path, label_count, text_count):
    """The options are the wrong answers alone, so a count looks like an index."""
    records = [VALID_RECORD | {"answer": "2", "multiple_choices": ["3", "1", "4"]}] * label_count
    records += [VALID_RECORD | {"multiple_choices": ["blue", "green", "white"]}] * text_count
    write_jsonl(tmp_path / "train.jsonl", records + [VALID_RECORD] * 20)
    if label_count <= text_count:
        assert read_split(tmp_path, "train").votes.count(("2",)) == label_count
    else:
        with pytest.raises(UserError, match="line 1: .* multiple_choices. Of the file's 11 records with options, 6 "):
            read_split(tmp_path, "train")


@pytest.mark.parametrize("name", ["train.csv", "train.jsonl"])
@pytest.mark.parametrize(
    "fields, expected",
    [
        ({"answer": ["Cup", "cup", None]}, "cup"),
        ({"options": ["a cat", "a dog"], "answer": "dog"}, "dog"),
        ({"choices": [1, 2, 3], "answer": "2"}, "2"),
        ({"choices": ["X", "Y"], "answer": "x"}, "x"),
        ({"options": [], "choices": None, "answer": 7}, "7"),
        ({"options": ["A. 1", "B. 2"], "answer": 2}, "2"),
        ({"options": "(a) 1.5; (b) 2.0", "answer": 2}, "2"),
        ({"options": "['1' '2']", "answer": 1}, "1"),
        ({"options": {"A": 1, "B": 2}, "answer": 2}, "2"),
        ({"options": "{'x', 'y'}", "answer": "red"}, "red"),
        ({"num_choices": 0, "answer": 2}, "2"),
        ({"choices": "N/A", "answer": "c"}, "c"),
        ({"num_choices": 4, "choices": "N/A", "answer": 1}, "1"),
        ({"wrong_choices": [10, 11], "answer": 12}, "12"),
        ({"a": "left", "b": "right", "answer": 0}, "0"),
        ({"option_a": 1, "option_b": 2, "answer": 2}, "2"),
        ({"multiple_choice_answer": "3", "answer": "b"}, "b"),
    ],
)
def test_unambiguous_answer_is_read(tmp_path, name, fields, expected):
    write_record(tmp_path / name, fields)
    assert set(read_split(tmp_path, "train").votes[0]) == {expected}


@pytest.mark.parametrize("answer", ["[blank]", "[0, 1)", "{1, 2}", "(1, 2)"])
def test_bracketed_answer_that_is_no_list_stays_text(tmp_path, answer):
    write_csv(tmp_path / "train.csv", [VALID_RECORD | {"answer": answer}])
    assert read_split(tmp_path, "train").votes == [(answer,)]


def test_quoted_cell_may_span_lines(tmp_path):
    question = "Which one?\nred, green, or blue"
    write_csv(tmp_path / "train.csv", [VALID_RECORD | {"question": question}])
    assert read_annotations(tmp_path, "train").records[0].question == question


@pytest.mark.parametrize("domain, name, expected", [("vizwiz", "val.json", 30), ("own", "test.json", 100)])
def test_empty_vote_counts_only_in_official_dataset(tmp_path, domain, name, expected):
    (tmp_path / domain).mkdir()
    record = {"image": "x.png", "question": "q", "answers": [{"answer": text} for text in ["cat"] + [""] * 9]}
    (tmp_path / domain / name).write_text(json.dumps([record]))
    assert evaluate.score_answers(["cat"], read_split(tmp_path / domain, "test").votes) == expected
