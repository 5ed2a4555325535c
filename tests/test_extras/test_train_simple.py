"""extras.train_simple computes what train.py does, and refuses bad input."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch
from helpers import (
    load_weights,
    parse_flags,
    parse_table,
    read_all_files,
    read_jsonl,
    read_split,
    write_image,
    write_jsonl,
)
from processes import run_on_ranks

import losses
import train
from data import build_samples
from extras import train_simple
from extras.stock_vilt import load_stock_vilt
from model import corrupt_tokens

# These move the student far enough for every term to be nonzero.
FLAGS = "--order a,b,c --epochs 3 --batch-size 6 --top-k 1 --lr 0.02 --seed 1 --train-limit 18,all,all --test-limit 35"
ADAM_EPSILON = 1e-3


@pytest.fixture
def common_flags(backbone_directory, data_directory):
    """Both scripts' flags. No image needs resizing, in which their pixels may differ by two grey levels."""
    for index, path in enumerate(sorted(data_directory.rglob("*.png"))):
        write_image(path, [(24, 24), (32, 24), (24, 32)][index % 3], seed=index)
    for path in data_directory.glob("*/*.jsonl"):
        records = read_jsonl(path)
        records[0]["question"] = "red " * 50
        records[1]["question"] = "is [SEP] red"
        write_jsonl(path, records)
    return ["--data", str(data_directory), "--backbone", str(backbone_directory), *FLAGS.split()]


@pytest.fixture
def run_simple(common_flags, tmp_path, capsys):
    """Return the script's stdout, or its stderr if it exits."""

    def run_simple(*flags):
        capsys.readouterr()
        try:
            train_simple.main([*common_flags, "--out", str(tmp_path / "simple"), *map(str, flags)])
        except SystemExit as error:
            assert error.code
            return capsys.readouterr().err
        return capsys.readouterr().out

    return run_simple


@pytest.fixture
def run_full(common_flags, run_training):
    return lambda *flags, **options: run_training(*common_flags, "--top-c", 3, *flags, **options)


@pytest.fixture
def large_adam_epsilon(monkeypatch):
    """Adam scales rounding noise up to whole steps, which train.py avoids by dropping two gradients (docs/paper.md).

    A larger epsilon suppresses that noise in both scripts, so that the smallest terms can be compared too.
    """
    monkeypatch.setattr(torch.optim, "AdamW", functools.partial(torch.optim.AdamW, eps=ADAM_EPSILON))


def assert_same_log(actual_directory, expected_directory, absolute_tolerance=1e-8):
    actual_log, expected_log = (read_jsonl(path / "log.jsonl") for path in (actual_directory, expected_directory))
    assert len(expected_log) == 27
    for line, expected_line in zip(actual_log, expected_log, strict=True):
        assert line.pop("domain") == expected_line.pop("domain")
        scdl, expected_scdl = (item.pop("scdl", 0) for item in (line, expected_line))  # α² enlarges its rounding
        assert scdl == pytest.approx(expected_scdl, rel=1e-3, abs=max(absolute_tolerance, 5e-6))
        assert line == pytest.approx(expected_line, rel=1e-3, abs=absolute_tolerance)


def test_terms_match_train_py_up_to_noise(run_simple, run_full, tmp_path):
    run_simple("--lr", 1e-3)
    assert_same_log(tmp_path / "simple", run_full("--lr", 1e-3), absolute_tolerance=1e-3)


@pytest.mark.parametrize("method", ["sft", "scd"])
def test_terms_and_matrix_match_train_py(run_simple, run_full, run_evaluate, large_adam_epsilon, tmp_path, method):
    output = run_simple("--method", method)
    run_directory = run_full("--method", method)
    assert_same_log(tmp_path / "simple", run_directory)
    assert output.endswith(run_evaluate(run_directory) + "\n")
    for term in ("scdl", "scdf", "scdc"):
        assert any(line.get(term, 0) > 1e-7 for line in read_jsonl(run_directory / "log.jsonl")) == (method == "scd")
    for name in ("1-a.pt", "2-b.pt", "3-c.pt"):
        weights, expected_weights = (load_weights(path, name) for path in (tmp_path / "simple", run_directory))
        torch.testing.assert_close(weights, expected_weights, atol=1e-3, rtol=0)


