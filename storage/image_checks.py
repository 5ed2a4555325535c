"""Decode every image file once before training, and compute its CRC-32."""

import hashlib
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from support.distributed import gather_objects, get_cpu_count, get_rank, get_world_size
from support.errors import MissingDataError, UserError
from support.images import open_image_file
from support.loader import map_in_threads
from support.progress import show_progress

VERIFIED_IMAGES_FILE = "verified_images.json"
FILES_PER_TASK = 64


class ImageVerifier:
    """Skips the files that a run has verified, which it recognizes by a signature of their path, size and times."""

    def __init__(self, run_directory: Path) -> None:
        self.crc_by_signature: dict[str, int] = {}
        with suppress(OSError, ValueError, AttributeError):  # a cache: without a valid one, all files are verified
            entries = json.loads((run_directory / VERIFIED_IMAGES_FILE).read_bytes()).items()
            self.crc_by_signature = {signature: crc for signature, crc in entries if isinstance(crc, int)}
        self.crc_by_path: dict[str, int] = {}
        self.error_by_path: dict[str, UserError] = {}

    def verify_file(self, path: str) -> tuple[str, int] | UserError:
        """Return the file's signature and CRC-32, or why it cannot be used."""
        if not os.path.isfile(path):
            return MissingDataError(f"missing image {path}")
        status = os.stat(path)
        attributes = repr((os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        signature = hashlib.blake2b(attributes.encode(), digest_size=8).hexdigest()
        if signature in self.crc_by_signature:
            return signature, self.crc_by_signature[signature]
        try:
            with open_image_file(path) as image:
                image.draft(None, (1, 1))  # a JPEG is still read to its end, at an eighth of the resolution
                image.load()
        except UserError as error:
            return error
        return signature, zlib.crc32(Path(path).read_bytes())

    def verify_chunk(self, paths: Sequence[str]) -> list[tuple[str, tuple[str, int] | UserError]]:
        return [(path, self.verify_file(path)) for path in paths]

    def verify_files(self, paths: Iterable[str]) -> None:
        """Verify `paths` on all ranks and CPUs, and enter each in `crc_by_path` or `error_by_path`."""
        rank_paths = list(dict.fromkeys(paths))[get_rank() :: get_world_size()]
        chunks = list(itertools.batched(rank_paths, FILES_PER_TASK))
        verified_chunks = map_in_threads(self.verify_chunk, chunks, get_cpu_count())
        outcomes = [item for chunk in show_progress(verified_chunks, "verifying images", len(chunks)) for item in chunk]
        for path, outcome in itertools.chain(*gather_objects(outcomes)):
            if isinstance(outcome, UserError):
                self.error_by_path[path] = outcome
            else:
                signature, crc = outcome
                self.crc_by_signature[signature] = crc
                self.crc_by_path[path] = crc
