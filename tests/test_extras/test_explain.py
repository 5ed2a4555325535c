"""extras.explain: its figures are those of training, and its picture shows them."""

import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
import torch
from helpers import interrupt_after, parse_table, read_jsonl, write_jsonl

import losses
import train
from extras import joint, plotting
from extras.explain import __main__ as explain
from extras.explain import measurements
from storage.checkpoints import load_model
from storage.results import read_results


@pytest.fixture
def run_explain(capsys, tmp_path, monkeypatch):
    """Return the command's stdout, or its stderr if it exits."""
    monkeypatch.chdir(tmp_path)

    def run_explain(*argv):
        capsys.readouterr()
        try:
            explain.main(list(map(str, argv)))
        except SystemExit:
            return capsys.readouterr().err
        return capsys.readouterr().out

    return run_explain


@pytest.fixture
def hidden_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def test_row_matches_hand_computed_values(build_second_domain_step):
    step, _ = build_second_domain_step()
    logits = torch.eye(2)
    alpha = torch.tensor([3.0, 0.5, 4.0, 0.5])
    outputs = (logits[[0, 0, 1, 1]], logits[[0, 1, 1, 1]], alpha, 4 - alpha)  # the blank image changes answer 1
    inspection = measurements.Inspection(None, step.samples, "a", ["x", "y"], *outputs)
    row = explain.format_row(inspection, {"ce": [1, 2, 3, 4], "scdf": [0, 0, 0.1, 0]})
    assert row == ["b", "2.00", "0.50 to 4.00", "50%", "100%", "100.0%", "25.0%"]


def test_table_needs_no_matplotlib_and_has_alpha_of_training(
    run_training, run_explain, data_directory, hidden_matplotlib, capsys, tmp_path
):
    for domain in "bc":
        write_jsonl(data_directory / domain / "test.jsonl", read_jsonl(data_directory / domain / "train.jsonl"))
    run_directory = run_training("--tau-max", 7, "--lr", 0.02, "--top-k", 1)
    training_output = capsys.readouterr().out
    output = run_explain(run_directory)
    table = parse_table(output)
    assert list(table)[2:] == ["b", "c"] and "pip install matplotlib" in output and not list(tmp_path.glob("*.png"))
    for domain in "bc":
        assert f"{domain}: alpha (Eq. 11) has mean {table[domain][0]} and range {table[domain][1]}" in training_output
        hinge_values = [line["scdf"] for line in read_jsonl(run_directory / "log.jsonl") if line["domain"] == domain]
        assert table[domain][table["Domain"].index("scdf ≠ 0")] == f"{sum(x > 0 for x in hinge_values) / 6:.1%}"
    assert list(parse_table(run_explain(run_directory, "--domain", "B")))[2:] == ["b"]


def test_example_has_distributions_of_eq10_and_tokens_that_training_removes(run_training):
    results = read_results(run_training("--order", "a,b", "--lr", 0.02, "--top-k", 4, "--lambda-l", 0))
    inspection = measurements.inspect_domain(results, "b", None)
    inspection = inspection._replace(alpha=inspection.alpha / 4, beta=4 - inspection.alpha / 4)  # so no q underflows
    student = load_model(results)
    example = measurements.trace_example(inspection, student, 4)
    batch = inspection.samples.load_batch(torch.tensor([4])).to(student.device)
    logits = (student.compute_logits(batch, "a"), load_model(results, 1).compute_logits(batch, "a"))
    divergences = [(teacher * (teacher / student).log()).sum() for teacher, student in (example.irk, example.drk)]
    loss = example.alpha**2 * divergences[0] + example.beta**2 * divergences[1]
    assert loss.item() == pytest.approx(losses.scdl_loss(*logits, example.alpha, example.beta, 2).item(), abs=1e-5)
    assert loss > 1e-3 and example.teacher_answer[0] == example.ranked_answers[0]

    tokens = student.embed_batch(batch)
    corrupted_tokens = train.corrupt_tokens(tokens, student.encode(tokens)[1], 4)
    is_kept = [True, *(not x for x in example.is_word_removed), True, True, *~example.is_patch_removed.flatten()]
    assert corrupted_tokens.attention_mask[0].tolist() == is_kept and is_kept.count(False) == 4


@pytest.mark.parametrize("flags", ["--top-k 30", "--top-c 9 --corrupt random", "--method scdl --top-c 0"])
def test_picture_has_samples_legend_and_terms(run_training, run_explain, data_directory, monkeypatch, tmp_path, flags):
    name = r"$\nope$"
    (data_directory / "a").rename(data_directory / name)
    with interrupt_after(16):  # inside the third domain
        run_training("--order", f"{name},b,c", *flags.split())
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    assert run_explain(tmp_path / "run", "--out", "x.svg").endswith("wrote x.svg\n")
    text = "".join(ElementTree.parse(tmp_path / "x.svg").getroot().itertext())
    assert text.count("teacher, on a blank image") == text.count("Eq. 7 at α") == text.count("Eq. 8 at β") == 4
    assert f"Learning b, while distilling the answers of {name}" in text and "scdl (Eq. 10)" in text
    assert ("removed patch" in text) == ("scdl" not in flags) and "mathdefault" not in text


@pytest.mark.parametrize(
    "out, expected",
    [(None, "default.png"), ("pictures", "pictures/default.png"), ("name", "name.png"), ("x.svg", "x.svg")],
)
def test_picture_is_written_where_message_says(tmp_path, monkeypatch, capsys, out, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pictures").mkdir()
    plotting.write_figure(plotting.Figure, out and Path(out), "default.png")
    assert capsys.readouterr().out == f"wrote {expected}\n" and list(tmp_path.rglob("*.*")) == [tmp_path / expected]


@pytest.mark.parametrize("image_count", [2, 5])
def test_each_shown_sample_has_its_own_image(run_training, data_directory, image_count):
    """The files of train/ are copies of those of test/."""
    images = [f"{split}/{index}.png" for split in ("train", "test") for index in range(image_count)]
    records = [{"image": image, "question": "what", "answer": Path(image).stem} for image in images[:1] * 20 + images]
    write_jsonl(data_directory / "b/test.jsonl", records)
    results = read_results(run_training("--order", "a,b"))
    inspection = measurements.inspect_domain(results, "b", None)
    indices = measurements.select_examples(inspection)
    assert len({inspection.samples.votes[index] for index in indices}) == len(indices) == min(image_count, 4)
    assert inspection.alpha[indices].diff().min() >= 0
    votes = measurements.inspect_domain(results, "b", None, limit=4).samples.votes
    assert len(set(votes)) == len(votes) == min(image_count, 4)


def test_run_with_nothing_to_explain_is_named(run_training, run_explain, train_flags, tmp_path):
    assert "no teacher: train a second domain first" in run_explain(run_training("--order", "a", "--method", "sft"))
    assert "(--method sft) has none of SCD's terms" in run_explain(run_training("--method", "sft"))
    assert "no teacher: choose from b, c" in run_explain(tmp_path / "run", "--domain", "a")
    joint.main([*train_flags, "--out", "joint"])
    assert "is a joint run" in run_explain("joint")
