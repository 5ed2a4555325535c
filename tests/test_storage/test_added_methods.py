"""A method written from docs/methods.md gives a direct run's result, however the run got there, or is refused."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, interrupt_after, load_weights, read_results_json, write_image

import train
from extras import analyze, export, router, toy
from storage import checkpoints, method_checks
from support.errors import UserError


@pytest.fixture
def run_method(run_training):
    def run_method(method, *flags, **options):
        return run_training("--method", method.name, *flags, methods=[method], **options)

    return run_method


class Pruning(train.Step):
    name = "pruning"
    plain_first_domain = True

    def end_domain(self):
        weight = self.student.vilt.pooler.dense.weight.data
        weight[weight.abs() < weight[weight != 0].abs().median()] = 0


class Averaging(train.Step):
    name = "averaging"

    def end_domain(self):
        for weight, old_weight in zip(
            self.student.vilt.parameters(), self.teacher.model.vilt.parameters(), strict=True
        ):
            weight.data.lerp_(old_weight, 0.5)


class Anchoring(train.Step):
    """Reads the initial weights in __init__, and changes only its memory."""

    name = "anchoring"
    plain_first_domain = True

    def __init__(self, *args):
        super().__init__(*args)
        self.initial_weight = self.student.vilt.pooler.dense.weight.detach().clone()

    def penalty(self, batch, features):
        return {"anchor": (self.student.vilt.pooler.dense.weight - self.memory["anchor"]).square().sum()}

    def end_domain(self):
        self.memory.setdefault("anchor", self.initial_weight)


@pytest.mark.parametrize("method", [Pruning, Averaging])
def test_first_domain_whose_weights_end_domain_changes_is_not_shared(run_method, run_training, method):
    run_method(method, "--order", "a")
    with interrupt_after(0):  # growing it under its own method must not clear the mark
        run_method(method)
    with pytest.raises(UserError, match=f"the first domain of {method.name} is not marked as plain"):
        run_training("--method", "sft")


def test_first_domain_is_shared_if_end_domain_only_reads(run_method, run_training):
    run_method(Anchoring, "--order", "a")
    assert_same_run(run_training("--method", "sft"), run_training("--method", "sft", out="direct"))


@pytest.mark.parametrize("method", [Averaging, Anchoring])
@pytest.mark.parametrize("is_shared", [False, True])
def test_first_domain_continues_with_backbone_as_teacher(run_method, run_training, method, is_shared):
    if is_shared:
        run_training("--method", "sft", "--order", "a")
    else:
        with interrupt_after(4):
            run_method(method)
    assert_same_run(run_method(method), run_method(method, out="direct"))


def test_changed_backbone_is_refused_inside_first_domain(run_method, backbone_directory, tmp_path):
    flags = ["--backbone", shutil.copytree(backbone_directory, tmp_path / "own")]
    with interrupt_after(4):
        run_method(Averaging, *flags)
    toy.write_backbone(tmp_path / "own")
    with pytest.raises(UserError, match="--backbone .* has changed since"):
        run_method(Averaging, *flags)


def test_end_domain_applies_once_to_shared_domain_despite_abort(run_method, run_training, monkeypatch):
    run_training("--method", "sft", "--order", "a")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("evaluate.compute_accuracies", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        run_method(Pruning)
    assert_same_run(run_method(Pruning), run_method(Pruning, out="direct"))


LASTING_CHANGES = {
    "forward hook": lambda layer: layer.register_forward_hook(lambda _, inputs, output: output + 0.1),
    "training hook": lambda layer: layer.register_forward_hook(lambda *args: args[2] + args[2].requires_grad),
    "gradient hook": lambda layer: layer.weight.register_hook(torch.zeros_like),
    "parameter": lambda layer: layer.register_parameter("extra", torch.nn.Parameter(torch.zeros(1))),
    "replaced forward": lambda layer: setattr(layer, "forward", torch.tanh),
}


def build_changing_method(change):
    class Changing(train.Step):
        name = "changing"

        def end_domain(self):
            LASTING_CHANGES[change](self.student.vilt.pooler.dense)

    return Changing


@pytest.mark.parametrize("change", LASTING_CHANGES)
def test_run_does_not_continue_without_change_that_checkpoint_lacks(run_method, run_training, capsys, change):
    method = build_changing_method(change)
    run_method(method, "--order", "a")
    assert "can be neither resumed nor loaded" in capsys.readouterr().out
    with pytest.raises(UserError, match="cannot restore .* remove hooks in end_domain"):
        run_method(method)
    with pytest.raises(UserError, match="cannot be shared"):
        run_training("--method", "sft")


def test_commands_refuse_model_that_checkpoint_does_not_hold(run_method, run_evaluate, tmp_path, capsys):
    run_directory = str(run_method(build_changing_method("forward hook"), "--order", "a,b"))
    assert "after b" in run_evaluate(run_directory)
    question_flags = ["--domain", "a", "--image", write_image(tmp_path / "x.png"), "--question", "what"]
    for flags in (["--recompute"], question_flags):
        assert "cannot restore" in run_evaluate(run_directory, *flags)
    for command, flags in ((analyze, []), (router, []), (export, ["--domain", "a", "--out", str(tmp_path / "export")])):
        with pytest.raises(SystemExit):
            command.main([run_directory, *flags])
        assert "cannot restore" in capsys.readouterr().err


def test_hook_that_only_reads_and_frozen_layer_survive_resuming(run_method, run_evaluate):
    class Reading(train.Step):
        name = "reading"

        def __init__(self, *args):
            super().__init__(*args)
            self.student.vilt.pooler.dense.register_forward_hook(lambda *_: None)

        def end_domain(self):
            self.student.vilt.pooler.requires_grad_(False)

    run_method(Reading, "--order", "a")
    run_directory = run_method(Reading)
    assert_same_run(run_directory, run_method(Reading, out="direct"))
    assert run_evaluate(run_directory, "--recompute") == run_evaluate(run_directory)
    key = "vilt.pooler.dense.weight"
    assert load_weights(run_directory)[key].equal(load_weights(run_directory, "1-a.pt")[key])


@pytest.mark.parametrize("owner", ["", "student.", "student.vilt."])
@pytest.mark.parametrize("first_domain_index", [0, 1])
def test_own_parameter_in_answer_is_refused_at_first_step(run_method, tmp_path, owner, first_domain_index):
    class Prompting(train.Step):
        name = "prompting"

        def __init__(self, *args):
            super().__init__(*args)
            self.prompt_list = []  # not registered
            if self.t >= first_domain_index:
                self.prompt_list.append(torch.nn.Parameter(torch.zeros(16, device=self.student.device)))
                self.get_submodule(owner.rstrip(".")).prompt = self.prompt_list[0]

        def forward(self, batch):
            tokens = self.student.embed_batch(batch)
            features, _ = self.student.encode(tokens._replace(embeddings=sum(self.prompt_list, tokens.embeddings)))
            return {"ce": F.cross_entropy(self.student.heads[self.t](features), self.get_labels(batch))}

    with pytest.raises(UserError, match=f"its own parameter {owner}prompt, .* make it an offset"):
        run_method(Prompting)
    assert len(read_results_json(tmp_path / "run")["accuracy"]) == first_domain_index
    assert not Path(tmp_path, "run/resume.pt").exists()


def test_own_parameter_in_penalty_trains_and_resumes(run_method):
    class Projecting(train.Step):
        name = "projecting"

        def __init__(self, *args):
            super().__init__(*args)
            self.projection = torch.nn.Linear(16, 16).to(self.student.device).requires_grad_(self.t > 0)

        def penalty(self, batch, features):
            return {"projected": F.mse_loss(self.projection(features), self.teacher.recall_features(batch))}

    with interrupt_after(10):
        run_method(Projecting)
    assert_same_run(run_method(Projecting), run_method(Projecting, out="direct"))


def test_paper_method_builds_no_second_model(run_training, monkeypatch):
    monkeypatch.setattr(method_checks, "build_model", lambda *_: pytest.fail("the model was rebuilt"))
    assert len(read_results_json(run_training())["accuracy"]) == 3


def test_memory_returns_to_device_that_it_was_on():
    """The meta device stands for a GPU."""
    device = torch.device("meta")
    state = checkpoints.get_memory_state({"images": torch.zeros(1), "fisher": torch.zeros(1, device=device)}, device)
    memory = checkpoints.move_memory({"images": torch.zeros(1), "fisher": torch.zeros(1)}, state, device)
    assert (memory["images"].device.type, memory["fisher"].device.type) == ("cpu", "meta")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_resumed_replay_keeps_images_on_host(run_training):
    run_training("--method", "replay", "--order", "a,b")
    memory = torch.load(run_training("--method", "replay") / "3-c.pt")["memory"]
    assert all(tensor.is_cpu for tensor in memory.values())
