"""What a run's metrics say about its buffers and its time."""

import collections
import re
from collections.abc import Iterable
from typing import Any

from episodic_trainer.findings.facts import is_number
from episodic_trainer.reports.curves import MetricValues

BUCKET = re.compile(r'replay/(?:(?P<network>.*?)/)??bucket/(?P<key>.*)', re.DOTALL)


def buckets(line: dict[str, Any]) -> dict[str, dict[str, float]]:
    """Returns the rows in each bucket at one epoch, by network. A lone network's name is ''."""
    sizes: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for name, value in line.items():
        if (match := BUCKET.fullmatch(name)) and is_number(value):
            sizes[match['network'] or ''][match['key']] = value
    return dict(sizes)


def mean_buckets(lines: Iterable[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Averages `buckets` over the runs that list theirs. One that a run lacks is empty in it."""
    runs = collections.defaultdict(list)
    for line in lines:
        for network, sizes in buckets(line).items():
            runs[network].append(sizes)
    return {network: {k: v / len(each) for k, v in added(each).items()} for network, each in runs.items()}


def seconds(columns: dict[str, MetricValues]) -> dict[str, float]:
    """Returns the time that each kind of work took in all."""
    return {
        name.removeprefix('time/'): max(float(column.values.sum()), 0.0)
        for name, column in columns.items()
        if name.startswith('time/') and name != 'time/epoch'
    }


def added(amounts: Iterable[dict[str, float]]) -> dict[str, float]:
    """Adds dicts key by key, and puts the largest sum first."""
    totals: dict[str, float] = collections.defaultdict(float)
    for each in amounts:
        for key, amount in each.items():
            totals[key] += amount
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
