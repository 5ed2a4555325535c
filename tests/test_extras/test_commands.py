"""The optional scripts, except the downloader and the methods."""

import argparse
import random
import re
import shutil
import sys
import zlib
from math import exp, sqrt
from statistics import mean
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
import transformers
from helpers import (
    PROJECT_DIRECTORY,
    assert_same_run,
    interrupt_after,
    parse_flags,
    parse_table,
    read_jsonl,
    read_results_json,
    read_split,
    write_image,
    write_jsonl,
)
from PIL import Image
from processes import ENV, run_python
from pytest import approx
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.optimizer import register_optimizer_step_post_hook

import evaluate
import losses
from extras import analyze, demo, domain_gap, export, figures, joint, minimal, scale, tensorboard_log, toy
from extras.benchmark import trials
from extras.benchmark.__main__ import parse_options
from extras.benchmark.workloads import ProjectWorkloads, StockWorkloads
from model import load_backbone
from support.errors import UserError


def test_toy_scenes_match_published_checksum():
    """docs/results.md was measured on these scenes."""
    checksum = 0
    for domain in toy.DOMAINS:
        rng = random.Random(f"{domain} train")
        for image, pairs in (toy.generate_scene(domain, rng) for _ in range(50)):
            checksum = zlib.crc32(image.tobytes() + repr(pairs).encode(), checksum)
    assert checksum == 4119434403


def test_demo_scd_forgets_less_than_sft(tmp_path, capsys, monkeypatch):
    """One and a half domains, to keep it short. The margins allow for rounding, which differs between CPUs."""
    monkeypatch.setattr(toy, "DOMAINS", toy.DOMAINS[:2])
    flags = ["--out", str(tmp_path), "--seed", "7", "--workers", "0"]
    demo.main([*flags, "--methods", "sft", "--order", "toy-flat"])
    shutil.copytree(tmp_path / "sft", tmp_path / "scd")  # both methods learn the first domain alike
    torch.set_num_threads(2)
    demo.main([*flags, "--train-limit", "all,4000"])
    assert torch.get_num_threads() == 1
    output = capsys.readouterr().out
    assert output.count("after toy-meadow") == 2
    sft, scd = (read_results_json(tmp_path / method)["accuracy"] for method in ("sft", "scd"))
    assert parse_table(output)["scd"] == [f"{mean(scd[1]):.1f}", f"{scd[0][0] - scd[1][0]:.1f}"]
    assert "docs/walkthrough.md" in output and output.endswith(f"python -m extras.explain {tmp_path / 'scd'}\n")
    assert min(sft[0][0], sft[1][1], scd[1][1]) > 70
    assert evaluate.forgetting(sft)[0] > max(15, evaluate.forgetting(scd)[0] + 5)


def test_demo_trains_again_after_code_changes_and_keeps_old_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(toy, "DOMAINS", toy.DOMAINS[:2])
    monkeypatch.setattr(toy, "SPLIT_SIZES", {"train": 64, "test": 8})
    source_directory = tmp_path / "source"
    source_directory.mkdir()
    monkeypatch.setattr(demo.train, "__file__", str(source_directory / "train.py"))

    def run_demo(losses_text):
        (source_directory / "losses.py").write_text(losses_text)
        demo.main(["--out", str(tmp_path), "--methods", "scd", "--epochs", "1"])
        return read_jsonl(tmp_path / "scd/log.jsonl")

    first_log = run_demo("original")
    assert run_demo("original") == first_log and "not trained again" in capsys.readouterr().out
    monkeypatch.setattr(losses, "scdl_loss", lambda z, *_: 0 * z.sum())
    assert run_demo("edited")[-1]["scdl"] == 0 < first_log[-1]["scdl"]
    assert f"moved it to {tmp_path / 'previous/scd-1'}" in capsys.readouterr().out
    (tmp_path / "scd" / demo.CHECKSUM_FILE).unlink()  # as 0.4.0 left it
    run_demo("edited")
    assert read_jsonl(tmp_path / "previous/scd-1/log.jsonl") == first_log and (tmp_path / "previous/scd-2").exists()


