"""The shapes and dtypes that a trainer and a network agree on."""

import copy
import dataclasses
import functools
import itertools
import json
import numbers
import operator
import types
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError, check_choice, check_count, wrong_value
from episodic_trainer.core.head_kinds import (
    HeadDescription,
    HeadKind,
    description_from_json,
    description_to_json,
)
from episodic_trainer.core.horizons import Horizons
from episodic_trainer.core.interface import Interface
from episodic_trainer.core.moments import LARGE_OFFSET, feature_name, needs_64_bits
from episodic_trainer.core.pytree import PyTree, Structure

MASK_MODES = ('loss', 'legal', 'add')

STATE = 'state'
"""The key under which a recurrent network takes its state, and under which it returns the next."""

NOISE = 'noise'
"""The key under which a network takes standard normal numbers, if the kind of one of its heads asks."""


@dataclasses.dataclass(frozen=True, init=False)
class TensorSignature:
    """The shape of one row, without the batch axis, and its dtype.

    Attributes:
        shape: For example `(84, 84, 4)`, or `()` for a scalar.
        dtype: A NumPy dtype: boolean, integer or floating.
        n_values: Marks integers as discrete values from 0 to `n_values - 1`, which the built-in models encode
            one-hot. Without it they are read as quantities.
        start: With `n_values`, the first of those values, in place of 0.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    n_values: int | None
    start: int = dataclasses.field(default=0, repr=False)

    def __init__(
        self, shape: Any, dtype: Any = np.float32, n_values: int | None = None, start: int = 0
    ) -> None:
        if not isinstance(start, numbers.Integral) or (start and n_values is None):
            raise UsageError(f'start must be a whole number, and needs n_values, but it is {start!r}.')
        if not isinstance(shape, tuple | list) or not all(
            isinstance(size, numbers.Integral) and int(size) >= 0 for size in shape
        ):
            raise UsageError(
                f'A shape is a tuple of sizes without the batch axis, like (4,), but got {shape!r}.'
            )
        try:
            dtype = np.dtype(getattr(dtype, 'as_numpy_dtype', dtype))
        except TypeError as error:
            raise UsageError(f"{dtype!r} is not a dtype; use a name such as 'float32' or 'uint8'.") from error
        if dtype.kind not in ('biuf' if n_values is None else 'iu'):
            needed = 'boolean, integer or floating' if n_values is None else 'an integer one to have n_values'
            raise UsageError(f'A dtype must be {needed}, but got {dtype}.')
        object.__setattr__(self, 'shape', tuple(map(int, shape)))
        object.__setattr__(self, 'dtype', np.dtype(dtype.name))  # Native, and NumPy's own instance.
        object.__setattr__(self, 'n_values', None if n_values is None else check_count('n_values', n_values))
        object.__setattr__(self, 'start', int(start))

    def __str__(self) -> str:
        values = f' of {self.n_values} values' if self.n_values else ''
        return f'{self.dtype}{list(self.shape)}{values}' + (f' from {self.start}' if self.start else '')

    @classmethod
    def of_rows(cls, rows: Any) -> 'TensorSignature':
        """Returns the signature of one row of the stacked array `rows`."""
        rows = np.asarray(rows)
        return cls(rows.shape[1:], rows.dtype)

    def conform(self, rows: Any, what: str, leading: tuple[int, ...] | None = None) -> np.ndarray:
        """Returns `rows` in this dtype.

        A wrong shape raises a `UsageError`, and so does a value that would change by more than float
        rounding.

        Args:
            rows: Stacked rows. The result may share their memory.
            what: What to call the rows in an error message.
            leading: The sizes of the axes before `shape`. `None` stands for one axis of any length.
        """
        if type(rows) is np.ndarray and rows.dtype is self.dtype and self.n_values is None:
            shape = rows.shape
            if shape and shape[1:] == self.shape and (leading is None or leading == shape[:1]):
                return rows
        array = as_numbers(rows, what)
        if leading is None and array.ndim == len(self.shape):
            raise UsageError(f'{what} has shape {array.shape}, but needs a batch axis before {self.shape}.')
        expected = (array.shape[:1] if leading is None else leading) + self.shape
        if array.shape != expected:
            raise UsageError(
                f'{what} has shape {array.shape}, but the signature needs {expected}. '
                'Change one of them to match the other.'
            )
        if array.dtype != self.dtype:
            array = self._cast(array, what)
        if self.n_values is not None and array.size:
            last = self.start + self.n_values - 1
            if not self.start <= array.min() <= array.max() <= last:
                raise UsageError(
                    f'{what} holds values from {array.min()} to {array.max()}, but the signature allows only '
                    f'{self.start} to {last}. Raise its n_values, or change its start.'
                )
        return array

    def _cast(self, array: np.ndarray, what: str) -> np.ndarray:
        with np.errstate(invalid='ignore', over='ignore'):
            cast = array.astype(self.dtype)
        if self.dtype.kind == 'f' and float(np.abs(cast).max(initial=0)) < LARGE_OFFSET:
            return cast
        lost = np.isinf(cast) & ~np.isinf(array) if self.dtype.kind == 'f' else cast != array
        if lost.any():
            raise UsageError(
                f'{what} holds {array[lost][0]} ({array.dtype}), which the {self.dtype} of its signature '
                'cannot store. Convert the values, or give the signature a wider dtype.'
            )
        if self.dtype == np.float32 and array.dtype.itemsize >= 4:
            rows = array.reshape(-1, *self.shape[-1:])
            is_large = np.abs(rows[0]) >= LARGE_OFFSET
            if (spoiled := is_large & (rows != rows[0]).any(axis=0) & needs_64_bits(rows)).any():
                warnings.warn(
                    f'{feature_name(what, spoiled)} varies too little around its offset for the precision '
                    'of the float32 that it is stored as. Subtract the offset, or for an input, start anew '
                    'with float64 in its signature and normalize_inputs=True.',
                    stacklevel=1,
                )
        return cast


def as_numbers(value: Any, what: str) -> np.ndarray:
    """Returns `value` as an array of numbers, or explains why it is not one."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise UsageError(f'{what} has rows of different shapes; pad them to one.') from error
    if array.dtype.kind not in 'biuf':
        actual = f'a dict with the keys {list(value)}' if isinstance(value, dict) else f'{value!r:.80}'
        raise UsageError(f'{what} should be an array of numbers, but it is {actual}.')
    return array


