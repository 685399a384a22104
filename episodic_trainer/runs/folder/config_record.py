"""Keeping a run's record of its config true: at the start, at each resume, and as its code is called."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from episodic_trainer.config.active import active_config, unread_bindings, unwritable_bindings
from episodic_trainer.config.adjustments import OPTIMIZER, is_learning_rate, owner
from episodic_trainer.config.bindings import Config, changed_keys
from episodic_trainer.config.gin_internals import Reads
from episodic_trainer.config.ownership import used_names
from episodic_trainer.config.registry import changeable_keys
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.protocols import Stateful
from episodic_trainer.runs.folder.change_log import Change, write_changes
from episodic_trainer.runs.folder.run_folder import RunFolder, settings

DATA = 'Experiment.data'


class ConfigRecord:
    """The run's own bindings, and how they differ from those of the checkpoint `state`, which may be `{}`.

    Making it refuses a change that a resume does not allow, and writes nothing.

    Attributes:
        config: The bindings, without those of the program around the run.
        changes: All that resumes have changed, this one included.
    """

    def __init__(self, folder: RunFolder, state: dict[str, Any], networks: Mapping[str, Stateful]) -> None:
        self._folder = folder
        saved = state.get('settings')
        if state and saved is None and folder.config.is_file():
            saved = settings(folder.read_config())
        self._names = used_names() | set(state.get('uses', ()))
        # What the run has recorded is its own, even if this process has yet to call it.
        self._recorded = {owner(key).removeprefix('%') for key in saved or ()}
        self._read_config()
        if left_out := unwritable_bindings(self._names):
            warnings.warn(f'config.gin cannot hold the values of {", ".join(left_out)}.', stacklevel=4)
        self.changes: list[Change] = list(state.get('changes', ()))
        self._adjusted: list[str] = []
        if saved is not None:
            # Data whose episodes are on record is compared by those, wherever its files now lie.
            has_moved = 'data' in state and DATA in self._settings
            folder.check_config(self.config, saved, free=[DATA] * has_moved)
            self._note_changes(saved, state['epoch'] + 1)
            if not self._adjusted:
                self._note_rates(state, networks)

    def _read_config(self) -> None:
        self.config = active_config(self._names | self._recorded)
        self._settings = settings(self.config)

    def _note_changes(self, saved: dict[str, str], epoch: int) -> None:
        respelt = [key for key in {*saved, *self._settings} if key.endswith(OPTIMIZER)]
        self._adjusted = changed_keys(saved, self._settings, {*changeable_keys(), DATA, *respelt})
        for key in unread_bindings():
            if key in self._adjusted and is_learning_rate(key):
                raise UsageError(
                    f'{key} would have no effect, as the run makes no {owner(key)} from its config. For the '
                    f'optimizer that the run has, bind that too, as in "{OPTIMIZER} = @Adam()".'
                )
        for key in self._adjusted:
            before, after = (_shown(each.get(key)) for each in (saved, self._settings))
            self.changes.append(Change(epoch=epoch, what=key, before=before, after=after))

    def _note_rates(self, state: dict[str, Any], networks: Mapping[str, Stateful]) -> None:
        """Finds the learning rates that Python code has changed."""
        for name in networks.keys() & state['networks'].keys():
            before, after = _rate(state['networks'][name]), _rate(networks[name].get_state())
            if before and after and before != after:
                what = f"the learning rate of '{name}'" if name else 'the learning rate'
                self.changes.append(Change(epoch=state['epoch'] + 1, what=what, before=before, after=after))

    def write(self) -> None:
        self._folder.write_config(self.config)
        write_changes(self._folder.path, self.changes)

    def update(self, reads: Reads) -> None:
        """Takes in the user's configurables that an epoch has called, here or, by `reads`, on workers."""
        if new := used_names({selector for _, selector, _ in reads}) - self._names:
            self._names |= new
            self._read_config()
            self._folder.write_config(self.config)

    def unread_changes(self, reads: Reads) -> list[str]:
        """Returns the bindings that this resume has changed, and that nothing has read."""
        return [key for key in unread_bindings(reads) if key in self._adjusted] if self._adjusted else []

    def get_state(self) -> dict[str, Any]:
        return {'settings': self._settings, 'uses': sorted(self._names), 'changes': self.changes}


def _shown(text: str | None) -> str:
    return 'the default' if text is None else repr(Config.from_plain_texts({'': text}).values[''])


def _rate(state: Any) -> str:
    """Describes the learning rate that a `KerasNetwork` began with; '' for other networks."""
    if not isinstance(state, dict) or 'first_rate' not in state:
        return ''
    if state['first_rate'] is not None:
        rates = [state['first_rate'], *state.get('other_first_rates', ())]
        return ' and '.join('a schedule' if rate is None else f'{rate:.6g}' for rate in rates)
    optimizer = json.loads(state['recipe']['optimizer'] or '{}').get('config', {})
    schedule = optimizer.get('inner_optimizer', {'config': optimizer})['config'].get('learning_rate')
    if not isinstance(schedule, dict):
        return 'a schedule of your own'
    options = ', '.join(f'{key}={value}' for key, value in schedule['config'].items() if key != 'name')
    return f'{schedule["class_name"]}({options})'
