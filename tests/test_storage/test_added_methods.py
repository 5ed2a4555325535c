"""A method written from docs/methods.md gives a direct run's result, however the run got there, or is refused."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same_run,
    interrupt_after,
    load_weights,
    parse_flags,
    parse_table,
    read_all_files,
    read_jsonl,
    read_results_json,
    write_image,
)

import train
from extras import analyze, export, router, toy
from extras.methods.frozen import Frozen
from storage.run import Run
from support.errors import UserError
from support.flags import get_settings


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


def test_first_domain_is_shared_if_end_domain_only_reads(run_method, run_training, get_direct_run):
    run_method(Anchoring, "--order", "a")
    assert_same_run(run_training("--method", "sft"), get_direct_run("--method", "sft"))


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


# Each domain starts from the previous checkpoint ---------------------------------------------------

LASTING_CHANGES = {
    "forward hook": lambda layer: layer.register_forward_hook(lambda _, inputs, output: output + 0.1),
    "training hook": lambda layer: layer.register_forward_hook(lambda *args: args[2] + args[2].requires_grad),
    "backward pre-hook": lambda layer: layer.register_full_backward_pre_hook(lambda *_: None),
    "gradient hook": lambda layer: layer.weight.register_hook(torch.zeros_like),
    "accumulation hook": lambda layer: layer.weight.register_post_accumulate_grad_hook(lambda _: None),
    "parameter": lambda layer: layer.register_parameter("extra", torch.nn.Parameter(torch.zeros(1))),
    "replaced forward": lambda layer: setattr(layer, "forward", torch.tanh),
}


class Changing(train.Step):
    name = "changing"


@pytest.mark.parametrize("change", LASTING_CHANGES)
def test_change_that_checkpoint_lacks_stops_run_and_corrected_method_continues(
    run_method, get_direct_run, tmp_path, capsys, change
):
    class Faulty(Changing):
        def end_domain(self):
            LASTING_CHANGES[change](self.student.vilt.pooler.dense)

    with pytest.raises(UserError, match="no checkpoint holds.*continues after the last epoch"):
        run_method(Faulty, "--order", "a")
    assert [path.name for path in tmp_path.glob("run/*.pt")] == ["resume.pt"]
    run_directory = run_method(Changing, "--order", "a")
    assert "resuming a after its last epoch" in capsys.readouterr().out
    assert_same_run(run_directory, get_direct_run("--order", "a"), checkpoint_name="1-a.pt")


def test_hook_that_changes_answers_must_be_removed(run_method):
    class Shifting(Changing):
        def __init__(self, *args):
            super().__init__(*args)
            self.hook = LASTING_CHANGES["forward hook"](self.student.vilt.pooler.dense)

    class Corrected(Shifting):
        def end_domain(self):
            self.hook.remove()

    with pytest.raises(UserError, match="cannot restore the model.* Remove that in end_domain"):
        run_method(Shifting, "--order", "a")
    assert len(read_results_json(run_method(Corrected, "--order", "a"))["accuracy"]) == 1


def test_commands_refuse_checkpoint_that_was_stored_as_unrestorable(run_training, run_evaluate, tmp_path, capsys):
    run_directory = run_training("--order", "a,b")
    torch.save(torch.load(run_directory / "2-b.pt") | {"unrestorable": True}, run_directory / "2-b.pt")
    assert "after b" in run_evaluate(run_directory)
    question_flags = ["--domain", "a", "--image", write_image(tmp_path / "x.png"), "--question", "what"]
    for flags in (["--recompute"], question_flags):
        assert "cannot restore" in run_evaluate(run_directory, *flags)
    for command, flags in ((analyze, []), (router, []), (export, ["--domain", "a", "--out", str(tmp_path / "export")])):
        with pytest.raises(SystemExit):
            command.main([str(run_directory), *flags])
        assert "cannot restore" in capsys.readouterr().err
    with pytest.raises(UserError, match="cannot restore"):
        run_training()


class Hooking(train.Step):
    """Registers a bound method, a closure and a gradient hook, each of which changes the training."""

    name = "hooking"

    def __init__(self, *args):
        super().__init__(*args)
        layers = self.student.vilt.encoder.layer
        layers[0].intermediate.register_forward_hook(self.record_output)
        layers[1].intermediate.register_forward_hook(lambda _, inputs, output: self.drop_out(output))
        layers[1].output.dense.weight.register_hook(lambda gradient: gradient.roll(1))

    def record_output(self, layer, inputs, output):
        self.activation = output

    def drop_out(self, output):
        return output * (torch.rand(output.shape) > 0.3).to(output.device) if self.training else output

    def penalty(self, batch, features):
        return {"activation": self.activation.square().mean()}

    def end_domain(self):
        self.student.vilt.pooler.requires_grad_(False)


def test_hooks_last_one_domain_and_frozen_layer_stays_frozen(run_method, run_evaluate):
    run_method(Hooking, "--order", "a")
    run_method(Hooking, "--order", "a,b")
    run_directory = run_method(Hooking)
    assert_same_run(run_directory, run_method(Hooking, out="direct"))
    assert run_evaluate(run_directory, "--recompute") == run_evaluate(run_directory)
    assert read_jsonl(run_directory / "log.jsonl")[-1]["activation"] > 0
    key = "vilt.pooler.dense.weight"
    assert load_weights(run_directory)[key].equal(load_weights(run_directory, "1-a.pt")[key])


def test_finished_step_with_hooks_is_freed(run_method):
    references = []

    class Tracking(Hooking):
        def __init__(self, *args):
            assert not any(reference() for reference in references)
            super().__init__(*args)
            references.extend(map(weakref.ref, (self, self.student, self.teacher, self.samples)))

    gc.disable()
    try:
        run_method(Tracking)
    finally:
        gc.enable()
    assert len(references) == 12


class Projecting(train.Step):
    name = "projecting"
    plain_first_domain = True

    def __init__(self, *args):
        super().__init__(*args)
        self.projection = torch.nn.Linear(16, 16).to(self.student.device).requires_grad_(self.t > 0)

    def penalty(self, batch, features):
        return {"projected": F.mse_loss(self.projection(features), self.teacher.recall_features(batch))}


@pytest.mark.parametrize("first_method, method", [("sft", "projecting"), ("projecting", "sft")])
def test_unfinished_domain_with_other_parameters_is_refused_and_remedy_works(
    run_training, tmp_path, first_method, method
):
    def run_named_method(name, *flags, **options):
        return run_training("--order", "a,b", "--method", name, *flags, methods=[Projecting], **options)

    with interrupt_after(4):
        run_named_method(first_method)
    original_files = read_all_files(tmp_path / "run")
    with pytest.raises(UserError, match=f"resume.pt has other parameters than --method {method} creates: finish"):
        run_named_method(method)
    assert read_all_files(tmp_path / "run") == original_files
    run_named_method(first_method, "--order", "a")
    assert_same_run(run_named_method(method), run_named_method(method, out="direct"), checkpoint_name="2-b.pt")


def test_unfinished_domain_with_same_parameters_continues_under_other_method(run_training, get_direct_run):
    with interrupt_after(4):
        run_training("--method", "sft")
    assert_same_run(run_training("--method", "irg"), get_direct_run("--method", "irg"))


def test_memory_returns_to_device_that_it_was_on(tmp_path, monkeypatch):
    """The meta device stands for a GPU."""
    monkeypatch.setattr("storage.run.get_device", lambda: torch.device("meta"))
    run = Run(parse_flags(["--out", tmp_path]))
    run.results.set_settings(get_settings(run.args))
    run.memory = {"images": torch.zeros(1), "fisher": torch.zeros(1, device="meta")}
    run.write_state("resume.pt", {})
    run.restore_memory_and_log(
        torch.load(tmp_path / "resume.pt") | {"memory": dict.fromkeys(run.memory, torch.ones(1))}
    )
    assert (run.memory["images"].device.type, run.memory["fisher"].device.type) == ("cpu", "meta")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_resumed_replay_keeps_images_on_host(run_training):
    run_training("--method", "replay", "--order", "a,b")
    memory = torch.load(run_training("--method", "replay") / "3-c.pt")["memory"]
    assert all(tensor.is_cpu for tensor in memory.values())


# A method's own parameters ------------------------------------------------------------------------


@pytest.mark.parametrize("owner", ["", "student.", "student.vilt."])
@pytest.mark.parametrize("first_domain_index, key", [(0, "ce"), (1, "focal")])
def test_own_parameter_in_answer_is_refused_at_first_step_until_declared(
    run_method, tmp_path, owner, first_domain_index, key
):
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
            return {key: F.cross_entropy(self.student.heads[self.t](features), self.get_labels(batch))}

    with pytest.raises(UserError, match=rf'make them offsets .* training_only = \["{owner}prompt"\]') as error:
        run_method(Prompting, "--order", "a,b")
    assert len(read_results_json(tmp_path / "run")["accuracy"]) == first_domain_index
    assert not Path(tmp_path, "run/resume.pt").exists()

    Prompting.training_only = json.loads(str(error.value).partition("training_only = ")[2])
    weights = load_weights(run_method(Prompting, "--order", "a,b"), "2-b.pt")
    assert not any("prompt" in name for name in weights)


def test_declaration_covers_only_listed_attribute(run_method):
    class RUBi(train.Step):
        name = "rubi"
        training_only = ["branch"]

        def __init__(self, *args):
            super().__init__(*args)
            self.branch = torch.nn.Embedding(100, len(self.samples.answers)).to(self.student.device)
            self.branch_scale = torch.nn.Parameter(torch.ones((), device=self.student.device))

        def forward(self, batch):
            mask = (self.branch_scale * self.branch(batch.token_ids[:, 1])).sigmoid()
            return {
                "ce": F.cross_entropy(self.student.heads[self.t](self.student(batch)) * mask, self.get_labels(batch))
            }

    with pytest.raises(UserError, match=r'training_only = \["branch_scale"\]'):
        run_method(RUBi, "--order", "a")
    RUBi.training_only = ["branch", "branch_scale"]
    assert len(read_results_json(run_method(RUBi, "--order", "a"))["accuracy"]) == 1


class RenamedAnswer(Projecting):
    def forward(self, batch):
        terms = super().forward(batch)
        return {"focal": terms.pop("ce")} | terms


class OwnForward(Projecting):
    def forward(self, batch):
        features = self.student(batch)
        focal = F.cross_entropy(self.student.heads[self.t](features), self.get_labels(batch))
        return {"focal": focal + sum(self.penalty(batch, features).values()) if self.t else focal}


@pytest.mark.parametrize("method", [Projecting, RenamedAnswer, OwnForward])
def test_own_parameter_in_penalty_trains_and_resumes(run_method, method):
    flags = ["--order", "a,b"]
    with interrupt_after(10):
        run_method(method, *flags)
    assert_same_run(run_method(method, *flags), run_method(method, *flags, out="direct"), checkpoint_name="2-b.pt")


# Flags --------------------------------------------------------------------------------------------


@pytest.mark.parametrize("base_class", [train.Step, Frozen])
def test_any_flag_may_affect_method_of_user(run_method, run_evaluate, capsys, base_class):
    class Tempered(base_class):
        name = "tempered"

        def penalty(self, batch, features):
            return {"tempered": self.args.lambda_l * (features / self.args.tau).square().mean()}

    runs = [run_method(Tempered, "--order", "a,b", "--tau", tau, "--seed", tau, out=str(tau)) for tau in (1, 8)]
    assert "no effect" not in capsys.readouterr().out
    assert list(parse_table(run_evaluate(*runs)))[2:] == ["tempered --tau 1.0", "tempered --tau 8.0"]
    for flags, stored_flag in ((["--tau", 8], "--tau 1.0"), (["--tau", 1, "--lambda-l", 3], "--lambda-l 1.0")):
        with pytest.raises(UserError, match=f"was run with {stored_flag}, not"):
            run_method(Tempered, "--seed", 1, *flags, out="1")
