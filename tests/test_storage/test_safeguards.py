"""Commands that would give a wrong result or damage a run are refused, and the advised remedy works."""

import errno
import json
import re
import resource
import shutil
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    assert_same_run,
    interrupt_after,
    read_all_files,
    read_jsonl,
    read_results_json,
    write_image,
    write_jsonl,
)

import losses
import train
from storage import image_checks
from support.distributed import resolve_precision
from support.errors import UserError


def test_changed_setting_is_refused_by_name(run_training):
    run_directory = run_training("--order", "a,b")
    original_files = read_all_files(run_directory)
    changes = "--lr 0.1,--seed 1,--method sft,--epochs 3,--batch-size 4,--lambda-f 1,--top-k 5,--precision bf16"
    changes += ",--train-limit 9,--backbone x,--validation-size 2"
    for change in [*changes.split(","), "--order b,a", "--order a", "--order a,c,b"]:
        with pytest.raises(UserError, match=f"was run with {change.split()[0]} "):
            run_training(*change.split())
    assert read_all_files(run_directory) == original_files
    (run_directory / "results.json").unlink()
    with pytest.raises(UserError, match="holds checkpoints"):
        run_training()


def test_refusal_prints_flags_that_resume_run(run_training):
    run_training("--order", "a,b", "--lr", 0.01, "--train-limit", "12,all")
    with pytest.raises(UserError) as error:
        run_training("--order", "a,b", "--train-limit", "all")
    stored_flags = re.search("was run with (.*), not", str(error.value))[1].replace(" and ", " ")
    assert stored_flags == "--lr 0.01 --train-limit 12,all"
    run_training("--order", "a,b", *stored_flags.split())


@pytest.mark.parametrize(
    ("capabilities", "expected_precision"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True}, "bf16"),
        ({"cpu_name": "AMD EPYC"}, "fp32"),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, "bf16"),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True}, "fp32"),
    ],
)
def test_auto_precision_is_faster_one_on_cpu(monkeypatch, capabilities, expected_precision):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert resolve_precision("auto") == expected_precision


def test_auto_precision_continues_stored_precision(run_training):
    for precision in ("fp32", "bf16"):
        run_training("--order", "a", "--precision", precision, out=precision)
        grown_run = run_training("--order", "a,b", "--precision", "auto", out=precision)
        assert read_results_json(grown_run)["settings"]["precision"] == precision


def change_answer(domain_directory, split):
    records = read_jsonl(domain_directory / f"{split}.jsonl")
    write_jsonl(domain_directory / f"{split}.jsonl", [records[0] | {"answer": records[1]["answer"]}, *records[1:]])


def add_tied_vote(domain_directory, split):
    records = read_jsonl(domain_directory / f"{split}.jsonl")
    records[0]["answers"] = [records[0]["answer"], "other"]
    write_jsonl(domain_directory / f"{split}.jsonl", records)


def change_image(domain_directory, split):
    write_image(domain_directory / split / "0.png", seed=999)


@pytest.mark.parametrize("change_split", [change_answer, add_tied_vote, change_image])
def test_changed_data_is_refused(run_training, run_evaluate, data_directory, tmp_path, change_split):
    finished_run = run_training("--order", "a,b", out="finished")
    with interrupt_after(10):
        run_training()
    original_files = read_all_files(finished_run)
    for domain, split in (("a", "test"), ("b", "train")):
        other_directory = shutil.copytree(data_directory, tmp_path / f"other-{split}")
        change_split(other_directory / domain, split)
        with pytest.raises(UserError, match=f"--data: the {split}.* of {domain} "):
            run_training("--data", other_directory)
        with pytest.raises(UserError, match=f"--data: the {split}.* of {domain} "):
            run_training("--order", "a,b", "--data", other_directory, out="finished")
    assert "error: --data: the test" in run_evaluate(finished_run, "--recompute", "--data", tmp_path / "other-test")
    assert read_all_files(finished_run) == original_files

    (tmp_path / "run/resume.pt").unlink()  # the advised remedy
    assert len(read_jsonl(run_training("--data", tmp_path / "other-train") / "log.jsonl")) == 18


