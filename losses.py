"""The distillation losses of "Multi-Domain Lifelong Visual Question Answering via Self-Critical
Distillation" (Lao et al., ACM MM 2023): Eqs. 4–13, in the paper's order.

This file needs only torch, so it can be copied into another project as it is.

Sizes:   B samples in the batch, A answers, M feature width, C high-response answers, T tokens.
Symbols: z logits, f features, G similarities. A hat (ẑ) marks the teacher, a dot (ḟ) the student
         on a corrupted input.

Every loss takes the student first and returns a scalar. No gradient reaches the teacher.
Any other shape than the documented one is a ValueError: flatten (B, T, A) to (B·T, A) first.
Half-precision inputs are computed in float32; float64 stays float64.
An answer whose logit is -inf or finfo.min in both models is ignored.
"""

from numbers import Real

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_TEMPERATURE = 1e-4  # Eq. 11 can give exactly 0, and Eq. 3 divides by it
MIN_LOGIT = -1e30  # replaces a masked answer's -inf: its probability is still 0, and z / τ stays finite


def _check_shapes(*tensors: Tensor, same_width: bool = True) -> None:
    """Require matrices with one batch size and, if `same_width`, one width. Broadcasting would hide a mismatch."""
    shapes = [tuple(x.shape) for x in tensors]
    compared_sizes = {shape if same_width else shape[:1] for shape in shapes}
    if len(compared_sizes) > 1 or any(len(shape) != 2 for shape in shapes):
        raise ValueError(f"expected matching (batch, width) matrices, got {' and '.join(map(str, shapes))}")


def _check_logits(student_logits: Tensor, teacher_logits: Tensor) -> None:
    _check_shapes(student_logits, teacher_logits)
    if student_logits.shape[1] == 1:  # its softmax is always 1, so the loss would be 0
        raise ValueError("expected 2 or more answers, got (B, 1): for a sigmoid's logit z, pass F.pad(z, (1, 0))")


def _promote_to_float32(x: Tensor) -> Tensor:
    """Return x in float32, or in float64 if it is float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _prepare_logits(logits: Tensor) -> Tensor:
    return _promote_to_float32(logits).clamp(min=MIN_LOGIT)


def _check_non_negative(name: str, value: float | Tensor) -> None:
    """Check a number. Reading a tensor's values would synchronise with a GPU."""
    if isinstance(value, Real) and not value >= 0:
        raise ValueError(f"expected {name} of 0 or more, got {value}")


def _prepare_temperature(tau: float | Tensor, logits: Tensor) -> Tensor:
    """Return one temperature, or one per sample, as a floored column to divide the logits by."""
    _check_non_negative("a temperature", tau)
    if isinstance(tau, int | float):
        tau = logits.new_full((), tau)  # as_tensor would synchronise with a GPU
    tau = torch.as_tensor(tau, dtype=logits.dtype, device=logits.device)
    if tau.numel() not in (1, len(logits)):
        raise ValueError(f"expected 1 or B temperatures, got {tuple(tau.shape)} for logits {tuple(logits.shape)}")
    return tau.clamp(min=MIN_TEMPERATURE).reshape(-1, 1)


def _compute_scaled_kl(log_p: Tensor, log_p_hat: Tensor, tau: Tensor) -> Tensor:
    """τ² · KL(p̂ ‖ p) for each sample, then the mean. The gradient of the KL alone scales as 1/τ²."""
    return (tau**2 * log_p_hat.exp() * (log_p_hat - log_p)).sum(dim=1).mean()


# Section 3.2: the three baselines -----------------------------------------------------------------


def lkd_loss(student_logits: Tensor, teacher_logits: Tensor, tau: float | Tensor) -> Tensor:
    """Eq. 4, logit distillation (LwF):  τ² · KL( p̂(τ) ‖ p(τ) ),  p(τ) = softmax(z / τ)  (Eq. 3).

    Keeps the student's answers on an old domain's head close to the teacher's.
    Logits are (B, A); the result is the mean over the batch.
    """
    _check_logits(student_logits, teacher_logits)
    z = _prepare_logits(student_logits)
    z_hat = _prepare_logits(teacher_logits.detach())
    temperature = _prepare_temperature(tau, z)
    log_p = (z / temperature).log_softmax(dim=1)
    log_p_hat = (z_hat / temperature).log_softmax(dim=1)
    return _compute_scaled_kl(log_p, log_p_hat, temperature)


