"""Giving a saved run's agents the values that their schedules had reached."""

import contextlib
import pathlib
from typing import Any

from episodic_trainer.config.referrers import referrers
from episodic_trainer.core.errors import UsageError
from episodic_trainer.runs.folder.saved_states import saved_part
from episodic_trainer.runs.schedules.position import Position, at
from episodic_trainer.support.archive import Path


def at_saved_position(path: Path) -> contextlib.AbstractContextManager[Any]:
    """Inside it, the loaded config's schedules are as in a checkpoint, or in a run's latest one."""
    with contextlib.suppress(UsageError):  # A `save`d network has no position, nor has an older checkpoint.
        if referrers('from_schedule'):
            epoch, steps, _ = saved_part(pathlib.Path(path), 'position')
            return at(Position(epoch, steps))
    return contextlib.nullcontext()
