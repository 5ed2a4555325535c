"""The methods of extras/methods/, against their authors' code or a case worked by hand."""

import re
import signal
from math import exp

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same_run,
    interrupt_after,
    load_initial_weights,
    load_published_case,
    load_weights,
    parse_flags,
    read_jsonl,
    read_results_json,
    read_split,
    write_jsonl,
)
from pytest import approx

import train
from data import build_samples
from extras.baselines import METHODS
from extras.methods import alasso, ecd, ewc, irg, mbp_like
from extras.methods.scd_plus import compute_projector, pack_symmetric, unpack_symmetric
from storage.log import FLUSH_INTERVALS
from storage.results import write_run_file
from support.errors import UserError

METHOD_NAMES = [method.name for method in METHODS]


@pytest.mark.parametrize("precision, order, step_count", [("fp32", "a,b,c", 15), ("bf16", "a,b", 9)])
@pytest.mark.parametrize("method", METHOD_NAMES)
def test_method_resumes_inside_epoch_exactly(
    run_training, get_direct_run, monkeypatch, method, precision, order, step_count
):
    monkeypatch.setitem(FLUSH_INTERVALS, "cuda", 1)  # or these short epochs would end before the save
    flags = "--method", method, "--precision", precision, "--order", order
    with interrupt_after(step_count, signal.SIGTERM):
        run_training(*flags)
    run_directory = run_training(*flags)
    assert_same_run(run_directory, get_direct_run(*flags), checkpoint_name=max(run_directory.glob("*.pt")).name)


@pytest.mark.parametrize("method", [name for name in METHOD_NAMES if name not in ("frozen", "lora")])
def test_method_weight_changes_encoder(run_training, model_directory, method):
    flags = "--method", method, "--lr", 0.01, "--order", "a,b", "--backbone", model_directory
    run_directory = run_training(*flags)
    last_line = read_jsonl(run_directory / "log.jsonl")[-1]
    assert all(value > 0 for key, value in last_line.items() if key != "domain") and len(last_line) > 5
    unweighted_directory = run_training(*flags, "--weight", 0, out="zero")
    weights = [load_weights(run, "2-b.pt")["vilt.pooler.dense.weight"] for run in (run_directory, unweighted_directory)]
    assert torch.sub(*weights).abs().max() > 1e-3


def test_fisher_squares_each_sample_gradient(model, data_directory):
    """Copies of one input, with two equally likely answers: the gradients are ±g and would cancel."""
    write_jsonl(data_directory / "a/train.jsonl", [{"image": "train/0.png", "question": "red", "answer": "x"}] * 8)
    samples = build_samples(read_split(data_directory / "a", "train"), model.processor)
    model.add_head("a", ["x", "y"])
    batch = samples.load_batch(torch.arange(1)).to(model.device)
    model.heads[0][-1].bias.data -= model.heads[0](model(batch))[0].detach()
    g = torch.autograd.grad(model.heads[0](model(batch)).log_softmax(1)[0, 0], ewc.get_encoder_parameters(model))
    expected = ewc.flatten_tensors(g) ** 2
    assert expected.sum() > 0.01
    for sample_count in (2, 8):
        torch.testing.assert_close(ewc.estimate_fisher(model, samples, sample_count, seed=0), expected)


def test_ewc_gradient_matches_sum_over_domains(build_second_domain_step, model, monkeypatch):
    step, batch = build_second_domain_step("--method", "ewc", "--weight", "3")
    old_domains = []
    for _ in range(2):
        fisher = torch.rand_like(theta := ewc.flatten_encoder_parameters(model).detach())
        fisher[:10] = 0
        monkeypatch.setattr(ewc, "estimate_fisher", lambda *_, fisher=fisher: fisher)
        step.end_domain()
        old_domains.append((fisher, theta))
        for p in model.parameters():
            p.data += 0.1 * torch.randn_like(p)
    step.penalty(batch, None)["ewc"].backward()
    expected = 3 * sum(fisher * (ewc.flatten_encoder_parameters(model) - theta) for fisher, theta in old_domains)
    torch.testing.assert_close(ewc.flatten_tensors(p.grad for p in ewc.get_encoder_parameters(model)), expected)