def test_demo_does_not_move_run_on_other_data(write_results):
    directory = write_results([[50]], ["clevr"])
    with pytest.raises(UserError, match="other domains than the toy's: change --out"):
        demo.prepare_run_directory(directory, "0")


def test_toy_is_drawn_again_only_by_other_code(tmp_path, monkeypatch):
    monkeypatch.setattr(toy, "SPLIT_SIZES", {"test": 2})
    toy.write_toy(tmp_path)
    shutil.rmtree(tmp_path / "data")
    toy.write_toy(tmp_path)
    assert not (tmp_path / "data").exists()
    monkeypatch.setattr(toy, "__file__", __file__)
    toy.write_toy(tmp_path)
    assert (tmp_path / "data").exists()


def test_minimal_example_runs_beside_losses_alone(tmp_path):
    shutil.copy(PROJECT_DIRECTORY / "losses.py", tmp_path)
    source = (PROJECT_DIRECTORY / "extras/minimal.py").read_text(encoding="utf-8")
    (tmp_path / "minimal.py").write_text(re.sub(r"STEP_COUNT = \d+", "STEP_COUNT = 100", source), encoding="utf-8")
    output = run_python("minimal.py", "--seeds", 2, cwd=tmp_path, env=ENV | {"PYTHONPATH": ""}).stdout
    assert output.count("after domain 3:") == 2 and re.search(r"scdl 0\.\d+, scdf .*, scdc .*, alpha [1-3]\.", output)
    sft_forgetting, scd_forgetting = map(float, re.findall(r"forgetting ([\d.]+)", output))
    assert sft_forgetting > scd_forgetting + 10


def test_minimal_report_has_means_and_standard_errors(capsys):
    matrices = [[[90], [60, 80], [30, 50, 70]], [[80], [60, 90], [40, 60, 80]]]
    minimal.print_report(matrices, [[{"ce": 1, "alpha": 2}], [{"ce": 2, "alpha": 3}]])
    output = capsys.readouterr().out
    assert "after domain 3:  35.0  55.0  75.0" in output and "ce 1.5, alpha 2.5" in output
    assert "average accuracy 55.0 ± 5.0, forgetting 40.0 ± 5.0" in output


def test_minimal_teacher_is_deterministic_under_dropout():
    student = minimal.Model()
    student.mlp.append(torch.nn.Dropout(0.1))
    teacher = minimal.freeze_copy(student)
    questions, images, _ = minimal.generate_samples(0, 8)
    alpha, _ = losses.self_critical_temperatures(teacher(questions, images)[0], teacher(questions, images)[0])
    assert alpha.tolist() == approx([4] * 8) and student.training


def test_joint_training_learns_each_domain_on_its_head(
    train_flags, learnable_flags, run_training, run_evaluate, tmp_path, capsys
):
    flags = [*train_flags, *learnable_flags, "--out", str(tmp_path / "joint")]
    joint.main(flags)
    assert read_results_json(tmp_path / "joint")["accuracy"] == [[100, 100, 100]]
    assert run_evaluate(tmp_path / "joint", "--recompute") == run_evaluate(tmp_path / "joint")
    table = parse_table(run_evaluate(tmp_path / "joint", run_training(*learnable_flags, "--method", "sft")))
    assert table["joint"] == ["1", *["100.00"] * 4, "", ""]
    for order in ("a,b", "a,b,c,d"):
        with pytest.raises(SystemExit):
            joint.main([*flags, "--order", order])
        assert "was run with --order a,b,c" in capsys.readouterr().err


def test_joint_training_resumes_exactly(train_flags, tmp_path):
    config = parse_flags([*train_flags, "--method", "joint", "--out", tmp_path / "run"], [joint.JointStep])
    with interrupt_after(14):
        joint.train_jointly(config)
    for name in ("run", "uninterrupted"):
        joint.main([*train_flags, "--out", str(tmp_path / name)])
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")


