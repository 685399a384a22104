"""Timing our side and its peers by turns."""

import statistics
import time
from collections.abc import Callable
from typing import Any

Work = tuple[Callable[[], Any], int]
"""Something to time, and how many steps or calls it makes."""


def race(title: str, ours: Work, peers: dict[str, Work], rounds: int) -> None:
    """Prints each side's median over `rounds`, after a round that warms up."""
    sides = {'ours': ours, **peers}
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name, (work, count) in sides.items():
            start = time.perf_counter()
            work()
            seconds[name].append((time.perf_counter() - start) / count)
    micros = {name: 1e6 * statistics.median(times[1:]) for name, times in seconds.items()}
    print(f'{title}: {micros["ours"]:,.1f} µs')
    for name in peers:
        print(
            f'  {micros[name] / micros["ours"]:6.2f}× as fast as {name} ({micros[name]:,.1f} µs)', flush=True
        )
