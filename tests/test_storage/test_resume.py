"""Runs that stop, grow, or change their method after the first domain."""

import errno
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    CUDA_BF16_TOLERANCE,
    assert_same_run,
    compute_relative_error,
    interrupt_after,
    read_all_files,
    read_jsonl,
    read_results_json,
)
from processes import run_on_ranks

import train
from support.errors import UserError

RANDOM_FLAGS = ["--corrupt", "random", "--lr", 0.02, "--top-k", 1]  # every step's loss depends on the generator


def find_resuming_lines(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if "resuming" in line]


@pytest.mark.parametrize("step_count, domain, epoch", [(1, "a", 1), (4, "a", 2), (7, "b", 1), (17, "c", 2)])
def test_resume_after_abort_matches_uninterrupted_run(run_training, get_direct_run, capsys, step_count, domain, epoch):
    with interrupt_after(step_count):
        run_training(*RANDOM_FLAGS)
    resumed_run = run_training(*RANDOM_FLAGS)
    assert find_resuming_lines(capsys) == [f"resuming {domain} at epoch {epoch}, step 1"]
    assert_same_run(resumed_run, get_direct_run(*RANDOM_FLAGS))


@pytest.mark.parametrize(
    "signal_number, step_count, positions",
    [
        (signal.SIGTERM, 14, {1: "a at epoch 2, step 4", 10: "a at epoch 2, step 11"}),
        (signal.SIGINT, 10, {1: "a at epoch 1, step 12", 10: "a at epoch 2, step 1"}),
        (signal.SIGHUP, 26, {1: "b at epoch 1, step 4", 10: "b at epoch 1, step 11"}),
        (signal.SIGUSR1, 23, {1: "a after its last epoch", 10: "a after its last epoch"}),
        (signal.SIGTERM, 24, {1: "b at epoch 1, step 1", 10: "b at epoch 1, step 1"}),
    ],
)
def test_signal_saves_at_next_flush(
    run_training, get_direct_run, capsys, flush_interval, signal_number, step_count, positions
):
    flags = [*RANDOM_FLAGS, "--order", "a,b", "--batch-size", 1, "--train-limit", 12, "--lr", 1e-3]
    with interrupt_after(step_count, signal_number) as exception_info:
        run_training(*flags)
    assert exception_info.value.exit_code == 128 + signal_number
    has_unsaved_work = step_count != 24  # a has 24 steps, so that signal arrives before b's first
    expected_message = f"saved {positions[flush_interval]}" if has_unsaved_work else "interrupted"
    assert str(exception_info.value) == f"{expected_message}: repeat the command to resume"
    resumed_run = run_training(*flags)
    assert find_resuming_lines(capsys) == [f"resuming {positions[flush_interval]}"]
    assert_same_run(resumed_run, get_direct_run(*flags), checkpoint_name="2-b.pt")


def test_sighup_stays_ignored_under_nohup(run_training, monkeypatch):
    monkeypatch.setattr(train.Step, "end_domain", lambda _: signal.raise_signal(signal.SIGHUP))
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert len(read_results_json(run_training())["accuracy"]) == 3
    except KeyboardInterrupt:
        pytest.fail("SIGHUP stopped the run")
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


def test_closed_terminal_does_not_prevent_save(run_training, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "sys.stderr", Mock(**{"isatty.return_value": False, "write.side_effect": OSError(errno.EIO, "")})
    )
    with interrupt_after(2, signal.SIGHUP):
        run_training()
    assert torch.load(tmp_path / "run/resume.pt")["epoch"] == 1


def test_long_epoch_saves_periodically(run_training, capsys, monkeypatch, flush_interval):
    monkeypatch.setattr("storage.run.SAVE_INTERVAL_SECONDS", 0)
    with interrupt_after(12):
        run_training("--order", "a", "--batch-size", 1)
    run_training("--order", "a", "--batch-size", 1)
    assert find_resuming_lines(capsys) == [f"resuming a at epoch 1, step {13 if flush_interval == 1 else 11}"]


def test_resume_without_optimizer_state_fails_at_loosest_tolerance(run_training, get_direct_run, monkeypatch):
    """assert_same_run must detect this fault on every device."""
    with interrupt_after(16):
        run_training()
    monkeypatch.setattr(torch.optim.AdamW, "load_state_dict", lambda *_: None)
    assert compute_relative_error(run_training(), get_direct_run(), "3-c.pt") > CUDA_BF16_TOLERANCE


def test_resume_is_exact_with_per_sample_attention(run_training, monkeypatch):
    monkeypatch.setattr("support.attention.PER_SAMPLE_ATTENTION_THRESHOLD", 0)
    with interrupt_after(10):
        run_training("--precision", "bf16")
    assert_same_run(run_training("--precision", "bf16"), run_training("--precision", "bf16", out="uninterrupted"))


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("shares_first_domain", [False, True])
def test_abort_at_every_write_loses_nothing(
    run_training, get_direct_run, monkeypatch, tmp_path, side, shares_first_domain
):
    """Each attempt completes one more write. EWC would show an `end_domain` that is skipped or runs twice."""
    flags = ["--method", "ewc", "--order", "a,b", "--fisher-samples", 3]
    uninterrupted_run = get_direct_run(*flags)
    if shares_first_domain:
        run_training("--method", "sft", "--order", "a")
    replace = Path.replace
    aborted_writes = set()

    def abort_once(temporary_path, path):
        content = temporary_path.read_bytes() if path.suffix == ".json" else b""
        key = (path.name, b"stale_memory" in content, len(read_jsonl(log_path)) if log_path.exists() else 0)
        is_first_attempt = key not in aborted_writes
        aborted_writes.add(key)
        if not is_first_attempt or side == "after":
            replace(temporary_path, path)
        if is_first_attempt:
            raise KeyboardInterrupt

    log_path = tmp_path / "run/log.jsonl"
    monkeypatch.setattr(Path, "replace", abort_once)
    for _ in range(30):
        with suppress(KeyboardInterrupt):
            run_training(*flags)
            break
    assert len(aborted_writes) >= 8
    assert_same_run(log_path.parent, uninterrupted_run, checkpoint_name="2-b.pt")


