"""`check`: tries an environment, and says what would give wrong results."""

import argparse

from episodic_trainer.cli.env_flag import bind_env
from episodic_trainer.collection.env_check import check_env
from episodic_trainer.config.active import is_bound
from episodic_trainer.core.errors import check_count
from episodic_trainer.envs.names import find_env
from episodic_trainer.runs.experiment import Experiment


def main(args: argparse.Namespace) -> int:
    max_steps = check_count('--max_steps', args.max_steps)
    env = find_env(args.env, needs_version=False)
    bind_env({key: value for key, value in env.view.items() if not is_bound(key)} | env.bindings)
    report = check_env(Experiment().make_env, max_steps=max_steps)
    report.name = args.env
    print(report)
    return 0 if report.ok else 1
