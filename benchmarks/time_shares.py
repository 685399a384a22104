"""Prints where the shipped configs spend their time, and how fast they step in a real run.

Usage: python benchmarks/time_shares.py [CONFIG ...]

Each runs with seed 0 and no workers, to its end or for 20 seconds. The first epoch, which compiles the
training step and converts the model, is given apart from the shares.
"""

import collections
import sys
import tempfile
import time
from typing import Any

import gin

import episodic_trainer as et

CONFIGS = 'cartpole q_learning sqil recall awr tic_tac_toe connect_four world_model sokoban'
PARTS = ('collect', 'store', 'train', 'predictor', 'evaluate', 'save')
SECONDS = 20


def table_row(config: str) -> str:
    def stop_in_time(run: et.Run, metrics: dict[str, Any]) -> None:
        if run.epoch > 2 and time.perf_counter() - start > SECONDS:
            run.stop()

    gin.clear_config()
    et.load_config([config])
    with tempfile.TemporaryDirectory() as folder:
        run = et.Experiment().build_run(folder, callbacks=[stop_in_time], progress=False)
        start = time.perf_counter()
        run.run()
    seconds: dict[str, float] = collections.defaultdict(float)
    for metrics in run.history[1:]:
        for part in ('epoch', *PARTS):
            seconds[part] += metrics.get(f'time/{part}', 0)
    networks = run.network.values() if isinstance(run.network, dict) else [run.network]
    n_steps = sum(network.n_steps for network in networks) * (1 - 1 / run.epoch)
    shares = ' | '.join(f'{seconds[part] / seconds["epoch"]:.0%}' for part in PARTS)
    first, later = run.history[0]['time/epoch'], seconds['epoch'] / (run.epoch - 1)
    return f'| `{config}` | {first:.1f} | {later:.2f} | {shares} | {seconds["train"] / n_steps * 1e6:,.0f} |'


def main() -> None:
    print(f'| Config | First epoch, s | Later, s | {" | ".join(PARTS)} | µs a step |')
    print('|---' * (len(PARTS) + 4) + '|')
    for config in sys.argv[1:] or CONFIGS.split():
        print(table_row(config), flush=True)


if __name__ == '__main__':
    main()