def is_text(leaf: Any) -> bool:
    """Says whether a leaf is a string, or an array of them."""
    return isinstance(leaf, str) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind == 'U')


def without_text(tree: PyTree) -> PyTree:
    """Returns a nest without its text, which no network takes. The other leaves keep their paths.

    A tuple that loses an item becomes a dict, and a nest that is nothing but text is left as it is.
    """
    if not isinstance(tree, dict | tuple):
        return tree
    flags = [*map(is_text, pytree.leaves(tree))]
    if all(flags) or not any(flags):
        return tree
    kept = {
        key: without_text(child)
        for key, child in pytree.children(tree).items()
        if not all(map(is_text, pytree.leaves(child)))
    }
    if len(kept) == len(tree):
        return pytree.rebuild(tree, kept.values())
    return kept if isinstance(tree, dict) else {str(key): child for key, child in kept.items()}


def flatten_numbers(structure: Structure, tree: PyTree, what: str) -> list[Any]:
    """Returns `structure.flatten(tree)`. If `tree` has text besides, its other leaves are paired by path."""
    try:
        return structure.flatten(tree, what)
    except UsageError:
        if (numeric := without_text(tree)) is tree:
            raise
    by_path = pytree.named_leaves(numeric)
    if by_path.keys() != set(structure.paths):
        return structure.flatten(numeric, what)
    return [by_path[path] for path in structure.paths]


def all_finite(array: np.ndarray) -> bool:
    """Says whether `array` is free of NaN and infinity."""
    # For an episode's worth of numbers, searching the bytes takes a third of the time of `.all()`.
    return array.dtype.kind != 'f' or 0 not in np.isfinite(array).tobytes()


