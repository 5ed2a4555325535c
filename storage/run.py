"""The run directory of a training command: its lock, its state, and the order in which its files are written.

Only rank 0 writes. A domain is finished once results.json has its row.
"""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from model import VQAModel, load_backbone
from storage.checkpoints import build_model, get_checkpoint_path, get_model_state, read_checkpoint
from storage.checksums import build_domain_entries, compute_processor_checksum, compute_weight_checksum, find_conflicts
from storage.image_checks import ImageVerifier
from storage.log import TrainingLog
from storage.migration import migrate_memory, migrate_resume_state
from storage.results import FORMAT_VERSION, MATRIX_KEYS, Results, read_results_file, read_run_file, write_run_file
from storage.settings import check_settings, find_changed_keys, find_first_domain_change, inherit_settings
from support.backbone import load_processor
from support.config import Config
from support.distributed import gather_objects, get_device, get_rank, print0, resolve_precision
from support.errors import Interrupted, UserError
from support.filesystem import convert_write_errors, hold_lock
from support.flags import get_defaults, get_settings
from support.signals import StopSignals

SAVE_INTERVAL_SECONDS = 300
SplitChecksums = dict[str, dict[str, dict[str, int]]]  # domain → split → "questions" and "content" → CRC-32


class Run:
    """A context that locks and reads the directory `args.out`, and handles stop signals.

    On entry, `args` is completed with the stored settings that the command omits. A stage of training learns one
    domain or, if `is_joint`, all domains.
    """

    def __init__(self, args: Config, is_joint: bool = False) -> None:
        self.args = args
        self.is_joint = is_joint
        self.directory = args.out
        self.results = Results(args.out, {"format": FORMAT_VERSION, "order": [], "accuracy": [], "train_seconds": []})
        self.is_resumed = (args.out / "results.json").exists()
        self.resume_state: dict[str, Any] = {}  # the progress in the unfinished domain, as in resume.pt
        self.memory: dict[str, Tensor] = {}  # what the method carries from one domain to the next
        self.has_normalized_labels = True  # false only for a head that 0.1.0 began
        self.checksums: SplitChecksums = {}  # of the splits in use
        self.log = TrainingLog(args.out / "log.jsonl")
        self.image_verifier = ImageVerifier(args.out)
        self.signals = StopSignals()
        self.is_locked = False
        self.train_seconds = 0.0  # the domain's training time up to `start_time`
        self.start_time = time.perf_counter()

    @property
    def learned_count(self) -> int:
        """The number of domains that need no more work. A shared first domain still needs this method's end_domain."""
        return 0 if self.results.get("stale_memory") else len(self.results.finished_domains)

    @property
    def remaining_domains(self) -> tuple[str, ...]:
        return self.args.order[self.learned_count :]

    @property
    def current_domains(self) -> tuple[str, ...]:
        """The domains of the current stage."""
        return self.remaining_domains if self.is_joint else self.remaining_domains[:1]

    @property
    def started_domain_count(self) -> int:
        """The number of domains on which saved work depends."""
        return max(len(self.results.finished_domains), self.learned_count + bool(self.resume_state))

    # Opening --------------------------------------------------------------------------------------

    def __enter__(self) -> Self:
        with ExitStack() as self.exit_stack:
            self.exit_stack.enter_context(self.signals)
            self.exit_stack.callback(self.log.close_display)
            self.read_directory()
            self.resolve_settings()
            self.exit_stack = self.exit_stack.pop_all()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """After a non-finite value, other settings may restart a run that has no finished domain."""
        with self.exit_stack:
            if not isinstance(error, FloatingPointError):
                return
            if self.results.finished_domains:
                raise UserError(f"{error}: use a lower --lr or --clip 1, and a new --out since domains are finished")
            self.write_file("results.json", self.results | {"diverged": True})
            raise UserError(f"{error}: repeat the command with a lower --lr or --clip 1")

    def acquire_lock(self) -> None:
        if get_rank() == 0 and not self.is_locked:
            self.exit_stack.enter_context(hold_lock(self.directory / "run.lock"))
            self.is_locked = True

    def check_directory_is_unused(self) -> None:
        patterns = ("*.pt", "log.jsonl", "results.json", "router.json")
        if any(path for pattern in patterns for path in self.directory.glob(pattern)):
            raise UserError(f"{self.directory} holds checkpoints or other files of another run: change --out")

    def read_directory(self) -> None:
        """Read results.json and resume.pt, under the lock unless the run is finished and so never written."""
        if not self.is_resumed:
            self.check_directory_is_unused()
            return
        self.results = read_results_file(self.directory)
        if self.remaining_domains or self.results["order"] != self.results.finished_domains:
            self.acquire_lock()
            self.results = read_results_file(self.directory)  # the lock's last holder may have written since
        if (self.directory / "resume.pt").exists():
            state = read_run_file(self.directory / "resume.pt", "delete it to restart the domain")
            if state["stage"] > self.learned_count:
                self.resume_state = migrate_resume_state(state)

    def resolve_settings(self) -> None:
        """Complete `args` from the saved work, check it against that work, and put it into `results`."""
        args = inherit_settings(self.args, self.results) if self.started_domain_count else self.args
        if self.results.pop("diverged", False) and find_changed_keys(self.results, args, 1):
            self.resume_state = {}
        if self.started_domain_count:
            self.args = args
            changes_method = check_settings(self.results, args, None if self.is_joint else self.started_domain_count)
            if changes_method and self.results.finished_domains:
                self.results["stale_memory"] = True
        else:
            self.args = replace(self.args, precision=resolve_precision(self.args.precision))

        drops_domains = not self.remaining_domains and self.results["order"] != list(self.args.order)
        if self.remaining_domains or drops_domains:
            self.results.set_settings(get_settings(self.args))
            self.results["defaults"] = get_defaults(self.args)
        if self.learned_count == 0:  # `call_end_domain` resets this if `end_domain` changes the weights
            self.results["plain_first_domain"] = not find_first_domain_change(self.args.step_class)
        if drops_domains:
            self.log.byte_count = read_checkpoint(self.results, len(self.args.order))["log_bytes"]
            self.log.write_text("")
            self.write_file("results.json", self.results)

    def load_model(self) -> VQAModel:
        """Return the model as it was before the first remaining domain. `restore_progress` loads any later work."""
        checkpoint = None
        if self.learned_count:
            checkpoint = read_checkpoint(self.results, self.learned_count)
            self.restore_memory_and_log(checkpoint)
        elif not self.started_domain_count or self.args.is_added_method:
            return self.load_initial_model()  # an added method may read the initial weights, through the teacher
        return build_model(load_processor(self.directory / "backbone"), self.args.precision, checkpoint)

    def load_initial_model(self) -> VQAModel:
        """Load --backbone. If the run has begun, it must still have the weights that the run began with."""
        model = load_backbone(self.args.backbone, self.args.precision)
        checksums = {"backbone": compute_weight_checksum(model.parameters())}
        if not self.started_domain_count:
            self.results["checksums"] = checksums
            return model
        if find_conflicts(checksums, self.results["checksums"]):
            raise UserError(f"--backbone {self.args.backbone} has changed since {self.directory} began: restore it")
        return VQAModel(model.vilt, load_processor(self.directory / "backbone"), model.use_bf16).to(model.device)

    def restore_memory_and_log(self, state: dict[str, Any]) -> None:
        for key, tensor in migrate_memory(state.pop("memory"), self.results.settings).items():
            self.memory[key] = tensor if key in state.get("host_memory_keys", []) else tensor.to(get_device())
        self.log.byte_count = state["log_bytes"]

    # Writing --------------------------------------------------------------------------------------

    def write_file(self, name: str, content: dict[str, Any]) -> None:
        if get_rank() == 0:
            write_run_file(self.directory / name, content)

    def write_state(self, name: str, state: dict[str, Any]) -> None:
        host_keys = [key for key, tensor in self.memory.items() if tensor.device != get_device()]
        memory_fields = {"memory": self.memory, "host_memory_keys": host_keys}
        self.write_file(name, {"format": FORMAT_VERSION, "log_bytes": self.log.byte_count} | memory_fields | state)

    def initialize_directory(self, model: VQAModel, checksums: SplitChecksums) -> None:
        """Make the first write, once every rank has read the directory and passed the checks."""
        self.checksums = checksums
        position = (len(self.remaining_domains), self.resume_state.get("epoch"), self.resume_state.get("batch_index"))
        if len(set(gather_objects(position))) > 1:
            raise UserError(f"the ranks read different states from --out {self.directory}: use a shared file system")
        if get_rank() == 0:
            self.directory.mkdir(parents=True, exist_ok=True)
            self.acquire_lock()
            if not self.is_resumed:
                self.check_directory_is_unused()
            if not self.started_domain_count:
                (self.directory / "resume.pt").unlink(missing_ok=True)  # of a diverged attempt with other settings
                with convert_write_errors(self.directory / "backbone"):
                    model.processor.save(self.directory / "backbone")  # so that the run needs no other directory
                self.results["checksums"]["processor"] = compute_processor_checksum(self.directory / "backbone")
        self.start_time = time.perf_counter()

    def save_checkpoint(self, model: VQAModel) -> None:
        self.train_seconds += time.perf_counter() - self.start_time
        self.write_state(get_checkpoint_path(self.results, len(model.heads)).name, get_model_state(model))
        method_tensors = [*self.memory.values(), *model.offsets.parameters()]
        self.results["method_bytes"] = sum(tensor.nbytes for tensor in method_tensors)

    def finish_domain(self, accuracies_by_split: Mapping[str, list[float]]) -> None:
        """Store a row of each matrix, with the checksums and the training time of the current domains."""
        for domain in self.current_domains:
            domain_index = self.args.order.index(domain)
            for key, entry in build_domain_entries(self.checksums[domain]).items():
                self.results["checksums"].setdefault(key, [None] * domain_index)[domain_index:] = [entry]
        row_index = 0 if self.results.pop("stale_memory", False) else len(self.results["accuracy"])
        for name, accuracies in accuracies_by_split.items():
            self.results.setdefault(MATRIX_KEYS[name], [])[row_index:] = [accuracies]
        self.results["train_seconds"][row_index:] = [self.train_seconds]
        self.write_file("results.json", self.results)
        if get_rank() == 0:
            (self.directory / "resume.pt").unlink(missing_ok=True)
        self.resume_state = {}
        self.has_normalized_labels = True
        self.train_seconds = 0.0
        self.start_time = time.perf_counter()

    # The progress inside a domain: resume.pt ------------------------------------------------------

    def restore_progress(self, step: Any, optimizer: torch.optim.Optimizer, steps_per_epoch: int) -> int:
        """Load any saved progress into `step` and `optimizer`, and return the number of finished steps."""
        state = self.resume_state
        step_count = 0
        if state:
            try:
                step.load_state_dict(state.pop("step"))
                optimizer.load_state_dict(state.pop("optimizer"))
            except (RuntimeError, ValueError) as error:  # other keys, shapes or trainable parameters
                raise UserError(
                    f"{self.directory / 'resume.pt'} has other parameters than --method {self.args.method} creates: "
                    "finish the domain with the method that began it, or delete that file to restart the domain"
                ) from error
            self.restore_memory_and_log(state)
            self.train_seconds = state["seconds"]
            step_count = state["epoch"] * steps_per_epoch + state["batch_index"]
        elif self.results.get("stale_memory"):
            step_count = self.args.epochs * steps_per_epoch
        self.write_file("results.json", self.results)  # only now is it certain that the saved work suits `args`
        is_first_stage = self.log.progress is None
        self.log.begin_domain(step.samples.domain, self.args, steps_per_epoch, step_count)
        if step_count and not state:
            self.load_shared_domain(step, optimizer, step_count)
        if self.is_resumed and is_first_stage:
            print0(f"resuming {self.log.describe_position(step_count)}")
        return step_count

    def load_shared_domain(self, step: Any, optimizer: torch.optim.Optimizer, step_count: int) -> None:
        """Load the weights that another method trained, and save them as this method's state after the last epoch."""
        checkpoint = read_checkpoint(self.results, 1)
        step.student.load_state_dict(checkpoint["model"])
        self.log.byte_count = checkpoint["log_bytes"]
        self.train_seconds = self.results["train_seconds"][0]
        self.start_time = time.perf_counter()
        self.save_progress(step, optimizer, step_count)

    def restore_generators(self) -> None:
        """Restore the random state that was saved inside an epoch. Later calls do nothing."""
        generator_states = self.resume_state.pop("generator_states", None)
        if generator_states and self.resume_state["batch_index"]:
            torch.set_rng_state(generator_states["cpu"])
            if "cuda" in generator_states and get_device().type == "cuda":
                torch.cuda.set_rng_state(generator_states["cuda"])

    def save_progress_if_due(self, step: nn.Module, optimizer: torch.optim.Optimizer, step_count: int) -> None:
        """Save after an epoch, every few minutes, and after a stop signal, which then raises Interrupted on all ranks.

        The ranks decide together whenever the log is flushed, since the host waits for the device there anyway.
        """
        self.signals.is_deferred = True  # there is now work to save
        if self.log.pending_steps:
            return
        ends_epoch = step_count % self.log.steps_per_epoch == 0
        has_interval_passed = time.perf_counter() - self.start_time >= SAVE_INTERVAL_SECONDS
        if not any(gather_objects(ends_epoch or has_interval_passed or self.signals.signal_number)):
            return
        self.save_progress(step, optimizer, step_count)
        if step_count == self.args.epochs * self.log.steps_per_epoch:
            self.signals.is_deferred = False
            self.log.close_display()
        if signal_number := max(gather_objects(self.signals.signal_number)):  # also waits until rank 0 has saved
            raise Interrupted(signal_number, f"saved {self.log.describe_position(step_count)}")

    def save_progress(self, step: nn.Module, optimizer: torch.optim.Optimizer, step_count: int) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in step.parameters()]).all():
            raise FloatingPointError(f"weights are not finite after step {step_count} of {self.log.domain}")
        self.train_seconds += time.perf_counter() - self.start_time
        generator_states = {"cpu": torch.get_rng_state()}
        if get_device().type == "cuda":
            generator_states["cuda"] = torch.cuda.get_rng_state()
        state = {
            "stage": self.learned_count + 1,
            "epoch": step_count // self.log.steps_per_epoch,
            "batch_index": step_count % self.log.steps_per_epoch,
            "seconds": self.train_seconds,
            "normalized_labels": self.has_normalized_labels,
            "generator_states": generator_states,
            "step": step.state_dict(),
            "optimizer": optimizer.state_dict(),
        }
        self.write_state("resume.pt", state | self.combine_train_checksums(self.checksums))
        self.start_time = time.perf_counter()

    def combine_train_checksums(self, checksums: SplitChecksums) -> dict[str, int]:
        """Return the checksums of the current domains' training splits, as resume.pt has them."""
        splits = [checksums[domain]["train"] for domain in self.current_domains]
        return {
            "checksum": sum(split["questions"] for split in splits),
            "content_checksum": sum(split["content"] for split in splits),
        }
