"""extras.router: recognising a question's domain."""

import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from helpers import parse_table, read_results_json, write_jsonl
from PIL import Image

from extras import router, summary


@pytest.fixture
def distinct_flags(data_directory):
    """a and b differ only in their words, and a and c only in their images. A tenth of b's test split looks like a."""
    for domain, question, color in (
        ("a", "what is it", "red"),
        ("b", "how many toys", "red"),
        ("c", "what is it", "grey"),
    ):
        Image.new("RGB", (24, 24), color).save(data_directory / domain / "x.png")
        records = [{"image": "x.png", "question": question, "answer": domain}] * 10
        write_jsonl(data_directory / domain / "train.jsonl", records)
        if domain == "b":
            records[0] = records[0] | {"question": "what is it"}
        write_jsonl(data_directory / domain / "test.jsonl", records)
    return ["--method", "lora", "--epochs", 1]


def test_color_statistics_match_hand_computed_values():
    patches = torch.zeros(1, 2, 2, 2, 3, dtype=torch.uint8)
    patches[0, 1, :, :, 0] = 255  # the right half is red
    statistics = router.compute_color_statistics(patches).view(5, 3)
    assert statistics[:, 0].tolist() == pytest.approx([0.5, 0.5, 0.5, 0, 1 / 3]) and not statistics[:, 1:].any()


def test_table_has_recognition_and_both_accuracies(run_training, distinct_flags, capsys):
    run_directory = run_training(*distinct_flags)
    capsys.readouterr()
    router.main([str(run_directory)])
    table = parse_table(capsys.readouterr().out)
    assert table["a"] == table["c"] == ["100.00"] * 3 and table["b"] == ["90.00", "100.00", "90.00"]
    assert read_results_json(run_directory)["accuracy"][-1] == [100] * 3
    summary.main([str(run_directory)])
    table = parse_table(capsys.readouterr().out)
    assert table["lora"][table["Method"].index("Without the label")] == "96.7"


def test_grown_run_fits_new_domain_only_and_question_needs_no_data(
    run_training, distinct_flags, data_directory, tmp_path, capsys
):
    run_directory = run_training(*distinct_flags, "--order", "a,b")
    router.main([str(run_directory)])
    for domain in "ab":
        (data_directory / domain / "train.jsonl").unlink()
    run_training(*distinct_flags)
    capsys.readouterr()
    summary.main([str(run_directory)])
    assert "Without the label" not in capsys.readouterr().out
    router.main([str(run_directory)])
    summaries = json.loads((run_directory / "router.json").read_text())["summaries"]
    assert list(summaries) == list("abc") and summaries["c"].keys() == {
        "token_counts",
        "image_count",
        "mean",
        "covariance",
        "checksum",
    }

    image_path = shutil.copy(data_directory / "c/x.png", tmp_path)
    shutil.rmtree(data_directory)
    capsys.readouterr()
    router.main([str(run_directory), "--image", image_path, "--question", "what is it"])
    assert capsys.readouterr().out == "domain: c\n100.00%  c\n"


@pytest.mark.parametrize("has_checksums", [True, False])
def test_router_file_of_another_run_is_not_used(run_training, distinct_flags, data_directory, capsys, has_checksums):
    run_directory = run_training(*distinct_flags)
    router.main([str(run_directory)])
    if not has_checksums:
        content = json.loads((run_directory / "router.json").read_text())
        for part in (content, *content["summaries"].values()):
            del part["checksum"]
        (run_directory / "router.json").write_text(json.dumps(content))
    (data_directory / "a").rename(data_directory / "x")  # swap the data of a and c
    (data_directory / "c").rename(data_directory / "a")
    (data_directory / "x").rename(data_directory / "c")
    shutil.copytree(run_training(*distinct_flags, out="retrained"), run_directory, dirs_exist_ok=True)
    capsys.readouterr()
    summary.main([str(run_directory)])
    assert "Without the label" not in capsys.readouterr().out
    router.main([str(run_directory)])
    assert parse_table(capsys.readouterr().out)["a"] == ["100.00"] * 3


def test_several_runs_are_routed_and_summary_names_those_left(run_training, distinct_flags, capsys):
    runs = [str(run_training(*distinct_flags, "--seed", seed, out=str(seed))) for seed in range(3)]
    router.main(runs[:2])
    assert capsys.readouterr().out.count("(mean)") == 2
    summary.main(runs)
    assert capsys.readouterr().out.replace("\\", "").endswith(f"python -m extras.router is run on: {runs[2]}\n")


@pytest.mark.parametrize("image_count", [10, 30])
def test_few_images_do_not_overrule_words(model, monkeypatch, image_count):
    """Both domains have the same colours, so only one word tells them apart."""
    directions = torch.randn(15, 15, dtype=torch.float64) * torch.logspace(-1, -2, 15)[:, None] / 2
    splits = {}
    for domain, question, count in (("a", "what shape", image_count), ("b", "what colour", 500)):
        token_ids, text_lengths = model.processor.tokenize_questions([question] * count)
        samples = Mock(token_ids=token_ids, text_lengths=text_lengths, image_paths=[""] * count)
        splits[domain] = samples
    monkeypatch.setattr(
        router, "read_color_statistics", lambda paths, _: torch.randn(len(paths), 15).double() @ directions
    )
    summaries = {domain: router.fit_summary(samples, model.processor) for domain, samples in splits.items()}
    questions = model.processor.tokenize_questions(["what shape", "what colour"] * 100)
    colors = router.read_color_statistics([""] * 200, None)
    assert router.predict_domains(summaries, *questions, colors, model.processor) == ["a", "b"] * 100