def conform_weight(weight: Any, what: str, leading: tuple[int, ...], valid: np.ndarray | None) -> np.ndarray:
    """Returns row weights as float32: one for each row, or for each step of a window."""
    array = as_numbers(weight, what)
    allowed = [leading[:1]] if valid is None else [leading[:1], valid.shape]
    if array.shape not in allowed and array.shape[-1:] == (1,):
        array = array[..., 0]
    if array.shape not in allowed:
        raise UsageError(
            f'{what} has shape {np.shape(weight)}, but a weight is one number a row: {allowed[-1]}.'
        )
    if not all_finite(array):
        raise UsageError(f'{what} holds NaN or infinity, but a weight must be finite.')
    return array.astype(np.float32, copy=False)


def signature_leaves(tree: PyTree, what: str) -> tuple[Structure, list[TensorSignature]]:
    """Takes apart a pytree of `TensorSignature`s, checking that it is one."""
    structure = Structure(tree)
    leaves = structure.flatten(tree)
    if not leaves or not all(isinstance(leaf, TensorSignature) for leaf in leaves):
        raise UsageError(f'{what} must be a TensorSignature or a pytree of them, but it is {tree!r}.')
    if len(set(structure.paths)) < len(leaves):
        raise UsageError(
            f"Two leaves of {what} have the same path: {structure.paths}. Rename one without '/'."
        )
    return structure, leaves


