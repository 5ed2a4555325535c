"""Run each command line of a JSON list, so that torchrun starts only once."""

import json
import sys

import train
from extras import baselines, joint
from storage.run import Run
from support.distributed import init_distributed
from support.flags import parse_config

with init_distributed():
    for argv in json.loads(sys.argv[1]):
        config = parse_config(argv, train.Step, [*baselines.METHODS, joint.JointStep])
        if config.method == "joint":
            joint.train_jointly(config)
        else:
            with Run(config) as run:
                train.train_sequence(run)
