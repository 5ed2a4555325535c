"""The real commands under torchrun, on one, two and three processes."""

import functools
import os
import runpy
import signal
import sys
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    ROUNDING_TOLERANCE,
    assert_same_run,
    interrupt_after,
    parse_flags,
    read_results_json,
    write_jsonl,
    write_official_datasets,
)
from processes import run_on_ranks, run_torchrun
from torch.distributed.run import parse_args as parse_torchrun_arguments

import evaluate
import train
from extras import joint
from extras.baselines import METHODS
from storage.log import FLUSH_INTERVALS
from storage.run import Run
from support.distributed import init_distributed, print_once_per_machine
from support.errors import UserError


def test_paper_command_runs_on_official_layouts(backbone_directory, tmp_path):
    write_official_datasets(tmp_path / "data")
    flags = ["--backbone", backbone_directory, "--epochs", 1, "--batch-size", 4, "--precision", "fp32"]
    matrices = []
    for process_count in (1, 2):
        process = run_torchrun(
            process_count, train.__file__, "--order", "clevr,gqa,vizwiz,aqua,vqaab", *flags, cwd=tmp_path
        )
        assert process.stdout.count("after vqaab") == 1
        assert f", {process_count} process" in process.stdout.splitlines()[0]
        run_directory = (tmp_path / "runs/scd-clevr-gqa-vizwiz-aqua-vqaab-seed0").rename(tmp_path / str(process_count))
        assert (run_directory / "5-vqaab.pt").exists()
        matrices.append(read_results_json(run_directory)["accuracy"])
    assert matrices[0] == matrices[1]


def run_commands(commands):
    with init_distributed():
        for flags in commands:
            config = parse_flags(flags, [*METHODS, joint.JointStep])
            if config.method == "joint":
                joint.train_jointly(config)
            else:
                with Run(config) as run:
                    train.train_sequence(run)


@pytest.mark.parametrize("process_count", [2, 3])
def test_every_method_matches_one_process(run_training, get_direct_run, train_flags, tmp_path, process_count):
    """The 37 test samples make two batches, so a third process has none. Half of the runs resume inside an epoch."""
    cases = [["--method", "scd+spd+fkd", "--top-k", "1", "--clip", "0.5"], ["--method", "sft"]]
    cases += [["--method", "scd+lwf+slkd", "--corrupt", "random", "--old-heads", "all"]]
    cases += [["--method", method.name] for method in METHODS]
    for index, case in enumerate(cases):
        if index % 2 == process_count % 2:
            with interrupt_after(10, signal.SIGTERM):
                run_training(*case, out=f"distributed{index}")
    commands = [
        [*train_flags, *case, "--out", str(tmp_path / f"distributed{index}")] for index, case in enumerate(cases)
    ]
    commands.append([*train_flags, "--method", "joint", "--out", str(tmp_path / "distributed-joint")])
    run_on_ranks(process_count, run_commands, commands)
    for index, case in enumerate(cases):
        assert_same_run(tmp_path / f"distributed{index}", get_direct_run(*case), tolerance=ROUNDING_TOLERANCE)
    joint.main([*train_flags, "--out", str(tmp_path / "joint")])
    assert_same_run(tmp_path / "distributed-joint", tmp_path / "joint", tolerance=ROUNDING_TOLERANCE)


def run_baselines_module(flags):
    sys.argv[1:] = flags
    del sys.modules["extras.baselines"]  # or runpy warns that it is already imported
    runpy.run_module("extras.baselines", run_name="__main__")


