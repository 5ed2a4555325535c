"""Train one ViLT on a sequence of VQA domains, without access to an old domain's training data.

    torchrun train.py --order clevr,gqa,vizwiz,aqua,vqaab

For each domain:
1. Freeze a copy of the model as the teacher, and add a head for the new answers (§3.2).
2. Run the teacher on each sample and on its counterfactual, for the temperatures (§4.1, Eq. 11).
3. Run the student on a batch, and again without the tokens that it attends to most (§4.2).
4. Distil the old head's logits (§4.1, Eq. 10) and the features (§4.2, Eqs. 12 and 13).
5. Minimise these terms together with the new head's cross-entropy (§4.3, Eq. 14).
6. Test on all domains so far (§5).

Repeat a command to resume it, or lengthen its --order to add domains. The default hyperparameters are the paper's
(§5.1); the default checkpoint and subset sizes are this project's choices.
"""

import copy
import gc
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import evaluate
import losses
from data import Batch, Samples
from model import VQAModel, corrupt_tokens, draw_random_scores
from storage import method_checks
from storage.run import Run
from storage.startup import check_finished_run, prepare_samples, read_run_splits
from support.command import run_command
from support.compilation import compile_encoders
from support.config import LOGIT_TERMS, Config
from support.distributed import gather, init_distributed, print0, shard_batches, sum_over_ranks, wrap_in_ddp
from support.flags import parse_config

# The teacher (§3.2, §4.1) -------------------------------------------------------------------------


