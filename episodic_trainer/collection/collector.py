"""Collecting an epoch's episodes in groups, which any number of workers play to the same result."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from episodic_trainer.config.registry import configurable
from episodic_trainer.core.errors import UsageError, check_count
from episodic_trainer.core.hooks import state_holders
from episodic_trainer.parallel.pool import WorkerPool
from episodic_trainer.support.seeds import derived_seed, seeded_globals

_MAX_EMPTY_GROUPS = 1000
_FIRST_GROUPS = 16


@configurable
@dataclasses.dataclass(frozen=True)
class InGroups:
    """A `collect_fn` or `evaluate_fn` that plays its episodes in groups, which workers can share out.

    As an `evaluate_fn`, it gives the `summarize` of its episodes.

    Attributes:
        play: A function `(predictor, seed, indices) -> episodes`, which plays one episode for each index in a
            `range`.
        n_episodes: How many episodes to play, unless the run has a budget of its own.
        group_size: The number of episodes in one call of `play`. By default a quarter of them, and at most
            16.
        n_to_confirm: If set, an evaluation that meets the run's goal is repeated with this many episodes, so
            that the other evaluations can be short.
    """

    play: Callable[[Any, int, range], Iterable[Any]]
    n_episodes: int
    group_size: int | None = None
    n_to_confirm: int | None = None

    def __post_init__(self) -> None:
        n_episodes = check_count('n_episodes', self.n_episodes)
        if self.n_to_confirm is not None:
            check_count('n_to_confirm', self.n_to_confirm)
        size = min(16, -(-n_episodes // 4)) if self.group_size is None else self.group_size
        vars(self).update(n_episodes=n_episodes, group_size=check_count('group_size', size))
        vars(self)['__wrapped__'] = self.play  # So that `walk` goes into it.


class Collector:
    """Calls a function for one group of episodes after another, until a budget is met.

    Every group that is started is played to its end and kept, so short episodes have no advantage.
    How many are started depends only on the groups before, in their order, and never on which finished
    first: enough to meet the rest of the budget if they are as large as groups have been.

    Args:
        function: `InGroups`, or `(predictor, seed) -> episodes`, of which each call is a group.
        name: What to call the function in messages.
        n_episodes, n_steps: The budget, at most one of them. With neither, a plain function is called once.
    """

    def __init__(
        self, function: Any, name: str, n_episodes: int | None = None, n_steps: int | None = None
    ) -> None:
        if not callable(function) and not isinstance(function, InGroups):
            raise UsageError(f'{name} must be a function of (predictor, seed), but it is {function!r:.80}.')
        if n_episodes is not None and n_steps is not None:
            raise UsageError('Set collect_episodes or collect_steps, not both.')
        self._function, self._name = function, name
        self._n_steps = n_steps if n_steps is None else check_count('collect_steps', n_steps)
        self._n_episodes = n_episodes if n_episodes is None else check_count('collect_episodes', n_episodes)
        if isinstance(function, InGroups) and n_steps is None:
            self._n_episodes = self._n_episodes or function.n_episodes
        self._usual_yield = 0.0  # How much of the budget a group met, in the latest collection.

    @property
    def _n_groups(self) -> int | None:
        """How many groups there are, if that is known beforehand."""
        if isinstance(self._function, InGroups) and self._n_episodes:
            return math.ceil(self._n_episodes / (self._function.group_size or 1))
        return None if self._n_episodes or self._n_steps else 1

    def check_stateless(self) -> None:
        """Refuses a function that workers would get wrong."""
        if state_holders(self._function):
            raise UsageError(
                f'{self._name}, or its agent, has state (get_state and set_state), which each worker would '
                'change in a copy of its own. Use no workers, or keep the state in a callback that sets its '
                'attributes.'
            )

    def check_workers(self, n_workers: int) -> None:
        """Points out workers that would be idle."""
        if self._n_groups is not None and self._n_groups < n_workers:
            fix = (
                'Lower Experiment.group_size, or collect more.'
                if isinstance(self._function, InGroups)
                else 'Set collect_episodes or collect_steps, so that it is called for many small groups.'
            )
            warnings.warn(
                f'{self._name} has work for only {self._n_groups} of the {n_workers} workers. {fix}',
                stacklevel=1,
            )

    def collect(self, predictor: Any, seed: int, pool: WorkerPool | None) -> Iterator[Any]:
        """Returns the episodes, in the order of their groups. Any thread may read them."""
        play = functools.partial(_play_group, self._function, self._name, self._n_episodes)
        if pool is None:
            return self._episodes(lambda index: functools.partial(play, predictor, seed, index))
        return self._episodes(functools.partial(pool.prepare(play, self._name, predictor), seed))

    def _episodes(self, submit: Callable[[int], Callable[[], list[Any]]]) -> Iterator[Any]:
        pending: collections.deque[Callable[[], list[Any]]] = collections.deque()
        n_done = n_empty = amount = 0
        while True:
            for index in range(n_done + len(pending), self._n_groups or self._estimate(n_done, amount)):
                pending.append(submit(index))
            if not pending:
                break
            group = pending.popleft()()
            size = sum(map(_length, group)) if self._n_steps else len(group)
            n_done, n_empty, amount = n_done + 1, 0 if size else n_empty + 1, amount + size
            if n_empty == _MAX_EMPTY_GROUPS and not self._n_groups:
                raise UsageError(
                    f'{self._name} gave nothing in {n_empty} calls in a row, so the budget cannot be met.'
                )
            yield from group
        self._usual_yield = amount / n_done

    def _estimate(self, n_done: int, amount: int) -> int:
        """Returns how many groups to have started, once the first `n_done` have given `amount`."""
        budget = self._n_steps or self._n_episodes or 0
        rest = budget - amount
        if self._usual_yield:  # It counts as much as four groups of this collection.
            expected = math.ceil(rest * (n_done + 4) / (amount + 4 * self._usual_yield))
            # Episodes may have grown since, so most of a large budget waits for the first groups.
            first = max(_FIRST_GROUPS, math.ceil(budget / self._usual_yield / 4))
            return n_done + min(expected, max(first - n_done, 4 * n_done))
        # With little to go by, a few short groups must not start far too many.
        return n_done + (min(4 * n_done, math.ceil(rest * n_done / amount)) if amount else 1)

    def get_state(self) -> dict[str, Any]:
        return {'usual_yield': self._usual_yield}

    def set_state(self, state: dict[str, Any]) -> None:
        self._usual_yield = state['usual_yield']


def _play_group(
    function: Any, name: str, n_episodes: int | None, predictor: Any, seed: int, index: int
) -> list[Any]:
    own_seed = derived_seed(seed, index)
    with seeded_globals(own_seed):
        if isinstance(function, InGroups):
            size = function.group_size or 1
            episodes = function.play(predictor, seed, range(n_episodes or 2**62)[index * size :][:size])
        else:
            episodes = function(predictor, own_seed if index else seed)
        if not isinstance(episodes, Iterable):
            raise UsageError(f'{name} must return a list of episodes, but it returned {episodes!r:.80}.')
        return list(episodes)


def _length(episode: Any) -> int:
    try:
        return len(episode)
    except TypeError:
        raise UsageError(
            f'collect_steps needs len(episode), which {type(episode).__name__} lacks. Give it __len__, or '
            'use collect_episodes.'
        ) from None