def test_each_test_sample_counts_once_and_every_flag_is_stored(backbone_directory, data_directory, tmp_path):
    record = {"image": "train/0.png", "question": "what"}
    write_jsonl(data_directory / "a/train.jsonl", [record | {"answer": "right"}] * 8)
    write_jsonl(data_directory / "a/test.jsonl", [record | {"answer": answer} for answer in ["right"] + ["unseen"] * 4])
    expected = dict(data=str(data_directory), backbone=str(backbone_directory), epochs=1, batch_size=3, lr=0.01, clip=2)
    expected |= dict(lambda_l=2, lambda_f=3, weight=4, tau_max=5, tau=6, top_c=1, top_k=2, corrupt="random")
    expected |= dict(old_heads="all", precision="fp32", validation_size=0, weight_decay=0.5, fisher_samples=2)
    flags = [text for key, value in expected.items() for text in (f"--{key.replace('_', '-')}", value)]
    flags += ["--order", "a", "--method", "ewc", "--seed", 3, "--train-limit", 7, "--test-limit", 8]
    flags += ["--workers", 1, "--cache-gb", 1, "--compile", "off"]
    flags = list(map(str, flags))
    # Under Python 3.12, torchrun refuses a script's flag that abbreviates several of its own, such as --log.
    assert parse_torchrun_arguments(["-m", "extras.baselines", *flags]).training_script_args == flags
    run_on_ranks(1, run_baselines_module, [*flags, "--out", str(tmp_path / "1")])
    run_on_ranks(3, run_commands, [[*flags, "--out", tmp_path / "3"]])
    for results in (read_results_json(tmp_path / name) for name in "13"):
        assert results["accuracy"] == [[20]] and results["seed"] == 3
        assert results["settings"] == expected | {"train_limit": [7], "test_limit": [8], "data_rules": 3}


def test_error_on_one_rank_stops_all_with_one_message(train_flags, tmp_path):
    (tmp_path / "file").touch()  # only rank 0 writes, so only it fails
    flags = [*train_flags, "--out", str(tmp_path / "file/run")]
    _, stderr = run_on_ranks(2, functools.partial(train.main, argv=flags), exit_code=1)
    assert stderr.count(f"error: {tmp_path / 'file/run'}: Not a directory") == 1 and "Traceback" not in stderr


def test_batch_size_must_divide_among_processes(run_training, monkeypatch):
    monkeypatch.setattr("storage.startup.get_world_size", lambda: 4)
    with pytest.raises(UserError, match="--batch-size 6 does not divide among 4"):
        run_training()


def train_until_rank_1_is_signalled(flush_interval, flags):
    FLUSH_INTERVALS.update(cpu=flush_interval, cuda=flush_interval)
    update = train.Step.update
    remaining_steps = iter(range(9, -99, -1))

    def signal_and_update(*args):
        if next(remaining_steps) == 0 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)
        update(*args)

    train.Step.update = signal_and_update
    train.main(argv=flags)


@pytest.mark.parametrize("interval, position", [(1, "b at epoch 2, step 2"), (10, "b after its last epoch")])
def test_sigterm_on_one_rank_saves_and_stops_all(
    run_training, get_direct_run, train_flags, tmp_path, interval, position
):
    flags = [*train_flags, "--out", str(tmp_path / "run")]
    _, stderr = run_on_ranks(2, train_until_rank_1_is_signalled, interval, flags, exit_code=128 + signal.SIGTERM)
    assert stderr.count(f"saved {position}") == 1
    assert torch.load(tmp_path / "run/resume.pt")["batch_index"] == (interval == 1)
    assert_same_run(run_training(), get_direct_run(), tolerance=ROUNDING_TOLERANCE)


def test_world_size_without_rank_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit):
        train.main(argv=[])
    assert "WORLD_SIZE is set without RANK" in capsys.readouterr().err


def test_error_is_printed_where_it_arose_whatever_other_machines_do(capsys, monkeypatch):
    store = torch.distributed.HashStore()
    for machine, message in enumerate(["first cause", "second cause"]):
        monkeypatch.setenv("GROUP_RANK", str(machine))
        for _ in range(2):
            print_once_per_machine(message, store)
    print_once_per_machine("without a store", Mock(**{"compare_set.side_effect": torch.distributed.DistStoreError}))
    assert capsys.readouterr().err == "first cause\nsecond cause\nwithout a store\n"


def test_recompute_on_two_processes_prints_stored_matrix_once(get_direct_run, run_evaluate):
    run_directory = get_direct_run("--lr", 0.01)
    stdout, _ = run_on_ranks(2, evaluate.main, [str(run_directory), "--recompute"])
    assert stdout == run_evaluate(run_directory)
