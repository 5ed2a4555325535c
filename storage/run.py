"""The run directory of a training command: its lock, its state, and the order in which its files are written.

Only rank 0 writes. A domain is finished once results.json has its row.
"""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, BinaryIO, Self

import torch
from torch import Tensor, nn

from model import VQAModel, load_backbone
from storage.checkpoints import (
    UNRESTORABLE_CAUSE,
    build_model,
    get_checkpoint_path,
    is_restorable,
    load_torch_file,
    read_checkpoint,
)
from storage.checksums import build_domain_entries, compute_processor_checksum, compute_weight_checksum
from storage.log import TrainingLog
from storage.migration import migrate_memory, migrate_resume_state
from storage.results import (
    FORMAT_VERSION,
    MATRIX_KEYS,
    TOP_LEVEL_SETTINGS,
    Results,
    dump_json,
    read_results_file,
    read_run_file,
    write_run_file,
)
from storage.settings import (
    check_settings,
    find_changed_keys,
    find_first_domain_change,
    get_settings,
    inherit_settings,
)
from support.backbone import load_processor
from support.config import Config
from support.distributed import gather_objects, get_device, get_rank, print0, resolve_precision
from support.errors import Interrupted, UserError
from support.filesystem import convert_write_errors, hold_lock
from support.signals import StopSignals

SAVE_INTERVAL_SECONDS = 300
SplitChecksums = dict[str, dict[str, dict[str, int]]]  # domain → split → "questions" and "content" → CRC-32


