"""Scores, the matrix, Table 1, the summary over orders, and answering one question."""

import copy
import io
import json
import operator
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import parse_flags, parse_table, read_jsonl, read_results_json, read_split, write_image, write_jsonl
from PIL import ExifTags, Image
from processes import ENV, run_python

import evaluate
from data import build_samples
from extras import toy
from support.config import PAPER_DOMAINS
from support.errors import UserError
from support.flags import get_defaults, get_settings
from support.markdown import escape_markdown


@pytest.mark.parametrize(
    "prediction, votes, expected",
    [("x", ["x"] * count + ["y"] * (10 - count), score) for count, score in enumerate([0, 30, 60, 90, 100, 100])]
    + [("x", ["x"], 100), ("x", ["y"], 0), ("x", ["y", "x", "y"], 0), ("x", ["y", "z", "w", "x"], 100)]
    + [("yes", ["True"], 100), ("2", ["2.0"], 100), ("3.1", ["3.10"], 0), ("x", ["x"] + [""] * 9, 100)],
)
def test_accuracy_follows_vqa_metric(model, tmp_path, prediction, votes, expected):
    write_image(tmp_path / "x.png")
    write_jsonl(tmp_path / "test.jsonl", [{"image": "x.png", "question": "q", "answers": votes}])
    model.add_head(tmp_path.name, [prediction])
    assert evaluate.compute_accuracy(model, build_samples(read_split(tmp_path, "test"), model.processor)) == expected


def test_matrix_lists_accuracy_and_forgetting(write_results, run_evaluate):
    text = run_evaluate(write_results([[80], [60, 70]], "ab"))
    assert parse_table(text)["after b"] == ["60.00", "70.00"] and parse_table(text)["forgetting"] == ["20.00", ""]
    assert text.endswith("average accuracy 65.00, forgetting (Eq. 16) 20.00, backward transfer -20.00\n")
    assert run_evaluate(write_results([[80]], "ab")).endswith("average accuracy 80.00\n")


def test_eq16_uses_best_earlier_accuracy_and_backward_transfer_uses_first():
    matrix = [[50], [70, 40], [60, 45, 90]]
    assert evaluate.forgetting(matrix) == [10, -5]
    assert evaluate.compute_metrics(matrix)["backward transfer"] == 7.5


def test_table_reproduces_paper_table_1_arithmetic(write_results, run_evaluate):
    """The paper's forgetting column is the drop from its Reference row. For SCD it prints 5.30."""
    final_rows = {
        "sft": [52.35, 47.98, 36.57, 76.88, 75.01],
        "lwf": [55.43, 50.74, 37.93, 78.36, 74.82],
        "scd": [59.48, 52.47, 43.41, 79.44, 74.90],
    }
    runs = [write_results([[80] * t for t in range(1, 5)] + [row], method=method) for method, row in final_rows.items()]
    accuracies = zip(PAPER_DOMAINS, [68.93, 59.21, 46.10, 81.38, 75.34], strict=True)
    reference_runs = [write_results([[accuracy]], [domain], "sft") for domain, accuracy in accuracies]
    table = parse_table(run_evaluate(*runs, "--reference", *reference_runs[::-1]))
    assert table["Method"][-4:] == ["Average", "Forgetting (Eq. 16)", "Backward transfer", "Drop from Reference"]
    assert [table[method][-4] for method in (*final_rows, "Reference")] == ["57.76", "59.46", "61.94", "66.19"]
    assert [float(table[method][-1]) for method in final_rows] == pytest.approx([10.46, 8.29, 5.21], abs=0.0101)
    assert table["scd"][-3] == "21.30"
    assert "--reference needs runs of --order vqaab" in run_evaluate(*runs, "--reference", *reference_runs[:-1])


@pytest.mark.parametrize("name", ["test", "test_content"])
def test_reference_with_other_test_split_is_refused(write_results, run_evaluate, name):
    run, reference_run = (write_results([[1]], "a", checksums={name: [checksum]}) for checksum in (7, 8))
    assert "same questions and images of a" in run_evaluate(run, "--reference", reference_run)


