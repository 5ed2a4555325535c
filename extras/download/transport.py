"""HTTP and zip transfers for extras.download. A file gets its final name only once it is complete and checked."""

import hashlib
import itertools
import json
import math
import shutil
import threading
import time
import zipfile
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from extras.optional_packages import require_package
from support.errors import UserError
from support.filesystem import get_partial_path, open_atomically

with require_package("remotezip"):
    import remotezip
    import requests
    import urllib3

ATTEMPT_COUNT = 5
RETRY_DELAY_SECONDS = 1.0  # doubled after each failure
MAX_RETRY_AFTER_SECONDS = 300  # the longest Retry-After that is waited for
TIMEOUT_SECONDS = 60
CHUNK_BYTES = 2**16
MAX_CONNECTION_COUNT = 8
MEMBERS_PER_CONNECTION = 500  # each connection reads the zip's directory again
HEADERS = {"Accept-Encoding": "identity"}  # so that sizes and ranges count the file's own bytes
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError)
TRANSFER_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError, remotezip.RemoteZipError, *ZIP_ERRORS)


class RemoteFile(NamedTuple):
    url: str
    size: int  # 0 if the server does not state it
    supports_ranges: bool


def get_retry_after_seconds(response: requests.Response | None) -> float:
    """Return the delay that the server asks for, as seconds or as a date, or 0."""
    if response is not None:
        with suppress(urllib3.exceptions.InvalidHeader):
            return urllib3.Retry().parse_retry_after(response.headers.get("Retry-After", "0"))
    return 0


def call_with_retries[T](
    function: Callable[[], T],
    url: str,
    get_progress: Callable[[], int] = int,
    should_stop: threading.Event | None = None,
) -> T:
    """Call `function` until it succeeds, or fails ATTEMPT_COUNT times in a row without raising `get_progress()`.

    Ctrl-C reaches only the main thread, so another thread needs `should_stop` to end the wait between two attempts.
    """
    failure_count = 0
    best_progress = get_progress()
    while True:
        try:
            return function()
        except TRANSFER_ERRORS as error:
            failure_count = 1 if get_progress() > best_progress else failure_count + 1
            best_progress = max(best_progress, get_progress())
            response = getattr(error, "response", getattr(error.__context__, "response", None))  # remotezip wraps it
            retry_after = get_retry_after_seconds(response)
            if retry_after > MAX_RETRY_AFTER_SECONDS:
                limit = (
                    f"the server asks for a wait of {retry_after:.0f} s, and the limit is {MAX_RETRY_AFTER_SECONDS} s"
                )
                raise UserError(f"cannot download {url} ({limit})") from None
            if getattr(response, "status_code", None) in (401, 403, 404, 410) or failure_count == ATTEMPT_COUNT:
                raise UserError(f"cannot download {url} ({error})") from None
            if retry_after:
                tqdm.write(f"waiting {retry_after:.0f} s, as {url} asks")
            delay_seconds = max(retry_after, RETRY_DELAY_SECONDS * 2 ** (failure_count - 1))
            if should_stop is None:
                time.sleep(delay_seconds)
            elif should_stop.wait(delay_seconds):
                raise UserError(f"stopped downloading {url}") from None


def request_from_offset(url: str, byte_range: str) -> requests.Response:
    response = requests.get(
        url, headers=HEADERS | {"Range": f"bytes={byte_range}"}, stream=True, timeout=TIMEOUT_SECONDS
    )
    response.raise_for_status()
    return response


def probe_url(url: str) -> RemoteFile:
    """Request the first byte, to learn the size and whether the server supports ranges."""
    with call_with_retries(lambda: request_from_offset(url, "0-0"), url) as response:
        supports_ranges = response.status_code == 206
        size = response.headers.get("Content-Range" if supports_ranges else "Content-Length", "").rpartition("/")[2]
        return RemoteFile(url, int(size) if size.isdigit() else 0, supports_ranges)


def get_downloaded_size(path: Path) -> int:
    """Return how many bytes of `path` are on disk, complete or not."""
    return max((file.stat().st_size for file in (path, get_partial_path(path)) if file.exists()), default=0)


def append_remaining_bytes(remote: RemoteFile, path: Path) -> None:
    if get_downloaded_size(path) >= remote.size > 0:
        return
    offset = get_downloaded_size(path) if remote.supports_ranges else 0
    with request_from_offset(remote.url, f"{offset}-") as response:
        offset = offset if response.status_code == 206 else 0
        progress_bar = tqdm(desc=path.name, total=remote.size, initial=offset, unit="B", unit_scale=True, mininterval=1)
        with progress_bar, get_partial_path(path).open("ab" if offset else "wb") as file:
            for chunk in response.iter_content(CHUNK_BYTES):
                progress_bar.update(file.write(chunk))
    if get_downloaded_size(path) < remote.size:
        raise requests.ConnectionError(f"received {get_downloaded_size(path)} of {remote.size} bytes")


