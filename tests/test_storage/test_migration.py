"""Runs that earlier releases stored. Never regenerate the archives."""

import json
import zipfile
from dataclasses import dataclass

import pytest
import torch
from helpers import (
    ORDER,
    PROJECT_DIRECTORY,
    interrupt_after,
    parse_table,
    read_jsonl,
    read_results_json,
    write_domain,
    write_image,
    write_jsonl,
)

import losses
import train
from extras import router
from extras.methods.ewc import EWC, EWCConfig
from extras.router_file import read_routed_accuracies
from storage.comparison import build_run_labels
from storage.results import read_results
from support.config import declare_flag
from support.errors import UserError

FORMAT_1_FLAGS = ["--method", "ewc", "--weight", 100, "--backbone", "gone"]


@pytest.fixture
def data_directory(tmp_path):
    """The domains that the stored runs were trained on. They have more test images than those of other tests."""
    for seed, name in enumerate(ORDER):
        write_domain(tmp_path / "data" / name, seed)
    return tmp_path / "data"


@pytest.fixture
def format_1_run(tmp_path, data_directory):
    """An EWC run, stopped inside b. Requesting `data_directory` makes `train_flags` name its domains."""
    with zipfile.ZipFile(PROJECT_DIRECTORY / "tests/format-1-run.zip") as archive:
        archive.extractall(tmp_path / "run")
    return tmp_path / "run"


def test_format_1_run_opens_and_resumes(format_1_run, run_training, run_evaluate, data_directory, tmp_path):
    assert run_evaluate(format_1_run, "--recompute", "--data", data_directory) == run_evaluate(format_1_run)
    answers = run_evaluate(
        format_1_run, "--domain", "a", "--image", write_image(tmp_path / "x.png"), "--question", "what"
    )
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


def test_0_2_run_resumes_and_grows_under_its_own_rules(run_training, run_evaluate, data_directory, tmp_path):
    """An scd-plus run on a,b with --validation-size 5 and --train-limit 12,all, stopped inside b's second epoch.

    The expected values are those that 0.2.0 gave when it continued the run.
    """
    with zipfile.ZipFile(PROJECT_DIRECTORY / "tests/format-1-run-0.2.0.zip") as archive:
        archive.extractall(tmp_path / "run")
    for path in data_directory.glob("*/*.jsonl"):  # two questions an image, with padded votes and trailing zeros
        records = [
            {"image": f"{path.stem}/{i // 2}.png", "question": item["question"], "answers": [answer] + [""] * 9}
            for i, (item, answer) in enumerate(
                zip(read_jsonl(path), ["3.1", "3.10", "9.30", "x", "y"] * 8, strict=False)
            )
        ]
        write_jsonl(path, records)
    flags = ["--method", "scd-plus", "--backbone", "gone", "--validation-size", 5, "--lr", 0.01]
    run_training(*flags, "--order", "a,b")
    run_directory = run_training(*flags)

    results = read_results_json(run_directory)
    assert results["settings"]["train_limit"] == [12, None, None]
    assert results["checksums"]["validation"] == [90304015, 2705210503, 3350658845]
    assert results["accuracy"][-1] == pytest.approx([12.973, 12.973, 5.676], abs=1e-3)
    assert results["validation_accuracy"][-1] == [18, 18, 6]
    log = read_jsonl(run_directory / "log.jsonl")
    assert len(log) == 12 and (log[-1]["ce"], log[-1]["scdl"]) == pytest.approx((1.349869, 0.002157), rel=2e-3)
    assert run_evaluate(run_directory, "--recompute") == run_evaluate(run_directory)


def test_0_3_run_opens_resumes_and_grows_with_its_split_and_router(
    run_training, run_evaluate, data_directory, tmp_path, capsys
):
    """A lora run on a,b,c with --validation-size 5, stopped inside c, with a router.json of a and b.

    The expected values are those that 0.3.0 gave when it continued the run.
    """
    run_directory = tmp_path / "run"
    with zipfile.ZipFile(PROJECT_DIRECTORY / "tests/format-1-run-0.3.0.zip") as archive:
        archive.extractall(run_directory)
    write_domain(data_directory / "d", seed=3)
    for path in data_directory.glob("*/train.jsonl"):  # each image has two names, which 0.3.0 held out separately
        records = [item | {"image": f"{'./' * (i % 2)}train/{i // 2}.png"} for i, item in enumerate(read_jsonl(path))]
        write_jsonl(path, records)
    for flags in ([], ["--validation"]):
        stored_matrix = run_evaluate(run_directory, *flags)
        assert run_evaluate(run_directory, *flags, "--recompute", "--data", data_directory) == stored_matrix
    results = read_results(run_directory)
    results["order"] = results.finished_domains
    assert read_routed_accuracies(results) == pytest.approx([8.108, 13.514], abs=1e-3)
    stored_summaries = json.loads((run_directory / "router.json").read_text())["summaries"]

    flags = ["--method", "lora", "--rank", 2, "--lr", 0.01, "--validation-size", 5, "--backbone", "backbone"]
    run_training(*flags)
    run_training(*flags, "--order", "a,b,c,d")
    results = read_results_json(run_directory)
    assert results["checksums"]["validation"] == [4136413869, 42216650, 3807305418, 395680093]
    assert results["validation_accuracy"][-1] == [20, 0, 0, 20]
    losses = [line["ce"] for line in read_jsonl(run_directory / "log.jsonl")]
    assert len(losses) == 16 and (losses[11], losses[15]) == pytest.approx((1.735111, 1.603808), rel=2e-3)

    capsys.readouterr()
    router.main([str(run_directory)])
    assert list(parse_table(capsys.readouterr().out))[2:] == [*"abcd", "(mean)"]
    summaries = json.loads((run_directory / "router.json").read_text())["summaries"]
    assert {domain: summaries[domain] for domain in "ab"} == stored_summaries


