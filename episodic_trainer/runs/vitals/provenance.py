"""Telling which stored episodes a run has trained on."""

import contextlib
import dataclasses
import pathlib
from typing import Any, Literal

from episodic_trainer.config.active import Arguments, is_bound
from episodic_trainer.config.scopes import scope
from episodic_trainer.core.episodes import Episode, is_held_out
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.hooks import HookGroup
from episodic_trainer.core.signatures import NetworkSignature
from episodic_trainer.runs.folder.data_intake import episode_fingerprint
from episodic_trainer.runs.folder.saved_states import saved_part
from episodic_trainer.trainers.ingest import falls_to_validation
from episodic_trainer.trainers.row_maker import RowMaker, prepared
from episodic_trainer.trainers.supervised import SupervisedTrainer

Group = Literal['held_out', 'new', 'trained', 'taken', 'unknown']
"""'taken' is either 'trained' or 'held_out'. 'new' was not in the run's data."""


class Provenance:
    """Sorts episodes by a checkpoint's fingerprints, and by the trainer of the config that is loaded.

    Args:
        path: A run or a checkpoint.
        signature, name: Those of one of its networks.

    Attributes:
        files: Those that the run has read.
    """

    def __init__(self, path: pathlib.Path, signature: NetworkSignature, name: str) -> None:
        self._signature, self._name = signature, name
        record: dict[str, Any] = {}
        with contextlib.suppress(UsageError):  # It had no files, or is from before they were recorded.
            record = saved_part(path, 'data')
        self._taken = set(record['episodes'].tolist()) if record else None
        self.files = list(record.get('stamps', ()))

    def group(self, episode: Episode) -> Group:
        if self._taken is None:
            return 'unknown'
        # The run may have judged by a threshold of its own whether an episode is solved.
        variants = (dataclasses.replace(episode, solved=solved) for solved in (False, True))
        taken = next((each for each in variants if episode_fingerprint(each) in self._taken), None)
        if taken is None:
            return 'new'
        with scope(self._name):
            is_held = self._is_held(taken, Arguments(SupervisedTrainer))
        return 'taken' if is_held is None else 'held_out' if is_held else 'trained'

    def _is_held(self, episode: Episode, trainer: Arguments) -> bool | None:
        """Decides as the trainer did, unless its functions have a state, which has moved on since."""
        if not trainer.validation_fraction or is_bound('Experiment.demonstrations_fn'):
            return False
        if (stated := is_held_out(episode)) is not None:
            return stated
        input, target, prepare = trainer.input, trainer.target, trainer.prepare
        rows = RowMaker(self._signature, input, target, None, None, None, None)
        if HookGroup([*rows.functions, prepare]).holders:
            return None
        first = next(iter(prepared(episode, [prepare])), None)
        return first is None or falls_to_validation(rows.read(first), trainer.validation_fraction)