def test_alasso_matches_published_values():
    case = load_published_case("alasso_a")
    d, omega = case["theta"] - case["anchor"], case["signed_omega"]
    torch.testing.assert_close(
        (alasso.compute_alasso_curvature(d, omega) * d**2).sum(), case["penalty"], atol=1e-12, rtol=0
    )
    torch.testing.assert_close(
        alasso.compute_alasso_importance(d, omega, case["path_integral"]), case["new_signed_omega"]
    )


def test_alasso_integrates_cross_entropy_gradient_alone(build_second_domain_step, model):
    theta = ewc.flatten_encoder_parameters(model).detach()
    memory = {"anchor": theta, "omega": torch.randn_like(theta), "path": torch.zeros_like(theta)}
    step, batch = build_second_domain_step("--method", "alasso", "--clip", "0.1", "--weight", "2", memory=memory)
    terms, before = step(batch), ewc.flatten_encoder_parameters(model).detach()
    d = before - theta
    assert terms["alasso"].item() == approx(
        2 * (alasso.compute_alasso_curvature(d, memory["omega"]) * d**2).sum().item()
    )
    g = torch.autograd.grad(terms["ce"], ewc.get_encoder_parameters(model), retain_graph=True)
    sum(terms.values()).backward()
    step.update(train.build_optimizer(step))
    expected = -ewc.flatten_tensors(g) * (ewc.flatten_encoder_parameters(model) - before)
    torch.testing.assert_close(step.memory["path"], expected, atol=1e-9, rtol=1e-3)


def test_irg_matches_published_values():
    case, models = load_published_case("irg_a"), ("student", "teacher")
    assert F.mse_loss(*(irg.compute_irg_edges(case[f"{m}_features"]) for m in models)) == approx(
        case["edge_features_only"]
    )
    transformations = (irg.compute_irg_transformation(case[f"{m}_early"], case[f"{m}_late"]) for m in models)
    assert F.mse_loss(*transformations) == approx(case["transform"])


def test_irg_uses_cls_of_middle_and_last_blocks(build_second_domain_step, model):
    step, batch = build_second_domain_step("--method", "irg")
    tokens = model.embed_batch(batch)
    model.encode(tokens)
    actual = step.compute_transformation(model, batch)
    additive_mask = torch.zeros(tokens.attention_mask.shape, device=model.device).masked_fill(
        ~tokens.attention_mask, -torch.inf
    )[:, None, None]
    stock = model.vilt.encoder(tokens.embeddings, additive_mask, output_hidden_states=True).hidden_states
    torch.testing.assert_close(actual, irg.compute_irg_transformation(stock[1][:, 0], stock[3][:, 0]))


@pytest.mark.parametrize("name", ["ecd_a", "ecd_b"])
def test_ecd_matches_published_values(name):
    case = load_published_case(name)
    loss = ecd.compute_correlation_kl(student := case["student_features"].requires_grad_(), case["teacher_features"])
    torch.testing.assert_close((loss, torch.autograd.grad(loss, student)[0]), (case["loss"], case["grad_student"]))


def test_dkd_expert_and_student_learn_from_separate_terms(build_second_domain_step):
    step, batch = build_second_domain_step("--method", "dkd-like")
    terms, layers = step(batch), [step.student.vilt.pooler.dense.weight, step.expert.vilt.pooler.dense.weight]
    for name, value in terms.items():
        has_gradient = [g is not None for g in torch.autograd.grad(value, layers, retain_graph=True, allow_unused=True)]
        assert has_gradient == [name != "expert_ce", name == "expert_ce"]
    assert terms["new"].item() == approx(0.1 * terms["old"].item(), rel=0.01)  # the expert starts as the teacher


def test_mbp_matches_hand_computed_values():
    # Swapping two logits that differ by 1 exchanges their soft ranks, (½ + s)/2 and (½ + 1 − s)/2; s = sigmoid(1).
    s, z, single_feature = 1 / (1 + exp(-1)), torch.tensor([[1.0, 0.0]]), torch.ones(1, 2)
    assert mbp_like.compute_ranking_losses(single_feature, single_feature, z, z.flip(1)) == approx((0, (s - 0.5) ** 2))
    # Samples 0 and 1 were alike; now 0 and 2 are. Ranks are ¼ and ¾, or ½ for a tie.
    f_hat, f = torch.eye(2)[[0, 0, 1]], torch.eye(2)[[0, 1, 0]]
    assert mbp_like.compute_ranking_losses(f, f_hat, z, z) == approx(((2 * 0.5**2 + 4 * 0.25**2) / 6, 0), abs=1e-4)


