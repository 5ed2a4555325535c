import os

os.environ["HF_HUB_OFFLINE"] = "1"

import gc
import hashlib
import json
import shutil
import signal
from pathlib import Path

import filelock
import pytest
import torch
from helpers import ORDER, parse_flags, read_split, write_domain, write_jsonl

import evaluate
import train
from data import build_samples
from extras import baselines, toy
from model import load_backbone
from storage.log import FLUSH_INTERVALS
from storage.run import Run
from support.config import PAPER_DOMAINS
from support.distributed import get_device
from support.flags import get_settings

# Tests send these signals to their own process. A background job inherits SIGINT as ignored, and nohup SIGHUP.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

TRAIN_FLAGS = "--order a,b,c --epochs 2 --batch-size 6 --top-k 2 --top-c 2 --precision fp32 --workers 0"

gc.set_threshold(100_000)
torch.set_num_threads(1)
if not torch.cuda.is_available():  # torch's function also formats a stack trace for each absent kind of accelerator
    torch.manual_seed = torch.default_generator.manual_seed
torch.backends.cudnn.allow_tf32 = False  # for stock ViLT's convolution, which float32 results are compared with


@pytest.fixture(autouse=True)
def freeze_earlier_objects():
    """Training collects garbage after each domain, which is slow if it must visit all of torch and transformers."""
    gc.freeze()
    yield
    gc.collect()


@pytest.fixture(autouse=True)
def seed_global_generator():
    torch.manual_seed(0)


@pytest.fixture(params=[1, 10], ids=["CPU interval", "GPU interval"])
def flush_interval(request, monkeypatch):
    """Each device's number of steps between two reads of the losses, on whichever device the test has."""
    for device_type in FLUSH_INTERVALS:
        monkeypatch.setitem(FLUSH_INTERVALS, device_type, request.param)
    return request.param


@pytest.fixture(scope="session")
def backbone_directory(tmp_path_factory):
    """For whole runs: two layers, since the last has a forward pass of its own."""
    directory = tmp_path_factory.mktemp("backbone")
    toy.write_backbone(directory, hidden_size=16, intermediate_size=32, num_hidden_layers=2)
    return directory


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """The backbone of `model`. It also has a layer that is neither the first nor the last."""
    directory = tmp_path_factory.mktemp("model")
    toy.write_backbone(directory, hidden_size=16, intermediate_size=32, num_hidden_layers=3)
    return directory


@pytest.fixture
def model(model_directory):
    return load_backbone(model_directory, "fp32")


@pytest.fixture(scope="session")
def session_data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    for seed, name in enumerate(ORDER):
        write_domain(directory / name, seed, test_image_count=7)
    return directory


@pytest.fixture
def data_directory(session_data_directory, tmp_path):
    """A copy of the domains a, b and c that the test may modify."""
    return shutil.copytree(session_data_directory, tmp_path / "data")


@pytest.fixture
def train_flags(request, backbone_directory, session_data_directory):
    """Three domains, two epochs of three steps each. The data is the test's own copy, if it has one."""
    has_copy = "data_directory" in request.fixturenames
    data_directory = request.getfixturevalue("data_directory") if has_copy else session_data_directory
    return ["--data", str(data_directory), "--backbone", str(backbone_directory), *TRAIN_FLAGS.split()]


@pytest.fixture
def run_training(train_flags, tmp_path):
    """Train in this process, and return the run directory."""

    def run_training(*extra_flags, out="run", methods=baselines.METHODS):
        with Run(parse_flags([*train_flags, "--out", tmp_path / out, *extra_flags], methods)) as run:
            train.train_sequence(run)
        return tmp_path / out

    return run_training


@pytest.fixture(scope="session")
def get_direct_run(backbone_directory, session_data_directory, tmp_path_factory):
    """Return the directory of an uninterrupted run on the unchanged domains. All tests share it, so only read it."""
    base_directory = tmp_path_factory.getbasetemp()
    shared_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    input_flags = ["--data", session_data_directory, "--backbone", backbone_directory]

    def get_direct_run(*extra_flags):
        flags = [*TRAIN_FLAGS.split(), *extra_flags]
        name = hashlib.sha256(json.dumps(get_settings(parse_flags(flags))).encode()).hexdigest()[:16]
        with filelock.FileLock(shared_directory / f"{name}.lock"):
            if not (shared_directory / name).exists():
                directory = tmp_path_factory.mktemp("direct")
                with Run(parse_flags([*flags, *input_flags, "--out", directory])) as run:
                    train.train_sequence(run)
                directory.rename(shared_directory / name)
        return shared_directory / name

    return get_direct_run


@pytest.fixture
def learnable_flags(data_directory):
    """Rewrite each domain so that its answers follow from the image: a0 for image 0, a1 for image 1."""
    questions = ["what is it", "is it red", "what is red"]
    for domain in ORDER:
        records = [
            {"image": f"train/{index % 2}.png", "question": questions[index % 3], "answer": f"{domain}{index % 2}"}
            for index in range(18)
        ]
        for split in ("train", "test"):
            write_jsonl(data_directory / domain / f"{split}.jsonl", records)
    return ["--lr", "0.005", "--epochs", "12"]


@pytest.fixture
def write_results(tmp_path):
    """Write a results.json, and return its directory."""

    def write_results(accuracy, order=PAPER_DOMAINS, method="scd", seed=0, checksums=(), fields=(), **settings):
        directory = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        directory.mkdir()
        content = dict(format=1, order=list(order), method=method, seed=seed, settings=settings, accuracy=accuracy)
        (directory / "results.json").write_text(json.dumps(content | {"checksums": dict(checksums)} | dict(fields)))
        return directory

    return write_results


@pytest.fixture
def run_evaluate(capsys):
    """Run evaluate.py in this process, and return its stdout, or its stderr if it exits with 1."""

    def run_evaluate(*argv):
        capsys.readouterr()
        try:
            evaluate.main(list(map(str, argv)))
        except SystemExit as error:
            assert error.code == 1
            return capsys.readouterr().err
        return capsys.readouterr().out

    return run_evaluate


@pytest.fixture
def build_second_domain_step(model, train_flags):
    """Return a method's step on domain b, whose student differs from its teacher, and a batch."""

    def build_second_domain_step(*extra_flags, memory=(), methods=baselines.METHODS):
        config = parse_flags([*train_flags, *extra_flags], methods)
        samples = build_samples(read_split(Path(config.data, "b"), "train"), model.processor, 0)
        model.add_head("a", list("vwxyz"))
        step = train.build_step(model, samples, config, dict(memory))
        train.run_teacher(step)
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn(parameter.shape).to(parameter.device)
        return step, samples.load_batch(torch.tensor([19, 3, 18, 0, 7, 1])).to(get_device())

    return build_second_domain_step
