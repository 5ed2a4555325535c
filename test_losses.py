"""The equations as worked examples. Needs only losses.py and pytest: `pytest test_losses.py`."""

from math import log, sqrt

import pytest
import torch
from pytest import approx

import losses


def make_tensor(*rows):
    return torch.tensor(rows, dtype=torch.float64)


def make_logits(*probabilities):
    """One sample whose softmax at temperature 1 is these probabilities."""
    return make_tensor(probabilities).log()


def draw_normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


# By hand ------------------------------------------------------------------------------------------


def test_eq4_is_kl_from_teacher_to_student():
    teacher, student = make_logits(3 / 4, 1 / 4), make_logits(1 / 2, 1 / 2)
    kl = 3 / 4 * log(3 / 2) + 1 / 4 * log(1 / 2)
    assert losses.lkd_loss(student, teacher, tau=1) == approx(kl)
    # Doubling logits and temperature leaves the probabilities alone, so only τ² remains.
    assert losses.lkd_loss(2 * student, 2 * teacher, tau=2) == approx(4 * kl)


def test_eq5_is_mean_over_entries():
    assert losses.fkd_loss(make_tensor([1, 2], [0, 0]), make_tensor([0, 0], [0, 3])) == approx((1 + 4 + 0 + 9) / 4)


def test_eq6_compares_row_normalised_outer_products():
    # F Fᵀ = [[9, 12], [12, 16]], and both rows point along (3, 4). Cosine similarities would all be 1.
    student = make_tensor([3, 0], [4, 0])
    torch.testing.assert_close(losses.compute_similarities(student), make_tensor([0.6, 0.8], [0.6, 0.8]))
    teacher = make_tensor([1, 0], [0, 1])  # Ĝ is the identity
    assert losses.ckd_loss(student, teacher) == approx((0.4**2 + 0.8**2 + 0.6**2 + 0.2**2) / 4)


def test_eq7_merges_tail_and_eq8_renormalizes_tail():
    ranked = make_logits(0.5, 0.3, 0.15, 0.05)
    assert losses.irk_log_probs(ranked, 1, top_c=2).exp()[0].tolist() == approx([0.5, 0.3, 0.2])
    assert losses.drk_log_probs(ranked, 1, top_c=2).exp()[0].tolist() == approx([0.75, 0.25])


def test_eq9_splits_both_models_at_teacher_top_answers():
    teacher, student = make_logits(0.1, 0.6, 0.3), make_logits(0.4, 0.2, 0.4)  # the teacher's top answer is index 1
    irk = 0.6 * log(0.6 / 0.2) + 0.4 * log(0.4 / 0.8)
    drk = 0.25 * log(0.25 / 0.5) + 0.75 * log(0.75 / 0.5)
    assert losses.slkd_loss(student, teacher, tau=1, top_c=1) == approx(irk + drk)


def test_eq10_applies_alpha_to_irk_and_beta_to_drk_per_sample():
    # Logits of 2 log p give probabilities p at temperature 2, and proportional to p² at temperature 1.
    teacher = 2 * make_logits(0.5, 0.4, 0.1).repeat(2, 1)
    student = 2 * make_logits(0.2, 0.4, 0.4).repeat(2, 1)
    irk_at_2 = 0.5 * log(0.5 / 0.2) + 0.5 * log(0.5 / 0.8)
    irk_at_1 = 25 / 42 * log(25 / 42 / (1 / 9)) + 17 / 42 * log(17 / 42 / (8 / 9))
    drk_at_2 = 0.8 * log(0.8 / 0.5) + 0.2 * log(0.2 / 0.5)
    drk_at_1 = 16 / 17 * log(16 / 17 / 0.5) + 1 / 17 * log(1 / 17 / 0.5)
    assert losses.scdl_loss(student, teacher, alpha=2, beta=1, top_c=1) == approx(4 * irk_at_2 + drk_at_1)
    loss = losses.scdl_loss(student, teacher, alpha=make_tensor(2, 1), beta=make_tensor(1, 2), top_c=1)
    assert loss == approx((4 * irk_at_2 + drk_at_1 + irk_at_1 + 4 * drk_at_2) / 2)


