"""Nested dicts, tuples, lists and named tuples, paired the way people expect.

Dicts pair by key and never by order. A list, a tuple and a named tuple of one length are the same
shape, and a dict with a named tuple's fields pairs with it, because gin writes only lists, tuples
and dicts.
"""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import optree

from episodic_trainer.core.errors import UsageError, suggestion

PyTree: TypeAlias = Any
"""A nest of dicts, tuples, lists and named tuples. Anything else is a leaf."""

_REQUIRED: Any = object()
_CONTAINERS = (dict, list, tuple)


class Structure:
    """The nesting of a pytree, for taking other pytrees apart in the same order. `None` is a leaf.

    Attributes:
        keys: For each leaf, the dict keys, field names and indices that lead to it.
        paths: The same joined with '/', as in 'board/0'. A tree that is one leaf has the path ''.
        unflatten: Puts one value per leaf, in the order of `paths`, back into this nesting.
    """

    def __init__(self, tree: PyTree) -> None:
        accessors, _, self._spec = optree.tree_flatten_with_accessor(tree, none_is_leaf=True)
        if any(step.type is collections.OrderedDict for path in accessors for step in path):
            # optree would follow their order, and so part ways with an equal tree of plain dicts.
            accessors, _, self._spec = optree.tree_flatten_with_accessor(_unordered(tree), none_is_leaf=True)
        self.keys = [tuple(getattr(step, 'field', step.entry) for step in path) for path in accessors]
        self.paths = ['/'.join(map(str, keys)) for keys in self.keys]
        self.unflatten: Callable[[Any], PyTree] = self._spec.unflatten
        self._numbered = self._spec.unflatten(range(len(self.keys)))

    def __len__(self) -> int:
        return len(self.keys)

    def label(self, what: str, index: int) -> str:
        """Names a leaf in a message: `label('target', 0)` gives "target['value']"."""
        return what + ''.join(f'[{key!r}]' for key in self.keys[index])

    def labels(self, what: str) -> list[str]:
        """Returns the `label` of each leaf."""
        return [self.label(what, index) for index in range(len(self.keys))]

    def flatten(self, tree: PyTree, what: str = 'the tree') -> list[Any]:
        """Returns what `tree` holds at each leaf's place. Any difference in nesting is an error."""
        try:
            return self._spec.flatten_up_to(tree)
        except ValueError:
            return self._spread(tree, what, lambda *_: False, _REQUIRED)

    def broadcast(
        self, options: PyTree, what: str, *, default: Any = _REQUIRED, lists: bool = False
    ) -> list[Any]:
        """Returns one option per leaf; a single option stands for every leaf beneath it.

        Args:
            options: This nesting, cut short anywhere.
            what: The options' name, for messages.
            default: If given, dicts may leave out keys, whose leaves get this.
            lists: Whether a list can be one option, as it then is unless it pairs with a sequence here.
        """
        if not is_container(options):
            return [options] * len(self.keys)
        try:
            return self._spec.flatten_up_to(options)
        except ValueError:
            pass  # They are cut short, or need pairing by hand.

        def is_one(ours: PyTree, theirs: PyTree) -> bool:
            if lists and isinstance(theirs, list | tuple):
                return isinstance(ours, dict) or len(ours) != len(theirs)
            return not is_container(theirs)

        return self._spread(options, what, is_one, default)

    def _spread(self, tree: PyTree, what: str, is_one: Callable[[Any, Any], bool], default: Any) -> list[Any]:
        found: list[Any] = [default] * len(self)

        def visit(ours: PyTree, theirs: PyTree, where: str) -> None:
            if isinstance(ours, int):
                found[ours] = theirs
            elif is_one(ours, theirs):
                for index in optree.tree_leaves(ours):
                    found[index] = theirs
            else:
                branches = children(ours)
                for key, child in _pair(ours, theirs, where, partial=default is not _REQUIRED).items():
                    visit(branches[key], child, f'{where}[{key!r}]')

        visit(self._numbered, tree, what)
        return found


