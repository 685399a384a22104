"""Warning of the mistakes that show once a run has done an epoch."""

import warnings
from typing import Any

from episodic_trainer.config.active import unread_bindings
from episodic_trainer.runs.folder.config_record import ConfigRecord
from episodic_trainer.runs.folder.data_intake import DataIntake
from episodic_trainer.runs.metrics import warn_if_missing
from episodic_trainer.runs.monitor import Monitor
from episodic_trainer.runs.player import Player


def point_out_mistakes(
    history: list[dict[str, Any]], monitor: Monitor, player: Player, config: ConfigRecord, fill_fn: Any
) -> None:
    """Is called after the first epoch of each start. Only the goal and some bindings are new at a resume."""
    first, is_resumed = history[0], history[-1]['epoch'] > 1
    for name in monitor.goal if first['epoch'] == 1 else ():
        warn_if_missing(name, first, 'The goal')
    if unread := config.unread_changes(player.reads) if is_resumed else unread_bindings(player.reads):
        warnings.warn(
            f'Nothing has read these bindings, so they had no effect: {", ".join(unread)}.', stacklevel=3
        )
    if is_resumed:
        return
    warn_if_missing(monitor.best_metric, first, 'best_metric')
    dataset = fill_fn.dataset if isinstance(fill_fn, DataIntake) else None
    for name, value in first.items():  # Without new episodes, this will never change.
        if name == 'train/value/loss' and dataset and not dataset.has_rewards:
            continue  # The defaults add that head, and 0 is its right answer.
        if name.startswith('train/') and name.endswith('/loss') and not (value or player.collects):
            warnings.warn(
                f'{name} is exactly 0: either every row is masked out, as by mask_solved when no episode '
                'is solved, or the targets are what the head began with.',
                stacklevel=3,
            )