def fkd_loss(student_features: Tensor, teacher_features: Tensor) -> Tensor:
    """Eq. 5, feature distillation (FKD):  ‖f̂ − f‖² / M.

    Penalises each feature's distance from the teacher's. Features are (B, M); the result is the batch mean.
    The paper prints ‖·‖² but calls it mean square error. We take the mean over the M entries.
    """
    _check_shapes(student_features, teacher_features)
    f = _promote_to_float32(student_features)
    f_hat = _promote_to_float32(teacher_features.detach())
    return (f - f_hat).square().mean()


def compute_similarities(features: Tensor) -> Tensor:
    """G of Eqs. 6 and 13:  F Fᵀ with each row scaled to length 1.  (B, M) → (B, B).

    That is what "L2-normalised outer products" means in the method that the paper cites
    (Tung and Mori, 2019). They are not cosine similarities.
    """
    _check_shapes(features)
    f = _promote_to_float32(features)
    with torch.autocast(f.device.type, enabled=False):  # or the product falls to half precision
        return F.normalize(f @ f.T, dim=1)


def ckd_loss(student_features: Tensor, teacher_features: Tensor) -> Tensor:
    """Eq. 6, correlation distillation (SPD):  ‖Ĝ − G‖² / B².

    Penalises changes in the similarities between samples, not in the features themselves.
    Features are (B, M).
    """
    _check_shapes(student_features, teacher_features, same_width=False)
    g = compute_similarities(student_features)
    g_hat = compute_similarities(teacher_features.detach())
    return (g - g_hat).square().mean()


# Section 4.1: self-critical distillation of logits ------------------------------------------------


def irk_log_probs(ranked_logits: Tensor, tau: float | Tensor, top_c: int = 3) -> Tensor:
    """Eq. 7, instance-relevant knowledge (IRK):  log [ p_1, …, p_C, Σ_{i>C} p_i ],  p = softmax(z / τ).

    The probabilities of the C most likely answers, and the total of all others.
    Logits are (B, A), their columns ordered from the teacher's best answer to its worst.
    The result is (B, C + 1), or (B, A) when C ≥ A leaves nothing to merge.
    """
    _check_shapes(ranked_logits)
    _check_non_negative("top_c", top_c)
    z = _prepare_logits(ranked_logits)
    z = z / _prepare_temperature(tau, z)
    if top_c < z.shape[1]:  # summed in log space: at low τ the probabilities underflow to 0
        z = torch.cat([z[:, :top_c], z[:, top_c:].logsumexp(dim=1, keepdim=True)], dim=1)
    return z.log_softmax(dim=1)


def drk_log_probs(ranked_logits: Tensor, tau: float | Tensor, top_c: int = 3) -> Tensor:
    """Eq. 8, domain-relevant knowledge (DRK):  log q,  q = softmax( [z_{C+1}, …, z_A] / τ ).

    The distribution over the remaining answers, renormalised to sum to 1.
    Logits are ordered as for Eq. 7. The result is (B, A − C), empty when C ≥ A.
    """
    _check_shapes(ranked_logits)
    _check_non_negative("top_c", top_c)
    z = _prepare_logits(ranked_logits)
    return (z[:, top_c:] / _prepare_temperature(tau, z)).log_softmax(dim=1)


def slkd_loss(student_logits: Tensor, teacher_logits: Tensor, tau: float | Tensor, top_c: int = 3) -> Tensor:
    """Eq. 9, separated logit distillation:  τ² · KL( p̂_I(τ) ‖ p_I(τ) ) + τ² · KL( p̂_D(τ) ‖ p_D(τ) ).

    Eq. 4 holds the same two terms, but weighs the second by the teacher's probability outside its
    top C, which is near 0 for a confident teacher. Here both have weight 1. Logits are (B, A).
    """
    return scdl_loss(student_logits, teacher_logits, tau, tau, top_c)


