"""Teach one ViLT a sequence of VQA domains, without returning to an old domain's training data.

    torchrun train.py --order clevr,gqa,vizwiz,aqua,vqaab

For each domain:
1. Freeze a copy of the model as the teacher, and add a head for the new answers (§3.2).
2. Run the teacher on each sample and on its counterfactual, for the temperatures (§4.1, Eq. 11).
3. Run the student on a batch, and again without the tokens that it attends to most (§4.2).
4. Distil the old head's logits (§4.1, Eq. 10) and the features (§4.2, Eqs. 12 and 13).
5. Minimise these terms together with the new head's cross-entropy (§4.3, Eq. 14).
6. Test on all domains so far (§5).

Repeat a command to resume it, or lengthen its --order to add domains. The default hyperparameters are the paper's
(§5.1); the default checkpoint and training-set sizes are this project's choices.
"""

import copy
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import evaluate
import losses
from data import Batch, Samples
from model import VQAModel, corrupt_tokens, draw_random_scores
from support.config import LOGIT_TERMS, Config, parse_config
from support.cuda import compile_encoders
from support.distributed import gather, init_distributed, print0, shard_batches, sum_over_ranks, wrap_in_ddp
from support.errors import exit_on_error
from support.inputs import Inputs, check_finished_run, load_inputs
from support.recorder import Recorder
from support.runs import Run, open_run

# One step -----------------------------------------------------------------------------------------


