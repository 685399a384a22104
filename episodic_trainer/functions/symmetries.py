"""Augmentation that moves a row's input, targets and masks together."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.errors import UsageError, check_choice, check_count
from episodic_trainer.core.pytree import PyTree, Structure
from episodic_trainer.core.signatures import STATE
from episodic_trainer.functions.array_maps import DIRECTIONS, LAYOUTS, move_square

ArrayMap: TypeAlias = Callable[[np.ndarray], np.ndarray]
"""Takes `[B, ...]` rows to others of the same shape."""


@configurable
class Symmetry:
    """One way to turn a row into another that is equally valid, such as its mirror image.

    It is made of array maps: functions such as `functools.partial(flip, axis=1)`, which take `[B, ...]` rows
    and return the same shape. Row weights, extras and a recurrent state stay as they are.

    Args:
        input: An array map for all inputs, or a pytree with one for each. A dict may leave out the inputs
            that do not change.
        heads: The same for the heads. Each map changes its head's target and mask. `None` changes no head.
    """

    def __init__(self, input: PyTree, heads: PyTree = None) -> None:
        for function in pytree.leaves((input, heads)):
            if not callable(function):
                raise UsageError(f'A Symmetry is made of array maps, such as flip, but got {function!r}.')
        self.input, self.heads = input, heads

    def __call__(self, rows: Batch) -> Batch:
        """Returns the image of `rows`, a `Batch` of single steps or of windows."""
        leading = 1 if rows.valid is None else 2

        inputs = Structure(rows.input)
        arrays = inputs.flatten(rows.input)
        for index, function in leaf_maps(inputs, self.input, 'Symmetry.input'):
            if not (rows.has_state and inputs.keys[index][0] == STATE):
                arrays[index] = move_rows(function, arrays[index], leading, inputs.label('input', index))

        heads = Structure(rows.target)
        targets, masks = heads.flatten(rows.target), heads.broadcast(rows.mask, 'mask', default=None)
        for index, function in leaf_maps(heads, self.heads, 'Symmetry.heads'):
            target, mask = targets[index], masks[index]
            if target is not None:
                targets[index] = _move_target(function, target, mask, leading, heads.label('target', index))
            if mask is not None:
                masks[index] = _move_mask(function, mask, leading, heads.label('mask', index))
        return rows.replace(
            input=inputs.unflatten(arrays),
            target=heads.unflatten(targets),
            mask=None if rows.mask is None else heads.unflatten(masks),
        )


@configurable
def square_symmetries(
    heads: PyTree = None, input: PyTree = 'grid', directions: Sequence[str] = tuple(DIRECTIONS)
) -> list[Symmetry]:
    """Returns the 7 rotations and mirror images of a square board, without the identity.

    For a board of S × S cells, each input and head that changes has one of these layouts:

    - 'grid': `[S, S, ...]`.
    - 'planes': `[..., S, S]`.
    - 'flat': `[..., S * S]`. One further element, for passing, stays in place.
    - 'moves': `[..., 4]`, with an element for each direction.

    Args:
        heads: The layout of each head that changes, such as `{'policy': 'flat'}`. `None` changes no head.
        input: The layout of all inputs, or of each input that changes.
        directions: The order of 'up', 'right', 'down' and 'left' in the layout 'moves'. Up is towards row 0,
            and left towards column 0.
    """
    if sorted(directions) != sorted(DIRECTIONS):
        raise UsageError(f'directions must be {list(DIRECTIONS)} in some order, but it is {directions!r}.')

    def symmetry(mirrored: bool, turns: int) -> Symmetry:
        def array_map(layout: str) -> ArrayMap:
            layout = check_choice('A layout', layout, LAYOUTS)
            return functools.partial(
                move_square, layout=layout, turns=turns, mirrored=mirrored, directions=tuple(directions)
            )

        return Symmetry(*pytree.tree_map(array_map, (input, heads)))

    return [symmetry(*motion) for motion in itertools.product((False, True), range(4))][1:]


@configurable
def add_symmetries(rows: Batch, symmetries: Sequence[Symmetry]) -> Batch:
    """Returns the rows, followed by their image under each symmetry, for the trainer's `transform=`.

    Args:
        rows: One episode's rows or windows.
        symmetries: The symmetries to apply, without the identity. Each adds one copy of the rows.
    """
    rows = _IDENTITY(rows)
    images = [symmetry(rows) for symmetry in listed_symmetries(symmetries)]
    return rows.map(lambda *arrays: np.concatenate(arrays), *images)


@configurable
class RandomSymmetry:
    """A `batch_transform` that applies a random symmetry to each sampled row.

    Args:
        symmetries: The symmetries to choose from. The identity is added to them, and all are equally likely.
        seed: The seed of those choices.
    """

    def __init__(self, symmetries: Sequence[Symmetry], *, seed: int = 0) -> None:
        self.symmetries = listed_symmetries(symmetries)
        self._seed = check_count('seed', seed, 0)
        self._n_calls = 0

    def __call__(self, batch: Batch, network: Any = None) -> Batch:
        """Returns a copy of the batch, with a random symmetry applied to each row.

        Args:
            batch: Sampled rows or windows.
            network: Unused. Every `batch_transform` takes the network.
        """
        rng = np.random.default_rng([self._seed, self._n_calls])
        choices = rng.integers(len(self.symmetries) + 1, size=batch.size)
        # Extras may be large, and they do not move.
        moving = _IDENTITY(batch.replace(weight=None, extras=None, info=None)).map(np.array)
        for choice, symmetry in enumerate(self.symmetries):
            chosen = np.flatnonzero(choices == choice)
            if len(chosen):
                image = symmetry(moving.map(operator.itemgetter(chosen)))
                moving.map(functools.partial(_assign, chosen), image)
        self._n_calls += 1
        return batch.replace(input=moving.input, target=moving.target, mask=moving.mask)

    def get_state(self) -> dict[str, Any]:
        return {'seed': self._seed, 'n_calls': self._n_calls}

    def set_state(self, state: dict[str, Any]) -> None:
        self._seed, self._n_calls = int(state['seed']), int(state['n_calls'])


_IDENTITY = Symmetry(None, None)
"""Gives masks the nesting that they have in every image."""


def listed_symmetries(symmetries: Any) -> list[Symmetry]:
    """Returns one symmetry or several as a list."""
    listed = list(symmetries) if isinstance(symmetries, list | tuple) else [symmetries]
    for symmetry in listed:
        if not isinstance(symmetry, Symmetry):
            raise UsageError(
                f'symmetries must be a list of Symmetry objects, but it holds {symmetry!r}. In gin, write '
                '[@Symmetry()] or @square_symmetries(), with the brackets that call it.'
            )
    return listed


def _assign(index: np.ndarray, array: np.ndarray, rows: np.ndarray) -> None:
    array[index] = rows


def leaf_maps(structure: Structure, maps: PyTree, what: str) -> list[tuple[int, ArrayMap]]:
    """Returns the leaves that change, by index, with their maps."""
    found = structure.broadcast(maps, what, default=None)
    if any(map(pytree.is_container, found)):
        raise UsageError(f'{what} is nested more deeply than the rows, whose leaves are {structure.paths}.')
    return [(index, function) for index, function in enumerate(found) if function is not None]


def move_rows(function: ArrayMap, array: np.ndarray, leading: int, what: str) -> np.ndarray:
    """Applies `function` with the `leading` batch and time axes merged into one."""
    rows = array.reshape(math.prod(array.shape[:leading]), *array.shape[leading:])
    try:
        moved = np.asarray(function(rows))
    except UsageError as error:
        raise UsageError(f'A symmetry cannot move {what}: {error}') from error
    if moved.shape != rows.shape:
        raise UsageError(
            f'A symmetry turns rows of {what} from shape {rows.shape[1:]} to {moved.shape[1:]}, but it must '
            'keep their shape. Only a square board can be turned by a quarter.'
        )
    return moved.reshape(array.shape)


def _move_target(
    function: ArrayMap, target: np.ndarray, mask: np.ndarray | None, leading: int, what: str
) -> np.ndarray:
    """Moves the elements of a target, or renames it if it is a label."""
    shape, classes = target.shape[leading:], () if mask is None else mask.shape[leading:]
    single, count = math.prod(shape) == 1, math.prod(classes)
    if target.dtype.kind in 'iu':
        is_label = single or len(classes) > len(shape)
    else:
        is_label = single and count > 1 and not (target % 1 > 0).any()
    if not is_label:
        return move_rows(function, target, leading, what)
    if count == 1 or not single:
        raise UsageError(
            f'{what} holds integer labels, which a symmetry can move only if there is one a row and the head '
            "has a 'legal' mask to number the classes. Use one-hot targets, or leave this head out of "
            'Symmetry.heads if its labels do not change.'
        )
    sources = move_rows(function, np.arange(count).reshape(1, *classes), 1, what).ravel()
    renamed, labelled = target.copy(), (target >= 0) & (target < count)
    renamed[labelled] = np.argsort(sources)[target[labelled].astype(int)]
    return renamed


def _move_mask(function: ArrayMap, mask: np.ndarray, leading: int, what: str) -> np.ndarray:
    """Moves a mask, unless it is the same all over each row: then the map may also negate its target."""
    shape = mask.shape[leading:]
    rows = mask.reshape(-1, math.prod(shape))
    if (rows == rows[:, :1]).all():
        return mask
    if (move_rows(function, np.ones((1, *shape), np.float32), 1, what) != 1).any():
        raise UsageError(
            f'{what} varies within a row, so its symmetry must only move elements, but it changes their '
            'values. Write a transform of your own for this head.'
        )
    return move_rows(function, mask, leading, what)
