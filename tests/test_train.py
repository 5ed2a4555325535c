"""What is trained, and how: the objective, the teacher, the schedule and the flags."""

import gc
import re
import sys
import weakref
from dataclasses import dataclass
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from helpers import load_weights, parse_flags, read_jsonl, read_results_json, write_image, write_jsonl

import data
import losses
import train
from model import corrupt_tokens
from storage import splits
from storage.image_checks import ImageVerifier
from support.config import Config, declare_flag
from support.errors import UserError
from support.flags import TERMS, describe_objective, get_settings

POOLER = "vilt.pooler.dense.weight"
NO_PAIRS = "no effect under --batch-size 1, which has no samples to compare"


def test_step_matches_eq14_with_live_teacher(build_second_domain_step, model):
    flags = "--method scd+lwf+slkd+fkd+spd --lambda-l 3 --lambda-f 5 --tau 1.5 --tau-max 7 --top-k 1"
    step, batch = build_second_domain_step(*flags.split())
    teacher = step.teacher.model
    f_hat = teacher(batch)
    alpha, beta = losses.self_critical_temperatures(f_hat, teacher(batch, counterfactual=True), 7)
    tokens = model.embed_batch(batch)
    f, attention = model.encode(tokens)
    f_dot, _ = model.encode(corrupt_tokens(tokens, attention, 1))
    z, z_hat = model.heads[0](f), teacher.heads[0](f_hat)
    expected = {
        "ce": F.cross_entropy(model.heads[1](f), torch.tensor([4, 3, 3, 0, 2, 1], device=model.device)),
        "scdl": 3 * losses.scdl_loss(z, z_hat, alpha, beta, 2),
        "scdf": 5 * losses.scdf_loss(f, f_hat, f_dot),
        "scdc": 5 * losses.scdc_loss(f, f_hat, f_dot),
        "lwf": 3 * losses.lkd_loss(z, z_hat, 1.5),
        "slkd": 3 * losses.slkd_loss(z, z_hat, 1.5, 2),
        "fkd": 5 * losses.fkd_loss(f, f_hat),
        "spd": 5 * losses.ckd_loss(f, f_hat),
    }
    terms = step(batch)
    torch.testing.assert_close(terms, expected)
    assert all(value > 0 for value in terms.values())
    sum(terms.values()).backward()
    assert all(parameter.grad is not None for name, parameter in model.named_parameters() if "key.bias" not in name)
    assert all(parameter.grad is None for parameter in teacher.parameters())


def test_recall_returns_eq11_without_scdl_term(build_second_domain_step):
    step, batch = build_second_domain_step("--method", "fkd")
    f_hat = step.teacher.model(batch)
    alpha, beta = losses.self_critical_temperatures(f_hat, step.teacher.model(batch, counterfactual=True))
    step(batch)
    torch.testing.assert_close(step.teacher.recall(batch), (f_hat, alpha, beta))
    assert beta.max() > 1e-3


def test_default_hyperparameters_match_paper():
    config = parse_flags([])
    assert describe_objective(config) == "objective: ce + 1 * scdl + 0.5 * scdf + 0.5 * scdc"
    assert (config.epochs, config.batch_size, config.lr, config.weight_decay) == (10, 32, 1e-4, 0.01)
    assert (config.top_c, config.top_k, config.tau_max, config.validation_size) == (3, 10, 4, 0)
    assert str(config.out) == "runs/scd-clevr-gqa-vizwiz-aqua-vqaab-seed0"
    assert parse_flags(["--order", "CLEVR, GQA, MyData,"]).order == ("clevr", "gqa", "MyData")


