"""What leaves this repository: the wheel and the documented examples."""

import ast
import re
import sys
import zipfile

import pytest
from helpers import PROJECT_DIRECTORY, read_jsonl
from processes import ENV, run_python


def test_wheel_works_outside_checkout(train_flags, tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel_path,) = builders.WheelBuilder(str(PROJECT_DIRECTORY)).build(directory=str(tmp_path), versions=["standard"])
    site_directory = tmp_path / "site"
    with zipfile.ZipFile(wheel_path) as archive:
        archive.extractall(site_directory)
    assert {path.name.split("-")[0] for path in site_directory.iterdir()} == {"scd_vqa"}
    expected_names = {
        "__main__.py",
        "data.py",
        "model.py",
        "losses.py",
        "train.py",
        "evaluate.py",
        "support",
        "storage",
        "extras",
    }
    assert {path.name for path in (site_directory / "scd_vqa").iterdir()} == expected_names

    (tmp_path / "evaluate.py").write_text("raise SystemExit('the wrong module')")
    options = {"cwd": tmp_path, "env": ENV | {"PYTHONPATH": str(site_directory)}}
    run_python("-m", "scd_vqa", "baselines", *train_flags, "--method", "ewc", "--out", "run", **options)
    assert "after c" in run_python("-m", "scd_vqa", "evaluate", "run", **options).stdout
    assert "--mirror" in run_python("-m", "scd_vqa", "download", "--help", **options).stdout
    code = "import sys, torch; path = sys.path[:]; from scd_vqa.losses import scdl_loss; print(sys.path == path)"
    assert run_python("-c", code, **options).stdout == "True\n"


@pytest.mark.parametrize("example_index, method", [(0, "cosine"), (1, "margin")])
def test_documented_method_runs(train_flags, tmp_path, monkeypatch, example_index, method):
    examples = re.findall(r"```python\n(.*?)```", (PROJECT_DIRECTORY / "docs/methods.md").read_text(), re.DOTALL)
    monkeypatch.setattr(
        "sys.argv", ["example.py", *train_flags, "--method", method, "--lr", "0.05", "--out", str(tmp_path / "run")]
    )
    exec(examples[example_index], {"__name__": "__main__"})
    assert read_jsonl(tmp_path / "run/log.jsonl")[-1][method] > 0


def test_imports_run_one_way():
    """The syntax is that of Python 3.12, which many GPU images still have."""
    layers = ["support", "data", "model", "storage", "evaluate", "train", "extras"]
    for path in [
        *PROJECT_DIRECTORY.glob("*.py"),
        *(path for name in layers for path in PROJECT_DIRECTORY.glob(f"{name}/**/*.py")),
    ]:
        nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 12))))
        names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        packages = {name.split(".")[0] for name in names}
        layer = path.relative_to(PROJECT_DIRECTORY).parts[0].removesuffix(".py")
        if layer == "losses":
            assert packages - sys.stdlib_module_names == {"torch"}
        elif layer != "test_losses":
            assert not packages & set(layers[layers.index(layer) + 1 :]), path
