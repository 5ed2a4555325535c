"""The examples in docs/ are true, and so are its links."""

import doctest
import re
import sys
import types

import pytest
import torch
from helpers import PROJECT_DIRECTORY, write_image

EQUATION_CHANGES = {  # each replaces text in losses.py
    "Eq. 3": ("(z_hat / temperature).log_softmax", "z_hat.log_softmax"),
    "Eq. 4": ("kl(log_p, log_p_hat, temperature)", "kl(log_p_hat, log_p, temperature)"),
    "direction of Eq. 10": ("(z, alpha, top_c), irk_log_probs(z_hat,", "(z_hat, alpha, top_c), irk_log_probs(z,"),
    "τ² of Eq. 10": ("(tau**2 * log_p_hat", "(tau * log_p_hat"),
    "Eq. 5": ("return (f - f_hat).square().mean()", "return (f - f_hat).square().sum()"),
    "Eq. 6": ("F.normalize(f @ f.T, dim=1)", "F.normalize(f) @ F.normalize(f).T"),
    "Eq. 7": ("z[:, top_c:].logsumexp(", "z[:, top_c:].mean("),
    "Eq. 8": ("(z[:, top_c:] / _prepare_temperature(tau, z))", "z[:, top_c:]"),
    "Eq. 9": ("teacher_logits, tau, tau, top_c)", "teacher_logits, tau, 4 - tau, top_c)"),
    "Eq. 10": ("return irk + drk", "return irk"),
    "Eq. 11": ("(tau_max - alpha).clamp", "alpha.clamp"),
    "Eq. 12": ("F.relu((f - f_hat)", "torch.abs((f - f_hat)"),
    "Eq. 13": ("- (g - g_dot)", "- (g_hat - g_dot)"),
}


def run_examples(page_name):
    try:
        return doctest.testfile(str(PROJECT_DIRECTORY / "docs" / page_name), module_relative=False, encoding="utf-8")
    finally:
        torch.set_printoptions(profile="default")


@pytest.mark.parametrize("page_name", ["walkthrough.md", "pasting.md"])
def test_examples_pass(page_name):
    outcome = run_examples(page_name)
    assert outcome.attempted > 20 and outcome.failed == 0


@pytest.mark.parametrize("equation", EQUATION_CHANGES)
def test_walkthrough_fails_when_equation_changes(monkeypatch, capsys, equation):
    source = (PROJECT_DIRECTORY / "losses.py").read_text(encoding="utf-8")
    old_text, new_text = EQUATION_CHANGES[equation]
    assert source.count(old_text) == 1
    changed_losses = types.ModuleType("losses")
    exec(source.replace(old_text, new_text), vars(changed_losses))
    monkeypatch.setitem(sys.modules, "losses", changed_losses)
    assert run_examples("walkthrough.md").failed and "Traceback" not in capsys.readouterr().out


def test_each_exercise_edits_one_location_and_still_runs(monkeypatch):
    exercises = (PROJECT_DIRECTORY / "docs/walkthrough.md").read_text(encoding="utf-8").partition("## 9. Exercises")[2]
    edits = re.findall(r"[Cc]hange\s+`(.*?)`\s+to\s+`(.*?)`", exercises)
    sources = [(PROJECT_DIRECTORY / name).read_text(encoding="utf-8") for name in ("losses.py", "extras/minimal.py")]
    logs = []
    for old_text, new_text in [("STEP_COUNT = ", "STEP_COUNT = "), *edits]:
        assert "".join(sources).count(old_text) == 1
        for name, source in zip(("losses", "minimal"), sources, strict=True):
            module = types.ModuleType(name)
            exec(source.replace(old_text, new_text), vars(module))
            monkeypatch.setitem(sys.modules, name, module)
        module.STEP_COUNT = 20
        logs.append(module.learn_domains(use_scd=True, seed=0)[1])
    assert len(edits) == 5 and all(log != logs[0] for log in logs[1:])


def test_python_example_prints_an_answer(run_training, data_directory, tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (PROJECT_DIRECTORY / "docs/running.md").read_text(), re.DOTALL)
    run_training("--order", "a", out="runs/x")
    write_image(tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(example.replace("vizwiz", "a"), {})
    assert re.fullmatch(r"a\d\n", capsys.readouterr().out)


def test_links_lead_to_files_and_headings():
    for page in [*PROJECT_DIRECTORY.glob("*.md"), *PROJECT_DIRECTORY.glob("docs/*.md")]:
        text = re.sub(r"`[^`\n]+`", "", page.read_text(encoding="utf-8"))  # heads[k](f) is no link
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", text):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, anchor)