class Tempered(train.Step):
    name = "tempered"

    def penalty(self, batch, features):
        z, z_hat = self.compute_old_logits(self.t - 1, features, self.teacher.recall_features(batch))
        return {"tempered": self.args.lambda_l * losses.lkd_loss(z, z_hat, self.args.tau)}


def test_0_4_runs_that_differ_in_tau_open_resume_grow_and_have_two_rows(
    run_training, run_evaluate, data_directory, tmp_path
):
    """Two runs of Tempered on a,b, stopped inside b. The expected values are from continuing them with 0.4.0."""
    with zipfile.ZipFile(PROJECT_DIRECTORY / "tests/format-1-run-0.4.0.zip") as archive:
        archive.extractall(tmp_path)
    runs = [tmp_path / "tau1", tmp_path / "tau8"]
    labels = ["tempered --tau 1.0", "tempered --tau 8.0"]
    assert build_run_labels(list(map(read_results, runs)), "ab") == labels
    flags = ["--method", "tempered", "--lr", 0.01, "--lambda-l", 5, "--backbone", "backbone"]
    tolerance = 5e-3 if torch.__version__ >= "2.16" else 1e-2  # under torch 2.11, one value is 0.8% off
    for tau, expected in ((1, [0.001698, 0.005957]), (8, [0.001735, 0.005848])):
        options = {"out": f"tau{tau}", "methods": [Tempered]}
        run_directory = tmp_path / f"tau{tau}"
        assert run_evaluate(run_directory, "--recompute", "--data", data_directory) == run_evaluate(run_directory)
        with pytest.raises(UserError, match=f"was run with --tau {tau}.0, not --tau 2.0"):
            run_training(*flags, **options)
        run_training(*flags, "--tau", tau, "--order", "a,b", **options)
        log = read_jsonl(run_training(*flags, "--tau", tau, **options) / "log.jsonl")
        assert [line["tempered"] for line in log[11::6]] == pytest.approx(expected, rel=tolerance)
    assert list(parse_table(run_evaluate(*runs)))[2:] == labels


def remove_data_rules(run_directory):
    results = read_results_json(run_directory)
    del results["settings"]["data_rules"]
    (run_directory / "results.json").write_text(json.dumps(results))


def test_0_3_run_with_input_that_is_now_refused_grows(run_training, data_directory, tmp_path):
    for path in data_directory.glob("*/*.jsonl"):
        write_jsonl(path, [item | {"answer": ["tea", "green tea"]} for item in read_jsonl(path)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("support.dataset_layouts.check_answers", lambda *_: None)
        results = read_results_json(run_training("--order", "a,b", "--method", "replay"))
    del results["defaults"]
    results["settings"] |= {"data_rules": 2, "replay_fraction": 10.0}
    (tmp_path / "run/results.json").write_text(json.dumps(results))
    assert read_results_json(run_training("--method", "replay", "--replay-fraction", 1))["accuracy"][-1] == [100] * 3
    assert torch.load(tmp_path / "run/3-c.pt")["answers"]["c"] == ["tea"]


def test_run_that_read_list_text_as_one_answer_grows(run_training, data_directory, tmp_path):
    for path in data_directory.glob("*/*.jsonl"):
        write_jsonl(path, [item | {"answer": "['tea', 'green tea']"} for item in read_jsonl(path)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("support.records.parse_list_text", lambda *_: None)
        remove_data_rules(run_training("--order", "a"))
    assert read_results_json(run_training())["accuracy"][-1] == [100] * 3
    assert torch.load(tmp_path / "run/3-c.pt")["answers"]["c"] == ["['tea', 'green tea']"]


@pytest.mark.parametrize("is_shared", [False, True])
def test_head_with_unnormalized_answers_continues(run_training, data_directory, tmp_path, is_shared):
    """In a head that 0.1.0 began, "true" and "yes" are two outputs."""
    records = read_jsonl(data_directory / "a/train.jsonl")
    answers = ["True", True, "x"]
    write_jsonl(data_directory / "a/train.jsonl", [item | {"answer": answers[i % 3]} for i, item in enumerate(records)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("support.answers.normalize_answer", str)
        if is_shared:
            results = read_results_json(run_training("--epochs", 3, "--order", "a", "--method", "sft"))
            del results["checksums"]["train_content"]
            (tmp_path / "run/results.json").write_text(json.dumps(results))
        else:
            with interrupt_after(4):
                run_training("--epochs", 3)
            state = torch.load(tmp_path / "run/resume.pt")
            del state["normalized_labels"], state["content_checksum"], state["batch_index"], state["generator_states"]
            torch.save(state, tmp_path / "run/resume.pt")
    remove_data_rules(tmp_path / "run")
    with interrupt_after(4):
        run_training("--epochs", 3)
    assert torch.load(run_training("--epochs", 3) / "3-c.pt")["answers"]["a"] == ["yes", "x", "yes"]
