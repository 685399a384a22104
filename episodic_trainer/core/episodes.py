"""Episodes: what agents, files and users' code hand to the trainer."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree

EXPLORED = 'explored'
"""In `agent_info`: whether a step's action was taken to explore, in place of the best one."""

SPLIT = 'source_split'
"""In `Episode.info`: 'train', 'validation' or 'test', where the files hold some of the episodes out."""


class Transition(NamedTuple):
    """T steps stacked on axis 0. Step t's action, reward and discount follow its observation.

    Attributes:
        observation: What the agent saw before each action: a pytree of `[T, ...]`.
        action: What the agent did: a pytree of `[T, ...]`.
        reward: `[T]`: the reward for each action.
        done: `[T]`; true on the last step if the environment ended the episode, and nowhere else.
        next_observation: What the agent saw after each action, shaped like `observation`. If the final
            observation was not recorded, the last row is zeros and `Episode.has_final_observation` is false.
        agent_info: A dict of `[T, ...]` pytrees that the agent recorded.
        discount: `[T]` factors on top of the constant discount, or `None`.
    """

    observation: PyTree
    action: PyTree
    reward: np.ndarray
    done: np.ndarray
    next_observation: PyTree
    agent_info: PyTree
    discount: np.ndarray | None = None


@dataclasses.dataclass(eq=False)
class Episode:
    """One episode of T steps.

    Attributes:
        transition_batch: Its steps. A record of your own needs only the fields that your functions read.
        return_: The sum of its rewards, unless given.
        solved: Whether it counts as a success; `None` if that is unknown.
        truncated: Whether a time limit or the end of a recording cut it off. By default it is the opposite of
            `terminated`. An episode that terminated is never truncated.
        action_space_size: The number of actions if they are discrete, and otherwise `None`.
        info: Facts about the whole episode, such as its level. `None` becomes an empty dict.
        has_final_observation: Whether the last row of `next_observation` is real.
        final_agent_info: The agent's record for the final observation, without a time axis, or `None`.
            Returns of a truncated episode bootstrap from its 'value'.
        action_start: Where discrete actions do not count from 0, the `start` of their space, nested like one
            action. Actions are recorded as the environment takes them, and element i of a head, a mask or a
            histogram stands for the action `action_start + i`.
    """

    transition_batch: Transition
    return_: float | None = None
    solved: bool | None = None
    truncated: bool | None = None
    action_space_size: int | None = None
    info: dict[str, Any] = None  # type: ignore[assignment]
    has_final_observation: bool = dataclasses.field(default=True, kw_only=True)
    final_agent_info: dict[str, Any] | None = dataclasses.field(default=None, kw_only=True)
    action_start: PyTree = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.info is None:
            self.info = {}
        reward = getattr(self.transition_batch, 'reward', None)
        if self.return_ is None and reward is not None:
            self.return_ = float(np.sum(reward, dtype=np.float64))
        self.truncated = not self.terminated and (self.truncated is None or bool(self.truncated))

    def __len__(self) -> int:
        reward = getattr(self.transition_batch, 'reward', None)
        return len(pytree.leaves(self.transition_batch.observation)[0] if reward is None else reward)

    @property
    def terminated(self) -> bool:
        """Whether the environment ended the episode, so that nothing follows its last step."""
        done = getattr(self.transition_batch, 'done', None)
        return done is not None and len(done) > 0 and bool(done[-1])

    @classmethod
    def from_arrays(
        cls,
        observations: PyTree,
        actions: PyTree,
        rewards: Any,
        *,
        terminated: bool | None = None,
        agent_info: dict[str, PyTree] | None = None,
        discount: Any = None,
        **fields: Any,
    ) -> 'Episode':
        """Returns an episode of T steps, built from arrays or lists whose first axis is time.

        Args:
            observations: An array or a pytree of arrays with T + 1 rows, or T if the final observation was
                not recorded.
            actions: An array or a pytree of arrays with T rows.
            rewards: `[T]` numbers. T must be at least 1.
            terminated: True if the environment ended the episode; false if it was cut off. It is true by
                default, unless `truncated=True` is given.
            agent_info: Anything else that was recorded at each step, such as 'value'. Each entry has T rows.
            discount: `[T]` factors on top of the constant discount; `None` for ones.
            **fields: Other attributes of `Episode`, such as `solved` and `action_space_size`.
        """
        rewards = np.asarray(rewards)
        if rewards.ndim != 1 or not len(rewards) or rewards.dtype.kind not in 'biuf':
            raise UsageError(
                f'rewards must be one number per step, and at least one step, but they have shape '
                f'{rewards.shape} and dtype {rewards.dtype}.'
            )
        length = len(rewards)
        if terminated is None:
            terminated = not fields.get('truncated')
        observations, count = _over_time('observations', observations, (length + 1, length))
        if count > length:
            following = pytree.take(observations, slice(1, None))
        else:
            following = pytree.tree_map(lambda x: np.concatenate([x[1:], np.zeros_like(x[:1])]), observations)
        steps = Transition(
            observation=pytree.take(observations, slice(length)),
            action=_over_time('actions', actions, (length,))[0],
            reward=rewards if rewards.dtype.kind == 'f' else rewards.astype(np.float64),
            done=np.arange(length) == (length - 1 if terminated else -1),
            next_observation=following,
            agent_info=_over_time('agent_info', agent_info or {}, (length,))[0],
            discount=_over_time('discount', discount, (length,))[0],
        )
        return cls(steps, has_final_observation=count > length, **fields)

    def observations(self) -> PyTree:
        """Returns every observation: one for each step, and then the final one if it was recorded."""
        steps = self.transition_batch
        if not self.has_final_observation:
            return steps.observation
        return pytree.concatenate([steps.observation, pytree.take(steps.next_observation, slice(-1, None))])

    def with_steps(self, **changes: Any) -> 'Episode':
        """Returns a copy with `changes` to `transition_batch`, as in `with_steps(reward=rewards)`.

        New rewards also give a new `return_`.
        """
        steps = self.transition_batch._replace(**changes)
        return dataclasses.replace(
            self, transition_batch=steps, return_=None if 'reward' in changes else self.return_
        )


