"""A run's router.json. Each part of it counts only for the run and the data that it came from."""

from typing import Any

from storage.checksums import compute_json_checksum, get_split_checksums
from storage.migration import may_predate_router_checksums
from storage.results import FORMAT_VERSION, Results, read_run_file, write_run_file

Summary = dict[str, Any]  # one domain's `token_counts` by token id, `image_count`, and colour `mean` and `covariance`


def compute_data_checksum(results: Results, domain: str) -> int:
    """Identify what a domain's summary depends on: its training split, the tokenizer and the image settings."""
    return compute_json_checksum([get_split_checksums(results, domain, "train"), results["checksums"].get("processor")])


def compute_run_checksum(results: Results) -> int:
    """Identify the trained model and its data. Training again changes at least `train_seconds`."""
    return compute_json_checksum([results["accuracy"], results.get("train_seconds"), results["checksums"]])


def has_checksum(content: dict[str, Any], expected_checksum: int, results: Results) -> bool:
    if "checksum" not in content:
        return may_predate_router_checksums(results.settings)
    return content["checksum"] == expected_checksum


def read_router_file(results: Results) -> dict[str, Any]:
    path = results.directory / "router.json"
    return read_run_file(path, remedy="delete it to fit it again") if path.exists() else {}


def read_summaries(results: Results) -> dict[str, Summary]:
    """Return the stored summaries that were fitted on the run's own data."""
    summaries = read_router_file(results).get("summaries", {})
    return {
        domain: summaries[domain]
        for domain in results.finished_domains
        if domain in summaries and has_checksum(summaries[domain], compute_data_checksum(results, domain), results)
    }


def read_routed_accuracies(results: Results) -> list[float]:
    """Return each domain's accuracy without the label, or nothing unless it was measured on the run as it is now."""
    content = read_router_file(results)
    accuracies = content.get("accuracy", [])
    is_current = len(accuracies) == len(results["order"]) and has_checksum(
        content, compute_run_checksum(results), results
    )
    return accuracies if is_current else []


def write_router_file(results: Results, summaries: dict[str, Summary], accuracies: list[float] | None = None) -> None:
    content: dict[str, Any] = {"format": FORMAT_VERSION, "summaries": summaries}
    if accuracies:
        content |= {"accuracy": accuracies, "checksum": compute_run_checksum(results)}
    write_run_file(results.directory / "router.json", content)