def test_analysis_shows_blank_image_accuracy(run_training, learnable_flags, tmp_path, capsys):
    run_directory = run_training(*learnable_flags, "--order", "b")
    capsys.readouterr()
    analyze.main([str(run_directory)])
    table = parse_table(capsys.readouterr().out)
    assert table["(all)"][:2] == ["18", "100.00"] and float(table["(all)"][2]) < 70
    assert (table["what is"][0], table["is it"][0]) == ("12", "6")


@pytest.mark.parametrize("method", ["scd", "lora"])
def test_prediction_scores_average_to_stored_accuracy(run_training, learnable_flags, tmp_path, method):
    run_directory = run_training(*learnable_flags, "--method", method, "--epochs", 2)
    analyze.main([str(run_directory), "--predictions", str(tmp_path / "predictions.jsonl")])
    predictions = read_jsonl(tmp_path / "predictions.jsonl")
    assert list(predictions[0]) == [
        "domain",
        "image",
        "question",
        "answers",
        "prediction",
        "score",
        "blank_image_prediction",
    ]
    accuracies = [100 * mean(item["score"] for item in predictions if item["domain"] == domain) for domain in "abc"]
    assert accuracies == approx(read_results_json(run_directory)["accuracy"][-1])
    with pytest.raises(SystemExit):
        analyze.main([str(run_directory), "--predictions", str(run_directory / "log.jsonl")])
    assert len(read_jsonl(run_directory / "log.jsonl")) == 18


@pytest.mark.parametrize("method", ["scd", "lora"])
def test_export_gives_run_probabilities_in_transformers(run_training, run_evaluate, tmp_path, method):
    run_directory = run_training("--lr", 0.01, "--method", method)
    export.main([str(run_directory), "--domain", "b", "--out", str(tmp_path / "export")])
    exported_model = transformers.ViltForQuestionAnswering.from_pretrained(tmp_path / "export")
    image_path, question = write_image(tmp_path / "x.png", (32, 24)), "what [SEP] " + "red " * 50
    inputs = transformers.ViltProcessor.from_pretrained(tmp_path / "export")(
        Image.open(image_path), question, truncation=True, return_tensors="pt"
    )
    probabilities = exported_model(**inputs).logits[0].softmax(dim=0).tolist()
    lines = [
        line.split("%  ")
        for line in run_evaluate(
            run_directory, "--domain", "b", "--image", image_path, "--question", question
        ).splitlines()
    ]
    expected = {answer: float(percentage) / 100 for percentage, answer in lines}
    assert dict(zip(exported_model.config.id2label.values(), probabilities, strict=True)) == approx(expected, abs=1e-4)
    assert load_backbone(tmp_path / "export").processor.load_patches(image_path).shape[:2] == (3, 4)


def test_tensorboard_events_match_log(run_training):
    run_directory = run_training()
    for _ in range(2):
        tensorboard_log.main([str(run_directory)])
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss/ce")] == approx(
        [line["ce"] for line in read_jsonl(run_directory / "log.jsonl")]
    )
    assert [event.step for event in events.Scalars("accuracy/b")] == [12, 18]


def test_figures_keep_dollars_as_text(run_training, data_directory, tmp_path, monkeypatch, capsys):
    name = r"$\nope$"
    (data_directory / "a").rename(data_directory / name)
    runs = [
        str(run_training("--order", f"{name},b", "--top-k", 30, "--seed", seed, out=f"seed{seed}")) for seed in (0, 1)
    ]
    monkeypatch.setitem(matplotlib.rcParams, "svg.fonttype", "none")
    last_accuracy = f"{read_results_json(tmp_path / 'seed0')['accuracy'][1][1]:.1f}"
    expected_texts = {"curve": ["scd", name], "average": ["scd"], "retention": ["scd"], "matrix": [last_accuracy, name]}
    expected_texts |= {"samples": ["___", name], "attention": ["K = 30", name]}
    for kind, expected in expected_texts.items():
        output_path = tmp_path / f"{kind}.svg"
        figures.main(
            [
                kind,
                *(runs if kind in ("curve", "average", "retention") else runs[:1]),
                "--count",
                "8",
                "--out",
                str(output_path),
            ]
        )
        text = "".join(ElementTree.parse(output_path).getroot().itertext())
        assert all(part in text for part in expected)
    with pytest.raises(SystemExit):
        figures.main(["samples", runs[0], "--domain", name])
    assert "no teacher" in capsys.readouterr().err


