"""Background threads that build batches, and the cache of resized images.

Decoding and resizing release the GIL, so threads suffice. Unlike worker processes they start at once, share one
cache, need no shared memory and end with the process.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from torch import Tensor

from support.distributed import get_cpu_count, get_device, get_local_world_size, select_device

MAX_DEFAULT_WORKER_COUNT = 12
RESERVED_BYTES = 4 * 10**9  # of each process, for everything but the cache
MIN_CACHE_BYTES = 2**26


def get_default_worker_count() -> int:
    """On a CPU, worker threads would only take cores from the model."""
    return min(get_cpu_count(), MAX_DEFAULT_WORKER_COUNT) if get_device().type == "cuda" else 0


def read_cgroup_limits(membership_path: Path, mount_directory: Path) -> list[int]:
    """Return the memory limits in bytes of this process's cgroups and their ancestors, in cgroup v1 and v2."""
    limits = []
    for line in membership_path.read_text().splitlines() if membership_path.exists() else []:
        _, controllers, group = line.split(":", 2)
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group_path = Path(group.lstrip("/"))
        for ancestor in (group_path, *group_path.parents):
            limit_path = mount_directory / controllers / ancestor / file_name
            if limit_path.exists() and (text := limit_path.read_text().strip()).isdigit():
                limits.append(int(text))
    return limits


def get_cache_bytes(cache_gb: float | None) -> int:
    """Return --cache-gb in bytes. The default is half of this process's part of the memory, after RESERVED_BYTES."""
    if cache_gb is not None:
        return int(cache_gb * 1e9)
    cgroup_limits = read_cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    process_bytes = min([psutil.virtual_memory().available, *cgroup_limits]) // get_local_world_size()
    return max((process_bytes - RESERVED_BYTES) // 2, MIN_CACHE_BYTES)


class ImageCache:
    """Keeps the first `capacity_bytes` of images. Under shuffling, no eviction policy has a higher hit rate."""

    def __init__(self, load_patches: Callable[[str], Tensor], capacity_bytes: int) -> None:
        self.load_patches = load_patches
        self.free_bytes = capacity_bytes
        self.patches_by_path: dict[str, Tensor] = {}
        self.lock = threading.Lock()

    def get_patches(self, path: str) -> Tensor:
        if path in self.patches_by_path:
            return self.patches_by_path[path]
        patches = self.load_patches(path)
        with self.lock:
            if patches.nbytes <= self.free_bytes and path not in self.patches_by_path:
                self.patches_by_path[path] = patches
                self.free_bytes -= patches.nbytes
        return patches


def initialize_worker(device: torch.device) -> None:
    select_device(device)  # pinning memory would otherwise create a CUDA context on GPU 0
    torch.set_num_threads(1)  # OpenMP's thread count is per thread, so the main thread keeps its own


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], worker_count: int) -> Iterator[R]:
    """Yield function(item) for each item in order, computing up to `worker_count` results ahead."""
    if worker_count == 0:
        yield from map(function, items)
        return
    thread_count = torch.get_num_threads()
    executor = ThreadPoolExecutor(worker_count, initializer=initialize_worker, initargs=(get_device(),))
    futures: deque[Future[R]] = deque()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > worker_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # restores the default for threads that start later
