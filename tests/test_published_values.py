"""losses.py against other implementations. Each case in published_values.json names its source."""

import json
import shutil

import pytest
import torch
from helpers import PROJECT_DIRECTORY, load_published_case
from processes import ENV, run_python

import losses

CASE_NAMES = json.loads((PROJECT_DIRECTORY / "tests/published_values.json").read_text())


@pytest.mark.parametrize("name", [name for name in CASE_NAMES if name.startswith(("eq", "extreme"))])
def test_loss_matches_published_values(name):
    case = load_published_case(name)
    input_kind = "logits" if "student_logits" in case else "features"
    student, teacher = case[f"student_{input_kind}"].requires_grad_(), case[f"teacher_{input_kind}"]
    if input_kind == "features":
        loss = (losses.fkd_loss if name.startswith("eq5") else losses.ckd_loss)(student, teacher)
    elif "alpha" in case:
        loss = losses.scdl_loss(student, teacher, case["alpha"], case["beta"], int(case["top_c"]))
    elif "top_c" in case:
        loss = losses.slkd_loss(student, teacher, case["temperature"], int(case["top_c"]))
    else:
        loss = losses.lkd_loss(student, teacher, case["temperature"])
    assert loss.item() == pytest.approx(case["loss"].item(), rel=1e-9)
    if "grad_student" in case:
        torch.testing.assert_close(torch.autograd.grad(loss, student)[0], case["grad_student"])


def test_losses_and_their_tests_pass_when_copied(tmp_path):
    for name in ("losses.py", "test_losses.py"):
        shutil.copy(PROJECT_DIRECTORY / name, tmp_path)
    process = run_python("-m", "pytest", "-q", "test_losses.py", cwd=tmp_path, env=ENV | {"PYTHONPATH": ""})
    assert " passed" in process.stdout