def test_reference_with_other_training_flags_is_annotated(write_results, run_evaluate):
    run = write_results([[80], [60, 70]], "ab", lr=1, top_k=3, train_limit=[5, 6], checksums={"backbone": 1})
    first_reference = write_results([[90]], "a", "sft", lr=2, train_limit=[5], checksums={"backbone": 2})
    second_reference = write_results([[90]], "b", "sft", lr=1, train_limit=[7])
    table = parse_table(run_evaluate(run, "--reference", first_reference, second_reference))
    assert table["scd"][-1] == "30.00 (Reference differs in --lr, --backbone, --train-limit)"


def test_only_seeds_are_pooled(write_results, run_evaluate):
    runs = [write_results([[80], [value, 70]], "ab", seed=seed, lr=1) for seed, value in enumerate([50, 60, 70])]
    other_runs = write_results([[1], [2, 3]], "ab", seed=3, lr=2), write_results([[4], [5, 6]], "ba", lr=1)
    first_table, second_table = map(parse_table, run_evaluate(*runs, runs[0], *other_runs).split("\n\n")[:2])
    assert first_table["scd --lr 1"][:5] == ["3", "60.00 ± 10.00", "70.00 ± 0.00", "65.00 ± 5.00", "20.00 ± 10.00"]
    assert first_table["scd --lr 2"][:2] == ["1", "2.00"] and second_table["Method"][1:3] == ["b", "a"]


@pytest.mark.parametrize(
    "all_checksums, expected",
    [
        ([{"data": [7]}, {"data": [7]}, {"data": [8]}], ["2", "1"]),
        ([{"data": [7]}, {"data": [7], "test_content": [1]}], ["2"]),
        ([{"data": [7], "test_content": [2]}, {"data": [7], "test_content": [1]}], ["1", "1"]),
    ],
)
def test_pooling_compares_checksums_not_paths(write_results, run_evaluate, all_checksums, expected):
    runs = [
        write_results([[50]], "a", seed=seed, data=f"path{seed}", checksums=item)
        for seed, item in enumerate(all_checksums)
    ]
    assert [row[0] for row in parse_table(run_evaluate(*runs)).values()][2:] == expected


@pytest.mark.parametrize(
    "commands, expected",
    [
        (
            ["sft", "lwf --lambda-l 30", "scd", "scd --lambda-l 100"],
            ["sft", "lwf --lambda-l 30.0", "scd", "scd --lambda-l 100.0"],
        ),
        (
            ["sft --top-k 3", "scd --top-k 3", "lora --top-k 3 --rank 64 --weight 16", "frozen --top-k 3 --lr 0.01"],
            ["sft", "scd", "lora --rank 64 --weight 16.0", "frozen --lr 0.01"],
        ),
        (
            ["sft --top-k 3", "sft --seed 1", "scd --top-k 3", "fkd --lambda-f 30", "ewc --weight 1000 --tau 3"],
            ["sft", "scd --top-k 3", "fkd", "ewc"],
        ),
        (["scd --lambda-f 0.5", "scd --seed 1", "scd+fkd --lambda-f 0.5"], ["scd", "scd+fkd --lambda-f 0.5"]),
    ],
)
@pytest.mark.parametrize("stores_defaults", [True, False], ids=["today", "0.3.0"])
def test_label_has_flags_that_affect_method_and_are_not_default_or_shared(
    write_results, run_evaluate, commands, expected, stores_defaults
):
    runs = []
    for command in commands:
        config = parse_flags(["--order", "a", "--method", *command.split()])
        fields = {"defaults": get_defaults(config)} if stores_defaults else {}
        runs.append(write_results([[50]], fields=fields, **get_settings(config)))
    assert list(parse_table(run_evaluate(*runs)))[2:] == expected