def test_mmd_matches_hand_computed_values():
    x, y = torch.tensor([[0.0], [0.0]]), torch.tensor([[3.0]])  # one distance, so it is the median
    assert domain_gap.mmd(x, y) == approx(sqrt(1 + 1 - 2 * exp(-1)))
    assert domain_gap.mmd(x, x) == 0
    x = torch.tensor([[0.0], [1.0]])  # squared distances 1, 4 and 9
    assert domain_gap.mmd(x, y) == approx(sqrt((1 + exp(-1 / 4)) / 2 + 1 - (exp(-9 / 4) + exp(-4 / 4))))


def test_question_features_count_lengths_and_word_classes():
    features = domain_gap.extract_question_features("Is it on the left, or not?")
    assert features[:4] == [7, 26, 18 / 7, 2] and len(features) == 20 and sum(features[4:]) == 7


def test_domain_gap_is_zero_only_for_identical_domains(data_directory, tmp_path, capsys):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path / "resnet")
    (data_directory / "copy").symlink_to(data_directory / "a")
    domain_gap.main(
        ["--order", "a,copy,b", "--data", str(data_directory), "--samples", "10", "--resnet", str(tmp_path / "resnet")]
    )
    rows = list(parse_table(capsys.readouterr().out).values())[2:]
    assert rows[0][1] == rows[1][0] == "0.00"
    assert rows[0][2] == rows[1][2] != "0.00" and rows[2][0] == rows[2][1] != "0.00"