def is_held_out(episode: Any) -> bool | None:
    """Says whether an episode's files keep it out of training; `None` if they do not say."""
    info = getattr(episode, 'info', None)
    return info[SPLIT] != 'train' if isinstance(info, Mapping) and SPLIT in info else None


def _as_arrays(tree: PyTree) -> PyTree:
    """Makes every leaf an array, reading a list as a time axis (of dicts, too)."""
    if isinstance(tree, dict | tuple):
        return pytree.map_children(_as_arrays, tree)
    if isinstance(tree, list) and tree and isinstance(tree[0], dict):
        return _as_arrays({key: [step[key] for step in tree] for key in tree[0]})
    return None if tree is None else np.asarray(tree)


def _over_time(what: str, tree: PyTree, allowed: tuple[int, ...]) -> tuple[PyTree, int]:
    """Returns `tree` as arrays, and their common length, which must be one of `allowed`."""
    try:
        tree = _as_arrays(tree)
    except (ValueError, KeyError) as error:
        raise UsageError(f'{what} must have the same keys and shape at every step ({error}).') from error
    lengths = {len(leaf) if leaf.ndim else 0 for leaf in pytree.leaves(tree)}
    if len(lengths) > 1 or not lengths <= set(allowed):
        shapes = ', '.join(f'{path} {leaf.shape}'.strip() for path, leaf in pytree.named_leaves(tree).items())
        hint = ' Entries for the final observation go in final_agent_info.' if what == 'agent_info' else ''
        raise UsageError(
            f'There are {allowed[-1]} rewards, so {what} must have {" or ".join(map(str, allowed))} rows in '
            f'every leaf, but the shapes are: {shapes}.{hint}'
        )
    return tree, lengths.pop() if lengths else allowed[0]
