"""extras.download against a loopback server that can drop connections, redirect, corrupt bytes and ignore ranges."""

import hashlib
import io
import re
import shutil
import signal
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest
from helpers import parse_flags, read_all_files, read_split, write_official_datasets

pytest.importorskip("remotezip")  # importing the command without it would exit, and end the whole test session

from extras.download import __main__ as download
from extras.download import transport
from extras.download.archives import DATASETS
from storage.image_checks import ImageVerifier
from storage.splits import read_verified_splits
from support.config import PAPER_LIMITS
from support.flags import get_settings

IMAGE_SUFFIXES = (".png", ".jpg")
LIMIT_FLAGS = ["--train-limit", "3", "--test-limit", "2"]
NO_LIMIT_FLAGS = ["--train-limit", "all", "--test-limit", "all"]


class MirrorHandler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        server = self.server
        server.request_count += 1
        if self.path.startswith("/redirect/"):
            return self.send_headers(302, {"Location": self.path.removeprefix("/redirect"), "Content-Length": 0})
        if server.retry_after_values:
            return self.send_headers(429, {"Retry-After": server.retry_after_values.pop(), "Content-Length": 0})
        if self.path not in server.files:
            return self.send_error(404)
        content = server.files[self.path]
        status, headers = 200, {}
        if server.supports_ranges and "Range" in self.headers:
            first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"]).groups()
            start = int(first) if first else max(len(content) - int(last), 0)
            end = min(int(last) + 1, len(content)) if first and last else len(content)
            status, headers = 206, {"Content-Range": f"bytes {start}-{end - 1}/{len(content)}"}
            content = content[start:end]
        self.send_headers(status, headers | {"Content-Length": len(content)})
        if server.should_drop(server.request_count):
            content = content[: (len(content) + 1) // 2]
        server.sent_bytes += len(content)
        try:
            self.wfile.write(content)
        except ConnectionError:
            self.close_connection = True


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def official_files(tmp_path_factory):
    """The content of each archive's URL path. Images are padded to 100 KB, so that they dominate the transfer."""
    directory = tmp_path_factory.mktemp("official")
    write_official_datasets(directory)
    files = {}
    for domain, dataset in DATASETS.items():
        contents = {
            str(path.relative_to(directory / domain)): content
            for path, content in read_all_files(directory / domain).items()
        }
        for archive in dataset.archives:
            members = {
                name: content for name, content in contents.items() if name.split("/")[-1] in archive.annotation_files
            }
            for name, content in contents.items():
                split = "train" if "train" in name else "test"
                if name.endswith(IMAGE_SUFFIXES) and split in archive.image_splits:
                    members[name] = content.ljust(100_000, b"\0")
            files[f"/{domain}/{archive.name}"] = members.get(archive.name) or build_zip(members)
    return files


@pytest.fixture
def server(official_files, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler)
    vars(server).update(
        files=dict(official_files), supports_ranges=True, should_drop=lambda _: False, request_count=0, sent_bytes=0
    )
    server.retry_after_values = []
    server.url = f"http://127.0.0.1:{server.server_port}"
    for domain, dataset in DATASETS.items():
        archives = []
        for archive in dataset.archives:
            sha256 = archive.sha256 and hashlib.sha256(official_files[f"/{domain}/{archive.name}"]).hexdigest()
            archives.append(archive._replace(url=f"{server.url}/unused/{archive.name}", sha256=sha256))
        monkeypatch.setitem(DATASETS, domain, dataset._replace(archives=tuple(archives)))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(transport, "RETRY_DELAY_SECONDS", 0)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def run_download(server, tmp_path, capsys):
    """Return the error message, or None. Without limits in `flags`, whole archives are fetched."""

    def run_download(*flags, mirror_path=""):
        try:
            download.main(
                ["--data", str(tmp_path / "data"), "--mirror", server.url + mirror_path, *NO_LIMIT_FLAGS, *flags]
            )
        except SystemExit:
            return capsys.readouterr().err.rpartition("error: ")[2]

    return run_download


def list_images(directory):
    return {str(path) for path in directory.rglob("*") if path.suffix in IMAGE_SUFFIXES}


@pytest.mark.parametrize("supports_ranges, flags", [(True, []), (False, LIMIT_FLAGS)])
def test_whole_download_is_readable_and_not_repeated(run_download, server, tmp_path, capsys, supports_ranges, flags):
    server.supports_ranges = supports_ranges
    assert run_download(*flags, mirror_path="/redirect") is None
    assert "clevr: https://" in capsys.readouterr().out
    for domain in DATASETS:
        assert [len(read_split(tmp_path / "data" / domain, split).records) for split in ("train", "test")] == [8, 8]
    assert not list(tmp_path.rglob("*.zip*"))
    server.request_count = 0
    assert run_download() is None and server.request_count == 0


@pytest.mark.parametrize("drops_connections", [False, True])
def test_limits_fetch_exactly_used_images(run_download, server, tmp_path, monkeypatch, drops_connections):
    monkeypatch.setattr(transport, "MEMBERS_PER_CONNECTION", 500 if drops_connections else 3)
    server.should_drop = lambda request_count: drops_connections and request_count % 5 == 0
    assert run_download(*LIMIT_FLAGS, "--validation-size", "1", mirror_path="/redirect") is None
    settings = get_settings(parse_flags([*LIMIT_FLAGS, "--validation-size", 1, "--data", tmp_path / "data"]))
    splits = read_verified_splits(
        settings, dict.fromkeys(DATASETS, ("train", "validation", "test")), ImageVerifier(tmp_path)
    )
    assert list_images(tmp_path) == {path for split in splits for path in split.path_by_image.values()}
    assert drops_connections or server.sent_bytes < 0.7 * sum(map(len, server.files.values()))
    assert run_download("--train-limit", "100", "--test-limit", "100") is None and len(list_images(tmp_path)) == 64


def test_interrupted_download_resumes_from_its_offset(run_download, server, tmp_path):
    content = server.files["/clevr/CLEVR_v1.0.zip"]
    partial_path = tmp_path / "data/clevr/archives/CLEVR_v1.0.zip.partial"
    partial_path.parent.mkdir(parents=True)
    partial_path.write_bytes(content[:1_000_000])
    server.should_drop = lambda request_count: request_count < 4
    assert run_download("--order", "clevr") is None and len(list_images(tmp_path)) == 16
    assert server.sent_bytes < len(content) - 800_000


@pytest.mark.parametrize(
    "path, flags, message",
    [
        ("/clevr/CLEVR_v1.0.zip", ["--train-limit", "8", "--test-limit", "8"], "CRC"),
        ("/aqua/SemArt.zip", [], "CRC"),
        ("/aqua/train.json", [], "not a JSON list"),
    ],
)
def test_wrong_bytes_are_refused_and_not_kept(run_download, server, tmp_path, path, flags, message):
    content = server.files[path]
    offset = len(content) // 3
    server.files[path] = content[:offset] + b"\xffWRONG" + content[offset + 6 :]
    flags = ["--order", path.split("/")[1], *flags]
    assert message in run_download(*flags)
    assert not any(b"WRONG" in file_content for file_content in read_all_files(tmp_path).values())
    server.files[path] = content
    assert run_download(*flags) is None


def test_member_outside_directory_is_refused(run_download, server, tmp_path):
    server.files["/aqua/SemArt.zip"] = build_zip({"../../escaped.jpg": b"x"})
    assert "points outside" in run_download("--order", "aqua") and not list_images(tmp_path)


def test_incomplete_or_absent_archive_is_named(run_download, server):
    server.files["/aqua/SemArt.zip"] = build_zip({"SemArt/Images/0-a.jpg": b"x"})
    assert "SemArt.zip lacks 7 image" in run_download("--order", "aqua")
    del server.files["/gqa/images.zip"]
    assert "images.zip (404" in run_download("--order", "gqa")


def test_free_space_is_checked_first(run_download, server, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "GB free" in run_download("--order", "gqa") and not read_all_files(tmp_path) and server.sent_bytes < 10


def test_default_limits_are_those_of_training(server, tmp_path, monkeypatch):
    monkeypatch.setitem(PAPER_LIMITS, "train_limit", 3)
    monkeypatch.setitem(PAPER_LIMITS, "test_limit", 2)
    download.main(["--order", "clevr", "--data", str(tmp_path), "--mirror", server.url])
    assert len(list_images(tmp_path)) == 5


def test_retry_after_is_waited_for_within_limit(run_download, server, monkeypatch):
    delays = []
    monkeypatch.setattr(transport, "time", Mock(sleep=delays.append))
    server.retry_after_values = [30, 30]
    assert run_download("--order", "clevr") is None and delays == [30, 30]
    server.retry_after_values = [301]
    assert "wait of 301 s, and the limit is 300 s" in run_download("--order", "gqa") and len(delays) == 2


@pytest.mark.parametrize("failing_name", ["remotezip.RemoteZip", "extras.download.transport.extract_member"])
def test_interrupt_ends_wait_of_worker_thread(monkeypatch, tmp_path, failing_name):
    """The server asks for a wait, and Ctrl-C follows. No second attempt may be made after it."""
    attempts = []

    def ask_for_wait(*_, **__):
        attempts.append(1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        raise transport.requests.HTTPError(response=Mock(headers={"Retry-After": "5"}))

    monkeypatch.setattr("remotezip.RemoteZip", MagicMock())
    monkeypatch.setattr(failing_name, ask_for_wait)
    monkeypatch.setattr(transport, "time", Mock(**{"sleep.side_effect": AssertionError}))
    monkeypatch.setattr(transport.tqdm, "write", Mock())
    with pytest.raises(KeyboardInterrupt):
        transport.extract_remote_members("http://127.0.0.1/x.zip", ["x.png"], tmp_path)
    assert attempts == [1] and not transport.time.sleep.called


def test_failed_domain_does_not_stop_others(run_download, server, tmp_path):
    del server.files["/gqa/questions1.2.zip"]
    message = run_download()
    assert f"download {DATASETS['gqa'].archives[0].url} and unzip it in {tmp_path / 'data/gqa'}" in message
    assert len(message.splitlines()) == 2
    assert [domain for domain in DATASETS if not list_images(tmp_path / "data" / domain)] == ["gqa"]


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_archive_with_other_sha256_is_kept_and_usable(run_download, server, tmp_path, supports_ranges):
    server.supports_ranges = supports_ranges
    server.files["/clevr/CLEVR_v1.0.zip"] += b"appended"
    run_download("--order", "clevr")
    server.sent_bytes = 0
    partial_path, name = re.search(r"rename (\S+) to (\S+);", run_download("--order", "clevr")).groups()
    assert not list_images(tmp_path) and (server.sent_bytes < 10 or not supports_ranges)
    Path(partial_path).rename(Path(partial_path).with_name(name))
    assert run_download("--order", "clevr") is None and len(list_images(tmp_path)) == 16


@pytest.mark.parametrize("path", ["/aqua/train.json", "/aqua/test.json", "/gqa/questions1.2.zip"])
def test_error_body_with_status_200_is_not_kept(run_download, server, tmp_path, path):
    content, server.files[path] = server.files[path], b'{"error": "rate limit"}'
    assert "discarded" in run_download("--order", path.split("/")[1])
    assert not any(b"rate limit" in file_content for file_content in read_all_files(tmp_path).values())
    server.files[path] = content
    assert run_download("--order", path.split("/")[1]) is None