def test_scd_plus_shrinks_updates_along_old_inputs_at_any_scale_and_width():
    c = torch.diag(torch.tensor([2.0, 0.0]))  # old inputs lay along the first axis
    torch.testing.assert_close(compute_projector(c, 3), torch.diag(torch.tensor([1 / 7, 1])))
    torch.testing.assert_close(
        compute_projector(100 * torch.block_diag(c, c), 3), torch.block_diag(*[compute_projector(c, 3)] * 2)
    )


def test_scd_plus_trains_only_projected_layers_words_and_new_head(run_training):
    run_directory = run_training("--method", "scd-plus", "--precision", "bf16")
    before, after = (torch.load(run_directory / name) for name in ("2-b.pt", "3-c.pt"))
    changed_keys = {key for key, weight in before["model"].items() if not torch.equal(weight, after["model"][key])}
    projected_keys = {key for key, x in before["model"].items() if re.fullmatch(r"vilt\..*weight", key) and x.dim() > 1}
    projected_keys = {key for key in projected_keys if not key.endswith("embeddings.weight")}
    assert len(before["memory"]) == 2 * 4 + 3  # four inputs a block, the last query's, the patches and the pooler's
    assert changed_keys == projected_keys | {"vilt.embeddings.text_embeddings.word_embeddings.weight"}
    for name, c in after["memory"].items():  # the same size for any number of domains
        assert c.dtype == torch.float32 and c.shape == before["memory"][name].shape
        assert unpack_symmetric(c).trace() > unpack_symmetric(before["memory"][name]).trace()


def test_scd_plus_applies_scaled_projector_to_update(build_second_domain_step, model):
    gram_matrix = torch.diag(torch.tensor([2.0, 0.0] * 8, device=model.device))
    flags = "--method", "scd-plus", "--weight", 2, "--update-scale", 4
    step, _ = build_second_domain_step(*flags, memory={"pooler.dense": pack_symmetric(gram_matrix)})
    weight = model.vilt.pooler.dense.weight
    expected = weight.detach() - torch.tensor([4 / 5, 4] * 8, device=model.device)
    weight.grad = torch.ones_like(weight)
    step.update(torch.optim.SGD([weight], lr=1))
    torch.testing.assert_close(weight, expected)


def test_scd_plus_run_without_update_scale_continues_only_under_its_rule(run_training):
    flags = "--method", "scd-plus", "--weight", 3
    run_directory = run_training(*flags, "--update-scale", 1, "--order", "a,b")
    results = read_results_json(run_directory)
    del results["settings"]["update_scale"]
    write_run_file(run_directory / "results.json", results)
    with pytest.raises(UserError, match="was run with --update-scale 1.0, not"):
        run_training(*flags)
    assert_same_run(run_training(*flags, "--update-scale", 1), run_training(*flags, "--update-scale", 1, out="direct"))


def find_changed_keys(run_directory):
    """Return the weights of the second checkpoint that differ in the third, and the keys that the third adds."""
    before, after = load_weights(run_directory, "2-b.pt"), load_weights(run_directory)
    return {key for key in before if not torch.equal(before[key], after[key])}, after.keys() - before.keys()


def test_frozen_trains_only_new_head(run_training):
    run_directory = run_training("--method", "frozen", "--lr", 0.01)
    changed_keys, added_keys = find_changed_keys(run_directory)
    assert not changed_keys and all(key.startswith("heads.2.") for key in added_keys)
    assert not torch.equal(
        load_weights(run_directory)["heads.2.0.weight"], load_initial_weights(run_directory)["heads.2.0.weight"]
    )


