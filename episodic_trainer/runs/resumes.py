"""What a resumed run does about whatever has changed since its checkpoint."""

import warnings
from typing import Any

from episodic_trainer.core.errors import counted
from episodic_trainer.runs.checkpointer import Checkpointer
from episodic_trainer.runs.directions import in_words
from episodic_trainer.runs.folder.change_log import Change, describe
from episodic_trainer.runs.folder.data_intake import DataIntake
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.runs.monitor import Monitor


def take_in_new_data(
    intake: DataIntake, trainer: Any, folder: RunFolder, state: dict[str, Any]
) -> list[Change]:
    """Adds the stored episodes that the checkpoint `state` lacks, and returns the change, if it is one."""
    lines = [line for line in folder.read_metrics() if line['epoch'] <= state['epoch']]
    n_played = sum(line.get('collect/episodes', 0) for line in lines)
    counts = intake.resume(trainer, state, n_played)
    before, after = (counted(count, 'episode') for count in counts)
    change = Change(epoch=state['epoch'] + 1, what='the stored data', before=before, after=after)
    return [change] if before != after else []


def show_changes(changes: list[Change], epoch: int, is_over: bool, prints: bool) -> None:
    """Tells of the changes that hold after `epoch`."""
    new = [change for change in changes if change['epoch'] > epoch]
    if new and prints:
        print('\n'.join(map(describe, new)), flush=True)
    if new and is_over:
        warnings.warn(
            f'The run is over after epoch {epoch}, so nothing has trained with what has changed. '
            'Give it more epochs.',
            stacklevel=4,
        )


def choose_best_again(
    folder: RunFolder, history: list[dict[str, Any]], monitor: Monitor, checkpointer: Checkpointer
) -> None:
    """Replaces a best epoch that was chosen in the other direction, by the best that is still on disk."""
    kept = folder.checkpoints.kept_networks(until=checkpointer.saved_epoch)
    best = 0
    for metrics in history:
        if metrics['epoch'] in kept and monitor.offer(metrics):
            best = metrics['epoch']
            checkpointer.note_best(best, kept[best])
    folder.checkpoints.roll_back(best)
    direction = monitor.get_state()['direction']
    warnings.warn(
        f"For '{monitor.best_metric}' {in_words(direction)}, but the run had kept its best network the "
        f'other way round. It is chosen again from the epochs that are still saved: {sorted(kept)}.',
        stacklevel=4,
    )