def test_runs_from_before_and_after_changed_default_are_not_pooled(write_results, run_evaluate):
    runs = [write_results([[50]], "a", "mine", w, fields={"defaults": {"weight": w}}, weight=w) for w in (1, 2)]
    assert list(parse_table(run_evaluate(*runs)))[2:] == ["mine", "mine --weight 2"]


def test_train_limit_does_not_hide_other_test_data(run_training, run_evaluate, data_directory):
    runs = [run_training("--order", "a"), run_training("--order", "a", "--train-limit", 12, out="limited")]
    assert list(parse_table(run_evaluate(*runs)))[2:] == ["scd", "scd --train-limit 12"]
    write_jsonl(data_directory / "a/test.jsonl", read_jsonl(data_directory / "a/test.jsonl")[1:])
    runs[1] = run_training("--order", "a", "--train-limit", 12, out="other")
    first_label, second_label = list(parse_table(run_evaluate(*runs)))[2:]
    assert first_label.endswith("(test data #1)") and second_label.endswith("(test data #2)")
    assert second_label.startswith("scd --train-limit 12 --data ")


def test_backbones_with_different_image_sizes_are_not_pooled(run_training, run_evaluate, tmp_path):
    runs = []
    for seed, shortest_edge in enumerate((24, 24, 32)):
        toy.write_backbone(tmp_path / f"backbone{seed}", shortest_edge)
        runs.append(
            run_training("--order", "a", "--seed", seed, "--backbone", tmp_path / f"backbone{seed}", out=str(seed))
        )
    assert [row[0] for row in parse_table(run_evaluate(*runs)).values()][2:] == ["2", "1"]


def test_runs_with_other_held_out_answers_are_not_pooled(write_results, run_evaluate):
    runs = []
    for seed in (0, 1):
        checksums = {"data": [7], "test": [3], "validation": [seed]}
        fields = {"validation_accuracy": [[50]]}
        runs.append(
            write_results([[50]], "a", "sft", seed, checksums, fields, validation_size=5, data="d", data_rules=2)
        )
    assert list(parse_table(run_evaluate(*runs, "--validation")))[2:] == [
        f"sft --data d (validation data #{number})" for number in (1, 2)
    ]
    assert "same questions" in run_evaluate(runs[0], "--reference", runs[1], "--validation")


def test_older_runs_share_row_only_with_same_rule(write_results, run_evaluate):
    runs = [write_results([[50]], "a", "ewc", 0, precision="auto"), write_results([[50]], "a", "scd-plus", 0)]
    today = {"precision": "fp32", "weight_decay": 0.01, "validation_size": 0, "data_rules": 2}
    runs.append(write_results([[50]], "a", "ewc", 1, fisher_samples=1000, **today))
    table = parse_table(run_evaluate(*runs))
    assert {name: table[name][0] for name in list(table)[2:]} == {"ewc": "2", "scd-plus --update-scale 1.0": "1"}
    runs = [write_results([[50]], "a", seed=rules, validation_size=5, data_rules=rules) for rules in (1, 2)]
    assert list(parse_table(run_evaluate(*runs)))[2:] == ["scd (held out by question)", "scd"]


@pytest.mark.parametrize(
    "name, expected",
    [
        ("a|*b", r"a\|\*b"),
        ("_a_", r"\_a\_"),
        ("~~a~~", r"\~\~a\~\~"),
        ("a&lt;b", r"a\&lt;b"),
        ("my_domain", "my_domain"),
    ],
)
def test_domain_name_stays_text_in_markdown(write_results, run_evaluate, name, expected):
    assert escape_markdown(name) == expected and f" {expected} |" in run_evaluate(write_results([[1]], [name]))


