"""extras.summary: its figures, its choice of runs, and its formats."""

import csv

import pytest
from helpers import parse_table

from extras import summary
from extras.table_formats import escape_latex


@pytest.fixture
def run_summary(capsys):
    def run_summary(*argv):
        summary.main(list(map(str, argv)))
        return capsys.readouterr().out

    return run_summary


@pytest.fixture
def runs(write_results):
    """sft and scd on two orders, each with its own seed."""
    runs = []
    for seed, order in enumerate(["ab", "ba"]):
        checksums = {"data": [ord(domain) for domain in order]}
        fields = {"train_seconds": [10, 30 + 4 * seed], "method_bytes": 3_000_000}
        runs.append(write_results([[80], [40 + 20 * seed, 70]], order, "sft", seed, checksums))
        runs.append(write_results([[80], [44 + 28 * seed, 70]], order, "scd", seed, checksums, fields))
    return runs


def test_summary_pairs_runs_with_sft_over_orders(runs, run_summary):
    output = run_summary(*runs)
    table = parse_table(output)
    assert table["sft"] == ["2", "60.0 ± 7.1", "30.0 ± 14.1", "75.0 ± 0.0", "", "", ""]
    assert table["scd"] == ["2", "64.0 ± 9.9", "22.0 ± 19.8", "75.0 ± 0.0", "4.0 ± 2.0", "21.0 ± 1.4", "1.5 ± 0.0"]
    assert "standard deviation" in output and "standard error" in output


@pytest.mark.parametrize("missing_index, method", [(2, "sft"), (3, "scd")])
def test_missing_run_is_named_and_its_trial_omitted(runs, run_summary, missing_index, method):
    del runs[missing_index]
    output = run_summary(*runs)
    assert f"{method} --order b,a --seed 1" in output
    assert parse_table(output)["sft"][:2] == ["1", "55.0"] and parse_table(output)["scd"][4] == "2.0"


def test_missing_run_has_limits_in_its_own_order(write_results, run_summary):
    runs = [write_results([[80], [60, 70]], order, "sft") for order in ("ab", "ba")]
    runs.append(write_results([[80], [60, 70]], "ab", train_limit=[40, 20]))
    assert "missing runs: scd --train-limit 20,40 --order b,a --seed 0." in run_summary(*runs)


def test_reference_note_names_only_rows_that_differ(write_results, run_summary):
    runs = [write_results([[50]], "a", "sft", lr=1e-4), write_results([[50]], "a", "frozen", lr=0.5)]
    output = run_summary(*runs, "--reference", runs[0])
    assert list(parse_table(output))[2:] == ["sft", "frozen --lr 0.5", "Reference"]
    assert "Reference differs in --lr from: frozen --lr 0.5." in output and "on the test split" in output


@pytest.mark.parametrize("text, expected", [("a---b", "a-{}-{}-b"), ("``a''", "`{}`a'{}'"), ("!`,,-", "!{}`,{},-")])
def test_latex_has_no_ligature(text, expected):
    assert escape_latex(text) == expected


def test_methods_without_common_trial_are_refused(runs, run_summary, capsys):
    with pytest.raises(SystemExit):
        run_summary(runs[0], runs[3])
    assert "sft --order b,a --seed 1; scd --order a,b --seed 0" in capsys.readouterr().err


def test_gain_needs_sft_with_same_training_flags_apart_from_lr(write_results, run_summary):
    sft_run = write_results([[50]], "a", "sft", lr=1, epochs=1)
    assert parse_table(run_summary(sft_run, write_results([[53]], "a", lr=2, epochs=1)))["scd --lr 2"][2] == "3.0"
    assert "No sft run has the training flags of scd" in run_summary(sft_run, write_results([[53]], "a", epochs=2))


def test_reference_has_spread_over_complete_seeds(runs, write_results, run_summary):
    references = [write_results([[50 + 10 * seed]], domain, "sft", seed) for seed in (0, 1) for domain in "ab"]
    assert parse_table(run_summary(*runs, "--reference", *references))["Reference"][:2] == ["2", "55.0 ± 7.1"]
    output = run_summary(*runs, "--reference", *references[:-1])
    assert parse_table(output)["Reference"][:2] == ["1", "50.0"] and "runs: --order b --seed 1." in output
    assert parse_table(run_summary(*runs, "--reference", references[0], references[3]))["Reference"][1] == "55.0"


def test_name_stays_text_in_csv_and_latex(write_results, run_summary):
    runs = [write_results([[50 + 2 * seed]], "a", '=a,"b"_&%\\ --c', seed) for seed in (0, 1)]
    assert list(csv.reader(run_summary(*runs, "--format", "csv").splitlines())) == [
        ["Method", "Runs", "Accuracy", "Accuracy SD"],
        ['\'=a,"b"_&%\\ --c', "2", "51.000", "1.414"],
    ]
    expected_line = r'=a,"b"\_\&\%\textbackslash{} -{}-c & 2 & 51.0 $\pm$ 1.4 \\'
    assert expected_line in run_summary(*runs, "--format", "latex").splitlines()
