"""Train on all domains at once, with one head each: the usual upper bound of lifelong learning.

torchrun -m extras.joint --order clevr,gqa,vizwiz,aqua,vqaab

It takes train.py's flags. An epoch is one pass over all domains' samples, shuffled together.
"""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

import evaluate
import train
from data import Batch, Samples
from extras.methods.replay import compute_mixed_cross_entropy
from extras.sample_sets import concatenate_samples
from model import VQAModel
from storage.run import Run
from storage.startup import check_finished_run, prepare_samples, read_run_splits
from support.command import run_command
from support.config import Config
from support.distributed import gather, init_distributed, print0
from support.errors import UserError
from support.flags import parse_config


class JointStep(train.Step):
    """Eq. 2 with each sample on its domain's head."""

    name = "joint"
    used_flags = ()
    plain_first_domain = False

    def __init__(self, student: VQAModel, splits: Sequence[Samples], args: Config) -> None:
        """Begin as the step of a first domain, which has no old head, then add the other domains' heads."""
        samples = concatenate_samples(splits, self.name)
        teacher = train.Teacher(student, samples, args.tau_max)
        student.add_head(splits[0].domain, splits[0].answers)
        super().__init__(student, teacher, samples, args, {})
        for split in splits[1:]:
            student.add_head(split.domain, split.answers)
        head_indices = [torch.full((len(split),), k) for k, split in enumerate(splits)]
        self.head_indices = torch.cat(head_indices).to(student.device)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        features = gather(self.student(batch))
        head_indices = self.head_indices[gather(batch.sample_indices)]
        return {"ce": compute_mixed_cross_entropy(self.student.heads, features, self.get_labels(batch), head_indices)}


def train_jointly(args: Config) -> None:
    """All domains are learned in one stage, so the matrix has one row and the order cannot grow."""
    with Run(args, is_joint=True) as run:
        if not run.remaining_domains:
            check_finished_run(run)
        else:
            splits = read_run_splits(run)
            student = run.load_model()
            train_samples, evaluation_samples = prepare_samples(run, student, splits)
            train.seed_generator(args.seed, 0, 0)
            train.train_epochs(JointStep(student, list(train_samples.values()), run.args), run)
            run.save_checkpoint(student)
            run.finish_domain(evaluate.compute_accuracies(student, evaluation_samples))
        print0(evaluate.format_matrices(run.results, run.args.evaluation_splits))


def main(argv: Sequence[str] | None = None) -> None:
    flags = ["--method", JointStep.name, *(sys.argv[1:] if argv is None else argv)]
    with run_command(), init_distributed():
        args = parse_config(flags, train.Step, [JointStep], description=__doc__)
        if args.method != JointStep.name:
            raise UserError(f"--method {args.method} does not apply to joint training: remove it")
        train_jointly(args)


if __name__ == "__main__":
    main()