def test_corrupted_feature_matches_train_py_at_any_top_k(common_flags, model_directory, data_directory, model):
    split = read_split(data_directory / "a", "train")
    sample_indices = torch.arange(6)
    tokens = model.embed_batch(build_samples(split, model.processor).load_batch(sample_indices).to(model.device))
    _, attention = model.encode(tokens)
    vilt, processor = load_stock_vilt(model_directory)
    batch = train_simple.load_batch(processor, split, sample_indices).to(model.device)
    for top_k in (0, 8, 1000):
        expected, _ = model.encode(corrupt_tokens(tokens, attention, top_k))
        _, f_dot = train_simple.run_student(train_simple.Model(vilt).to(model.device), batch, top_k)
        torch.testing.assert_close(f_dot, expected)


def run_with_large_adam_epsilon(main, flags):
    torch.optim.AdamW = functools.partial(torch.optim.AdamW, eps=ADAM_EPSILON)
    main(argv=list(map(str, flags)))


def test_terms_and_matrix_match_train_py_on_two_processes(common_flags, run_evaluate, tmp_path):
    full_flags = [*common_flags, "--precision", "fp32", "--out", tmp_path / "run"]
    run_on_ranks(2, run_with_large_adam_epsilon, train.main, full_flags)
    simple_flags = [*common_flags, "--out", tmp_path / "simple"]
    stdout, _ = run_on_ranks(2, run_with_large_adam_epsilon, train_simple.main, simple_flags)
    assert_same_log(tmp_path / "simple", tmp_path / "run")
    assert stdout.count("after c") == 1 and stdout.endswith(run_evaluate(tmp_path / "run") + "\n")


@pytest.mark.parametrize("swapped_script", ["simple", "full"])
def test_comparison_fails_if_alpha_and_beta_are_swapped(
    run_simple, run_full, large_adam_epsilon, tmp_path, swapped_script
):
    compute_temperatures = losses.self_critical_temperatures
    for name, run_script in (("simple", run_simple), ("full", run_full)):
        with pytest.MonkeyPatch.context() as patch:
            if name == swapped_script:
                patch.setattr(losses, "self_critical_temperatures", lambda *args: compute_temperatures(*args)[::-1])
            run_script()
    with pytest.raises(AssertionError):
        assert_same_log(tmp_path / "simple", tmp_path / "run")


def test_defaults_are_those_of_train_py():
    values = vars(train_simple.parse_flags([]))
    config = parse_flags([])
    assert values.pop("out") == config.out.with_name(f"simple-{config.out.name}")
    assert values == {key: getattr(config, key) for key in values} and len(values) == 11
    assert config.weight_decay == train_simple.WEIGHT_DECAY  # too small for a short run to show


def test_script_is_short_and_independent_of_train_py():
    source = Path(train_simple.__file__).read_text(encoding="utf-8")
    nodes = list(ast.walk(ast.parse(source)))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert "losses" in names and not {name.split(".")[0] for name in names} & {"train", "model", "storage"}
    assert len(source.splitlines()) <= 250


def test_domain_with_one_answer_trains(run_simple, data_directory):
    for path in data_directory.glob("a/*.jsonl"):
        write_jsonl(path, [record | {"answer": "yes"} for record in read_jsonl(path)])
    assert parse_table(run_simple("--epochs", 1))["after c"][0] == "100.00"


def test_other_run_is_never_overwritten(run_simple, run_full, tmp_path):
    run_simple("--epochs", 1)
    for directory in (tmp_path / "simple", run_full("--epochs", 1)):
        original_files = read_all_files(directory)
        assert "is not empty, and this script does not resume" in run_simple("--out", directory)
        assert read_all_files(directory) == original_files


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--order a,b,nowhere", "expected .*nowhere/train.jsonl"),
        ("--method lwf", "invalid choice"),
        ("--epochs 0", "--epochs must be above 0"),
        ("--batch-size 19", "a has 18 training samples, fewer than --batch-size"),
        ("--backbone nobody/nothing", "cannot load --backbone"),
    ],
)
def test_invalid_flag_is_named_and_nothing_is_written(run_simple, tmp_path, flags, message):
    assert re.search(f"error: .*{message}", run_simple(*flags.split()))
    assert not (tmp_path / "simple").exists()


def test_unusable_image_is_named_before_training(run_simple, data_directory, tmp_path):
    path = data_directory / "c/train/3.png"
    path.unlink()
    assert f"error: cannot read image {path}" in run_simple()
    write_image(path, (105, 20))
    assert f"error: transformers cannot resize {path}" in run_simple() and not (tmp_path / "simple").exists()
    write_image(path, (104, 20))
    assert "after c" in run_simple("--epochs", 1)


def test_non_finite_loss_is_named(run_simple):
    assert "error: the loss is nan in epoch 1 of a: use a lower --lr" in run_simple("--lr", 1e30)