def test_benchmark_implementations_do_same_work(backbone_directory, tmp_path, monkeypatch):
    flags = ["--backbone", str(backbone_directory), "--batch-size", "4", "--steps", "2", "--workers", "0"]
    options = parse_options([*flags, "--compile", "off", "--timed-epochs", "1", "--work", *trials.WORKLOAD_METHODS])
    options.directory = tmp_path
    trials.write_inputs(options)
    stock_loss, project_loss = (
        workloads(options, "fp32").compute_first_loss(trials.perturb_student)
        for workloads in (StockWorkloads, ProjectWorkloads)
    )
    assert project_loss == approx(stock_loss, rel=1e-3)

    step_calls = []
    handle = register_optimizer_step_post_hook(lambda *_: step_calls.append(1))
    for workloads in (StockWorkloads, ProjectWorkloads):
        step_calls.clear()
        workloads(options, "fp32").time_stage()
        assert len(step_calls) == 20
    handle.remove()
    monkeypatch.setattr(trials.os, "environ", dict(trials.os.environ))
    for is_stock in (True, False):
        assert trials.run_trial(options, "fp32", is_stock).keys() == {*trials.WORKLOAD_METHODS, "peak memory"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("domain, record_count", [("clevr", "700"), ("gqa", "943")])
def test_scale_benchmark_loads_generated_annotations(backbone_directory, tmp_path, domain, record_count):
    scale.write_annotations(tmp_path / domain, 0.001)
    assert scale.measure_loading(tmp_path / domain, backbone_directory)[:2] == [domain, record_count]


def test_question_only_floor_falls_back_from_question_to_its_start(tmp_path):
    pairs = {
        "train": [("what is it now", "a"), ("what is it then", "b"), ("what is it then", "b"), *[("why", "c")] * 3],
        "test": [("What is it  now", "a"), ("what is it today", "b"), ("who", "c"), ("why", "a")],
    }
    for split, items in pairs.items():
        write_jsonl(tmp_path / f"{split}.jsonl", [{"image": "x", "question": q, "answer": a} for q, a in items])
    assert analyze.compute_question_only_floor(read_split(tmp_path, "train"), read_split(tmp_path, "test")) == 75


def test_analysis_has_floor_and_own_fields(run_training, learnable_flags, data_directory, tmp_path, capsys):
    records = read_jsonl(data_directory / "a/test.jsonl")
    write_jsonl(
        data_directory / "a/test.jsonl", [item | {"question_id": i, "score": "mine"} for i, item in enumerate(records)]
    )
    flags = [str(run_training("--order", "a")), "--predictions", str(tmp_path / "predictions.jsonl")]
    analyze.main(flags)
    assert "question-only floor: 50.00" in capsys.readouterr().out
    predictions = read_jsonl(tmp_path / "predictions.jsonl")
    assert [(item["question_id"], item["record_score"]) for item in predictions] == [(i, "mine") for i in range(18)]
    (data_directory / "a/train.jsonl").unlink()
    analyze.main(flags)
    assert "question-only floor: unknown" in capsys.readouterr().out


def test_model_card_example_gives_run_predictions(run_training, data_directory, tmp_path, monkeypatch):
    """Within each pair of images, Pillow's convert("RGB") gives the same pixels."""
    gradient = np.tile(np.linspace(1000, 60000, 24).astype(np.uint16), (24, 1))
    images = [Image.fromarray(gradient), Image.fromarray(gradient.T)]
    images += [Image.new("RGBA", (24, 24), (0, 0, 0, alpha)) for alpha in (0, 255)]
    paths = [data_directory / f"a/{index}.png" for index in range(4)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    records = [{"image": path.name, "question": "what", "answer": path.stem} for path in paths] * 6
    for split in ("train", "test"):
        write_jsonl(data_directory / f"a/{split}.jsonl", records)
    run_directory = run_training("--order", "a", "--lr", 0.005, "--epochs", 25)
    assert read_results_json(run_directory)["accuracy"] == [[100]]
    export.main([str(run_directory), "--domain", "a", "--out", str(tmp_path / "export")])
    monkeypatch.chdir(tmp_path / "export")
    monkeypatch.syspath_prepend(tmp_path / "export")
    example = {}
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "export/README.md").read_text(), re.DOTALL)[1], example)
    assert [example["answer_question"](path, "what") for path in paths] == list("0123")


def test_model_card_names_base_model_and_no_pipeline(backbone_directory):
    card = export.format_model_card("dandelin/vilt-b32-mlm")
    assert "\nbase_model: dandelin/vilt-b32-mlm\n" in card and "pipeline" not in card
    card = export.format_model_card(str(backbone_directory))
    assert "base_model" not in card and backbone_directory.name in card and str(backbone_directory) not in card


def test_bounds_are_drawn_and_lines_differ_without_color(write_results):
    runs = [write_results([[80], [60, 70]], "ab", method) for method in ("sft", "scd")]
    runs += [write_results([[90, 50]], "ab", "joint"), write_results([[84]], "a", "sft")]
    args = argparse.Namespace(runs=runs, reference=[write_results([[64]], "b", "sft")])
    lines = figures.plot_average(args).axes[0].lines
    curves = {line.get_label(): list(line.get_ydata()) for line in lines}
    assert curves == {"sft": [80, 65], "scd": [80, 65], "joint": [90, 70], "Reference": [84, 74]}
    assert len({line.get_marker() for line in lines}) == len({line.get_linestyle() for line in lines}) == 4
    assert [list(line.get_ydata()) for line in figures.plot_curve(args).axes[0].lines[2:]] == [[90, 90], [84, 84]]
    assert [list(line.get_ydata()) for line in figures.plot_retention(args).axes[0].lines[1:]] == [
        [0, -20],
        [0, 0],
        [0, 0],
    ]
