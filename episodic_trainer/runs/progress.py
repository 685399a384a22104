"""Showing a run's progress: a bar on a terminal, and a line an epoch anywhere else."""

import os
import re
import sys
from typing import Any

from episodic_trainer.runs.callbacks import Callback
from episodic_trainer.support.imports import tqdm


def _headline(metrics: dict[str, Any]) -> str:
    """Returns the few metrics that people watch: the returns, the rating and the losses."""
    shown = {'return': metrics.get('eval/return_mean'), 'collected': metrics.get('collect/return_mean')}
    shown['elo'] = metrics.get('rating/elo')
    for name, value in metrics.items():
        if loss := re.fullmatch('train/(?:(.*)/)?loss', name):
            shown[loss[1] or 'loss'] = value
    shown['valid'] = metrics.get('valid/loss')
    return '  '.join(f'{name} {value:.4g}' for name, value in shown.items() if value is not None)


def _has_room_for_a_bar() -> bool:
    """Some terminals report no width, and there a bar would show nothing."""
    try:
        return sys.stderr.isatty() and os.get_terminal_size(sys.stderr.fileno()).columns > 0
    except OSError:
        return False


class ProgressDisplay(Callback):
    """Shows the headline of each epoch."""

    def on_start(self, run: Any) -> None:
        self._bar = None
        if run.ending == 'no improvement':
            print(
                f'The run has stopped after epoch {run.epoch}, as it no longer improved. To go on, give it '
                '--minutes or --epochs (in Python, minutes or n_epochs).',
                flush=True,
            )
        if run.ending is None and _has_room_for_a_bar():
            layout = 'epoch {n}/{total} {bar:12} {elapsed}<{remaining}  {desc}'
            if run.n_epochs is None or run.minutes is not None:  # The epochs do not tell how long is left.
                layout = 'epoch {n}  {elapsed}  {desc}'
            self._bar = tqdm.tqdm(
                total=run.n_epochs, initial=run.epoch, bar_format=layout, dynamic_ncols=True
            )

    def on_epoch(self, run: Any, metrics: dict[str, Any]) -> None:
        if self._bar is None:
            total = '' if run.n_epochs is None else f'/{run.n_epochs}'
            print(f'epoch {run.epoch}{total}  {_headline(metrics)}', flush=True)
        else:
            self._bar.set_description_str(_headline(metrics), refresh=False)
            self._bar.update()

    def on_end(self, run: Any) -> None:
        if self._bar is not None:
            self._bar.close()
