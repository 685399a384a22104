"""What an episode and a trainer's functions tell about acting on the network."""

import contextlib
import functools
import inspect
from typing import Any

import numpy as np

from episodic_trainer.agents.action_heads import acting_root, choice_space, implied_space, one_step
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, function_name
from episodic_trainer.core.head_kinds import ActionValueKind, BernoulliKind, CategoricalKind, ValueKind
from episodic_trainer.core.hooks import walk
from episodic_trainer.core.pictures import is_picture
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.core.signatures import HeadSignature, NetworkSignature
from episodic_trainer.envs.space_data import nested_space, space_to_data
from episodic_trainer.support.imports import gym

PLAIN_INPUTS = (
    'input_observation',
    'input_numeric_observation',
    'input_history',
    'input_state',
    'input_noise',
)
"""The input functions whose results a policy can make by itself."""


def own_input(input: PyTree) -> str:
    """Returns the name of an input function that is not among the `PLAIN_INPUTS`; '' if all are."""
    for function in pytree.leaves(input):
        function = _unwrapped(function)
        if not _is_ours(function) or getattr(function, '__name__', '') not in PLAIN_INPUTS:
            return function_name(function)
    return ''


def own_prepare(prepare: Any) -> str:
    """Returns the name of a function of the user's in a trainer's `prepare`; '' if there is none."""
    functions = map(_unwrapped, filter(callable, walk(prepare)))
    return next((function_name(each) for each in functions if not _is_ours(each)), '')


def _unwrapped(function: Any) -> Any:
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return function


def _is_ours(function: Any) -> bool:
    return str(getattr(function, '__module__', '')).startswith('episodic_trainer.')


def with_inferred_interface(
    signature: NetworkSignature, episode: Any, input: PyTree, targets: PyTree
) -> NetworkSignature:
    """Returns `signature` with what the episode's actions, and the `targets` made of it, show."""
    if name := own_input(input):
        signature = signature.with_interface(own_input=name)
    steps = getattr(episode, 'transition_batch', None)
    if not name and _has_unit_pictures(getattr(steps, 'observation', None)):
        signature = signature.with_interface(unit_pictures=True)
    action = getattr(steps, 'action', None)
    with contextlib.suppress(UsageError, KeyError):  # No head need stand for an action.
        if action is not None:
            return signature.with_interface(**_actions(signature, episode, action, targets))
    return signature


def _has_unit_pictures(observations: PyTree) -> bool:
    leaves = map(np.asarray, pytree.leaves(observations))
    tops = [x.max(initial=0) for x in leaves if x.dtype.kind == 'f' and is_picture(x.shape[1:])]
    return bool(0 < max(tops, default=0) <= 1)


def _actions(signature: NetworkSignature, episode: Any, action: PyTree, targets: PyTree) -> dict[str, Any]:
    root, structure = acting_root(signature), pytree.Structure(action)
    heads, by_path = {head.path: head for head in signature.heads}, pytree.named_leaves(targets)
    starts, spaces = pytree.named_leaves(getattr(episode, 'action_start', None)), []
    for path, rows in zip(structure.paths, map(np.asarray, structure.flatten(action)), strict=True):
        head, n_steps, _ = one_step(signature, heads['/'.join(filter(None, (root, path)))])
        target = by_path.get(head.path)
        target = target[:, 0] if n_steps and target is not None else target
        size = None if path else getattr(episode, 'action_space_size', None)
        if rows.dtype.kind not in 'biuf':
            return {}
        space = _space(head, rows, target, size, starts.get(path, 0))
        if root not in ('policy', 'qualities') and isinstance(space, gym.spaces.Box):
            made = np.ravel(() if target is None else target)
            if made.size != rows.size or not np.allclose(made, rows.ravel()):
                return {'is_estimate': True}
        spaces.append(space)
    return {'actions': space_to_data(nested_space(structure.unflatten(spaces)))}


def _space(head: HeadSignature, rows: np.ndarray, target: Any, size: int | None, start: Any) -> Any:
    """Returns the space of one leaf of the action. The model has yet to say most heads' kinds."""
    shape, output = rows.shape[1:], head.output.shape
    if isinstance(head.kind, ActionValueKind):
        return implied_space(head)
    may_choose = isinstance(head.kind, CategoricalKind | BernoulliKind | ValueKind | None)
    is_single = shape == (1,) and len(output) == 1
    if may_choose and output and output[-1] > 1 and (output[:-1] == shape or is_single):
        read = None if size == output[-1] else _first_choice(rows, target, output)
        if size or read is not None or rows.dtype.kind != 'f':
            return choice_space(np.full(output[:-1], output[-1]), start if read is None else read)
    are_switches = rows.dtype in (bool, np.int8) and np.isin(rows, (0, 1)).all()  # MultiBinary gives int8.
    if are_switches and output == (shape or (1,)):
        return gym.spaces.MultiBinary(output)
    return gym.spaces.Box(-np.inf, np.inf, shape)


def _first_choice(rows: np.ndarray, target: Any, output: tuple[int, ...]) -> np.ndarray | None:
    """Returns the action that has the index 0, if the target is the actions, one-hot or as labels."""
    if target is None or not len(rows):
        return None
    if target.shape[1:] == output and np.isin(target, (0, 1)).all() and (target.sum(-1) == 1).all():
        target = target.argmax(-1)
    elif target.dtype.kind not in 'iu' or target.size != rows.size:
        return None
    offsets = (rows.reshape(target.shape) - target).reshape(-1, *output[:-1])
    return offsets[0] if (offsets == np.rint(offsets[0])).all() else None