def _unordered(tree: PyTree) -> PyTree:
    return map_children(_unordered, tree) if is_container(tree) else tree


def is_container(node: PyTree) -> bool:
    """Says whether `node` is an inner node of a pytree."""
    return isinstance(node, _CONTAINERS)


def children(node: PyTree) -> dict[Any, PyTree]:
    """Returns an inner node's children by key, field name or index."""
    if isinstance(node, Mapping):
        return dict(node)
    return dict(zip(getattr(node, '_fields', range(len(node))), node, strict=True))


def rebuild(node: PyTree, values: Iterable[PyTree]) -> PyTree:
    """Returns an inner node like `node`, with `values` as its children. A dict comes back plain."""
    if isinstance(node, dict):
        return dict(zip(node, values, strict=True))
    return list(values) if isinstance(node, list) else getattr(node, '_make', tuple)(values)


def map_children(function: Callable[[PyTree], PyTree], node: PyTree) -> PyTree:
    """Applies `function` to each child of an inner node."""
    return rebuild(node, map(function, children(node).values()))


def without_lists(tree: PyTree) -> PyTree:
    """Returns `tree` with tuples in place of its lists, each of which TensorFlow would read as one tensor."""
    if not is_container(tree):
        return tree
    return map_children(without_lists, tuple(tree) if isinstance(tree, list) else tree)


def _pair(ours: PyTree, theirs: PyTree, where: str, partial: bool) -> dict[Any, PyTree]:
    """Returns the children of `theirs` under the keys that `ours` gives them."""
    keys = list(children(ours))
    named, theirs_named = (isinstance(node, Mapping) or hasattr(node, '_fields') for node in (ours, theirs))
    if named and theirs_named:
        given = children(theirs)
        for key in given:
            if key not in keys:
                hint = suggestion(str(key), map(str, keys))
                raise UsageError(f'{where} has the extra key {key!r}; the expected keys are {keys}.{hint}')
        for key in keys:
            if key not in given and not partial:
                raise UsageError(f'{where} lacks the key {key!r}: expected {keys}, but got {list(given)}.')
        return given
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple) and len(theirs) == len(keys):
        return dict(zip(keys, theirs, strict=True))
    raise UsageError(f'{where} should be {_describe(ours)}, but it is {_describe(theirs)}.')


def _describe(node: PyTree) -> str:
    if isinstance(node, Mapping):
        return f'a dict with the keys {list(node)}'
    if isinstance(node, list | tuple):
        return f'a sequence of {len(node)}'
    return f'an array of shape {node.shape}' if hasattr(node, 'shape') else repr(node)


def leaves(tree: PyTree) -> list[Any]:
    """Returns the leaves of `tree`, without the `None`s."""
    return optree.tree_leaves(tree)


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """Returns the leaves of `tree` by path, without the `None`s."""
    structure = Structure(tree)
    pairs = zip(structure.paths, structure.flatten(tree), strict=True)
    return {path: leaf for path, leaf in pairs if leaf is not None}


def tree_map(function: Callable[..., Any], tree: PyTree, *others: PyTree) -> PyTree:
    """Applies `function` to the matching leaves of all the trees. A `None` in `tree` stays `None`."""
    if not others:
        return optree.tree_map(function, tree)
    structure = Structure(tree)
    columns = [structure.flatten(each) for each in (tree, *others)]
    return structure.unflatten(
        None if row[0] is None else function(*row) for row in zip(*columns, strict=True)
    )


def stack(trees: list[PyTree]) -> PyTree:
    """Stacks pytrees of one nesting on a new first axis."""
    return tree_map(lambda *arrays: np.array(arrays), *trees)


def concatenate(trees: list[PyTree]) -> PyTree:
    """Joins pytrees of one nesting along their first axis."""
    return tree_map(lambda *arrays: np.concatenate(arrays), *trees)


def take(tree: PyTree, index: Any) -> PyTree:
    """Indexes every leaf of `tree` alike."""
    return tree[index] if type(tree) is np.ndarray else optree.tree_map(lambda leaf: leaf[index], tree)