def test_eq11_alpha_scales_with_cosine_similarity():
    # Blanking the image changes nothing, turns the feature by 60°, by 90°, by 180°.
    blank = make_tensor([1, 0], [1, sqrt(3)], [0, 1], [-1, 0])
    alpha, beta = losses.self_critical_temperatures(make_tensor(*[[1, 0]] * 4), blank)
    assert alpha.tolist() == approx([4, 2, 1e-4, 1e-4])
    assert beta.tolist() == approx([1e-4, 2, 4, 4])


@pytest.mark.parametrize(
    "top_k, expected",
    [
        (0, [[0, 0, 0, 0, 0], [0, 0, 0, 0, 0]]),
        (1, [[0, 0, 0, 1, 0], [0, 1, 0, 0, 0]]),
        (2, [[0, 1, 0, 1, 0], [0, 1, 0, 0, 0]]),
        (9, [[0, 1, 1, 1, 0], [0, 1, 0, 0, 0]]),
    ],
)
def test_top_tokens_are_content_only(top_k, expected):
    attention = make_tensor([0.3, 0.1, 0.0, 0.2, 0.4], [0.2, 0.0, 0.8, 0.0, 0.0])
    content_mask = torch.tensor([[0, 1, 1, 1, 0], [0, 1, 0, 0, 0]])  # between [CLS] and [SEP]
    is_removed = losses.select_top_tokens(attention, content_mask, top_k)
    assert is_removed.dtype == torch.bool and is_removed.tolist() == expected


def test_eq12_has_one_hinge_per_sample():
    student, corrupted = make_tensor([0, 0], [0, 0]), make_tensor([1, 0], [0, 3])
    teacher = make_tensor([2, 0], [0, 1])  # further than the corrupted feature in the first sample only
    assert losses.scdf_loss(student, teacher, corrupted) == approx(((4 - 1) / 2 + 0) / 2)


def test_eq13_has_one_hinge_per_batch():
    student, far = make_tensor([1, 0], [0, 1]), make_tensor([3, 0], [4, 0])  # 0.3 apart, by Eq. 6's example
    near = make_tensor([1, 0], [1, 0])  # every entry of G is √½
    assert losses.scdc_loss(student, far, near) == approx(0.3 - ((1 - sqrt(0.5)) ** 2 + 0.5) / 2)
    assert losses.scdc_loss(student, near, far) == 0


# Identities ---------------------------------------------------------------------------------------


@pytest.mark.parametrize("seed", range(5))
def test_eq4_is_irk_plus_tail_mass_times_drk(seed):
    """Why the paper separates them: the more confident the teacher, the less DRK Eq. 4 passes on."""
    student, teacher, tau = (
        draw_normal(1, 8, seed=seed),
        draw_normal(1, 8, seed=seed + 10).sort(descending=True).values,
        2,
    )

    def compute_kl(log_probs):
        log_p, log_p_hat = log_probs(student, tau), log_probs(teacher, tau)
        return (log_p_hat.exp() * (log_p_hat - log_p)).sum()

    irk, drk = compute_kl(losses.irk_log_probs), compute_kl(losses.drk_log_probs)
    tail_mass = losses.irk_log_probs(teacher, tau)[0, -1].exp()
    assert losses.lkd_loss(student, teacher, tau) == approx(tau**2 * (irk + tail_mass * drk))
    assert losses.slkd_loss(student, teacher, tau) == approx(tau**2 * (irk + drk))


@pytest.mark.parametrize("top_c, tau", [(5, 1.5), (9, 1.5), (0, 2.5)])
def test_eq10_with_nothing_to_separate_is_eq4(top_c, tau):
    student, teacher = draw_normal(4, 5), draw_normal(4, 5, seed=1)
    assert losses.scdl_loss(student, teacher, 1.5, 2.5, top_c) == approx(losses.lkd_loss(student, teacher, tau))