class Teacher:
    """A frozen copy of the model after the previous domain, and its outputs on the new domain's N samples.

    Its weights are constant and there is no augmentation, so each output is computed once and stored.
    """

    def __init__(self, student: VQAModel, samples: Samples, tau_max: float) -> None:
        self.model = copy.deepcopy(student).requires_grad_(False).eval()  # eval() turns off any dropout
        self.samples = samples
        self.tau_max = tau_max
        self.f_hat = torch.empty(0)  # (N, M)
        self.alpha = torch.empty(0)  # (N,)
        self.beta = torch.empty(0)  # (N,)

    def encode_samples(self, counterfactual: bool) -> Tensor:
        features = torch.zeros(len(self.samples), self.model.vilt.config.hidden_size, device=self.model.device)
        for batch in self.samples.iterate_shard("teacher"):
            features[batch.sample_indices] = self.model(batch, counterfactual)
        return sum_over_ranks(features)

    def compute_features(self) -> None:
        self.f_hat = self.encode_samples(counterfactual=False)

    def compute_temperatures(self) -> None:
        """Eq. 11, from f̂ and the feature b̂ of the same question on a blank image."""
        b_hat = self.encode_samples(counterfactual=True)
        self.alpha, self.beta = losses.self_critical_temperatures(self.f_hat, b_hat, self.tau_max)
        alpha_range = f"{self.alpha.min():.2f} to {self.alpha.max():.2f}"
        print0(f"{self.samples.domain}: alpha (Eq. 11) has mean {self.alpha.mean():.2f} and range {alpha_range}")

    # For added methods (docs/methods.md). SCD itself needs nothing below. -------------------------

    def recall_features(self, batch: Batch) -> Tensor:
        """Return f̂ (B, M) for the whole batch, of which `batch` is this rank's shard."""
        if len(self.f_hat) == 0:  # run_teacher computes only what the paper's terms in --method need
            self.compute_features()
        return self.f_hat[gather(batch.sample_indices)]

    def recall(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return f̂ (B, M), α (B,) and β (B,) for the whole batch, computing them at the first call if necessary."""
        f_hat = self.recall_features(batch)
        if len(self.alpha) == 0:
            self.compute_temperatures()
        sample_indices = gather(batch.sample_indices)
        return f_hat, self.alpha[sample_indices], self.beta[sample_indices]


# One step (§4) ------------------------------------------------------------------------------------


class Step(nn.Module):
    """The training step on one domain: a batch → the weighted terms whose sum is the loss."""

    def __init__(
        self, student: VQAModel, teacher: Teacher, samples: Samples, args: Config, memory: dict[str, Tensor]
    ) -> None:
        super().__init__()
        self.student = student
        self.teacher = teacher
        self.samples = samples
        self.args: Any = args  # an instance of `config_class`
        self.memory = memory  # tensors that an added method keeps across domains
        self.labels = samples.labels.to(student.device)
        self.t = len(student.heads) - 1  # the new domain's head; 0 to t − 1 are old
        self.old_head_indices = list(range(self.t)) if set(args.terms) & set(LOGIT_TERMS) else []
        if args.old_heads == "last":  # k = t − 1, below Eq. 4
            self.old_head_indices = self.old_head_indices[-1:]
        for k, head in enumerate(student.heads):  # DDP needs every trainable weight to be in the loss
            head.requires_grad_(k == self.t or k in self.old_head_indices)
        student.offsets[: self.t].requires_grad_(False)  # old domains' own weights; none in the paper's methods

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The terms of Eq. 14,  L = L_ce + λ_l · L_scdl + λ_f · (L_scdf + L_scdc),  or those that --method names."""
        args = self.args
        teacher = self.teacher
        sample_indices = gather(batch.sample_indices)  # `gather` joins the shards of all processes
        tokens = self.student.embed_batch(batch)
        f, attention = self.student.encode(tokens)
        f = gather(f)
        ce = F.cross_entropy(self.student.heads[self.t](f), self.get_labels(batch))  # Eq. 2
        if self.t == 0:
            return {"ce": ce}

        terms: dict[str, Any] = {}
        if "scdl" in args.terms:  # §4.1: the old head's logits, at each sample's own temperatures
            f_hat = teacher.f_hat[sample_indices]
            alpha = teacher.alpha[sample_indices]
            beta = teacher.beta[sample_indices]
            logits = self.list_old_logits(f, f_hat)
            terms["scdl"] = sum(losses.scdl_loss(z, z_hat, alpha, beta, args.top_c) for z, z_hat in logits)  # Eq. 10

        if "scdf" in args.terms or "scdc" in args.terms:  # §4.2: the features, against those of a corrupted input
            f_hat = teacher.f_hat[sample_indices]
            scores = attention if args.corrupt == "attention" else draw_random_scores(batch, tokens)
            f_dot, _ = self.student.encode(corrupt_tokens(tokens, scores, args.top_k))
            f_dot = gather(f_dot)
            if "scdf" in args.terms:
                terms["scdf"] = losses.scdf_loss(f, f_hat, f_dot)  # Eq. 12
            if "scdc" in args.terms:
                terms["scdc"] = losses.scdc_loss(f, f_hat, f_dot)  # Eq. 13

        if {"lwf", "slkd", "fkd", "spd"} & set(args.terms):
            terms |= self.compute_baseline_terms(f, teacher.f_hat[sample_indices])
        weighted_terms = {name: args.get_lambda(name) * term for name, term in terms.items()}  # λ_l or λ_f
        return method_checks.merge_terms({"ce": ce} | weighted_terms, self.penalty(batch, f))

    def compute_baseline_terms(self, f: Tensor, f_hat: Tensor) -> dict[str, Tensor]:
        """The plain distillation terms that the paper compares SCD with. SCD itself has none of them."""
        args = self.args
        terms: dict[str, Any] = {}
        logits = self.list_old_logits(f, f_hat)
        if "lwf" in args.terms:  # Eq. 4
            terms["lwf"] = sum(losses.lkd_loss(z, z_hat, args.tau) for z, z_hat in logits)
        if "slkd" in args.terms:  # Eq. 9
            terms["slkd"] = sum(losses.slkd_loss(z, z_hat, args.tau, args.top_c) for z, z_hat in logits)
        if "fkd" in args.terms:  # Eq. 5
            terms["fkd"] = losses.fkd_loss(f, f_hat)
        if "spd" in args.terms:  # Eq. 6
            terms["spd"] = losses.ckd_loss(f, f_hat)
        return terms

    def get_labels(self, batch: Batch) -> Tensor:
        return self.labels[gather(batch.sample_indices)]

    def compute_old_logits(self, k: int, f: Tensor, f_hat: Tensor) -> tuple[Tensor, Tensor]:
        """Return the student's logits z and the teacher's ẑ on the old head `k`."""
        return self.student.heads[k](f), self.teacher.model.heads[k](f_hat)

    def list_old_logits(self, f: Tensor, f_hat: Tensor) -> list[list[Tensor]]:
        """Return z and ẑ on each distilled head. The losses need two answers, so a single one gets a masked second."""
        pairs = [self.compute_old_logits(k, f, f_hat) for k in self.old_head_indices]
        return [[F.pad(z, (0, 1), value=-torch.inf) if z.shape[1] == 1 else z for z in pair] for pair in pairs]

    # For added methods, which subclass Step and override what follows (docs/methods.md). ----------
    # In the paper's methods, `update` is the optimizer's step, and the rest does nothing.

    name = ""  # its --method
    weight = 1.0  # its default --weight
    terms: Sequence[str] = ()  # the terms of `forward` that it uses as well
    pairwise_terms: Sequence[str] = ()  # the keys of `penalty` that compare a batch's samples with each other
    training_only: Sequence[str] = ()  # its attributes with parameters that the answers do not need
    config_class = Config  # a subclass of Config declares the method's own flags
    plain_first_domain = True  # its steps on the first domain are plain fine-tuning, so other methods can share them

    def penalty(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        """Return more weighted terms, from the second domain on. `features` are those of the whole batch."""
        return {}

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Clip the gradient norm to `args.clip`, if nonzero, and call `optimizer.step()`. Runs after `backward()`."""
        if self.args.clip:
            nn.utils.clip_grad_norm_(self.student.parameters(), self.args.clip, foreach=True)
        optimizer.step()

    def end_domain(self) -> None:
        """Called after the domain's last epoch, before checkpointing and evaluation. `self.samples` is still loaded."""


# The epochs (§5.1) --------------------------------------------------------------------------------


def seed_generator(*entropy: int) -> None:
    """All randomness follows from the seed, the domain and the epoch."""
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def get_lr_multiplier(step_index: int, steps_per_epoch: int, epoch_count: int) -> float:
    """Return the multiplier of --lr at `step_index`: linear warm-up for one epoch, then linear decay to 0."""
    if step_index < steps_per_epoch:
        return (step_index + 1) / steps_per_epoch
    return (epoch_count - step_index / steps_per_epoch) / (epoch_count - 1)


def build_optimizer(step: Step) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in step.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(parameters, weight_decay=step.args.weight_decay, fused=True)


def train_epochs(step: Step, run: Run) -> None:
    """Minimise the loss on one domain, with a new optimizer."""
    args = step.args
    optimizer = build_optimizer(step)
    steps_per_epoch = len(step.samples) // args.batch_size
    step_index = run.restore_progress(step, optimizer, steps_per_epoch)  # 0, unless the run is resumed
    method_checks.mark_penalty_terms(step)
    ddp_step = wrap_in_ddp(step)

    with compile_encoders(step, args.compile, args.epochs * steps_per_epoch - step_index):
        for epoch in range(step_index // steps_per_epoch + 1, args.epochs + 1):
            seed_generator(args.seed, step.t, epoch)
            batch_indices = shard_batches(torch.randperm(len(step.samples)), args.batch_size)
            run.restore_generators()  # a run that resumes inside this epoch continues from its saved random state

            for batch in step.samples.iterate_batches(batch_indices[step_index % steps_per_epoch :]):
                lr = args.lr * get_lr_multiplier(step_index, steps_per_epoch, args.epochs)
                optimizer.param_groups[0]["lr"] = lr
                with step.student.apply_offsets(step.t):  # per-domain weights; does nothing in the paper's methods
                    terms = ddp_step(batch)
                loss = torch.stack(list(terms.values())).sum()  # Eq. 14: each term already has its λ
                loss.backward()
                if step_index == 0:
                    method_checks.check_answer_parameters(step, terms)  # only an added method can fail this
                    for k in step.old_head_indices:
                        # The student equals the teacher, so this gradient is rounding noise, which Adam would scale up.
                        step.student.heads[k].zero_grad(set_to_none=False)
                step.update(optimizer)
                optimizer.zero_grad()

                step_index += 1
                run.log.append_step(step_index, lr, terms)
                run.save_progress_if_due(step, optimizer, step_index)


# One domain (§3.2) --------------------------------------------------------------------------------


def build_step(student: VQAModel, samples: Samples, args: Config, memory: dict[str, Tensor]) -> Step:
    """Freeze a copy of `student` as the teacher, and add the new domain's head to `student`."""
    teacher = Teacher(student, samples, args.tau_max)
    seed_generator(args.seed, len(student.heads), 0)
    student.add_head(samples.domain, samples.answers)
    return args.step_class(student, teacher, samples, args, memory)


def run_teacher(step: Step) -> None:
    """Compute the teacher's outputs that the loss needs, for all samples of the new domain."""
    if step.t > 0 and step.args.terms:
        step.teacher.compute_features()  # f̂
    if step.t > 0 and "scdl" in step.args.terms:
        step.teacher.compute_temperatures()  # α and β


def train_domain(student: VQAModel, samples: Samples, run: Run) -> VQAModel:
    """Learn one more domain and save its checkpoint. Returns the checkpoint's model, which a resumed run would load."""
    args = run.args
    step = build_step(student, samples, args, run.memory)
    run_teacher(step)
    train_epochs(step, run)
    seed_generator(args.seed, step.t, args.epochs + 1)
    method_checks.call_end_domain(step, run.results)  # does nothing in the paper's methods
    student = method_checks.rebuild_student(step)
    run.save_checkpoint(student)
    return student


# The sequence (§3.1) ------------------------------------------------------------------------------


def train_sequence(run: Run) -> None:
    """Learn the domains in turn, and after each, test on all so far."""
    if not run.remaining_domains:
        check_finished_run(run)
        print0(evaluate.format_matrices(run.results, run.args.evaluation_splits))
        return
    splits = read_run_splits(run)  # data.read_splits, for each domain
    student = run.load_model()  # the pretrained backbone, or the run's last checkpoint
    train_samples, evaluation_samples = prepare_samples(run, student, splits)  # data.build_samples, for each split
    for domain in run.remaining_domains:
        student = train_domain(student, train_samples.pop(domain), run)
        gc.collect()  # frees the finished step, its teacher and its samples
        run.finish_domain(evaluate.compute_accuracies(student, evaluation_samples))
        print0(evaluate.format_matrices(run.results, run.args.evaluation_splits) + "\n")


def main(*methods: type[Step], argv: Sequence[str] | None = None) -> None:
    """Run the command line. `methods` are subclasses of Step that --method may name too."""
    with run_command(), init_distributed(), Run(parse_config(argv, Step, methods, description=__doc__)) as run:
        train_sequence(run)


if __name__ == "__main__":
    main()
