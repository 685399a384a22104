"""What a trainer shows of its work: a few of its rows, and what its functions do."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.config.active import Arguments
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import function_name
from episodic_trainer.core.hooks import HookGroup, walk
from episodic_trainer.core.players import PLAYER_REWARDS
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.functions.bootstrap import BootstrapTargets
from episodic_trainer.functions.inputs import input_observation
from episodic_trainer.functions.q_learning import QLearning
from episodic_trainer.functions.symmetries import RandomSymmetry, Symmetry, add_symmetries, listed_symmetries

MAX_ROWS = 512
_LEAST_ROWS = 64
_LAST_REWARD = 2.0


@dataclasses.dataclass
class Probe:
    """Holds some of a `SupervisedTrainer`'s arguments, and the rows that it has lately used.

    Attributes:
        own_scope: Enters the gin scope in which the trainer calls its functions.
        trained: A few rows of the latest `train_epoch`, as the network got them.
        held_out: The same of the latest `validate`, in parts.
    """

    input: PyTree
    targets: dict[str, Any]
    extras: PyTree
    prepare: Any
    transform: Any
    batch_transform: Any
    has_demonstrations: bool
    own_scope: Callable[[], Any]
    trained: Batch | None = None
    held_out: list[Batch] = dataclasses.field(default_factory=list)

    def keep_trained(self, chunk: Batch, n_rows_in_epoch: int) -> None:
        """Keeps so few rows that predicting them costs little beside the epoch."""
        self.trained = _few(chunk, slice(min(MAX_ROWS, max(_LEAST_ROWS, n_rows_in_epoch // 16))))

    def keeping_held_out(self, batches: Iterable[Batch], n_rows: int) -> Iterator[Batch]:
        """Passes on batches of `n_rows` in all, and keeps evenly spaced rows."""
        self.held_out, stride, seen = [], -(-n_rows // MAX_ROWS), 0
        for batch in batches:
            self.held_out.append(_few(batch, slice(-seen % stride, None, stride)))
            seen += batch.size
            yield batch

    def symmetries(self) -> list[Symmetry]:
        with self.own_scope():
            return observation_symmetries(self)

    def discount(self, head: str, episode: Episode) -> tuple[str, float] | None:
        """Returns the function that makes a head's returns, and its discount; `None` if it makes none.

        The function may be anything, so it is tried: on two steps like those of `episode`, of which only the
        last has a reward. Every kind of return is then smaller at the first by the discount.
        """
        is_fresh = any(isinstance(hook, BootstrapTargets | QLearning) for hook in walk(self.batch_transform))
        function = self.extras if is_fresh else self.targets.get(head)
        if not callable(function):
            return None
        hooks = HookGroup([function])
        before = hooks.get_state()
        try:
            with self.own_scope():
                made = function(_two_steps(episode))
            if is_fresh:
                made = made.get(head, made)
                made = _column(made['return']) + _LAST_REWARD * _column(made['discount']) * [1, 0]
            first, last = _column(made[head] if isinstance(made, dict) else made).tolist()
        except Exception:  # A user's function may need more than such an episode has.
            return None
        finally:
            hooks.set_state(before)
        is_return = last == _LAST_REWARD and 0 <= first <= last
        return (function_name(function), round(first / last, 6)) if is_return else None


def _few(batch: Batch, rows: slice) -> Batch:
    kept = Batch(batch.input, batch.target, batch.mask, valid=batch.valid)
    return kept.map(lambda array: np.array(array[rows]))


def _column(rows: Any) -> np.ndarray:
    return np.asarray(rows, float).reshape(2, -1)[:, 0]


def _two_steps(episode: Episode) -> Episode:
    steps = pytree.take(episode.transition_batch, [0, 0])
    info = {key: rows for key, rows in steps.agent_info.items() if key not in ('player', PLAYER_REWARDS)}
    # The first value is no return, so that a function which only copies values is not taken for one.
    info['value'] = np.array([-1, _LAST_REWARD], np.float32)
    rewards, done = np.array([0, _LAST_REWARD]), np.array([False, True])
    steps = steps._replace(reward=rewards, done=done, agent_info=info, discount=None)
    return dataclasses.replace(episode, transition_batch=steps, return_=None, final_agent_info=None)


def observation_symmetries(trainer: Probe | Arguments) -> list[Symmetry]:
    """Returns the symmetries in a trainer's hooks, if it is the environment's observations that they move."""
    if not _is(trainer.input, input_observation) or trainer.prepare is not None:
        return []
    found: list[Symmetry] = []
    for hook in walk(trainer.transform, trainer.batch_transform):
        if isinstance(hook, Symmetry):
            found.append(hook)
        elif isinstance(hook, RandomSymmetry):
            found += hook.symmetries
        elif isinstance(hook, functools.partial) and _is(hook.func, add_symmetries):
            found += listed_symmetries(hook.keywords.get('symmetries', ()))
        elif hook is inspect.unwrap(add_symmetries) and Arguments(add_symmetries).sets_any('symmetries'):
            found += listed_symmetries(Arguments(add_symmetries).symmetries)
    return found


def _is(hook: Any, function: Callable[..., Any]) -> bool:
    return inspect.unwrap(hook) is inspect.unwrap(function)