@dataclasses.dataclass(frozen=True)
class HeadSignature:
    """Everything that a `NetworkSignature` says about one head.

    Attributes:
        kind: What the output means, if the signature or the network's model says so.
        stated: The `HeadKind` or `HeadActivation` that the signature was given for this head.
    """

    path: str
    output: TensorSignature
    target: TensorSignature
    mask_mode: str
    kind: HeadKind | None = dataclasses.field(default=None, compare=False)
    stated: HeadDescription | None = dataclasses.field(default=None, compare=False)

    @functools.cached_property
    def mask(self) -> TensorSignature:
        """A 'loss' mask is shaped like the target, and the other two like the output."""
        shape = self.target.shape if self.mask_mode == 'loss' else self.output.shape
        return TensorSignature(shape, bool if self.mask_mode == 'legal' else np.float32)

    @property
    def has_labels(self) -> bool:
        """Whether the target is an index into the last axis of the output."""
        rows = self.output.shape[:-1]
        return self.target.shape != self.output.shape and self.target.shape in (rows, (*rows, 1))

    def __str__(self) -> str:
        return f"head '{self.path}'" if self.path else 'the head'

    def neutral_mask(self, leading: tuple[int, ...]) -> np.ndarray:
        """Returns the mask that changes nothing."""
        return np.full(leading + self.mask.shape, self.mask_mode != 'add', self.mask.dtype)

    def counted(
        self, mask: np.ndarray | None, valid: np.ndarray | None, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Returns which elements of stacked targets of this `shape` enter the loss."""
        counted = np.ones(shape, bool)
        for factor in (valid, None if self.mask_mode == 'add' else mask):
            if factor is not None:
                shared = shared_axes(factor.shape, shape)
                by_row = factor.any(axis=tuple(range(shared, factor.ndim)))
                counted &= by_row.reshape(shape[:shared] + (1,) * (len(shape) - shared))
        return counted

    def conform_mask(self, mask: Any, what: str, leading: tuple[int, ...]) -> np.ndarray:
        """Returns `mask` as `self.mask` rows. It may be shaped like the output, the target or the rows."""
        array = as_numbers(mask, what)
        if not all_finite(array):
            raise UsageError(f'{what} holds NaN or infinity, but a mask must be finite.')
        if self.mask_mode == 'legal':
            array = array.astype(bool, copy=False)
        elif self.mask_mode == 'loss' and array.size and array.min() < 0:
            raise UsageError(f"{what} holds {array.min()}, but a 'loss' mask cannot be negative.")
        expected = leading + self.mask.shape
        alternatives = (leading, leading + self.target.shape, leading + self.output.shape)
        if array.shape != expected and array.shape in alternatives:
            array = _regroup(array, expected, what)
        return self.mask.conform(array, what, leading)


def shared_axes(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of the common beginning of two shapes."""
    return len(list(itertools.takewhile(bool, map(operator.eq, first, second))))


def _regroup(mask: np.ndarray, shape: tuple[int, ...], what: str) -> np.ndarray:
    """Gives `mask` another shape, provided that it is constant along the axes that differ."""
    shared = shared_axes(mask.shape, shape)
    rows = mask.reshape(*shape[:shared], int(np.prod(mask.shape[shared:])))
    if (rows != rows[..., :1]).any():
        raise UsageError(
            f'{what} has shape {mask.shape} and varies within a row, so it cannot stand for the {shape} that '
            "this head needs. To rule out single elements, use mask_mode='legal' and the output's shape."
        )
    return np.broadcast_to(rows[..., 0].reshape(shape[:shared] + (1,) * (len(shape) - shared)), shape)


class NetworkSignature:
    """What a network takes and gives, and what each head's mask means.

    Two signatures are equal if their `input`, `output`, `mask_mode` and `target` are. Each argument is also
    an attribute.

    Args:
        input: A pytree of `TensorSignature`s, for one row of input.
        output: A pytree of `TensorSignature`s, with a leaf for each head.
        mask_mode: What a mask does, for all heads or for each. 'loss' weights the elements of the loss.
            'legal' rules out the elements where it is 0, in training and in `predict`. 'add' is added to the
            logits. A dict may leave out the 'loss' heads.
        target: The `TensorSignature` of what each head is trained on, where that differs from its output
            (integer labels, or the action for a Gaussian policy). A dict may leave out the other heads.
        kinds: For all heads or for each: an activation such as `Gaussian()`, which the built-in models then
            use, or a `HeadKind`, which only says what the output means. A network infers the other heads'
            kinds from its model.
        horizons: For a network that sees several observations and gives chunks of actions, how it does so.

    Attributes:
        interface: What else `load_policy` needs, such as the action space; `None` if nothing is known.
        entry_points: The signatures of the model's other functions, by name.
        inputs: The leaves of `input`, in the order of `input_structure`.
        heads: For each head, in the order of `output_structure`, a record of its `path`, `output`, `target`,
            `mask_mode` and `kind`.
    """

    horizons: Horizons | None = None
    interface: Interface | None = None
    entry_points: Mapping[str, 'NetworkSignature'] = types.MappingProxyType({})

    def __init__(
        self,
        input: PyTree,
        output: PyTree,
        mask_mode: PyTree = 'loss',
        target: PyTree = None,
        kinds: PyTree = None,
        horizons: Horizons | None = None,
    ) -> None:
        if not isinstance(horizons, Horizons | None):
            raise wrong_value('horizons', 'Horizons() or None', horizons)
        self.input, self.output, self.horizons = input, output, horizons
        self.input_structure, self.inputs = signature_leaves(input, 'input')
        self.output_structure, outputs = signature_leaves(output, 'output')
        structure = self.output_structure
        modes = structure.broadcast(mask_mode, 'mask_mode', default='loss')
        for label, mode in zip(structure.labels('mask_mode'), modes, strict=True):
            check_choice(label, mode, MASK_MODES)
        given = structure.broadcast(target, 'target', default=None)
        targets = [own if other is None else other for own, other in zip(outputs, given, strict=True)]
        if any(map(pytree.is_container, targets)):
            raise UsageError(f'target must have one TensorSignature for each head, but it is {target!r}.')
        self.mask_mode, self.target = structure.unflatten(modes), structure.unflatten(targets)
        signature_leaves(self.target, 'target')
        stated = structure.broadcast(kinds, 'kinds', default=None)
        if not all(isinstance(each, HeadDescription | None) for each in stated):
            raise UsageError(
                f'kinds must hold objects such as Gaussian() or ValueKind(), but it is {kinds!r}.'
            )
        meanings = [each and each.output_kind() for each in stated]
        self.heads = [
            HeadSignature(*row)
            for row in zip(structure.paths, outputs, targets, modes, meanings, stated, strict=True)
        ]

    @property
    def kinds(self) -> PyTree:
        """The `kinds` that were stated, nested like the output; `None` for a head without one."""
        return self.output_structure.unflatten(head.stated for head in self.heads)

    @property
    def _shapes(self) -> tuple[PyTree, PyTree, PyTree, PyTree]:
        return self.input, self.output, self.mask_mode, self.target

    def with_kinds(self, kinds: Sequence[HeadKind | None]) -> 'NetworkSignature':
        """Returns a copy with a model's `kinds`, one for each head. A stated `HeadKind` takes precedence."""
        result = copy.copy(self)
        result.heads = []
        for head, kind in zip(self.heads, kinds, strict=True):
            if head.stated and (kind is None or isinstance(head.stated, HeadKind)):
                kind = head.stated.output_kind()
            result.heads.append(dataclasses.replace(head, kind=kind))
        return result

    def with_interface(self, **facts: Any) -> 'NetworkSignature':
        """Returns a copy whose `interface` has these `facts` as attributes, such as `head='policy'`."""
        result = copy.copy(self)
        result.interface = dataclasses.replace(self.interface or Interface(), **facts)
        return result

    def with_entry_points(self, signatures: Mapping[str, 'NetworkSignature']) -> 'NetworkSignature':
        """Returns a copy whose only entry points are these `signatures`, by name."""
        result = copy.copy(self)
        result.entry_points = {name: each.for_acting() for name, each in signatures.items()}
        return result

    def for_acting(self) -> 'NetworkSignature':
        """Returns a copy that has the heads' kinds, but nothing that belongs to Keras or to training."""
        bare = NetworkSignature(*self._shapes, None, self.horizons)
        bare.interface, bare.entry_points = self.interface, dict(self.entry_points)
        return bare.with_kinds([head.kind for head in self.heads])

    def get_state(self) -> dict[str, Any]:
        """Returns the entries under which a checkpoint or an export holds this signature."""
        kinds = [[description_to_json(head.kind), description_to_json(head.stated)] for head in self.heads]
        horizons = {'horizons': dataclasses.asdict(self.horizons)} if self.horizons else {}
        interface = {'interface': json.dumps(vars(self.interface))} if self.interface else {}
        return {'signature': self._shapes, 'kinds': kinds, **horizons, **interface}

    @staticmethod
    def from_state(state: dict[str, Any]) -> 'NetworkSignature':
        """Returns the signature from the `state` that `get_state` returned. Older files name no kinds."""
        horizons = Horizons(**state['horizons']) if 'horizons' in state else None
        signature = NetworkSignature(*state['signature'], kinds=None, horizons=horizons)  # type: ignore[misc]
        if 'interface' in state:
            signature.interface = Interface(**json.loads(state['interface']))
        for index, (kind, stated) in enumerate(state.get('kinds', ())):
            signature.heads[index] = dataclasses.replace(
                signature.heads[index],
                kind=description_from_json(kind, HeadKind),
                stated=description_from_json(stated, HeadDescription),
            )
        return signature

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            functools.partial(NetworkSignature, kinds=None, horizons=self.horizons),
            self._shapes,
            {'heads': self.heads, 'interface': self.interface, 'entry_points': dict(self.entry_points)},
        )

    def __repr__(self) -> str:
        return 'NetworkSignature(input={!r}, output={!r}, mask_mode={!r}, target={!r})'.format(*self._shapes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NetworkSignature) and self.describe() == other.describe()

    def __hash__(self) -> int:
        return hash(frozenset(self.describe().items()))

    def describe(self) -> dict[str, str]:
        """Returns a line of text for each input and head, keyed by its name."""
        lines = {self.input_structure.label('input', i): str(leaf) for i, leaf in enumerate(self.inputs)}
        for label, head in zip(self.output_structure.labels('output'), self.heads, strict=True):
            trained_on = '' if head.target == head.output else f', target {head.target}'
            lines[label] = f'{head.output}{trained_on}, {head.mask_mode!r} mask'
        return lines

    @property
    def is_recurrent(self) -> bool:
        """Whether the network carries a state: both its input and its output have the key 'state'."""
        return all(isinstance(tree, dict) and STATE in tree for tree in (self.input, self.output))

    @property
    def takes_noise(self) -> bool:
        """Whether some head makes its samples from the input 'noise', as `FlowMatching` does."""
        return any(head.kind and head.kind.takes_noise for head in self.heads)

    def is_observed(self, path: str) -> bool:
        """Says whether the input leaf at `path` is data, and neither a recurrent state nor noise."""
        return not ((path == STATE and self.is_recurrent) or (path == NOISE and self.takes_noise))

    def leading_axes(self, inputs: list[Any], valid: np.ndarray | None) -> tuple[int, ...]:
        """Returns the axes that a batch has before the signature's: `(B,)`, or `(B, L)` for windows of steps.

        A signature that has a time axis of its own takes windows as its ordinary rows.

        Args:
            inputs: The leaves of the batch's input, in the order of `input_structure`.
            valid: The batch's `valid`, which is `None` unless its rows are windows.
        """
        if valid is None:
            first = inputs[0]
            return (first.shape if type(first) is np.ndarray else np.shape(first))[:1] or (1,)
        ranks = [np.ndim(rows) - len(leaf.shape) for rows, leaf in zip(inputs, self.inputs, strict=True)]
        return valid.shape if valid.ndim == 2 and 2 in ranks else valid.shape[:1] or (1,)

    def input_axes(self, index: int, leading: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the leading axes of one input leaf. A window holds only its first recurrent state.

        Args:
            index: The leaf's position in `inputs`.
            leading: What `leading_axes` returned for the batch.
        """
        is_state = self.input_structure.keys[index][:1] == (STATE,) and self.is_recurrent
        return leading[:1] if is_state else leading

    def flatten_inputs(self, inputs: PyTree) -> list[np.ndarray]:
        """Checks a batch of `inputs`, and returns its leaves in the signature's dtypes."""
        structure = self.input_structure
        arrays: list[np.ndarray] = []
        for index, rows in enumerate(flatten_numbers(structure, inputs, 'inputs')):
            leading = arrays[0].shape[:1] if arrays else None
            arrays.append(self.inputs[index].conform(rows, structure.label('inputs', index), leading))
        return arrays

    def flatten_masks(self, masks: PyTree, size: int) -> list[np.ndarray]:
        """Checks a batch of masks, and returns a list of those that change outputs ('legal' and 'add').

        Args:
            masks: Masks for some or all of the heads. A head without one gets the mask that changes nothing.
            size: The number of rows in the batch.
        """
        structure = self.output_structure
        given = structure.broadcast(masks, 'masks', default=None)
        return [
            head.neutral_mask((size,))
            if mask is None
            else head.conform_mask(mask, structure.label('masks', i), (size,))
            for i, (head, mask) in enumerate(zip(self.heads, given, strict=True))
            if head.mask_mode != 'loss'
        ]


def misfits(current: dict[str, str], saved: dict[str, str]) -> str:
    """Like `differences`, but a float64 input fits one that was saved as float32, as any once was."""
    widened = {
        name: text
        for name, text in current.items()
        if 'input' in name and text.replace('float64', 'float32') == saved.get(name)
    }
    return differences(current, saved | widened)


def differences(expected: dict[str, str], actual: dict[str, str]) -> str:
    """Lists the entries in which two descriptions differ; '' if there are none."""
    return '; '.join(
        f'{name} is {actual.get(name, "absent")}, not {expected.get(name, "absent")}'
        for name in {**expected, **actual}
        if expected.get(name) != actual.get(name)
    )
