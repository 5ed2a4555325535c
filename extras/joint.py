"""Train on all domains at once, with one head each: the usual upper bound of lifelong learning.

torchrun -m extras.joint --order clevr,gqa,vizwiz,aqua,vqaab

It takes train.py's flags. An epoch is one pass over all domains' samples, shuffled together.
"""

import sys
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import train
from data import Batch, Samples
from model import VQAModel
from support.config import Config, parse_config
from support.distributed import gather, init_distributed
from support.errors import UserError, exit_on_error
from support.inputs import Inputs
from support.run_files import JOINT_METHOD
from support.runs import Run


class JointSamples(Samples):
    """The training splits of several domains, concatenated. Each label indexes its own domain's answers."""

    def __init__(self, splits: Sequence[Samples]) -> None:
        self.domain = JOINT_METHOD
        self.worker_count = splits[0].worker_count
        self.image_cache = splits[0].image_cache
        self.image_paths = []
        image_indices = []
        for samples in splits:
            image_indices.append(samples.image_indices + len(self.image_paths))
            self.image_paths += samples.image_paths
        self.image_indices = torch.cat(image_indices)
        self.token_ids = torch.cat([samples.token_ids for samples in splits])
        self.text_lengths = torch.cat([samples.text_lengths for samples in splits])
        self.labels = torch.cat([samples.labels for samples in splits])
        self.head_indices = torch.cat([torch.full((len(samples),), k) for k, samples in enumerate(splits)])


class JointStep(train.Step):
    name = JOINT_METHOD
    plain_first_domain = False

    def __init__(self, student: VQAModel, samples: JointSamples, args: Config) -> None:
        super().__init__(student, train.Teacher(student, samples, args.tau_max), samples, args, {})
        self.t = 0  # no head is old
        self.head_indices = samples.head_indices.to(student.device)
        student.heads.requires_grad_(True)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Eq. 2 with each sample on its domain's head. Every head runs in every step, as DDP requires."""
        features = gather(self.student(batch))
        labels = self.get_labels(batch)
        head_indices = self.head_indices[gather(batch.sample_indices)]
        loss_sums = []
        for k, head in enumerate(self.student.heads):
            head_labels = labels.masked_fill(head_indices != k, -1)
            loss_sums.append(F.cross_entropy(head(features), head_labels, ignore_index=-1, reduction="sum"))
        return {"ce": torch.stack(loss_sums).sum() / len(labels)}


def train_jointly(inputs: Inputs, run: Run) -> None:
    train.seed_generator(run.config.seed, 0, 0)
    for domain, samples in inputs.train_splits.items():
        inputs.model.add_head(domain, samples.answers)
    joint_samples = JointSamples(list(inputs.train_splits.values()))
    train.train_epochs(JointStep(inputs.model, joint_samples, run.config), run)
    run.save_checkpoint(inputs.model)
    train.evaluate_domains(inputs, run)


def main(argv: Sequence[str] | None = None) -> None:
    flags = ["--method", JOINT_METHOD, *(sys.argv[1:] if argv is None else argv)]
    with exit_on_error(), init_distributed():
        args = parse_config(flags, train.Step, [JointStep], description=__doc__)
        if args.method != JOINT_METHOD:
            raise UserError(f"--method {args.method} does not apply to joint training: remove it")
        train.train(args, train_jointly)


if __name__ == "__main__":
    main()
