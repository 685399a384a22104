"""Reads an environment's legal moves, in whichever of the usual forms it gives them."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pytree import PyTree
from episodic_trainer.support.imports import gym

METHOD = 'action_masks'
"""The method by which sb3-contrib's environments give their mask."""

_MASK_KEYS = ('action_mask', 'action_masks', 'legal_actions_mask', 'legal_action_mask', 'valid_action_mask')
_LIST_KEYS = ('legal_actions', 'legal_moves', 'valid_actions', 'valid_moves')  # In an info, a list or a mask.
KEYS = (*_MASK_KEYS, *_LIST_KEYS)
"""Where an info or an observation may hold the legal moves. The first that is there counts."""

_KEY_SET = frozenset(KEYS)


class LegalMoves:
    """Gives the legal moves in an action space as booleans that are shaped like a policy head.

    That is `[A]` for `Discrete`, `[*shape, largest size]` for `MultiDiscrete`, and `[*shape, 2]` for
    `MultiBinary`. Element i stands for the action `start + i`. Where the environment says nothing, the
    answer is `None`.

    Args:
        space: The action space.
        env: The real environment, if `present` is to ask its `action_masks()`.

    Attributes:
        everything: The mask that allows every action; `None` in a space for which there are no masks.
        start: The first action of a `Discrete` space.
    """

    def __init__(self, space: Any, env: Any = None) -> None:
        self._space, self._owner = space, mask_owner(env)
        self._is_checked = False
        self.everything: Any = None
        self.start = 0
        if isinstance(space, gym.spaces.Discrete):
            self.everything, self.start = np.ones(space.n, bool), int(space.start)
        elif isinstance(space, gym.spaces.MultiDiscrete):
            self.everything = np.arange(space.nvec.max()) < space.nvec[..., None]
        elif isinstance(space, gym.spaces.MultiBinary):
            self.everything = np.ones((*space.shape, 2), bool)
        self._flat_shape = (int(space.n),) if isinstance(space, gym.spaces.Discrete) else None

    @functools.cached_property
    def sizes(self) -> list[int]:
        """How many values each element of a `MultiDiscrete` or `MultiBinary` action has."""
        return self.everything.sum(-1).ravel().tolist()

    def present(self, observation: PyTree, info: Mapping[str, Any]) -> np.ndarray | None:
        """Returns those of the real environment's state. The first time, it checks that its sources agree."""
        if self._is_checked:
            legal = self.read(observation, info)
            if legal is not None or self._owner is None:
                return legal
        masks = dict(self._in_dicts(observation, info))
        if self._owner is not None:
            masks[f'{METHOD}()'] = self._parse(ask_mask(self._owner), f'{METHOD}()')
        if len(masks) > 1:
            _check_agreement(masks)
        self._is_checked = True
        return next(iter(masks.values()), None)

    def read(self, observation: PyTree, info: Mapping[str, Any]) -> np.ndarray | None:
        """Returns those that an info gives, or else an observation. The result may share their memory."""
        if not info and type(observation) is np.ndarray:
            return None
        given = info.get('action_mask')
        if type(given) is np.ndarray and given.dtype == bool and given.shape == self._flat_shape:
            return given
        if _KEY_SET.isdisjoint(info) and (
            not isinstance(observation, dict) or _KEY_SET.isdisjoint(observation)
        ):
            return None
        return next(self._in_dicts(observation, info), (None, None))[1]

    def _in_dicts(self, observation: PyTree, info: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, holder in (('info', info), ('observation', observation)):
            if not isinstance(holder, dict) or _KEY_SET.isdisjoint(holder):
                continue
            for key in KEYS:
                given, source = holder.get(key), f"{name}['{key}']"
                if given is None:
                    continue
                if key in _LIST_KEYS and self._flat_shape and not _is_row_of_numbers(given):
                    _ignore(source, 'it is neither a mask nor a list of actions. Give one, or rename it')
                    continue
                yield source, self._parse(given, source, name == 'info' and key in _LIST_KEYS)
                break

    def _parse(self, given: Any, source: str, may_be_list: bool = False) -> np.ndarray | None:
        if given is None:
            return None
        if self.everything is None:
            kind = type(self._space).__name__
            _ignore(source, f'there are no masks for {kind} actions. Make them discrete, or rename it')
            return None
        if self.everything.ndim > 1:
            return self._parse_parts(given, source)
        size = len(self.everything)
        is_set = isinstance(given, set | frozenset | range)
        array = _as_array(list(given) if is_set else given)
        mask = None if is_set else _as_mask(array, (size,))
        # Gymnasium's masks are int8, and no list of actions is made of floats or booleans.
        if mask is not None and (not may_be_list or array.dtype.kind in 'bf' or array.dtype == np.int8):
            return mask
        listed = self._from_list(array) if may_be_list else None
        if mask is not None and listed is not None and size > 1:
            raise UsageError(
                f'{source} is {array.tolist()}, which could be a mask or a list of actions. Give a mask as '
                "booleans or as info['action_mask'], and a list of actions as a set."
            )
        if mask is None and listed is None:
            last = self.start + size - 1
            other = 'or a list' if may_be_list else 'not a list'
            raise UsageError(
                f'{source} must be a mask with a 0 or 1 for each of the {size} actions, {other} of actions '
                f'from {self.start} to {last}, but it is {given!r:.80}.'
                + ('' if may_be_list else " A list goes in info['legal_actions'].")
            )
        return mask if listed is None else listed

    def _from_list(self, actions: np.ndarray) -> np.ndarray | None:
        if actions.ndim != 1 or (actions.size and actions.dtype.kind not in 'iu'):
            return None
        mask = np.isin(np.arange(len(self.everything)) + self.start, actions)
        return mask if np.count_nonzero(mask) == len(actions) else None

    def _parse_parts(self, given: Any, source: str) -> np.ndarray:
        """Reads a `MultiDiscrete` mask: one for each element, all of those end to end, or padded rows."""
        sizes, exists = self.sizes, self.everything
        array = _as_array(given)
        if (padded := _as_mask(array, exists.shape)) is not None:
            return padded & exists
        is_switches = array.shape == self._space.shape and np.isin(array, (0, 1, 2)).all()
        if is_switches and isinstance(self._space, gym.spaces.MultiBinary):
            return _from_switches(array, source)
        flat = _as_mask(array, (sum(sizes),))
        if flat is None:
            parts = [_as_array(part) for part in _flatten(given, exists.ndim - 1)]
            if [part.shape for part in parts] == [(size,) for size in sizes]:
                flat = _as_mask(np.concatenate(parts), (sum(sizes),))
        if flat is None:
            raise UsageError(
                f'For {self._space}, {source} must be a tuple of masks with {sizes} zeros and ones, or one '
                f'mask with all {sum(sizes)} of them, but it is {given!r:.80}.'
            )
        mask = np.zeros_like(exists)
        mask[exists] = flat
        return mask


def mask_owner(env: Any) -> Any:
    """Returns the outermost wrapper or environment that has `action_masks`, or `None`."""
    while env is not None and not hasattr(env, METHOD):
        env = env.env if isinstance(env, _wrapper_classes()) else None
    if env is not None and _needs_arguments(getattr(env, METHOD)):
        _ignore(METHOD, 'it needs arguments. Give them defaults, or rename it')
        return None
    return env


@functools.cache
def _wrapper_classes() -> tuple[Any, ...]:
    return gym.Wrapper, gym.vector.VectorWrapper


def _needs_arguments(method: Any) -> bool:
    if not inspect.ismethod(method) or not inspect.isfunction(method.__func__):
        return False
    return method.__code__.co_argcount - len(method.__func__.__defaults__ or ()) > 1


def ask_mask(owner: Any) -> Any:
    """Returns what `action_masks` gives, be it a method or an attribute."""
    mask = getattr(owner, METHOD)
    return mask() if callable(mask) else mask


def with_asked_mask(env: Any, result: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns what `env.step` has just returned, with `action_masks()` in its info if that has no mask."""
    observation, reward, terminated, truncated, info = result
    if terminated or not info.keys().isdisjoint(_MASK_KEYS):
        return result
    return observation, reward, terminated, truncated, {**info, METHOD: ask_mask(mask_owner(env))}


def _ignore(source: str, reason: str) -> None:
    warnings.warn(f'{source} is ignored, so agents may make illegal moves: {reason}.', stacklevel=1)


def _is_row_of_numbers(given: Any) -> bool:
    array = _as_array(list(given) if isinstance(given, set | frozenset) else given)
    return array.ndim == 1 and array.dtype.kind in 'biuf'


def _from_switches(mask: np.ndarray, source: str) -> np.ndarray:
    """Reads a number for each `MultiBinary` element: 0 keeps it off, and Gymnasium's 2 leaves it free."""
    if (mask == 2).any():
        return np.stack([mask != 1, mask != 0], -1)
    if mask.dtype == np.int8 and mask.any():
        warnings.warn(
            f'A 1 in {source} is taken to allow a switch, though in MultiBinary.sample it forces one. Give '
            'booleans to allow, or a pair (may be 0, may be 1) for each switch.',
            stacklevel=1,
        )
    return np.stack([np.ones(mask.shape, bool), mask != 0], -1)


def _check_agreement(masks: dict[str, Any]) -> None:
    given = [(source, mask) for source, mask in masks.items() if mask is not None]
    for (source, mask), (other_source, other) in itertools.pairwise(given):
        if not np.array_equal(mask, other):
            raise UsageError(
                f'{source} and {other_source} give different legal moves: {mask.astype(int).tolist()} and '
                f'{other.astype(int).tolist()}. Make them agree, or remove one.'
            )


def _as_array(given: Any) -> np.ndarray:
    try:
        return np.asarray(given)
    except ValueError:  # Its rows differ in length.
        return np.array(None)


def _as_mask(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    if array.shape != shape or array.dtype.kind not in 'biuf':
        return None
    mask = array.astype(bool)
    return None if (mask != array).any() else mask


def _flatten(nest: Any, depth: int) -> list[Any]:
    if not depth or not np.iterable(nest):
        return [nest]
    return [part for child in nest for part in _flatten(child, depth - 1)]