def train_until_killed(flags):
    with interrupt_after(10, signal.SIGKILL):
        train.main(argv=flags)


def test_resume_after_sigkill_matches_uninterrupted_run(run_training, get_direct_run, train_flags, tmp_path):
    """The killed process held the lock."""
    flags = [*train_flags, "--workers", "2", "--out", str(tmp_path / "run")]
    run_on_ranks(1, train_until_killed, flags, exit_code=-signal.SIGKILL)
    assert torch.load(tmp_path / "run/resume.pt")["stage"] == 2
    assert_same_run(run_training(), get_direct_run())


def test_finished_run_only_prints(run_training, data_directory, capsys):
    original_files = read_all_files(run_training())
    first_output = capsys.readouterr().out
    run_training("--lambda-f", 0.5, "--workers", 3, "--precision", "auto")
    notice, matrix = capsys.readouterr().out.split("\n", 1)
    assert "is already finished, with --train-limit all" in notice and "after c" in matrix and matrix in first_output
    shutil.rmtree(data_directory)
    assert read_all_files(run_training()) == original_files
    output = capsys.readouterr().out
    assert "the stored matrix was not checked" in output and output.endswith(matrix)


def test_grown_run_needs_neither_old_training_data_nor_backbone(
    run_training, data_directory, backbone_directory, tmp_path
):
    backbone_flags = ["--backbone", shutil.copytree(backbone_directory, tmp_path / "own")]
    direct_run = run_training(*backbone_flags, "--train-limit", "12,all,18", out="direct")
    with interrupt_after(3):
        run_training(*backbone_flags, "--order", "a,b", "--train-limit", "12,all")
    shutil.rmtree(tmp_path / "own")
    first_results = read_results_json(run_training(*backbone_flags, "--order", "a,b", "--train-limit", "12,all"))
    for domain in "ab":
        shutil.rmtree(data_directory / domain / "train")
        (data_directory / domain / "train.jsonl").unlink()
    os.rename(data_directory, tmp_path / "moved")
    grown_run = run_training(*backbone_flags, "--train-limit", "12,all,18", "--data", tmp_path / "moved")
    assert_same_run(grown_run, direct_run)
    assert read_results_json(grown_run)["train_seconds"][:2] == first_results["train_seconds"]
    assert read_results_json(grown_run)["checksums"] == read_results_json(direct_run)["checksums"]


@pytest.mark.parametrize(
    "first_method, method",
    [("sft", "scd"), ("sft", "scd-plus"), ("ewc", "scd-plus"), ("sft", "irg"), ("sft", "replay"), ("replay", "lora")],
)
def test_shared_first_domain_matches_direct_run(run_training, get_direct_run, first_method, method):
    run_training("--method", first_method, "--order", "a")
    flags = ["--method", method, "--top-k", 1, "--lambda-l", 2]
    assert_same_run(run_training(*flags), get_direct_run(*flags))


def test_method_that_alters_first_domain_cannot_share_it(run_training):
    class CustomUpdate(train.Step):
        name = "custom"

        def update(self, optimizer):
            optimizer.step()

    run_training("--method", "sft", "--order", "a")
    with pytest.raises(UserError, match="was run with --method sft"):
        run_training("--method", "alasso")
    with pytest.raises(UserError, match="was run with --method sft.*CustomUpdate overrides update without setting"):
        run_training("--method", "custom", methods=[CustomUpdate])
    run_training("--method", "custom", "--order", "a", methods=[CustomUpdate], out="custom")
    with pytest.raises(UserError, match="was run with --method custom.*of custom is not marked as plain"):
        run_training(out="custom")


def test_stored_limits_continue_without_flags(run_training, monkeypatch):
    with interrupt_after(3):
        run_training("--order", "a,b", "--train-limit", 12, "--test-limit", "all,9")
    monkeypatch.setattr("support.flags.PAPER_DOMAINS", ("a", "c"))
    settings = read_results_json(run_training())["settings"]
    assert (settings["train_limit"], settings["test_limit"]) == ([12, 12, 30_000], [None, 9, 5000])


def test_flag_without_effect_is_not_needed_to_resume(run_training, get_direct_run):
    flags = ["--method", "sft"]
    with interrupt_after(10):
        run_training(*flags, "--top-k", 3, "--lambda-f", 2)
    assert_same_run(run_training(*flags, "--tau", 5), get_direct_run(*flags))


def test_unfinished_domain_can_be_dropped(run_training, get_direct_run, run_evaluate, tmp_path):
    expected_run = get_direct_run("--order", "a,b")
    with interrupt_after(16):
        run_training()
    assert "--order a,b to drop the unfinished" in run_evaluate(tmp_path / "run", expected_run)
    with pytest.raises(UserError, match="to drop the unfinished domain, delete .*resume.pt and repeat"):
        run_training("--order", "a,b")
    (tmp_path / "run/resume.pt").unlink()
    assert_same_run(run_training("--order", "a,b"), expected_run, checkpoint_name="2-b.pt")
    assert "Average" in run_evaluate(tmp_path / "run", expected_run)
