"""The statistics by which LeRobot's policies normalise each feature."""

import numpy as np

Stats = dict[str, np.ndarray]

_QUANTILES = {'q01': 0.01, 'q10': 0.1, 'q50': 0.5, 'q90': 0.9, 'q99': 0.99}
_MAX_FRAMES, _MAX_SIDE = 100, 64


def of_values(rows: np.ndarray) -> Stats:
    """Describes one episode's `[T, ..., N]` for each of the N positions on the last axis."""
    values = rows.reshape(-1, rows.shape[-1]).astype(np.float64)
    with np.errstate(all='ignore'):
        stats = {name: getattr(values, name)(axis=0) for name in ('min', 'max', 'mean', 'std')}
        quantiles = np.quantile(values, list(_QUANTILES.values()), axis=0)
    return stats | dict(zip(_QUANTILES, quantiles, strict=True)) | {'count': np.array([len(rows)])}


def of_frames(frames: np.ndarray) -> Stats:
    """Describes a sample of the pixels of `[T, H, W, 3]`, from 0 to 1, in arrays of `[3, 1, 1]`."""
    every, stride = -(-len(frames) // _MAX_FRAMES), -(-max(frames.shape[1:3]) // _MAX_SIDE)
    stats = of_values(frames[::every, ::stride, ::stride] / 255)
    return {name: value[:, None, None] for name, value in stats.items()} | {'count': np.array([len(frames)])}


def merged(first: Stats, second: Stats) -> Stats:
    """Describes both together. As in LeRobot, quantiles are averaged, and so are approximate."""
    count = first['count'] + second['count']
    share = (second['count'] / count).item()
    with np.errstate(all='ignore'):
        stats = {name: (1 - share) * first[name] + share * second[name] for name in first}
        within = (1 - share) * first['std'] ** 2 + share * second['std'] ** 2
        between = share * (1 - share) * (first['mean'] - second['mean']) ** 2
    return stats | {
        'min': np.minimum(first['min'], second['min']),
        'max': np.maximum(first['max'], second['max']),
        'std': np.sqrt(within + between),
        'count': count,
    }