def test_lr_warms_up_for_one_epoch_then_decays():
    assert [train.get_lr_multiplier(index, 2, 3) for index in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert [train.get_lr_multiplier(index, 2, 1) for index in range(2)] == [0.5, 1]


@pytest.mark.parametrize("term", TERMS)
def test_term_changes_weights_and_is_logged(run_training, get_direct_run, term):
    flags = ["--order", "a,b", "--lr", 0.02, "--top-k", 1, "--lambda-f", 30]  # these activate the hinges
    run_directory = run_training("--method", term, *flags)
    log = read_jsonl(run_directory / "log.jsonl")
    assert [set(line) - {"domain", "epoch", "step", "lr"} for line in log] == [{"ce"}] * 6 + [{"ce", term}] * 6
    assert log[-1][term] > 0
    sft_directory = get_direct_run("--method", "sft", *flags)
    assert (
        load_weights(run_directory, "2-b.pt")[POOLER] - load_weights(sft_directory, "2-b.pt")[POOLER]
    ).abs().max() > 1e-4


@pytest.mark.parametrize(
    "flag",
    ["--corrupt random", "--clip 0.01", "--tau 0.1", "--tau-max 0.2", "--top-c 1", "--top-k 3", "--weight-decay 1"],
)
def test_flag_changes_weights(run_training, get_direct_run, flag):
    flags = ["--order", "a,b", "--method", "scd+lwf", "--lr", 0.02, "--top-k", 1, "--lambda-f", 30]
    default_weights = load_weights(get_direct_run(*flags), "2-b.pt")
    changed_weights = load_weights(run_training(*flags, *flag.split(), out="changed"), "2-b.pt")
    assert (default_weights[POOLER] - changed_weights[POOLER]).abs().max() > 1e-4


@pytest.mark.parametrize(
    "flags, expected",
    [("--method sft", [False, False]), ("--method scd", [False, True]), ("--method lwf --old-heads all", [True, True])],
)
def test_only_distilled_old_heads_are_trained(get_direct_run, flags, expected):
    run_directory = get_direct_run(*flags.split())
    before, after = load_weights(run_directory, "2-b.pt"), load_weights(run_directory, "3-c.pt")
    assert [not torch.equal(before[f"heads.{k}.0.weight"], after[f"heads.{k}.0.weight"]) for k in (0, 1)] == expected


def test_domain_with_one_answer_is_distilled_at_no_cost(run_training, data_directory):
    path = data_directory / "a/train.jsonl"
    write_jsonl(path, [record | {"answer": "yes"} for record in read_jsonl(path)])
    log = read_jsonl(run_training("--method", "scd+lwf+slkd", "--lr", 0.01) / "log.jsonl")
    for term in ("scdl", "lwf", "slkd"):
        assert [line[term] for line in log[6:12]] == [0] * 6 and log[-1][term] > 0


def test_run_stores_documented_files(run_training):
    run_directory = run_training("--precision", "auto")
    expected_names = {"1-a.pt", "2-b.pt", "3-c.pt", "backbone", "log.jsonl", "results.json", "verified_images.json"}
    assert {path.name for path in run_directory.iterdir()} - {"run.lock"} == expected_names
    results, checkpoint = read_results_json(run_directory), torch.load(run_directory / "2-b.pt")
    assert (results["format"], results["order"], results["method"], results["seed"]) == (1, list("abc"), "scd", 0)
    assert results["settings"]["precision"] in ("fp32", "bf16")
    assert [len(row) for row in results["accuracy"]] == [1, 2, 3] and len(results["train_seconds"]) == 3
    assert checkpoint.keys() == {"format", "model", "answers", "frozen", "memory", "host_memory_keys", "log_bytes"}
    assert not checkpoint["memory"]
    assert checkpoint["answers"] == {name: [f"{name}{index}" for index in range(5)] for name in "ab"}


def test_finished_domain_samples_and_teacher_are_freed(run_training):
    references = []

    class WeakrefStep(train.Step):
        name, terms = "tracking", ["scdl"]

        def end_domain(self):
            assert not any(reference() for reference in references)
            references.extend([weakref.ref(self.samples), weakref.ref(self.teacher)])

    gc.disable()
    try:
        run_training("--method", "tracking", methods=[WeakrefStep])
    finally:
        gc.enable()
    assert len(references) == 6


def test_method_name_is_case_insensitive_and_terms_expand():
    method = type("MyMethod", (train.Step,), {"name": "MyMethod", "terms": ["scd"]})
    config = parse_flags(["--method", "MyMethod"], [method])
    assert config.step_class is method and config.terms == ("scdl", "scdf", "scdc")
    method.terms = ["magic"]
    with pytest.raises(UserError, match="MyMethod.terms has 'magic'"):
        parse_flags(["--method", "mymethod"], [method])


def test_method_flag_is_passed_stored_and_compared(run_training):
    @dataclass(frozen=True)
    class MarginConfig(Config):
        margin: float = declare_flag(0.25, "a margin")

    class Margin(train.Step):
        name, config_class = "margin", MarginConfig

        def penalty(self, batch, features):
            return {"margin": 0 * features.sum() + self.args.margin}

    run_directory = run_training("--method", "margin", "--order", "a,b", "--margin", 0.5, methods=[Margin])
    assert (
        read_jsonl(run_directory / "log.jsonl")[-1]["margin"]
        == read_results_json(run_directory)["settings"]["margin"]
        == 0.5
    )
    with pytest.raises(UserError, match="was run with --margin 0.5, not --margin 0.25"):
        run_training("--method", "margin", methods=[Margin])


def test_validation_split_is_held_out_by_image_from_one_parse(train_flags, data_directory, tmp_path, monkeypatch):
    def read_ids(*flags):
        settings = get_settings(parse_flags([*train_flags, "--validation-size", 7, *flags]))
        both_splits = splits.read_verified_splits(settings, {"a": ["train", "validation"]}, ImageVerifier(tmp_path))
        return [{record.fields["id"] for record in split.records} for split in both_splits]

    records = [{"id": i, "image": f"train/{i // 3}.png", "question": "q", "answer": "a"} for i in range(30)]
    write_jsonl(data_directory / "a/train.jsonl", records)
    read_annotations = Mock(wraps=data.read_annotations)
    monkeypatch.setattr(data, "read_annotations", read_annotations)
    training, held_out = read_ids()
    assert read_annotations.call_count == 1
    assert (len(held_out), len(training)) == (7, 21) and not {i // 3 for i in training} & {i // 3 for i in held_out}
    limited_training, limited_held_out = read_ids("--train-limit", 6)
    assert limited_training < training and limited_held_out == held_out


@pytest.mark.parametrize("has_copies", [False, True])
def test_validation_image_is_absent_from_training_under_any_name(data_directory, has_copies):
    """Ten pictures with four questions each. BMP files all have one size, so only their bytes tell them apart."""
    records = []
    for index in range(40):
        picture = index % 10
        name = f"copy{index}.bmp" if has_copies else ["", "./", "train/../", ".\\"][index // 10] + f"{picture}.bmp"
        write_image(data_directory / "a" / (name if has_copies else f"{picture}.bmp"), seed=picture)
        records.append({"image": name, "question": "q", "answer": picture})
    write_jsonl(data_directory / "a/train.jsonl", records)
    both_splits = data.read_splits(data_directory / "a", "train", validation_size=8)
    train_pictures, validation_pictures = (set(split.votes) for split in both_splits.values())
    assert (len(train_pictures), len(validation_pictures)) == (8, 2) and not train_pictures & validation_pictures


def test_validation_accuracy_is_tabulated(run_training, run_evaluate, capsys):
    run_directory = run_training("--validation-size", 7)
    captions = [line for line in capsys.readouterr().out.splitlines() if "accuracy (%)" in line]
    assert captions[0] == "test accuracy (%); the run is unfinished, after 1 of 3 domains:"
    assert captions[-2:] == ["test accuracy (%):", "validation accuracy (%):"]
    assert run_evaluate(run_directory, "--validation").startswith("validation accuracy (%):")
    matrix = read_results_json(run_directory)["validation_accuracy"]
    assert [len(row) for row in matrix] == [1, 2, 3]
    assert all(value * 7 / 100 == pytest.approx(round(value * 7 / 100)) for row in matrix for value in row)
    assert len(read_jsonl(run_directory / "log.jsonl")) == 3 * 2 * 2
    table = run_evaluate(run_directory, "--validation")
    assert table == run_evaluate(run_directory, "--validation", "--recompute") != run_evaluate(run_directory)


def test_progress_lines_without_terminal(run_training, capsys, monkeypatch):
    pattern = r"b epoch (\d)/2: step (\d)/6, ce [\d.]+, scdl .*, [\d.]+ samples/s, [\d:]+ left"
    run_training("--order", "a,b")
    assert re.findall(pattern, capsys.readouterr().err) == [("1", "3"), ("2", "6")]
    monkeypatch.setattr("support.progress.LINE_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("storage.log.FLUSH_INTERVALS", {"cpu": 1, "cuda": 1})
    run_training("--order", "a,b", out="frequent")
    assert len(re.findall(pattern, capsys.readouterr().err)) == 6


needs_argparse_errors = pytest.mark.skipif(sys.version_info < (3, 13), reason="argparse may ignore exit_on_error")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--order a,nowhere", "files in nowhere"),
        ("--order a,b,A", "--order .* each once"),
        ("--order ,", "--order"),
        *[(f"--order a,{name}", "--order .* not as a path") for name in (".", "..", "b/", "./b", "/b")],
        ("--method replay --replay-fraction 10", "--replay-fraction must be at most 1, not 10.0: .*0.1 is 10%"),
        ("--method scd+magic", "unknown --method 'scd.magic'"),
        ("--method ewc+scd", "unknown --method"),
        ("--weight 2", "--weight does not apply"),
        ("--batch-size 21", "'a' has 20 training samples, fewer than --batch-size 21"),
        ("--train-limit 20,20,5", "'c' has 5 training samples"),
        ("--train-limit 10,10", "--train-limit"),
        ("--test-limit 0", "--test-limit"),
        ("--test-limit ten", "--test-limit"),
        ("--validation-size 20", "--validation-size 20 holds out the images of all 20 questions"),
        ("--epochs 0", "--epochs must be above 0"),
        ("--lr nan", "--lr"),
        ("--top-k -1", "--top-k must be 0 or more"),
        pytest.param("--nonsense", "unrecognized arguments", marks=needs_argparse_errors),
        ("--backbone nobody/nothing", "--backbone nobody/nothing"),
    ],
)
def test_invalid_flag_is_named_and_nothing_is_written(run_training, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        run_training(*flags.split())
    assert not (tmp_path / "run").exists()


def test_default_limits_apply_to_paper_domains_only():
    config = parse_flags(["--order", "clevr,mine,vqaab"])
    assert (config.train_limit, config.test_limit) == ((30_000, None, 30_000), (5000, None, 5000))
    assert parse_flags(["--order", "clevr,gqa", "--train-limit", "all"]).train_limit == (None, None)


def test_long_order_has_usable_default_directory(tmp_path):
    domains = [f"domain-number-{index}" for index in range(20)]
    directories = {parse_flags(["--order", ",".join(order)]).out for order in (domains, domains[::-1])}
    for directory in directories:
        (tmp_path / directory).mkdir(parents=True)
    assert len(directories) == 2


def test_device_is_printed_before_data_is_read(run_training, capsys):
    with pytest.raises(UserError):
        run_training("--order", "nowhere")
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    assert re.match(f"running on {device_name}.*, 1 process, fp32\n", capsys.readouterr().out)


def test_teacher_runs_before_first_step_and_alpha_is_printed(run_training, capsys):
    alphas = []

    class InspectingStep(train.Step):
        name, terms = "inspecting", ["scdl"]

        def forward(self, batch):
            alphas.append(self.teacher.alpha)
            return super().forward(batch)

    run_training("--order", "a,b", "--method", "inspecting", methods=[InspectingStep])
    alpha = alphas[6]  # at b's first step
    expected = f"b: alpha (Eq. 11) has mean {alpha.mean():.2f} and range {alpha.min():.2f} to {alpha.max():.2f}"
    assert len(alpha) == 20 and expected in capsys.readouterr().out.splitlines()


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("sft --lambda-f 9", "ce\nno effect under --method sft: --lambda-f"),
        ("scd+fkd --lambda-f 0.5", "ce + 1 * scdl + 0.5 * scdf + 0.5 * scdc + 0.5 * fkd"),
        ("scdf+fkd --top-k 3", "ce + 0.5 * scdf + 30 * fkd"),
        ("lwf --tau 1 --top-c 3 --tau-max 1", "ce + 1 * lwf\nno effect under --method lwf: --top-c, --tau-max"),
        ("ewc --top-k 1", "ce, and ewc at --weight 1000\nno effect under --method ewc: --top-k"),
        ("spd --batch-size 1", f"ce + 300 * spd\n{NO_PAIRS}: spd"),
        ("scd --batch-size 1", f"ce + 1 * scdl + 0.5 * scdf + 0.5 * scdc\n{NO_PAIRS}: scdc"),
        ("ecd --batch-size 1", f"ce, and ecd at --weight 1000\n{NO_PAIRS}: ecd"),
        ("frozen --weight 2", "ce\nno effect under --method frozen: --weight"),
    ],
)
def test_objective_lists_weights_and_flags_without_effect(flags, expected):
    assert describe_objective(parse_flags(["--method", *flags.split()])) == f"objective: {expected}"


@pytest.mark.parametrize("key", ["ce", "scdl", "lr"])
def test_penalty_cannot_replace_term_or_log_field(build_second_domain_step, key):
    step, batch = build_second_domain_step()
    step.penalty = lambda _, features: {key: features.sum()}
    with pytest.raises(UserError, match=f"the key '{key}'"):
        step(batch)
