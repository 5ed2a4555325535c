"""Installed as scd_vqa/__main__.py: `python -m scd_vqa train ...` is a checkout's `python train.py ...`."""

import runpy
import sys
from pathlib import Path

EXTRAS = ["demo", "minimal", "train_simple", "toy", "download", "baselines", "joint", "summary", "analyze", "export"]
EXTRAS += ["explain", "router", "figures", "tensorboard_log", "domain_gap", "benchmark", "scale"]
SCRIPTS = {"train": "train", "evaluate": "evaluate"} | {name: f"extras.{name}" for name in EXTRAS}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SCRIPTS:
        is_help_request = sys.argv[1:] in (["-h"], ["--help"])
        usage = f"usage: python -m scd_vqa {{{','.join(SCRIPTS)}}} ..."
        print(usage, file=sys.stdout if is_help_request else sys.stderr)
        sys.exit(0 if is_help_request else 2)
    sys.path.insert(0, str(Path(__file__).parent))  # the scripts import each other by their plain names
    runpy.run_module(SCRIPTS[sys.argv.pop(1)], run_name="__main__", alter_sys=True)