class Run:
    """A context that locks and reads the directory `config.out`, and handles stop signals."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.directory = config.out
        self.results = Results(config.out, {"format": FORMAT_VERSION, "order": [], "accuracy": [], "train_seconds": []})
        self.is_resumed = False
        self.resume_state: dict[str, Any] = {}  # the progress in the unfinished domain, as in resume.pt
        self.memory: dict[str, Tensor] = {}  # what the method carries from one domain to the next
        self.checksums: SplitChecksums = {}  # of the splits in use
        self.log = TrainingLog(config.out / "log.jsonl")
        self.signals = StopSignals()
        self.exit_stack = ExitStack()
        self.is_locked = False
        self.train_seconds = 0.0  # the domain's training time up to `start_time`
        self.start_time = time.perf_counter()

    @property
    def remaining_domains(self) -> tuple[str, ...]:
        """A first domain that another method has learned remains, until `memory` is this method's."""
        return self.config.order[0 if self.results.get("stale_memory") else len(self.results.finished_domains) :]

    @property
    def current_domains(self) -> tuple[str, ...]:
        """The domains that the next call of finish_domain completes."""
        return self.remaining_domains[:1]

    @property
    def started_domain_count(self) -> int:
        """The number of domains on which saved work depends."""
        return len(self.results.finished_domains) + bool(self.resume_state)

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
        self.is_resumed = (self.directory / "results.json").exists()
        if not self.is_resumed:
            self.check_directory_is_unused()
            return
        self.results = read_results_file(self.directory)
        if self.remaining_domains or self.results["order"] != self.results.finished_domains:
            self.acquire_lock()
            self.results = read_results_file(self.directory)  # the lock's last holder may have written since
        if (self.directory / "resume.pt").exists():
            state = read_run_file(self.directory / "resume.pt", load_torch_file, "delete it to restart the domain")
            if state["stage"] > len(self.results.finished_domains):
                self.resume_state = migrate_resume_state(state)

    def resolve_settings(self) -> None:
        """Complete `config` from the saved work, check it against that work, and put it into `results`."""
        config = inherit_settings(self.config, self.results) if self.started_domain_count else self.config
        if self.results.pop("diverged", False) and find_changed_keys(self.results, config, 1):
            self.resume_state = {}
        if self.started_domain_count:
            self.config = config
            changes_method = check_settings(self.results, config, self.started_domain_count)
            if changes_method and self.results.finished_domains:
                self.results["stale_memory"] = True
        else:
            self.config = replace(self.config, precision=resolve_precision(self.config.precision))

        drops_domains = not self.remaining_domains and self.results["order"] != list(self.config.order)
        if self.remaining_domains or drops_domains:
            settings = get_settings(self.config)
            self.results |= {key: settings.pop(key) for key in TOP_LEVEL_SETTINGS}
            self.results["settings"] = settings
            self.results["plain_first_domain"] = not find_first_domain_change(self.config.step_class)
        if drops_domains:
            self.log.byte_count = read_checkpoint(self.results, len(self.config.order))["log_bytes"]
            self.log.write_text("")
            self.write_file("results.json", self.results)

    def load_model(self) -> VQAModel:
        """Return the model before the first remaining domain."""
        if self.results.get("stale_memory"):  # resume the first domain after its last epoch, without that memory
            position = {"epoch": self.config.epochs, "batch_index": 0, "seconds": self.results["train_seconds"][0]}
            self.resume_state = read_checkpoint(self.results, 1) | position | {"memory": {}, "normalized_labels": True}
        if not self.started_domain_count:
            model = load_backbone(self.config.backbone, self.config.precision)
            self.results["checksums"] = {"backbone": compute_weight_checksum(model.parameters())}
            return model
        checkpoint = None
        if learned_count := len(self.config.order) - len(self.remaining_domains):
            checkpoint = read_checkpoint(self.results, learned_count)
            self.restore_memory_and_log(checkpoint)
        return build_model(load_processor(self.directory / "backbone"), self.config.precision, checkpoint)

    def restore_memory_and_log(self, state: dict[str, Any]) -> None:
        memory = migrate_memory(state.pop("memory"), self.results.settings)
        self.memory.update({key: tensor.to(get_device()) for key, tensor in memory.items()})
        self.log.byte_count = state["log_bytes"]

    # Writing --------------------------------------------------------------------------------------

    def write_file(self, name: str, content: dict[str, Any], dump: Callable[[Any, BinaryIO], None] = dump_json) -> None:
        if get_rank() == 0:
            write_run_file(self.directory / name, content, dump)

    def write_state(self, name: str, state: dict[str, Any]) -> None:
        shared_fields = {"format": FORMAT_VERSION, "memory": self.memory, "log_bytes": self.log.byte_count}
        self.write_file(name, shared_fields | state, torch.save)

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
            self.write_file("results.json", self.results)
        self.start_time = time.perf_counter()

    def save_checkpoint(self, model: VQAModel) -> None:
        self.train_seconds += time.perf_counter() - self.start_time
        checkpoint: dict[str, Any] = {"model": model.state_dict(), "answers": model.answers_by_domain}
        if not is_restorable(model, checkpoint):
            print0(f"the other commands will refuse this checkpoint: {UNRESTORABLE_CAUSE}")
            checkpoint["unrestorable"] = True
        self.write_state(get_checkpoint_path(self.results, len(model.heads)).name, checkpoint)
        method_tensors = [*self.memory.values(), *model.offsets.parameters()]
        self.results["method_bytes"] = sum(tensor.nbytes for tensor in method_tensors)

    def finish_domain(self, accuracies_by_split: Mapping[str, list[float]]) -> None:
        """Store a row of each matrix, with the checksums and the training time of the current domains."""
        for domain in self.current_domains:
            domain_index = self.config.order.index(domain)
            for key, entry in build_domain_entries(self.checksums[domain]).items():
                self.results["checksums"].setdefault(key, [None] * domain_index)[domain_index:] = [entry]
        row_index = 0 if self.results.pop("stale_memory", False) else len(self.results["accuracy"])
        for name, accuracies in accuracies_by_split.items():
            self.results.setdefault(MATRIX_KEYS[name], [])[row_index:] = [accuracies]
        self.results["train_seconds"][row_index:] = [self.train_seconds]
        self.write_file("results.json", self.results)
        if get_rank() == 0:
            (self.directory / "resume.pt").unlink(missing_ok=True)
        self.is_resumed = False
        self.resume_state = {}
        self.train_seconds = 0.0
        self.start_time = time.perf_counter()

    # The progress inside a domain: resume.pt ------------------------------------------------------

    def restore_progress(self, step: Any, optimizer: torch.optim.Optimizer, steps_per_epoch: int) -> int:
        """Load any saved progress into `step` and `optimizer`, and return the number of finished steps."""
        state = self.resume_state
        step_count = 0
        if state:
            if "model" in state:  # a shared first domain
                step.student.load_state_dict(state.pop("model"))
            else:
                step.load_state_dict(state.pop("step"))
                optimizer.load_state_dict(state.pop("optimizer"))
            self.restore_memory_and_log(state)
            self.train_seconds = state["seconds"]
            step_count = state["epoch"] * steps_per_epoch + state["batch_index"]
        self.log.begin_domain(step.samples.domain, self.config, steps_per_epoch, step_count)
        if self.is_resumed:
            print0(f"resuming {self.log.describe_position(step_count)}")
        return step_count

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
        if step_count == self.config.epochs * self.log.steps_per_epoch:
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
            "stage": len(self.results.finished_domains) + 1,
            "epoch": step_count // self.log.steps_per_epoch,
            "batch_index": step_count % self.log.steps_per_epoch,
            "seconds": self.train_seconds,
            "normalized_labels": self.resume_state.get("normalized_labels", True),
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