def test_image_replaced_in_place_is_refused(run_training, data_directory):
    run_training("--order", "a")
    change_image(data_directory / "a", "test")
    with pytest.raises(UserError, match="--data: the test questions, answers or images of a"):
        run_training()


def test_second_command_on_same_directory_is_refused(run_training):
    messages = []

    class CompetingStep(train.Step):
        name = "competing"

        def end_domain(self):
            with pytest.raises(UserError) as error:
                run_training("--method", "competing", "--order", "a", methods=[PlainStep])
            messages.append(str(error.value))

    class PlainStep(train.Step):
        name = "competing"

    run_directory = run_training("--method", "competing", "--order", "a", methods=[CompetingStep])
    assert messages[0].startswith("another command is writing") and messages[0].endswith(
        f"delete {run_directory}/run.lock"
    )
    assert len(read_jsonl(run_directory / "log.jsonl")) == 6


@pytest.mark.parametrize("name", ["1-a.pt", "resume.pt"])
def test_corrupt_checkpoint_is_refused(run_training, tmp_path, name):
    with interrupt_after(10):
        run_training()
    path = tmp_path / "run" / name
    content = bytearray(path.read_bytes())
    tensor_offset = content.index(
        torch.load(path, map_location="cpu")["model" if name == "1-a.pt" else "step"].popitem()[1].numpy().tobytes()
    )
    content[tensor_offset : tensor_offset + 8] = bytes(8)
    path.write_bytes(content)
    with pytest.raises(UserError, match=f"{name} is corrupt .wrong CRC"):
        run_training()


@pytest.mark.parametrize("finite_step_count", [0, 4])  # before and after the first resume.pt
def test_diverged_run_restarts_with_lower_lr(run_training, get_direct_run, monkeypatch, finite_step_count):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="repeat the command with a lower --lr"):
        patch.setattr(
            train, "get_lr_multiplier", lambda step_index, *_: 1e-13 if step_index < finite_step_count else 1e9
        )
        run_training("--lr", 1e9)
    assert_same_run(run_training(), get_direct_run())


def test_non_finite_loss_is_named_and_never_saved(run_training, monkeypatch, flush_interval):
    run_directory = run_training("--order", "a")
    monkeypatch.setattr(losses, "scdf_loss", lambda f, *_: f.sum() * torch.nan)
    with pytest.raises(UserError, match="the scdf loss is nan at step 1 of b: .* a new --out"):
        run_training()
    assert [path.name for path in run_directory.glob("*.pt")] == ["1-a.pt"]
    assert len(read_jsonl(run_directory / "log.jsonl")) == 6


def test_non_finite_last_update_is_never_saved(run_training, monkeypatch, tmp_path):
    monkeypatch.setattr(train, "get_lr_multiplier", lambda step_index, *_: 1e300 if step_index == 2 else 1)
    with pytest.raises(UserError, match="weights are not finite"):
        run_training()
    assert not list((tmp_path / "run").glob("*.pt"))


@pytest.mark.parametrize("step_count, size_limit, name", [(10, 40_000, "resume.pt"), (0, 2000, "backbone")])
def test_full_disk_is_reported_and_loses_nothing(
    run_training, get_direct_run, tmp_path, capsys, step_count, size_limit, name
):
    """capsys keeps the output out of pytest's capture file, to which the size limit applies too."""
    with interrupt_after(step_count):
        run_training()
    original_checkpoints = {path: path.read_bytes() for path in tmp_path.glob("run/*.pt")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(UserError, match=f"cannot write .*{name}"):
            run_training()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.glob("run/*.pt*")} == original_checkpoints
    assert_same_run(run_training(), get_direct_run())


def test_all_missing_and_invalid_files_are_reported_before_first_step(run_training, data_directory, tmp_path):
    truncated_path = data_directory / "c/test/3.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:100])
    (data_directory / "b/train/1.png").write_bytes(b"")
    jpeg_bytes = write_image(tmp_path / "x.jpg", (200, 200)).read_bytes()
    (data_directory / "c/test/4.png").write_bytes(jpeg_bytes[:-200])
    for name in ("a/train/0.png", "a/test/0.png"):
        (data_directory / name).unlink()
    (data_directory / "b/test.jsonl").write_text("{")
    with pytest.raises(UserError) as error:
        run_training()
    names = ["a/train/0.png", "a/test/0.png", "b/test.jsonl", "b/train/1.png", "c/test/3.png", "c/test/4.png"]
    assert all(name in line for name, line in zip(names, str(error.value).splitlines()[1:], strict=True))
    assert not (tmp_path / "run").exists()


