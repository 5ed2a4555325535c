"""Processes and devices. Every function also works in a single process, without a process group."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from support.errors import UserError, describe_exit

INFERENCE_BATCH_SIZES = {"cpu": 32, "cuda": 128}  # a smaller batch leaves a GPU waiting for kernel launches


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def get_local_world_size() -> int:
    """Return the number of processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def get_cpu_count() -> int:
    """Return this process's part of the CPUs that its affinity mask allows."""
    allowed_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(allowed_count // get_local_world_size(), 1)


def get_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def get_device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU (torch finds no usable CUDA GPU)"


def select_device(device: torch.device) -> None:
    """Make `device` the calling thread's current device."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def has_fast_bf16() -> bool:
    """On an Intel CPU only AMX makes bf16 faster than float32: its AVX-512 instructions for bf16 are slower."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    is_intel = "Intel" in capabilities["cpu_name"]
    return bool(capabilities.get("amx_bf16" if is_intel else "avx512_bf16"))


def resolve_precision(precision: str) -> str:
    """Replace "auto" with the faster of "bf16" and "fp32" on this device."""
    if precision != "auto":
        return precision
    return "bf16" if has_fast_bf16() else "fp32"


def print0(text: str) -> None:
    """Print on rank 0 only."""
    if get_rank() == 0:
        print(text, flush=True)


def gather(x: Tensor) -> Tensor:
    """Concatenate every rank's shard `x` of a batch, with gradient.

    All ranks then compute the same loss, so terms that compare samples do not depend on the world size. Each rank
    backpropagates into its own shard, and DDP averages where the sum is needed: the factor on the gradient undoes it.
    """
    if get_world_size() == 1:
        return x
    shards = [torch.empty_like(x) for _ in range(get_world_size())]
    dist.all_gather(shards, x.detach().contiguous())
    shards[get_rank()] = x.detach() + get_world_size() * (x - x.detach())
    return torch.cat(shards)


def gather_objects(value: Any) -> list[Any]:
    """Return every rank's `value`."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def sum_over_ranks(x: Tensor) -> Tensor:
    """Sum `x` over all ranks in place, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(x)
    return x


def shard_batches(sample_indices: Tensor, batch_size: int) -> Sequence[Tensor]:
    """Split `sample_indices` into batches and return this rank's shard of each. A last, partial batch is dropped."""
    batch_count = len(sample_indices) // batch_size
    batches = sample_indices[: batch_count * batch_size].view(batch_count, get_world_size(), -1)
    return batches[:, get_rank()].unbind()


def shard_for_inference(sample_indices: Tensor, batch_size: int | None = None) -> Sequence[Tensor]:
    """Split `sample_indices` into batches and return this rank's batches. Every sample is in exactly one."""
    batches = sample_indices.split(batch_size or INFERENCE_BATCH_SIZES[get_device().type])
    return batches[get_rank() :: get_world_size()]


def wrap_in_ddp(module: nn.Module) -> nn.Module:
    if not dist.is_initialized():
        return module
    return nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True)


def print_once_per_machine(message: str, store: dist.Store) -> None:
    """Print `message`, unless another rank on this machine prints one. No rank returns before that is done."""
    key = f"machine {os.environ.get('GROUP_RANK')}"
    with suppress(RuntimeError):  # the store's host may have exited
        store.compare_set("first error", "", message)
        if store.add(key, 1) > 1:
            store.wait([f"{key} printed"], timedelta(seconds=10))
            return
    print(message, file=sys.stderr, flush=True)
    with suppress(RuntimeError):
        store.set(f"{key} printed", "")


@contextmanager
def init_distributed() -> Iterator[None]:
    """Join torchrun's process group. A user error is printed once on each machine where it arises, and stops the job.

    The other machines fail in their next collective. Under gloo they repeat the message; NCCL aborts them without it.
    """
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield
        return
    required_names = ["RANK", "MASTER_ADDR", "MASTER_PORT"] + ["LOCAL_RANK"] * torch.cuda.is_available()
    if missing_names := [name for name in required_names if name not in os.environ]:
        raise UserError(f"WORLD_SIZE is set without {', '.join(missing_names)}: use torchrun, or unset WORLD_SIZE")
    if torch.cuda.is_available():
        if get_local_world_size() > torch.cuda.device_count():
            raise UserError(f"--nproc-per-node must be at most the GPU count, {torch.cuda.device_count()}")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    try:
        yield
    except (UserError, OSError, KeyboardInterrupt) as error:
        message, exit_code = describe_exit(error)
        print_once_per_machine(message, store)
        os._exit(exit_code)  # a normal exit would wait for the other ranks
    except RuntimeError:  # which gloo raises once another rank has exited
        if not store.check(["first error"]):
            raise
        print_once_per_machine(store.get("first error").decode(), store)
        os._exit(1)
    dist.destroy_process_group()
