"""What a check gives."""

from typing import NamedTuple


class Finding(NamedTuple):
    """One thing that is wrong: what it is, how that shows in this run, and what to change."""

    title: str
    evidence: str
    remedy: str


def figure(value: float) -> str:
    """Returns three significant digits, or all the digits of a whole number of moderate size."""
    return f'{value:,.0f}' if 100 <= abs(value) < 1e7 else f'{value + 0.0:.3g}'


def head_name(network: str, head: str) -> str:
    return (f"head '{head}'" if head else 'the head') + of_network(network)


def of_network(network: str) -> str:
    return f" of network '{network}'" if network else ''
