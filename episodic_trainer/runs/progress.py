"""Showing a run's progress: a bar on a terminal, and a line an epoch anywhere else."""

import sys
from typing import Any

from episodic_trainer.data.imports import tqdm


def headline(metrics: dict[str, Any]) -> str:
    """Returns the few metrics that people watch: the returns, and the losses."""
    shown = {'return': metrics.get('eval/return_mean'), 'collected': metrics.get('collect/return_mean')}
    for name, value in metrics.items():
        group, *path, last = name.split('/') if '/' in name else ('', name)
        if last == 'loss' and group == 'train':
            shown['/'.join(path) or 'loss'] = value
    shown['valid'] = metrics.get('valid/loss')
    return '  '.join(f'{name} {value:.4g}' for name, value in shown.items() if value is not None)


class Progress:
    """Call `update` after each epoch, and `close` at the end."""

    def __init__(self, epoch: int, n_epochs: int, enabled: bool) -> None:
        self._n_epochs, self._enabled, self._bar = n_epochs, enabled, None
        if enabled and epoch < n_epochs and sys.stderr.isatty():
            layout = 'epoch {n}/{total} {bar:12} {elapsed}<{remaining}  {desc}'
            self._bar = tqdm.tqdm(total=n_epochs, initial=epoch, bar_format=layout, dynamic_ncols=True)

    def update(self, metrics: dict[str, Any]) -> None:
        if self._bar is not None:
            self._bar.set_description_str(headline(metrics), refresh=False)
            self._bar.update()
        elif self._enabled:
            print(f'epoch {metrics["epoch"]}/{self._n_epochs}  {headline(metrics)}', flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
