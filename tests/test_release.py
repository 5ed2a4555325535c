"""What leaves this repository: the wheel, the documented examples, and files that users have stored."""

import re
import zipfile
from dataclasses import dataclass

import pytest
import torch
from helpers import (
    ENV,
    PROJECT_DIRECTORY,
    interrupt_after,
    read_jsonl,
    read_results_json,
    run_python,
    write_image,
    write_jsonl,
)

import evaluate
from extras.weight_penalties import EWC, EWCConfig
from support.config import declare_flag
from support.errors import UserError

FORMAT_1_FLAGS = ["--method", "ewc", "--weight", 100, "--backbone", "gone"]


def test_wheel_works_outside_checkout(train_flags, tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel_path,) = builders.WheelBuilder(str(PROJECT_DIRECTORY)).build(directory=str(tmp_path), versions=["standard"])
    site_directory = tmp_path / "site"
    with zipfile.ZipFile(wheel_path) as archive:
        archive.extractall(site_directory)
    assert {path.name.split("-")[0] for path in site_directory.iterdir()} == {"scd_vqa"}
    expected_names = {"__main__.py", "data.py", "model.py", "losses.py", "train.py", "evaluate.py", "support", "extras"}
    assert {path.name for path in (site_directory / "scd_vqa").iterdir()} == expected_names

    (tmp_path / "evaluate.py").write_text("raise SystemExit('the wrong module')")
    options = {"cwd": tmp_path, "env": ENV | {"PYTHONPATH": str(site_directory)}}
    run_python("-m", "scd_vqa", "baselines", *train_flags, "--method", "ewc", "--out", "run", **options)
    assert "after c" in run_python("-m", "scd_vqa", "evaluate", "run", **options).stdout
    code = "import sys, torch; path = sys.path[:]; from scd_vqa.losses import scdl_loss; print(sys.path == path)"
    assert run_python("-c", code, **options).stdout == "True\n"


@pytest.mark.parametrize("example_index, method", [(0, "cosine"), (1, "margin")])
def test_documented_method_runs(train_flags, tmp_path, monkeypatch, example_index, method):
    examples = re.findall(r"```python\n(.*?)```", (PROJECT_DIRECTORY / "docs/methods.md").read_text(), re.DOTALL)
    monkeypatch.setattr(
        "sys.argv", ["example.py", *train_flags, "--method", method, "--lr", "0.05", "--out", str(tmp_path / "run")]
    )
    exec(examples[example_index], {"__name__": "__main__"})
    assert read_jsonl(tmp_path / "run/log.jsonl")[-1][method] > 0


@pytest.fixture
def format_1_run(tmp_path):
    """An EWC run on conftest's domains, stopped inside b. Never regenerate the archive."""
    with zipfile.ZipFile(PROJECT_DIRECTORY / "tests/format-1-run.zip") as archive:
        archive.extractall(tmp_path / "run")
    return tmp_path / "run"


def test_format_1_run_opens_and_resumes(format_1_run, run_training, run_evaluate, data_directory, tmp_path):
    assert run_evaluate(format_1_run, "--recompute", "--data", data_directory) == run_evaluate(format_1_run)
    answers = evaluate.answer_question(format_1_run, "a", write_image(tmp_path / "x.png"), "what")
    percentage, answer = answers.splitlines()[0].split("%  ")
    assert (float(percentage), answer) == (pytest.approx(33.03, abs=0.02), "a4")
    run_training(*FORMAT_1_FLAGS)
    assert len(read_results_json(format_1_run)["accuracy"]) == 3 and len(read_jsonl(format_1_run / "log.jsonl")) == 18
    assert torch.load(format_1_run / "3-c.pt")["answers"].keys() == set("abc")
    run_training(*FORMAT_1_FLAGS)  # checks the finished run, whose first domain has no content checksum


def test_format_1_run_resumes_after_field_is_added(format_1_run, run_training):
    @dataclass(frozen=True)
    class ExtendedConfig(EWCConfig):
        new_field: int = declare_flag(7, "a later release's flag", "training")

    methods = [type("ExtendedEWC", (EWC,), {"config_class": ExtendedConfig})]
    with pytest.raises(UserError, match="was run with --new-field 7, not --new-field 8"):
        run_training(*FORMAT_1_FLAGS, "--new-field", 8, methods=methods)
    results = read_results_json(run_training(*FORMAT_1_FLAGS, methods=methods))
    assert len(results["accuracy"]) == 3 and results["settings"]["new_field"] == 7


def test_format_1_run_is_checked_on_its_stored_checksums(format_1_run, run_training, data_directory):
    write_jsonl(data_directory / "a/test.jsonl", read_jsonl(data_directory / "a/test.jsonl")[1:])
    with pytest.raises(UserError, match="--data: the test questions"):
        run_training(*FORMAT_1_FLAGS)


def test_half_trained_head_with_unnormalized_answers_resumes(run_training, data_directory, tmp_path):
    """In a resume.pt without `normalized_labels`, "true" and "yes" are two outputs."""
    records = read_jsonl(data_directory / "a/train.jsonl")
    write_jsonl(
        data_directory / "a/train.jsonl",
        [item | {"answer": ["True", True, "x"][index % 3]} for index, item in enumerate(records)],
    )
    with pytest.MonkeyPatch.context() as patch, interrupt_after(4):
        patch.setattr("data.normalize_votes", tuple)
        run_training("--epochs", 3)
    state = torch.load(tmp_path / "run/resume.pt")
    del state["normalized_labels"], state["content_checksum"], state["batch_index"], state["generator_states"]
    torch.save(state, tmp_path / "run/resume.pt")
    with interrupt_after(4):
        run_training("--epochs", 3)
    assert torch.load(run_training("--epochs", 3) / "3-c.pt")["answers"]["a"] == ["true", "x", "yes"]
