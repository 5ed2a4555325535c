"""Ways to run commands and functions in other processes."""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import PROJECT_DIRECTORY

ENV = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(PROJECT_DIRECTORY)}
VILT_MODULES = [f"transformers.models.vilt.{name}_vilt" for name in ("modeling", "processing", "image_processing_pil")]
PRELOADED_MODULES = ["pytest", "train", "torch._dynamo", "transformers.models.auto.tokenization_auto", *VILT_MODULES]


def run_python(*args, cwd=PROJECT_DIRECTORY, env=ENV):
    command = [sys.executable, *map(str, args)]
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=280)
    assert process.returncode == 0, process.stderr
    return process


def require_devices(process_count):
    if 0 < torch.cuda.device_count() < process_count:
        pytest.skip(f"needs {process_count} GPUs; CUDA_VISIBLE_DEVICES= runs it on the CPU")


def run_rank(variables, output_directory, function, args):
    os.environ.update(variables)
    torch.set_num_threads(1)
    gc.freeze()
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(output_directory, name), os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    function(*args)


def run_on_ranks(process_count, function, *args, exit_code=0):
    """Call `function` in processes with torchrun's variables, and return their stdout and their stderr.

    They are forked from a server that has imported the libraries, which takes torchrun's processes several seconds.
    """
    require_devices(process_count)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # it outlives the ranks
    shared_variables = {"WORLD_SIZE": process_count, "LOCAL_WORLD_SIZE": process_count, "GROUP_RANK": 0}
    shared_variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    with tempfile.TemporaryDirectory() as output_directory:
        processes = []
        for rank in range(process_count):
            variables = shared_variables | {"RANK": rank, "LOCAL_RANK": rank}
            arguments = ({name: str(value) for name, value in variables.items()}, output_directory, function, args)
            processes.append(context.Process(target=run_rank, args=arguments, daemon=True))
            processes[-1].start()
        for process in processes:
            process.join(timeout=280)
            process.kill()
        stdout, stderr = (Path(output_directory, name).read_text() for name in ("stdout", "stderr"))
    assert all(process.exitcode == exit_code for process in processes), stderr
    return stdout, stderr


def run_torchrun(process_count, *args, **options):
    """Start `process_count` processes on this machine's kind of device, or skip the test."""
    require_devices(process_count)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return run_python(*launcher, "--nproc-per-node", process_count, *args, **options)