def test_lora_trains_only_new_head_and_its_own_factors(run_training):
    run_directory = run_training("--method", "lora", "--rank", 2, "--weight", 4)
    changed_keys, added_keys = find_changed_keys(run_directory)
    assert not changed_keys and all(key.startswith(("heads.2.", "offsets.2.")) for key in added_keys)
    weights = load_weights(run_directory)
    b_factors = [weights[key] for key in added_keys if key.endswith("weight.0")]
    assert len(b_factors) == 2 * 6 + 1 and all(b.shape[1] == 2 and b.any() for b in b_factors)
    assert weights["offsets.2.pooler/dense/weight.scale"] == 4
    assert read_results_json(run_directory)["method_bytes"] == 2 * 4 * 2 * (2 * (4 * 32 + 2 * 48) + 32)


def test_lora_adds_scaled_product_to_weight(build_second_domain_step, model):
    build_second_domain_step("--method", "lora", "--weight", 3)
    weight = model.vilt.pooler.dense.weight
    b, a = model.offsets[1]["pooler/dense/weight"]
    with model.apply_offsets(1):
        torch.testing.assert_close(model.vilt.pooler.dense.weight, weight + 3 * b @ a)
    assert model.vilt.pooler.dense.weight is weight and (b @ a).any()


def test_offset_backpropagates_after_ddp_has_written_buffers(build_second_domain_step, model):
    """DDP's forward copies rank 0's buffers in place, after the offsets have been applied."""
    step, batch = build_second_domain_step("--method", "lora")
    with model.apply_offsets(1):
        for buffer in step.buffers():
            buffer.copy_(buffer.clone())
        step(batch)["ce"].backward()
    assert all(factor.grad.any() for factor in model.offsets[1]["pooler/dense/weight"])


@pytest.mark.parametrize("fraction, expected_count", [(0.01, 4), (0.5, 10)])
def test_replay_stores_share_of_each_domain_and_trains_all_heads(run_training, monkeypatch, fraction, expected_count):
    monkeypatch.setattr("extras.methods.replay.MIN_STORED_COUNT", 4)
    run_directory = run_training("--method", "replay", "--replay-fraction", fraction)
    memory = torch.load(run_directory / "3-c.pt")["memory"]
    assert [len(memory[f"labels.{k}"]) for k in range(3)] == [expected_count] * 3
    assert {"heads.0.0.weight", "heads.1.0.weight", "vilt.pooler.dense.weight"} <= find_changed_keys(run_directory)[0]


@pytest.mark.parametrize("method, expected", [("replay", True), ("scd", False), ("irg", False), ("mbp-like", False)])
def test_first_step_keeps_only_real_gradient_of_old_head(run_training, monkeypatch, method, expected):
    has_gradient = []
    update = train.Step.update

    def record_gradient(step, optimizer):
        has_gradient.append(bool(step.student.heads[0][0].weight.grad.any()))
        update(step, optimizer)

    monkeypatch.setattr(train.Step, "update", record_gradient)
    run_training("--method", method, "--order", "a,b")
    assert has_gradient[6:8] == [expected, True]


@pytest.mark.parametrize("method", [method for method in METHODS if method.pairwise_terms], ids=lambda item: item.name)
def test_pairwise_terms_are_those_that_vanish_on_one_sample(build_second_domain_step, method):
    step, _ = build_second_domain_step("--method", method.name)
    terms = step(step.samples.load_batch(torch.arange(1)).to(step.student.device))
    assert {name for name, value in terms.items() if value.abs() < 1e-9} == set(method.pairwise_terms)


def test_replay_scores_each_stored_sample_on_its_own_head(model, data_directory, train_flags, monkeypatch):
    config = parse_flags([*train_flags, "--method", "replay", "--weight", 2, "--batch-size", 40])
    splits = [build_samples(read_split(data_directory / domain, "train"), model.processor) for domain in "abc"]
    memory = {}
    for samples in splits[:2]:
        train.build_step(model, samples, config, memory).end_domain()
    step = train.build_step(model, splits[2], config, memory)
    monkeypatch.setattr(torch, "randint", lambda count, _: torch.arange(count))  # all 40 stored samples
    losses = []
    for samples in splits[:2]:
        logits = model.compute_logits(samples.load_batch(torch.arange(20)).to(model.device), samples.domain)
        losses.append(F.cross_entropy(logits, samples.labels.to(model.device)))
    torch.testing.assert_close(step.penalty(None, None)["replay"], 2 * sum(losses) / 2)