@pytest.mark.parametrize("seed", range(20))
def test_eqs_7_and_8_are_distributions_so_eq10_is_never_negative(seed):
    student, teacher, tau = (
        20 * draw_normal(3, 6, seed=seed),
        20 * draw_normal(3, 6, seed=seed + 50),
        draw_normal(3, seed=seed).abs(),
    )
    for log_probs in (losses.irk_log_probs, losses.drk_log_probs):
        assert log_probs(student, tau, seed % 6).exp().sum(dim=1).tolist() == approx([1, 1, 1])
    assert losses.scdl_loss(student, teacher, tau, 4 - tau, seed % 6) > 0
    assert losses.scdl_loss(teacher, teacher, tau, 4 - tau, seed % 6) == 0


# What holds for every loss ------------------------------------------------------------------------

parametrize_losses = pytest.mark.parametrize(
    "loss",
    [
        pytest.param(lambda s, t, c, tau: losses.lkd_loss(s, t, tau), id="eq4"),
        pytest.param(lambda s, t, c, tau: losses.fkd_loss(s, t), id="eq5"),
        pytest.param(lambda s, t, c, tau: losses.ckd_loss(s, t), id="eq6"),
        pytest.param(lambda s, t, c, tau: losses.slkd_loss(s, t, tau), id="eq9"),
        pytest.param(lambda s, t, c, tau: losses.scdl_loss(s, t, torch.full((len(s),), tau), 4 - tau), id="eq10"),
        pytest.param(lambda s, t, c, tau: losses.scdf_loss(s, t, c), id="eq12"),
        pytest.param(lambda s, t, c, tau: losses.scdc_loss(s, t, c), id="eq13"),
    ],
)


@parametrize_losses
def test_gradcheck_passes_and_teacher_has_no_gradient(loss):
    student, teacher = draw_normal(4, 6).requires_grad_(), draw_normal(4, 6, seed=1).requires_grad_()
    corrupted = (student.detach() + 0.1 * draw_normal(4, 6, seed=2)).requires_grad_()  # near, so the hinges are active
    assert torch.autograd.gradcheck(lambda s, c: loss(s, teacher, c, 1.5), (student, corrupted))
    value = loss(student, teacher, corrupted, 1.5)
    value.backward()
    assert value.shape == () and value > 0 and student.grad.any() and teacher.grad is None


@pytest.mark.parametrize("masked_count", [0, 2])
def test_gradient_reaches_temperatures(masked_count):
    student, teacher = (
        torch.nn.functional.pad(draw_normal(2, 6, seed=seed), (0, masked_count), value=-torch.inf) for seed in (0, 1)
    )
    tau, alpha, beta = (make_tensor(*values).requires_grad_() for values in ([2], [1, 3], [3, 0.5]))
    assert torch.autograd.gradcheck(lambda tau: losses.lkd_loss(student, teacher, tau), tau)
    assert torch.autograd.gradcheck(lambda *pair: losses.scdl_loss(student, teacher, *pair), (alpha, beta))


@parametrize_losses
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_loss_is_finite_for_extreme_inputs(loss, dtype):
    inputs = [50 * draw_normal(batch, answers) for batch in (1, 3) for answers in (2, 3, 4, 9)]
    for x in [*inputs, make_tensor([120, 0, 0, 0, 0]), torch.zeros(2, 5)]:
        for tau in (0.0, 0.01, 4.0):
            student = x.to(dtype, copy=True).requires_grad_()
            value = loss(student, x.flip(0, 1).to(dtype), 0.9 * student, tau)
            assert value.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
            assert value.isfinite() and torch.autograd.grad(value, student)[0].isfinite().all()


@parametrize_losses
def test_loss_is_unaffected_by_autocast(loss):
    student, teacher = draw_normal(4, 6).float(), draw_normal(4, 6, seed=1).float()
    with torch.autocast("cpu", torch.bfloat16):
        autocast_value = loss(student, teacher, student + 0.1, 2.0)
    assert autocast_value == loss(student, teacher, student + 0.1, 2.0)


# Shapes -------------------------------------------------------------------------------------------


@parametrize_losses
@pytest.mark.parametrize("student_shape, teacher_shape", [((2, 3, 5), (2, 3, 5)), ((5,), (5,)), ((4, 5), (1, 5))])
def test_loss_rejects_other_shapes(loss, student_shape, teacher_shape):
    student, teacher = draw_normal(*student_shape), draw_normal(*teacher_shape)
    with pytest.raises(ValueError) as error:
        loss(student, teacher, student, 2.0)
    assert f"{student_shape} and {teacher_shape}" in str(error.value)


