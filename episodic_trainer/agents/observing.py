"""From the observations of one episode to a network's inputs."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.pictures import is_picture
from episodic_trainer.core.pytree import PyTree, Structure
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature, as_numbers


def is_wrapped(signature: NetworkSignature) -> bool:
    """Says whether a network takes the observation under the key 'observation', beside a state or noise."""
    has_more = signature.is_recurrent or signature.takes_noise or signature.horizons is not None
    return has_more and isinstance(signature.input, dict) and 'observation' in signature.input


class Observer:
    """Takes from each observation what the network was trained on, and keeps any history that it sees.

    Args:
        signature: The network's.
        is_checked: Whether to check shapes even where the network would, so as to name the observation.

    Attributes:
        taken: The signatures of what `input` returns.
    """

    def __init__(self, signature: NetworkSignature, is_checked: bool = False) -> None:
        self._horizons, self._is_checked = signature.horizons, is_checked
        self.taken = signature.input['observation'] if is_wrapped(signature) else signature.input
        is_whole = self.taken is signature.input
        self._structure = signature.input_structure if is_whole else Structure(self.taken)
        self._leaves: list[TensorSignature] = self._structure.flatten(self.taken)
        self._history: Any = self._horizons and collections.deque(maxlen=self._horizons.history)
        self._present: PyTree = None
        is_known = signature.interface and signature.interface.unit_pictures
        self._unit_pictures = [
            i for i, x in enumerate(self._leaves) if is_known and x.dtype.kind == 'f' and is_picture(x.shape)
        ]

    def see(self, observation: PyTree) -> None:
        """Takes the next observation. What is kept for later steps is copied."""
        found = self._pick(observation)
        for index in self._unit_pictures:
            if (picture := np.asarray(found[index])).dtype.kind in 'iu' and picture.max(initial=0) > 1:
                raise self._unscaled(index, picture)
        if self._horizons:
            found = [*map(self._copy, range(len(found)), found)]
            for index, (now, before) in enumerate(zip(found, (self._history or [found])[-1], strict=True)):
                if now.shape != before.shape:
                    raise UsageError(f'{self._name(index)} has shape {now.shape}, but had {before.shape}.')
            if not self._history:
                self._stacked([found])  # An observation that is refused is not kept.
            self._history.append(found)
        elif self._is_checked:
            self._present = self._structure.unflatten([*map(self._checked, range(len(found)), found)])
        else:
            self._present = self._structure.unflatten(found)

    def input(self) -> PyTree:
        """Returns what the network sees now."""
        return self._stacked(self._history) if self._horizons else self._present

    def _pick(self, observation: PyTree) -> list[Any]:
        paths = self._structure.paths
        if paths == [''] and isinstance(observation, Mapping):
            if len(observation) != 1:
                raise UsageError(
                    f'The network takes one array, but the observation has the keys {list(observation)}. '
                    'Give the array that it was trained on.'
                )
            return self._pick(*observation.values())
        found = [_find(observation, path) for path in paths]
        if missing := [path for path, leaf in zip(paths, found, strict=True) if leaf is None]:
            if len(paths) == 1 and not isinstance(observation, Mapping):
                return [observation]
            has = list(pytree.named_leaves(observation)) if isinstance(observation, dict | tuple) else ''
            raise UsageError(
                f'The observation lacks {missing}. The network takes {paths}, and was given '
                f'{has or "one array"}.'
            )
        return found

    def _name(self, index: int) -> str:
        return self._structure.label('The observation', index)

    def _unscaled(self, index: int, picture: np.ndarray) -> UsageError:
        return UsageError(
            f'{self._name(index)} is a picture of {picture.dtype}, but the network learned from floats. '
            'Scale it as in the data, which is usually from 0 to 1.'
        )

    def _checked(self, index: int, value: Any) -> np.ndarray:
        leaf, array = self._leaves[index], as_numbers(value, self._name(index))
        if array.shape != leaf.shape and {array.shape, leaf.shape} != {(), (1,)}:
            raise UsageError(
                f'{self._name(index)} has shape {array.shape}, but the network takes {leaf.shape}. Give one '
                'observation, with the values that it was trained on.'
            )
        return leaf.conform(array.reshape(1, *leaf.shape), self._name(index))[0]

    def _copy(self, index: int, value: Any) -> np.ndarray:
        """A history treats floats and whole numbers differently, so they become as in training."""
        array, dtype = np.array(value), self._leaves[index].dtype
        if array.dtype.kind not in 'biuf' or (array.dtype.kind == 'f') == (dtype.kind == 'f'):
            return array
        if is_picture(array.shape):
            if dtype.kind == 'f':
                raise self._unscaled(index, array)
            if self._horizons and self._structure.paths[index] in self._horizons.byte_pictures:
                return array
        return TensorSignature(array.shape, dtype).conform(array[None], self._name(index))[0]

    def _stacked(self, history: Any) -> PyTree:
        assert self._horizons
        stacked = self._structure.unflatten(map(np.stack, zip(*history, strict=True)))
        inputs = pytree.named_leaves(self._horizons.inputs(stacked))
        rows = [inputs[path][-1] for path in self._structure.paths]
        for index, (row, leaf) in enumerate(zip(rows, self._leaves, strict=True)):
            if row.shape != leaf.shape:
                given, size = history[-1][index], leaf.shape[-1] // self._horizons.history
                wanted = f'pictures that shrink to {(*leaf.shape[:-1], size)}'
                if len(leaf.shape) == 1:
                    wanted = f'{size} values' + ' or a text' * (leaf.shape[0] == self._horizons.text_size)
                raise UsageError(
                    f'{self._name(index)} has shape {given.shape}, but the network takes {wanted}. Give one '
                    'observation, with the values that it was trained on.'
                )
        return self._structure.unflatten(rows)


def _find(node: PyTree, path: str) -> Any:
    """Returns what is at a path, be the keys nested or joined by '/'; `None` if nothing is."""
    if not path:
        return node
    if type(node) is dict and path in node:
        return node[path]
    if isinstance(node, Mapping | list | tuple):
        for key, child in pytree.children(node).items():
            is_on_way = f'{path}/'.startswith(f'{key}/')
            if is_on_way and (found := _find(child, path[len(str(key)) + 1 :])) is not None:
                return found
    return None