def scdl_loss(
    student_logits: Tensor, teacher_logits: Tensor, alpha: float | Tensor, beta: float | Tensor, top_c: int = 3
) -> Tensor:
    """Eq. 10, logits-level SCD:  α² · KL( p̂_I(α) ‖ p_I(α) ) + β² · KL( p̂_D(β) ‖ p_D(β) ).

    Eq. 9 with a temperature for each kind of knowledge and each sample, from Eq. 11.
    Logits are (B, A), α and β are (B,); α² and β² apply before the mean over the batch.
    The teacher's ranking decides, for both models, which C answers are the top ones.
    If the head has at most C answers, none is left for the second term, and the loss is Eq. 4 at
    temperature α. If C is 0, only the second term remains.
    """
    _check_logits(student_logits, teacher_logits)
    z_hat, ranking = _prepare_logits(teacher_logits.detach()).sort(dim=1, descending=True, stable=True)
    z = _prepare_logits(student_logits).gather(1, ranking)
    alpha = _prepare_temperature(alpha, z)
    beta = _prepare_temperature(beta, z)
    irk = _compute_scaled_kl(irk_log_probs(z, alpha, top_c), irk_log_probs(z_hat, alpha, top_c), alpha)
    drk = _compute_scaled_kl(drk_log_probs(z, beta, top_c), drk_log_probs(z_hat, beta, top_c), beta)
    return irk + drk


def self_critical_temperatures(
    features: Tensor, counterfactual_features: Tensor, tau_max: float = 4
) -> tuple[Tensor, Tensor]:
    """Eq. 11:  α = max(cos(f̂, b̂), 0) · τ_max,  β = τ_max − α.

    b̂ is the teacher's feature for the same question on a blank image. If it is close to f̂, the
    teacher's answer depends on the question alone, and a high α flattens its distribution.
    Features are (B, M); α and β are (B,), and we floor both at MIN_TEMPERATURE.
    """
    _check_shapes(features, counterfactual_features)
    _check_non_negative("tau_max", tau_max)
    f_hat = _promote_to_float32(features.detach())
    b_hat = _promote_to_float32(counterfactual_features.detach())
    alpha = F.cosine_similarity(f_hat, b_hat, dim=1).clamp(min=0) * tau_max
    return alpha.clamp(min=MIN_TEMPERATURE), (tau_max - alpha).clamp(min=MIN_TEMPERATURE)


# Section 4.2: self-critical distillation of features ----------------------------------------------


def select_top_tokens(attention: Tensor, content_mask: Tensor, top_k: int) -> Tensor:
    """§4.2:  the K words and patches with the most attention, which the corrupted input lacks.

    `content_mask` is true for words and patches, and false for padding and special tokens, which are never selected.
    Both inputs are (B, T). The result is (B, T), true for the tokens to remove: all content, if there is less than K.
    """
    _check_shapes(attention, content_mask)
    _check_non_negative("top_k", top_k)
    is_content = content_mask.bool()
    content_attention = attention.masked_fill(~is_content, -torch.inf)
    top_indices = content_attention.topk(min(top_k, attention.shape[1]), dim=1).indices
    return torch.zeros_like(is_content).scatter(1, top_indices, True) & is_content


def scdf_loss(student_features: Tensor, teacher_features: Tensor, corrupted_features: Tensor) -> Tensor:
    """Eq. 12, feature-level SCD:  max( ‖f − f̂‖² − ‖f − ḟ‖², 0 ) / M.

    ḟ is the student's feature without the words and patches it attends to most, so it has the new
    domain's style but not the sample's content. The loss is 0 while f is nearer to f̂ than to ḟ.
    Features are (B, M); one hinge a sample, then the mean. Following the text of §4.2, f is the
    anchor, f̂ the positive and ḟ the negative. 1/M is as in Eq. 5. Gradient flows through ḟ too.
    """
    _check_shapes(student_features, teacher_features, corrupted_features)
    f, f_hat, f_dot = map(_promote_to_float32, (student_features, teacher_features.detach(), corrupted_features))
    return F.relu((f - f_hat).square().mean(dim=1) - (f - f_dot).square().mean(dim=1)).mean()


def scdc_loss(student_features: Tensor, teacher_features: Tensor, corrupted_features: Tensor) -> Tensor:
    """Eq. 13, correlation-level SCD:  max( ‖G − Ĝ‖² − ‖G − Ġ‖², 0 ) / B².

    Eq. 12 on the batch's similarities. Features are (B, M); one hinge for the whole batch.
    The paper prints no 1/B². We keep Eq. 6's: without it this term dominates the others.
    """
    _check_shapes(student_features, teacher_features, corrupted_features, same_width=False)
    g, g_hat, g_dot = map(compute_similarities, (student_features, teacher_features.detach(), corrupted_features))
    return F.relu((g - g_hat).square().mean() - (g - g_dot).square().mean())
