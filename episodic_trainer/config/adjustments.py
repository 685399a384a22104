"""The settings that a resume may change although they affect its results: learning rates and agents' options.

Unlike what is marked `MayChange`, they stay among a run's settings, so that a change can be recorded.
"""

import re
from collections.abc import Mapping

from episodic_trainer.config.bindings import is_macro
from episodic_trainer.config.gin_internals import configurables_named

OPTIMIZER = 'KerasNetwork.optimizer'
_AGENTS = ('Experiment.agent', 'Experiment.evaluation_agent', 'Experiment.opponent')


def adjustable_keys(saved: Mapping[str, str], current: Mapping[str, str]) -> set[str]:
    """Returns the keys that may differ, given the text of each plain value before and after.

    They are every `learning_rate`, the parameters of agents, and whatever only those refer to, such as a
    schedule or a macro.
    """
    keys = {*saved, *current}
    users: dict[str, set[str]] = {}
    for key, text in (*saved.items(), *current.items()):
        for name in names_in(text):
            users.setdefault(name, set()).add(key)
    free = {key for key in keys if is_learning_rate(key) or _is_agent(owner(key))}
    while True:
        reached = {name for name, referrers in users.items() if referrers <= {*free, *_AGENTS}}
        if not (added := {key for key in keys - free if owner(key) in reached}):
            break
        free |= added
    # To bind the default optimizer's rate, a config must spell that optimizer as a reference.
    optimizers = [key for key in keys if key.rpartition('/')[2] == OPTIMIZER]
    return free | {key for key in optimizers if _optimizer(saved, key) == _optimizer(current, key)}


def is_learning_rate(key: str) -> bool:
    return key.endswith('.learning_rate')


def owner(key: str) -> str:
    """Returns the 'Name' of 'scope/Name.parameter', or '%macro'."""
    return f'%{key}' if is_macro(key) else key.rpartition('/')[2].partition('.')[0]


def names_in(text: str) -> set[str]:
    """Returns the `owner`s that the text of a plain value refers to."""
    return {name or macro for name, macro in re.findall(r"'@(?:\w+/)*(\w+)|'(%[\w/]+)", text)}


def _is_agent(name: str) -> bool:
    return any(hasattr(each, 'act') for each in configurables_named(name))


def _optimizer(settings: Mapping[str, str], key: str) -> str:
    return re.sub(r'.*/|\W', '', settings.get(key, settings.get(OPTIMIZER, 'adam'))).lower()
