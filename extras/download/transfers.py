"""Which archives, or members of archives, a domain still lacks, and their transfer."""

import os
import posixpath
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from data import select_records
from extras.download import transport
from extras.download.archives import DATASETS, Archive
from support.dataset_layouts import identify_images, list_candidate_paths, read_annotations
from support.errors import MissingDataError, UserError

SPLITS = ("train", "test")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")


class Domain(NamedTuple):
    directory: Path
    limits: dict[str, int | None]  # by split
    validation_size: int

    def has_image(self, candidate_paths: list[str]) -> bool:
        return any(os.path.isfile(self.directory / path) for path in candidate_paths)

    def find_missing_images(self, split: str) -> list[list[str]]:
        """Return the candidate paths, relative to `directory`, of each absent image that the split uses."""
        annotations = read_annotations(self.directory, split)
        validation_size = self.validation_size if split == "train" else 0
        image_ids = identify_images(self.directory, annotations)
        records, validation_records = select_records(annotations, self.limits[split], validation_size, image_ids)
        images = sorted({record.image for record in records + validation_records})
        all_candidate_paths = [list_candidate_paths(annotations, image) for image in images]
        return [paths for paths in all_candidate_paths if not self.has_image(paths)]


class Transfer(NamedTuple):
    """What is still needed from one archive."""

    domain: Domain
    archive: Archive
    remote: transport.RemoteFile
    missing_images: list[list[str]]  # each one's candidate paths; empty while the annotations are missing

    @property
    def local_path(self) -> Path:
        is_zip = self.archive.name.endswith(".zip")
        return self.domain.directory / ("archives" if is_zip else "") / self.archive.name

    @property
    def needs_whole_archive(self) -> bool:
        """Whether to download the whole archive, instead of members by range requests."""
        has_limit = any(self.domain.limits[split] for split in self.archive.image_splits or SPLITS)
        can_use_ranges = self.remote.supports_ranges and self.archive.name.endswith(".zip")
        return self.local_path.exists() or not (has_limit and can_use_ranges)

    def is_annotation(self, name: str) -> bool:
        return posixpath.basename(name) in self.archive.annotation_files

    def is_annotation_or_image(self, name: str) -> bool:
        return self.is_annotation(name) or name.lower().endswith(IMAGE_SUFFIXES)


@contextmanager
def add_manual_remedy(domain: Domain, archive: Archive) -> Iterator[None]:
    """Add to a UserError inside the block where `archive` belongs, for a download by hand."""
    try:
        yield
    except UserError as error:
        action = "unzip it in" if archive.name.endswith(".zip") else "put it in"
        raise UserError(f"{error}. By hand: download {archive.url} and {action} {domain.directory}") from None


def check_free_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        sizes = f"{free_bytes / 1e9:.1f} GB free, and the download needs {required_bytes / 1e9:.1f} GB"
        raise UserError(f"--data {directory} has {sizes}: free some space, or lower --train-limit and --test-limit")


def estimate_peak_bytes(transfers: Sequence[Transfer]) -> int:
    """Whole archives extract to about their own size, and one at a time exists beside its extracted files."""
    sizes = [transfer.remote.size for transfer in transfers if transfer.needs_whole_archive]
    downloaded_bytes = sum(transport.get_downloaded_size(transfer.local_path) for transfer in transfers)
    return sum(sizes) + max(sizes, default=0) - downloaded_bytes


def run_transfers(transfers: Sequence[Transfer], data_directory: Path, pending: Sequence[Transfer] = ()) -> None:
    """Check the free space for `transfers` and the `pending` ones that will follow, then run `transfers`."""
    members_by_url = {}
    for transfer in transfers:
        if not transfer.needs_whole_archive:
            with add_manual_remedy(transfer.domain, transfer.archive):
                members = transport.list_remote_members(transfer.remote.url)
            image_paths = {path for paths in transfer.missing_images for path in paths}
            is_needed = image_paths.__contains__ if image_paths else transfer.is_annotation
            members_by_url[transfer.remote.url] = [member for member in members if is_needed(member.filename)]
    member_bytes = sum(member.file_size for members in members_by_url.values() for member in members)
    check_free_space(data_directory, member_bytes + estimate_peak_bytes([*transfers, *pending]))

    for transfer in transfers:
        directory = transfer.domain.directory
        with add_manual_remedy(transfer.domain, transfer.archive):
            if transfer.needs_whole_archive:
                transport.download_file(transfer.remote, transfer.local_path, transfer.archive.sha256)
                if transfer.local_path.suffix == ".zip":
                    transport.extract_local_members(transfer.local_path, transfer.is_annotation_or_image, directory)
            elif members := members_by_url[transfer.remote.url]:
                transport.extract_remote_members(
                    transfer.remote.url, [member.filename for member in members], directory
                )


def has_annotations(directory: Path, archive: Archive) -> bool:
    """Readers look for an annotation file at most two directories deep."""
    patterns = ("", "*/", "*/questions/")
    return all(any(any(directory.glob(pattern + name)) for pattern in patterns) for name in archive.annotation_files)


def build_transfer(domain: Domain, archive: Archive, mirror: str | None, missing_images: list[list[str]]) -> Transfer:
    url = f"{mirror.rstrip('/')}/{domain.directory.name}/{archive.name}" if mirror else archive.url
    with add_manual_remedy(domain, archive):
        return Transfer(domain, archive, transport.probe_url(url), missing_images)


def plan_image_transfers(domain: Domain, mirror: str | None) -> list[Transfer]:
    missing_images_by_split = {split: domain.find_missing_images(split) for split in SPLITS}
    transfers = []
    for archive in DATASETS[domain.directory.name].archives:
        missing_images = [paths for split in archive.image_splits for paths in missing_images_by_split[split]]
        if missing_images:
            transfers.append(build_transfer(domain, archive, mirror, missing_images))
    return transfers


def check_images_exist(transfer: Transfer) -> None:
    domain = transfer.domain
    absent_paths = {domain.directory / paths[0] for paths in transfer.missing_images if not domain.has_image(paths)}
    if absent_paths:
        raise MissingDataError(f"{transfer.remote.url} lacks {len(absent_paths)} image(s), such as {min(absent_paths)}")


def download_domain(domain: Domain, mirror: str | None) -> None:
    """Fetch the annotations, since they determine the images, and then the missing images."""
    data_directory = domain.directory.parent
    archives = DATASETS[domain.directory.name].archives
    if missing_archives := [archive for archive in archives if not has_annotations(domain.directory, archive)]:
        annotation_transfers = [build_transfer(domain, archive, mirror, []) for archive in missing_archives]
        expected_transfers = [
            build_transfer(domain, archive, mirror, []) for archive in archives if not archive.annotation_files
        ]
        run_transfers(annotation_transfers, data_directory, expected_transfers)

    image_transfers = plan_image_transfers(domain, mirror)
    run_transfers(image_transfers, data_directory)
    for transfer in image_transfers:
        check_images_exist(transfer)