def test_resume_verifies_only_changed_images(run_training, data_directory, monkeypatch):
    with interrupt_after(10):
        run_training()
    write_image(data_directory / "c/train/2.png", seed=999)
    opened_paths = []
    open_image_file = image_checks.open_image_file
    monkeypatch.setattr(
        image_checks, "open_image_file", lambda path: opened_paths.append(path) or open_image_file(path)
    )
    with interrupt_after(0):
        run_training("--cache-gb", 0)
    assert opened_paths == [str(data_directory / "c/train/2.png")]


def test_missing_data_is_reported_for_all_domains_before_backbone_loads(run_training, data_directory):
    (data_directory / "a/test/6.png").unlink()
    with pytest.raises(UserError) as error:
        run_training("--order", "gqa,a,vizwiz", "--train-limit", "30,all,50", "--backbone", "nobody/nothing")
    assert "files in gqa, a, vizwiz" in str(error.value) and "a/test/6.png" in str(error.value)
    assert f"python -m extras.download --order gqa,vizwiz --data {data_directory} --train-limit 30,50\n" in str(
        error.value
    )


def test_summary_counts_truncated_unknown_and_unanswerable_questions(run_training, data_directory, capsys):
    changes = [{"question": "red " * 60}, {"question": "猫 猫?"}, {"question": "zzz"}, {"question": "zzz red"}]
    changes += [{"answer": "unseen"}] * 3
    record = read_jsonl(data_directory / "a/test.jsonl")[0]
    write_jsonl(data_directory / "a/test.jsonl", [record | change for change in changes])
    first_record, *records = read_jsonl(data_directory / "a/train.jsonl")
    write_jsonl(data_directory / "a/train.jsonl", [first_record | {"answer": "a4"}, *records])
    run_training("--order", "a")
    lines = capsys.readouterr().out.splitlines()
    assert (
        "a train: 20 of 20 questions, 0 truncated to 40 tokens, 0.0% of tokens are [UNK]; "
        "most frequent answers: 'a4' 25%, 'a1' 20%, 'a2' 20%, 'a3' 20%, 'a0' 15%"
    ) in lines
    unknown_share = (2 + 1 + 1) / (38 + 3 + 1 + 2 + 3 * 2)
    assert (
        f"a test: 7 of 7 questions, 1 truncated to 40 tokens, {unknown_share:.1%} of tokens are [UNK], "
        "3 with answers absent from training, 7 whose image is in training"  # test/0.png is a copy of train/0.png
    ) in lines


def test_summary_counts_used_questions_and_shared_images(run_training, capsys):
    """Test question i has a copy of training image i % 7. Of those images, the subset omits 0 and 3."""
    run_training("--order", "a", "--train-limit", 12)
    pattern = r"a train: 12 of 20 questions.*\na test: 37 of 37 questions.*, 26 whose image is in training"
    assert re.search(pattern, capsys.readouterr().out)


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_run_starts_on_file_system_without_locks(run_training, monkeypatch, capsys, tmp_path, error_number):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.lock").write_text("12345\nanother-node\n")
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(error_number, "no locks")))
    assert len(read_results_json(run_training())["accuracy"]) == 3
    assert capsys.readouterr().out.count("the file system cannot lock") == 1


@pytest.mark.parametrize("content", ["[]", "7", "{"])
def test_invalid_image_cache_is_ignored(run_training, content):
    (run_training("--order", "a") / "verified_images.json").write_text(content)
    assert len(read_results_json(run_training("--order", "a,b"))["accuracy"]) == 2


def test_invalid_entries_of_image_cache_are_ignored(run_training):
    path = run_training("--order", "a") / "verified_images.json"
    path.write_text(json.dumps(dict.fromkeys(json.loads(path.read_text()))))  # real signatures, with null checksums
    assert len(read_results_json(run_training("--order", "a,b"))["accuracy"]) == 2
