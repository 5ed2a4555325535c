"""Run each command line of a JSON list, so that torchrun starts only once."""

import json
import sys

import train
from extras import baselines, joint
from support.config import parse_config
from support.distributed import init_distributed

with init_distributed():
    for argv in json.loads(sys.argv[1]):
        config = parse_config(argv, train.Step, [*baselines.METHODS, joint.JointStep])
        train.train(config, joint.train_jointly if config.method == "joint" else train.train_in_sequence)
