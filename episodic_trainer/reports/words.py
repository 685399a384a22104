"""How a report writes numbers, durations and the names of metrics."""

RATING = 'rating/elo'

_GROUPS = {'eval': 'evaluation', 'collect': 'collection', 'train': 'training', 'valid': 'validation'}
_QUANTITIES = {'return_mean': 'return', 'solved_rate': 'solved rate', 'length_mean': 'episode length'}


def number(value: float | None) -> str:
    """Returns four significant digits, or all the digits of a count. `page.js` does the same."""
    if value is None:
        return '–'
    if 1000 <= abs(value) < 1e12:
        return f'{value:,.0f}'
    return f'{value + 0.0:.4g}'.replace('e-0', 'e-').replace('e+', 'e')


def duration(seconds: float) -> str:
    """Returns '12 ms', '3.4 s', '5 min 6 s' or '7 h 8 min'."""
    if seconds < 0.9995:
        return f'{seconds * 1000:.0f} ms'
    if seconds < 59.95:
        return f'{seconds:.1f} s'
    if seconds < 3599.5:
        return '{} min {} s'.format(*divmod(round(seconds), 60))
    return '{:,} h {} min'.format(*divmod(round(seconds / 60), 60))


def shortened(text: str, length: int) -> str:
    """Cuts the middle out of a long text, as names tend to differ at their ends."""
    return text if len(text) <= length else f'{text[: length // 2]}…{text[-(length // 2) + 1 :]}'


def split_metric(metric: str) -> tuple[str, str]:
    """Returns where a metric was measured, if it says, and what it is: ('validation', 'policy/loss')."""
    if metric == RATING:
        return '', 'Elo rating'
    group, _, rest = metric.partition('/')
    return (_GROUPS[group], _QUANTITIES.get(rest, rest)) if group in _GROUPS and rest else ('', metric)


def metric_name(metric: str) -> str:
    """Returns 'evaluation return' for 'eval/return_mean'."""
    return ' '.join(filter(None, split_metric(metric)))
