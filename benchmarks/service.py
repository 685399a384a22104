"""The replay service's rows per second, beside those of the buffer that it serves.

Rows are 16 + 1 + 4 floats, in a full buffer of 200,000 with 10 buckets. Each side of the service is a Ray
task that makes one call after another; the local buffer is called from threads. The clock stops
once the last row is in the buffer.
"""

import concurrent.futures
import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import episodic_trainer as et
from episodic_trainer.parallel.cluster import connect

CAPACITY, SECONDS = 200_000, 1.0
Job = tuple[str, int]
"""'add', 'batched add' or 'sample', and the rows in a call."""

CASES: list[list[Job]] = [
    [('add', 100)],
    [('batched add', 100)],
    [('add', 10_000)],
    [('sample', 256)],
    [('sample', 16_384)],
    [('add', 100), ('sample', 256)],
    [('batched add', 100), ('sample', 256)],
    [('add', 10_000), ('sample', 16_384)],
]


def rows(n: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    widths = {'input': 16, 'value': 1, 'policy': 4}
    return {name: rng.random((n, width), np.float32) for name, width in widths.items()}


def rate(buffer: Any, job: Job, start: float) -> float:
    """Returns the rows per second of `job`, which warms up until the clock reaches `start`."""
    (side, n), buckets = job, itertools.cycle(range(10))
    stacked, n_calls = rows(n), 0
    call = (lambda: buffer.sample(n)) if side == 'sample' else lambda: buffer.add(stacked, [next(buckets)])
    is_batched = side == 'batched add' and isinstance(buffer, et.ReplayService)
    with buffer.batched() if is_batched else contextlib.nullcontext():
        while time.time() < start:
            call()
        before, began = buffer.n_added, time.perf_counter()
        while time.perf_counter() - began < SECONDS:
            call()
            n_calls += 1
    seconds = time.perf_counter() - began
    assert side == 'sample' or buffer.n_added - before == n * n_calls
    return n * n_calls / seconds


def rates(buffer: Any, jobs: list[Job], submit: Callable[..., Any]) -> list[float]:
    start = time.time() + 0.2
    return [future.result() for future in [submit(buffer, job, start) for job in jobs]]


def main() -> None:
    with (
        connect('local') as ray,
        et.ReplayService(None, CAPACITY, 1, seed=0) as service,
        concurrent.futures.ThreadPoolExecutor(2) as threads,
    ):
        local = et.HierarchicalReplayBuffer(None, CAPACITY, 1, seed=0)
        for buffer, bucket in itertools.product((local, service), range(10)):
            buffer.add(rows(CAPACITY // 10), [bucket])
        task = ray.remote(rate).options(num_cpus=0.5)

        def in_task(*arguments: Any) -> Any:
            return task.remote(*arguments).future()

        def in_thread(*arguments: Any) -> Any:
            return threads.submit(rate, *arguments)

        rates(service, CASES[-1], in_task)  # Starts both workers.
        print(f'{"Replay service, rows per second":60}{"service":>12}{"local buffer":>14}')
        for jobs in CASES:
            results = zip(jobs, rates(service, jobs, in_task), rates(local, jobs, in_thread), strict=True)
            for (side, n), served, own in results:
                title = f'{side} {n:,} a call' + (', while the other side runs' if len(jobs) > 1 else '')
                print(f'  {title:58}{served:12,.0f}{own:14,.0f}', flush=True)


if __name__ == '__main__':
    main()