def check_sha256(url: str, path: Path, expected_digest: str) -> None:
    """Check the complete download of `path`. A file that differs is kept, since our digest may be outdated."""
    partial_path = get_partial_path(path)
    with partial_path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if digest != expected_digest:
        raise UserError(
            f"the SHA-256 of {url} is {digest}, not {expected_digest}. The file is kept: "
            f"to use it, rename {partial_path} to {path.name}; to download it again, delete it"
        )


def check_json_records(url: str, path: Path) -> None:
    """Delete the complete download of `path` unless it lists questions. A server's error may have status 200."""
    partial_path = get_partial_path(path)
    try:
        content = json.loads(partial_path.read_bytes())
        if not (isinstance(content, list) and content and isinstance(content[0], dict) and "question" in content[0]):
            raise ValueError(f"it is {json.dumps(content):.80}")
    except ValueError as error:
        partial_path.unlink()
        raise UserError(f"discarded {url}, which is not a JSON list of questions ({error})") from None


def download_file(remote: RemoteFile, path: Path, sha256: str | None) -> None:
    """Download to `path`, continuing from an earlier attempt's bytes. A zip's CRCs are checked on extraction."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    call_with_retries(lambda: append_remaining_bytes(remote, path), remote.url, lambda: get_downloaded_size(path))
    partial_path = get_partial_path(path)
    if path.suffix == ".json":
        check_json_records(remote.url, path)
    elif not zipfile.is_zipfile(partial_path):
        partial_path.unlink()
        raise UserError(f"discarded {remote.url}, which is not a zip archive")
    if sha256:
        check_sha256(remote.url, path, sha256)
    partial_path.replace(path)


def extract_member(archive: zipfile.ZipFile, name: str, directory: Path) -> None:
    """Write one member under `directory`. Reading it to its end checks its CRC."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise UserError(f"refusing the archive member {name}, which points outside {directory}")
    path = directory / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as target, archive.open(name) as source:
        shutil.copyfileobj(source, target)


def extract_local_members(archive_path: Path, is_selected: Callable[[str], bool], directory: Path) -> None:
    """Extract the selected members, then delete the archive."""
    try:
        with zipfile.ZipFile(archive_path) as archive:
            names = [name for name in archive.namelist() if is_selected(name)]
            for name in tqdm(names, f"extracting {archive_path.name}", mininterval=1):
                extract_member(archive, name, directory)
    except ZIP_ERRORS as error:
        archive_path.unlink()
        raise UserError(f"discarded the corrupt {archive_path} ({error})") from None
    archive_path.unlink()


def open_remote_zip(url: str, should_stop: threading.Event | None = None) -> zipfile.ZipFile:
    options = {"session": requests.Session(), "headers": HEADERS, "timeout": TIMEOUT_SECONDS}
    return call_with_retries(lambda: remotezip.RemoteZip(url, **options), url, should_stop=should_stop)


def list_remote_members(url: str) -> list[zipfile.ZipInfo]:
    with open_remote_zip(url) as archive:
        return archive.infolist()


def extract_remote_members(url: str, names: Sequence[str], directory: Path) -> None:
    """Fetch the members `names` by range requests, on several connections."""
    connection_count = min(math.ceil(len(names) / MEMBERS_PER_CONNECTION), MAX_CONNECTION_COUNT)
    progress_bar = tqdm(desc=url.rpartition("/")[2], total=len(names), unit="file", mininterval=1)
    should_stop = threading.Event()

    def extract_shard(shard: Sequence[str]) -> None:
        remaining_names = list(reversed(shard))

        def extract_remaining() -> None:  # a failed transfer leaves a RemoteZip unusable, so each attempt opens one
            with open_remote_zip(url, should_stop) as archive:
                while remaining_names and not should_stop.is_set():
                    extract_member(archive, remaining_names[-1], directory)
                    remaining_names.pop()
                    progress_bar.update()

        call_with_retries(extract_remaining, url, lambda: -len(remaining_names), should_stop)

    with progress_bar, ThreadPoolExecutor(connection_count) as executor:
        try:
            list(executor.map(extract_shard, itertools.batched(names, math.ceil(len(names) / connection_count))))
        finally:
            should_stop.set()