@pytest.mark.parametrize("loss, temperatures", [("lkd_loss", [1]), ("slkd_loss", [1]), ("scdl_loss", [1, 3])])
def test_single_logit_is_rejected_and_remedy_gives_binary_kl(loss, temperatures):
    student, teacher = make_tensor([0]), make_tensor([log(3)])  # their sigmoids are 1/2 and 3/4
    with pytest.raises(ValueError, match=r"\(B, 1\).* pass F.pad\(z, \(1, 0\)\)"):
        getattr(losses, loss)(student, teacher, *temperatures)
    padded_logits = (torch.nn.functional.pad(z, (1, 0)) for z in (student, teacher))
    assert getattr(losses, loss)(*padded_logits, *temperatures) == approx(3 / 4 * log(3 / 2) + 1 / 4 * log(1 / 2))


def test_top_tokens_reject_attention_of_all_heads():
    with pytest.raises(ValueError, match=r"\(2, 3, 5\) and \(2, 5\)"):
        losses.select_top_tokens(draw_normal(2, 3, 5), torch.ones(2, 5), 1)


def test_eq10_rejects_different_answer_counts():
    with pytest.raises(ValueError, match=r"\(4, 100\) and \(4, 90\)"):
        losses.scdl_loss(draw_normal(4, 100), draw_normal(4, 90), 1.0, 3.0)


def test_eq10_rejects_wrong_temperature_count():
    with pytest.raises(ValueError, match=r"\(3,\) for logits \(1, 5\)"):
        losses.scdl_loss(draw_normal(1, 5), draw_normal(1, 5), torch.ones(3), 3.0)


def test_eqs_7_8_and_11_reject_sequences():
    x = draw_normal(2, 3, 5)
    for function, argument in [
        (losses.irk_log_probs, 1),
        (losses.drk_log_probs, 1),
        (losses.self_critical_temperatures, x),
    ]:
        with pytest.raises(ValueError, match=r"\(2, 3, 5\)"):
            function(x, argument)


def test_eq6_accepts_different_widths():
    assert losses.ckd_loss(make_tensor([1, 0], [0, 1]), make_tensor([2, 0, 0], [0, 0, 3])) == 0


# Masked answers and invalid numbers ---------------------------------------------------------------


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("uses_infinity", [True, False])
@pytest.mark.parametrize("kept_count", [1, 2, 3, 4, 6])
def test_masked_answers_are_ignored(dtype, uses_infinity, kept_count):
    mask_value = -torch.inf if uses_infinity else torch.finfo(dtype).min
    student, teacher = (
        draw_normal(3, kept_count).to(dtype).requires_grad_(),
        draw_normal(3, kept_count, seed=1).to(dtype),
    )
    result_dtype = torch.promote_types(dtype, torch.float32)
    masked_student, masked_teacher = (torch.nn.functional.pad(z, (2, 1), value=mask_value) for z in (student, teacher))
    for loss, arguments in [
        (losses.lkd_loss, [0.5]),
        (losses.slkd_loss, [2]),
        (losses.scdl_loss, [torch.tensor([0, 1, 4]), torch.tensor([4, 3, 0])]),
    ]:
        expected = loss(student, teacher, *arguments) if kept_count > 1 else 0 * student.sum().to(result_dtype)
        values = loss(masked_student, masked_teacher, *arguments), expected
        torch.testing.assert_close(*values)
        torch.testing.assert_close(*(torch.autograd.grad(value, student, retain_graph=True) for value in values))


@pytest.mark.parametrize(
    "function, arguments",
    [
        (losses.lkd_loss, [-1]),
        (losses.lkd_loss, [float("nan")]),
        (losses.slkd_loss, [2, -1]),
        (losses.scdl_loss, [1, -0.5]),
        (losses.self_critical_temperatures, [-4]),
        (losses.select_top_tokens, [-1]),
    ],
)
def test_negative_number_is_rejected(function, arguments):
    with pytest.raises(ValueError, match="0 or more"):
        function(draw_normal(2, 5), draw_normal(2, 5), *arguments)