def test_unusable_run_is_named(write_results, run_evaluate, tmp_path):
    assert "run1 has not finished" in run_evaluate(write_results([[1], [2, 3]], "ab"), write_results([[1]], "ab"))
    assert "seed 0 have different results" in run_evaluate(write_results([[1]], "a"), write_results([[2]], "a"))
    assert "without --validation-size" in run_evaluate(write_results([[1]], "a"), "--validation")
    assert "--data applies only to --recompute" in run_evaluate(write_results([[1]], "a"), "--data", "x")
    assert run_evaluate(tmp_path).startswith("error: cannot read")
    for content, message in (("{", "is corrupt"), ('{"format": 2}', "has format 2"), ('{"format": 1}', "has no")):
        (tmp_path / "results.json").write_text(content)
        assert f"results.json {message}" in run_evaluate(tmp_path)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_stored_results_print_without_torch_or_numpy(write_results):
    process = run_python("-X", "importtime", "evaluate.py", write_results([[80]], "a"))
    assert "80.00" in process.stdout and "torch" not in process.stderr and "numpy" not in process.stderr


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_help_imports_neither_transformers_nor_compiler():
    process = run_python("-X", "importtime", "train.py", "--help")
    assert "--order" in process.stdout
    assert "transformers" not in process.stderr and "torch._dynamo" not in process.stderr


def test_output_survives_ascii_stdout(write_results):
    env = ENV | {"PYTHONIOENCODING": "ascii"}
    assert "--lambda-l" in run_python("train.py", "--help", env=env).stdout
    runs = [write_results([[80 + seed]], "猫", seed=seed) for seed in (0, 1)]
    assert "80.50" in run_python("evaluate.py", *runs, env=env).stdout


def test_recompute_needs_no_training_files(run_training, data_directory, run_evaluate):
    run_directory = run_training("--lr", 0.01, "--test-limit", "all,20,30")
    expected = run_evaluate(run_directory)
    results = read_results_json(run_directory) | {"accuracy": [[0], [0, 0], [0, 0, 0]]}
    (run_directory / "results.json").write_text(json.dumps(results))
    for path in data_directory.glob("*/train.jsonl"):
        path.unlink()
    assert run_evaluate(run_directory, "--recompute") == expected != run_evaluate(run_directory)


def test_question_needs_no_dataset(run_training, data_directory, run_evaluate, tmp_path):
    flags = [run_training(), "--image", write_image(tmp_path / "photo.jpg", (50, 30)), "--question", "what is it?"]
    shutil.rmtree(data_directory)
    lines = [line.split("%  ") for line in run_evaluate(*flags, "--domain", "B").splitlines()]
    percentages = [float(percentage) for percentage, _ in lines]
    assert sorted(answer for _, answer in lines) == [f"b{index}" for index in range(5)]
    assert percentages == sorted(percentages, reverse=True) and sum(percentages) == pytest.approx(100, abs=0.03)
    assert "unknown domain 'z': this run has learned a, b, c" in run_evaluate(*flags, "--domain", "z")
    assert "python -m extras.router" in run_evaluate(*flags)
    assert "all of --domain" in run_evaluate(flags[0], "--domain", "b")
    assert "the question is empty" in run_evaluate(*flags, "--domain", "b", "--question", "")


@pytest.mark.parametrize("method", ["scd", "lora --weight 1"])
def test_answer_questions_gives_stored_accuracy_in_batches(run_training, learnable_flags, data_directory, method):
    run_directory = run_training(*learnable_flags, "--order", "a,b", "--method", *method.split())
    model = evaluate.load_run(str(run_directory))
    records = read_jsonl(data_directory / "b/test.jsonl") * 8  # more than one batch on any device
    paths = [data_directory / "b" / record["image"] for record in records]
    questions = [record["question"] for record in records]
    distributions = evaluate.answer_questions(model, "B", paths, questions)
    top_answers = [next(iter(distribution)) for distribution in distributions]
    accuracy = evaluate.score_answers(top_answers, [(record["answer"],) for record in records])
    assert accuracy == read_results_json(run_directory)["accuracy"][-1][1] > 60
    for index in (0, 1, 143):
        (expected,) = evaluate.answer_questions(model, "b", [str(paths[index])], [questions[index]])
        assert distributions[index] == pytest.approx(expected, abs=1e-5) and sum(expected.values()) == pytest.approx(1)