class Teacher:
    """A frozen copy of the model as the last domain left it, and its outputs on the new domain's N samples.

    It never changes and there is no augmentation, so each table is computed once, on first use.
    """

    def __init__(self, student: VQAModel, samples: Samples, tau_max: float) -> None:
        self.model = copy.deepcopy(student).requires_grad_(False)
        self.samples = samples
        self.tau_max = tau_max

    def compute_features(self, counterfactual: bool) -> Tensor:
        table = torch.zeros(len(self.samples), self.model.vilt.config.hidden_size, device=self.model.device)
        for batch in self.samples.iterate_shard("teacher"):
            table[batch.sample_indices] = self.model(batch, counterfactual)
        return sum_over_ranks(table)

    @cached_property
    def features(self) -> Tensor:
        """f̂ (N, M)."""
        return self.compute_features(counterfactual=False)

    @cached_property
    def temperatures(self) -> tuple[Tensor, Tensor]:
        """α (N,) and β (N,) of Eq. 11."""
        b_hat = self.compute_features(counterfactual=True)
        return losses.self_critical_temperatures(self.features, b_hat, self.tau_max)

    def recall(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return f̂ (B, M), α (B,) and β (B,) for the whole batch, of which `batch` is this rank's shard."""
        sample_indices = gather(batch.sample_indices)
        alpha, beta = self.temperatures
        return self.features[sample_indices], alpha[sample_indices], beta[sample_indices]

    def recall_features(self, batch: Batch) -> Tensor:
        """Return f̂ alone, which needs no counterfactual pass."""
        return self.features[gather(batch.sample_indices)]


class Step(nn.Module):
    """The training step on one domain: a batch → the weighted terms whose sum is the loss.

    Another method subclasses this, sets the attributes below and overrides `penalty`, `update` or `end_domain`;
    see docs/methods.md. What it keeps in `memory` is saved, and reaches the next domain.
    """

    name = ""  # its --method
    weight = 1.0  # its default --weight
    terms: Sequence[str] = ()  # the terms of `forward` that it uses as well
    config_class = Config  # a subclass declares more flags
    plain_first_domain = True  # the first domain is plain fine-tuning, so runs of different methods can share it

    def __init__(
        self, student: VQAModel, teacher: Teacher, samples: Samples, args: Config, memory: dict[str, Tensor]
    ) -> None:
        super().__init__()
        self.student = student
        self.teacher = teacher
        self.samples = samples
        self.args: Any = args  # an instance of `config_class`
        self.memory = memory
        self.labels = samples.labels.to(student.device)
        self.t = len(student.heads) - 1  # the new domain's head; 0 to t − 1 are old
        self.old_head_indices = list(range(self.t)) if args.term_weights.keys() & LOGIT_TERMS else []
        if args.old_heads == "last":  # k = t − 1, below Eq. 4
            self.old_head_indices = self.old_head_indices[-1:]
        for k, head in enumerate(student.heads):  # DDP needs every trainable weight to be in the loss
            head.requires_grad_(k == self.t or k in self.old_head_indices)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Eq. 14:  L = L_ce + λ_l · L_scdl + λ_f · (L_scdf + L_scdc), or the terms that --method names."""
        args = self.args
        weights = args.term_weights
        tokens = self.student.embed_batch(batch)
        f, attention = self.student.encode(tokens)
        f = gather(f)
        ce = F.cross_entropy(self.student.heads[self.t](f), self.get_labels(batch))  # Eq. 2
        if self.t == 0:
            return {"ce": ce}

        if weights:
            f_hat = self.teacher.recall_features(batch)
            logits = [self.compute_old_logits(k, f, f_hat) for k in self.old_head_indices]
        if "scdf" in weights or "scdc" in weights:
            scores = attention if args.corrupt == "attention" else draw_random_scores(batch, tokens)
            f_dot, _ = self.student.encode(corrupt_tokens(tokens, scores, args.top_k))
            f_dot = gather(f_dot)

        terms: dict[str, Tensor | float] = {}
        if "scdl" in weights:  # Eq. 10
            _, alpha, beta = self.teacher.recall(batch)
            terms["scdl"] = sum(losses.scdl_loss(z, z_hat, alpha, beta, args.top_c) for z, z_hat in logits)
        if "scdf" in weights:  # Eq. 12
            terms["scdf"] = losses.scdf_loss(f, f_hat, f_dot)
        if "scdc" in weights:  # Eq. 13
            terms["scdc"] = losses.scdc_loss(f, f_hat, f_dot)
        if "lwf" in weights:  # Eq. 4
            terms["lwf"] = sum(losses.lkd_loss(z, z_hat, args.tau) for z, z_hat in logits)
        if "fkd" in weights:  # Eq. 5
            terms["fkd"] = losses.fkd_loss(f, f_hat)
        if "spd" in weights:  # Eq. 6
            terms["spd"] = losses.ckd_loss(f, f_hat)
        if "slkd" in weights:  # Eq. 9
            terms["slkd"] = sum(losses.slkd_loss(z, z_hat, args.tau, args.top_c) for z, z_hat in logits)

        weighted_terms = {name: weight * terms[name] for name, weight in weights.items()}  # Eq. 14
        return {"ce": ce} | weighted_terms | self.penalty(batch, f)

    def get_labels(self, batch: Batch) -> Tensor:
        return self.labels[gather(batch.sample_indices)]

    def compute_old_logits(self, k: int, f: Tensor, f_hat: Tensor) -> tuple[Tensor, Tensor]:
        """Return the student's logits z and the teacher's ẑ on the old head `k`."""
        return self.student.heads[k](f), self.teacher.model.heads[k](f_hat)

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


# One domain ---------------------------------------------------------------------------------------


def seed_generator(*entropy: int) -> None:
    """All randomness follows from the seed, the domain and the epoch."""
    torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


def get_lr_multiplier(step_index: int, steps_per_epoch: int, epoch_count: int) -> float:
    """Return the multiplier of --lr at `step_index`: linear warm-up for one epoch, then linear decay to 0 (§5.1)."""
    if step_index < steps_per_epoch:
        return (step_index + 1) / steps_per_epoch
    return (epoch_count - step_index / steps_per_epoch) / (epoch_count - 1)


def build_optimizer(step: Step) -> torch.optim.Optimizer:
    parameters = [parameter for parameter in step.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(parameters, weight_decay=0.01, fused=True)


def train_epoch(
    step: Step, ddp_step: nn.Module, optimizer: torch.optim.Optimizer, recorder: Recorder, epoch: int
) -> None:
    """Train on every sample once. `epoch` counts from 1."""
    args = step.args
    seed_generator(args.seed, step.t, epoch)
    batch_indices = shard_batches(torch.randperm(len(step.samples)), args.batch_size)
    first_batch_index = recorder.begin_epoch()  # above 0 when resuming inside the epoch
    first_step_index = (epoch - 1) * len(batch_indices) + first_batch_index
    batches = step.samples.iterate_batches(batch_indices[first_batch_index:])

    for step_index, batch in enumerate(batches, start=first_step_index):
        lr = args.lr * get_lr_multiplier(step_index, len(batch_indices), args.epochs)
        optimizer.param_groups[0]["lr"] = lr
        terms = ddp_step(batch)
        loss = torch.stack(list(terms.values())).sum()
        loss.backward()
        if step_index == 0:
            # The student equals the teacher, so the old heads' gradient is rounding noise, which Adam would scale up.
            step.student.heads[: step.t].zero_grad(set_to_none=False)
        step.update(optimizer)
        optimizer.zero_grad()
        recorder.record_step(lr, terms)


def train_epochs(step: Step, run: Run) -> None:
    """Run the remaining epochs with a new optimizer."""
    optimizer = build_optimizer(step)
    with Recorder(run, step, optimizer) as recorder, compile_encoders(step, run.compiles):
        ddp_step = wrap_in_ddp(step)
        for epoch in range(recorder.epoch, step.args.epochs + 1):
            train_epoch(step, ddp_step, optimizer, recorder, epoch)


def run_end_domain_hook(step: Step, run: Run) -> None:
    start_time = time.perf_counter()
    seed_generator(step.args.seed, step.t, step.args.epochs + 1)
    step.end_domain()
    run.seconds += time.perf_counter() - start_time


def train_domain(student: VQAModel, samples: Samples, run: Run) -> None:
    """Learn one more domain and save its checkpoint."""
    args = run.config
    teacher = Teacher(student, samples, args.tau_max)
    seed_generator(args.seed, len(student.heads), 0)
    student.add_head(samples.domain, samples.answers)
    step = args.step_class(student, teacher, samples, args, run.memory)
    train_epochs(step, run)
    run_end_domain_hook(step, run)
    run.save_checkpoint(student)


def adopt_first_domain(student: VQAModel, samples: Samples, run: Run) -> None:
    """Compute this method's `memory` for a first domain that a run of another method has learned."""
    args = run.config
    run.memory.clear()
    teacher = Teacher(student, samples, args.tau_max)
    step = args.step_class(student, teacher, samples, args, run.memory)
    run_end_domain_hook(step, run)
    run.replace_memory(student)


# All domains --------------------------------------------------------------------------------------


def evaluate_domains(inputs: Inputs, run: Run) -> None:
    """Test on all domains that the model has a head for, store the row and print the matrix."""
    accuracies_by_split = {}
    for name, splits in inputs.evaluation_splits.items():
        learned_splits = splits[: len(inputs.model.heads)]
        accuracies_by_split[name] = [evaluate.compute_accuracy(inputs.model, samples) for samples in learned_splits]
    run.finish_domain(accuracies_by_split)
    print0(evaluate.format_matrix(run.results) + "\n")


def train_in_sequence(inputs: Inputs, run: Run) -> None:
    """Learn the domains that the run has not finished, and after each, test on all so far."""
    order = run.config.order
    if run.results.get("stale_memory"):
        adopt_first_domain(inputs.model, inputs.train_splits.pop(order[0]), run)
    for domain in order[run.finished_domain_count :]:
        train_domain(inputs.model, inputs.train_splits.pop(domain), run)  # popped, so that the samples are freed
        evaluate_domains(inputs, run)


def train(args: Config, train_domains: Callable[[Inputs, Run], None] = train_in_sequence) -> None:
    with open_run(args) as run:
        if run.is_finished:
            check_finished_run(run)
            print0(evaluate.format_matrix(run.results))
        else:
            train_domains(load_inputs(run), run)


def main(*methods: type[Step], argv: Sequence[str] | None = None) -> None:
    """Run the command line. `methods` are subclasses of Step that --method may name too."""
    with exit_on_error(), init_distributed():
        train(parse_config(argv, Step, methods, description=__doc__))


if __name__ == "__main__":
    main()
