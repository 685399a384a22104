"""Trains on a 5 GB image dataset with the defaults for 200 steps, and reports its peak memory.

Usage: python benchmarks/large_data.py [--gigabytes 5]

Linux only. It needs three times the dataset's size free in the temporary folder. The frames are
random, so nothing compresses. Memory is the training process's RssAnon, read 50 times a second;
pages of mapped files are not counted, because the system can drop them whenever it needs to.
"""

import argparse
import json
import pathlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np

import episodic_trainer as et

FRAME, LENGTH = (84, 84, 3), 500
SHORT = '--gin_param=SupervisedTrainer.n_steps_per_epoch=200'


def episodes(gigabytes: float) -> Iterator[et.Episode]:
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(LENGTH + 1, *FRAME), dtype=np.uint8)
    for _ in range(int(np.ceil(gigabytes * 1e9 / noise[1:].nbytes))):
        frames = noise + rng.integers(256, size=FRAME, dtype=np.uint8)
        yield et.Episode.from_arrays(
            frames, rng.integers(4, size=LENGTH), rng.random(LENGTH), action_space_size=4
        )


def peak_anonymous_bytes(command: list[str]) -> int:
    peak, process = 0, subprocess.Popen(command)
    while process.poll() is None:
        if found := re.search(
            r'RssAnon:\s+(\d+) kB', pathlib.Path(f'/proc/{process.pid}/status').read_text()
        ):
            peak = max(peak, int(found[1]) * 1024)
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(process.returncode)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--gigabytes', type=float, default=5)
    with tempfile.TemporaryDirectory() as folder:
        n_episodes = et.write_episodes(episodes(parser.parse_args().gigabytes), f'{folder}/data')
        size = n_episodes * LENGTH * np.prod(FRAME)
        train = [sys.executable, '-m', 'episodic_trainer', 'train', '--data', f'{folder}/data']
        peak = peak_anonymous_bytes([*train, '--output_dir', f'{folder}/run', '--epochs', '1', SHORT])
        metrics = json.loads(pathlib.Path(folder, 'run/metrics.jsonl').read_text())
        assert metrics['replay/rows'] + metrics.get('replay/validation_rows', 0) == n_episodes * LENGTH
        print(
            f'\n{size / 1e9:.2f} GB of frames took {peak / 1e9:.2f} GB of anonymous memory: '
            f'{peak / size:.2f}×'
        )


if __name__ == '__main__':
    main()