def test_pillow_image_gives_answers_of_its_file_and_is_unchanged(model, tmp_path):
    model.add_head("a", list("xyz"))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(write_image(tmp_path / "x.png", (48, 24), mode="P")).save(tmp_path / "rotated.png", exif=exif)
    image = Image.open(tmp_path / "rotated.png")
    images = [tmp_path / "rotated.png", image, tmp_path / "x.png", Image.open(tmp_path / "x.png").convert("RGB")]
    distributions = evaluate.answer_questions(model, "a", images, ["what"] * 4)
    assert distributions[0] == pytest.approx(distributions[1]) and distributions[0] != pytest.approx(distributions[2])
    assert distributions[2] == pytest.approx(distributions[3]) and (image.size, image.mode) == ((48, 24), "P")
    assert evaluate.answer_questions(model, "a", [], []) == []


@pytest.mark.parametrize("fault", ["closed", "exited", "truncated"])
def test_unreadable_pillow_image_is_named_by_index(model, tmp_path, fault):
    model.add_head("a", ["x"])
    path = write_image(tmp_path / "x.png")
    with Image.open(path) as loaded_image, Image.open(path) as image:
        loaded_image.load()  # so it stays usable after the block
    if fault == "closed":
        image.close()
    elif fault == "truncated":
        image = Image.open(io.BytesIO(path.read_bytes()[:200]))
    with pytest.raises(UserError, match=r"images\[1\]: cannot read image .*(closed|truncated)"):
        evaluate.answer_questions(model, "a", [loaded_image, image], ["what"] * 2)


def test_threads_get_serial_answers_under_offsets(build_second_domain_step, model, tmp_path):
    build_second_domain_step("--method", "lora", "--weight", 1)
    parameters = list(model.parameters())
    image = Image.open(write_image(tmp_path / "x.png"))  # all threads read it

    def answer_question(domain):
        return evaluate.answer_questions(model, domain, [image], ["what is it"])

    expected = [answer_question(domain) for domain in "abb"]
    with ThreadPoolExecutor(3) as executor:
        assert list(executor.map(answer_question, "abb" * 20)) == expected * 20
    assert all(map(operator.is_, model.parameters(), parameters))


def test_threads_wait_only_for_same_model(model, tmp_path):
    model.add_head("a", ["x"])
    other_model = copy.deepcopy(model)
    arguments = "a", [write_image(tmp_path / "x.png")], ["what"]
    with ThreadPoolExecutor(1) as executor, model.apply_offsets(0):
        assert executor.submit(evaluate.answer_questions, other_model, *arguments).result(timeout=20) == [{"x": 1}]


def test_outputs_for_one_answer_are_summed(model, tmp_path):
    """A head from 0.1.0 that had both "2" and "2.0"."""
    model.add_head("a", ["2", "x", "2"])
    model.heads[0][-1].weight.data.zero_()
    model.heads[0][-1].bias.data.copy_(torch.tensor([0.35, 0.4, 0.25]).log())
    (distribution,) = evaluate.answer_questions(model, "a", [write_image(tmp_path / "x.png")], ["what"])
    assert list(distribution) == ["2", "x"] and list(distribution.values()) == pytest.approx([0.6, 0.4])


@pytest.mark.parametrize(
    "images, questions, message",
    [
        ("x.png", "what?", "must be lists"),
        (["x.png"], ["what", "why"], "1 images for 2 questions"),
        (["x.png"] * 2, ["what", " "], r"questions\[1\]: the question is empty"),
        (["x.png"], [None], r"questions\[0\]: the question must be text"),
        (["x.png"], ["what"], r"images\[0\]: cannot read image x.png"),
        ([None], ["what"], r"images\[0\]: cannot read image None"),
    ],
)
def test_answer_questions_names_invalid_argument(model, images, questions, message):
    model.add_head("a", ["x"])
    with pytest.raises(UserError, match=message):
        evaluate.answer_questions(model, "a", images, questions)
