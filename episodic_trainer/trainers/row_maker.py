"""From an episode, through the user's functions, to checked rows."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from episodic_trainer.core import pytree
from episodic_trainer.core.batch_checks import LeafLabels, conform_rows
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError, counted, function_name
from episodic_trainer.core.pytree import PyTree, Structure
from episodic_trainer.core.signatures import (
    STATE,
    HeadSignature,
    NetworkSignature,
    TensorSignature,
    all_finite,
    as_numbers,
    flatten_numbers,
    without_text,
)
from episodic_trainer.functions.chain import call_prepare, flat_map
from episodic_trainer.functions.episode_fields import is_plain_list
from episodic_trainer.functions.loaded_kernels import imported_kernels
from episodic_trainer.support.compression import CompressedEpisode
from episodic_trainer.trainers.illegal_targets import IllegalTargets

_FLOAT32 = np.dtype(np.float32)
_MASK_FORM = ' A mask function takes two arguments: (episode, target).'


class EpisodeFunctions:
    """A pytree of functions of an episode, any of which may return a whole subtree."""

    def __init__(self, what: str, functions: PyTree) -> None:
        self._what, self._structure = what, Structure(functions)
        self.functions = self._structure.flatten(functions)
        self._labelled = list(zip(self.functions, _labels(what, self._structure, functions), strict=True))
        self.names = ', '.join(dict.fromkeys(function_name(each) for each in self.functions if each))

    def by_leaf(self, nesting: Structure) -> list[tuple[Any, str]] | None:
        """Returns the function and its label for each leaf of `nesting`, if they are nested like it."""
        return self._labelled if self._structure.keys == nesting.keys else None

    def _call_each(self, episode: Any, results: dict[int, Any]) -> list[Any]:
        given = []
        for function, label in self._labelled:
            key = id(function)
            if key not in results:
                results[key] = None if function is None else call(function, label, episode)
            given.append(results[key])
        return given

    def arrays(self, episode: Any, results: dict[int, Any]) -> PyTree:
        """Returns what they give. `results` holds those of functions that have already seen `episode`.

        A list of numbers, or of lists of them, is an array here and not a pytree. An input loses its text.
        """
        tree = self._structure.unflatten(self._call_each(episode, results))
        if self._what == 'input' and (numeric := without_text(tree)) is not tree:
            paths = sorted(pytree.named_leaves(tree).keys() - pytree.named_leaves(numeric).keys())
            warnings.warn(
                f'The network will not see the text under {paths}. If it matters, turn it into numbers in a '
                'wrapper; if not, input=input_numeric_observation says so.',
                stacklevel=1,
            )
            tree = numeric
        return optree.tree_map(lambda leaf: as_numbers(leaf, self._what), tree, is_leaf=is_plain_list)

    def per_leaf(self, episode: Any, results: dict[int, Any], nesting: Structure, split: Any) -> list[Any]:
        """Returns what they give for each leaf of `nesting`, whose method `split` takes subtrees apart."""
        given = self._call_each(episode, results)
        if self._structure.keys == nesting.keys:
            return given
        try:
            return split(nesting, self._structure.unflatten(given), self._what)
        except UsageError as error:
            raise UsageError(
                f'{error} It comes from {self.names}; make that and the signature agree.'
            ) from None


def _labels(what: str, structure: Structure, functions: PyTree, **options: Any) -> list[str]:
    """Names each leaf with its function, as in "target['value'] (target_return)", checking that it is one."""
    try:
        functions = structure.broadcast(functions, what, **options)
    except UsageError as error:
        raise UsageError(f'{error} Its functions must be nested like the signature.') from None
    named = []
    for label, function in zip(structure.labels(what), functions, strict=True):
        if function is not None and not callable(function):
            raise UsageError(f'{label} must be a function, but it is {function!r:.80}. In gin, write @name.')
        named.append(label if function is None else f'{label} ({function_name(function)})')
    return named


def call(function: Callable[..., Any], label: str, *arguments: Any, form: str = '') -> Any:
    """Calls one of the user's functions, so that any error says which. A `TypeError` also says its `form`."""
    try:
        result = function(*arguments)
    except UsageError as error:
        raise UsageError(f'{label}: {error}') from None
    except Exception as error:
        error.add_note(f'This happened in {label}.{form if isinstance(error, TypeError) else ""}')
        raise
    if result is None:
        raise UsageError(f'{label} returned None. Is its return statement missing?')
    return result


def prepared(episode: Any, rewrites: list[Any]) -> list[Any]:
    """Returns the episodes that `prepare` hooks make of one, each hook giving one or a list."""
    if isinstance(episode, list):
        raise UsageError(
            f'Episodes are added one at a time, but this is a list of {len(episode)}. Use a loop.'
        )
    episodes = [episode.decompress() if isinstance(episode, CompressedEpisode) else episode]
    for rewrite in rewrites:
        if rewrite is not None:
            label = f'prepare ({function_name(rewrite)})'
            episodes = flat_map(functools.partial(call, call_prepare, label, rewrite), episodes)
    return episodes


class RowMaker:
    """Applies a trainer's functions and transform to episodes. See `SupervisedTrainer` for the arguments."""

    def __init__(
        self,
        signature: NetworkSignature,
        input: PyTree,
        target: PyTree,
        mask: PyTree,
        weight: PyTree,
        extras: PyTree,
        transform: Callable[[Batch], Batch] | None,
    ) -> None:
        self._signature, self._transform = signature, transform
        inputs, heads = signature.input_structure, signature.output_structure
        self._input, self._target = EpisodeFunctions('input', input), EpisodeFunctions('target', target)
        self._weight, self._extras = EpisodeFunctions('weight', weight), EpisodeFunctions('extras', extras)
        self._masks = heads.broadcast(mask, 'mask', default=None)
        self._labels = LeafLabels(
            _labels('input', inputs, input),
            _labels('target', heads, target),
            _labels('mask', heads, mask, default=None),
            _labels('weight', heads, weight, default=None),
        )
        self._after = '' if transform is None else f', after transform ({function_name(transform)}),'
        self._final_labels = LeafLabels(*([label + self._after for label in each] for each in self._labels))
        self._has_weight, self._has_extras = weight is not None, extras is not None
        parts = zip(
            heads.paths, heads.broadcast(target, 'target'), self._masks, self._labels.masks, strict=True
        )
        self.unused_masks = [
            label for path, target_fn, mask_fn, label in parts if mask_fn and not target_fn and path != STATE
        ]
        self.illegal_targets = [
            IllegalTargets(head, label, function is not None)
            for head, label, function in zip(signature.heads, self._labels.masks, self._masks, strict=True)
        ]
        self.column_signature: PyTree = None
        self._plan_columns()

    @property
    def functions(self) -> list[Any]:
        """Every callable in use, in a fixed order."""
        groups = (self._input, self._target, self._weight, self._extras)
        return [*(each for group in groups for each in group.functions), *self._masks, self._transform]

    def _plan_columns(self) -> None:
        """Sets up `columns`, unless there is more to rows than a function for each input, target and mask."""
        signature, heads = self._signature, self._signature.heads
        inputs = self._input.by_leaf(signature.input_structure)
        targets = self._target.by_leaf(signature.output_structure)
        if self._transform is not None or self._has_weight or self._has_extras or not (inputs and targets):
            return
        trained = [
            head.target if function else None for head, (function, _) in zip(heads, targets, strict=True)
        ]
        masks = [x.mask if y and z else None for x, y, z in zip(heads, trained, self._masks, strict=True)]
        leaves = zip([*inputs, *targets], [*signature.inputs, *trained], strict=True)
        self._leaves = [(*named, leaf) for named, leaf in leaves if leaf]
        self._masked = [(i, targets[i][0]) for i, mask in enumerate(masks) if mask]
        if all(function for function, _ in inputs):
            stored = [
                [each and TensorSignature(each.shape, each.dtype) for each in part]
                for part in (signature.inputs, trained, masks)
            ]
            self.column_signature = vars(self._nest(Batch(stored[0], stored[1], stored[2])))

    def columns(self, episode: Any, results: dict[int, Any]) -> list[np.ndarray] | None:
        """Returns the checked rows as the leaves of `column_signature`, sooner than `read` and `finish` can.

        Rows that need a closer look give `None`. `read` then takes the functions' `results` so far.
        """
        columns: list[np.ndarray] = []
        kernels = imported_kernels()  # The rows are for a buffer, which has Numba.
        for function, label, leaf in self._leaves:
            if (rows := results.get(id(function))) is None:
                rows = results[id(function)] = call(function, label, episode)
            try:
                rows = leaf.conform(rows, label)
            except UsageError:
                return None
            is_finite = kernels.all_finite(rows.ravel()) if leaf.dtype is _FLOAT32 else all_finite(rows)
            if not is_finite or (columns and len(rows) != len(columns[0])):
                return None
            columns.append(rows)
        if not self._masked:
            return columns
        for place, (index, function) in enumerate(self._masked):
            label, target = self._labels.masks[index], np.asarray(results[id(function)])
            mask = call(self._masks[index], label, episode, target, form=_MASK_FORM)
            mask = self._signature.heads[index].conform_mask(mask, label, columns[0].shape[:1])
            if self.illegal_targets[index].is_watching:
                self.illegal_targets[index].note(target, mask)
            columns.insert(len(self._signature.inputs) + place, mask)
        return columns

    def read(self, episode: Any, results: dict[int, Any] | None = None) -> Batch:
        """Returns the episode's rows before the transform. Each function runs once.

        Their input, target and mask are flat lists in the signature's order, until `finish` nests them.
        """
        signature = self._signature
        results = results or {}
        inputs = self._input.per_leaf(episode, results, signature.input_structure, flatten_numbers)
        for index, label in enumerate(self._labels.inputs):
            inputs[index] = as_numbers(inputs[index], label)
        targets = self._target.per_leaf(episode, results, signature.output_structure, Structure.broadcast)
        masks: list[Any] = [None] * len(targets)
        for index, function in enumerate(self._masks):
            if targets[index] is not None:
                targets[index] = as_numbers(targets[index], self._labels.targets[index])
                if function is not None:
                    label = self._labels.masks[index]
                    mask = call(function, label, episode, targets[index], form=_MASK_FORM)
                    masks[index] = as_numbers(mask, label)
        self._check_input_lengths(episode, inputs, targets)
        weight = self._weight.arrays(episode, results) if self._has_weight else None
        extras = self._extras.arrays(episode, results) if self._has_extras else None
        return Batch(inputs, targets, masks, weight, extras)

    def _check_input_lengths(self, episode: Any, inputs: list[Any], targets: list[Any]) -> None:
        """Blames an input whose length is not the targets', if theirs is the episode's."""
        lengths = {target.shape[:1] for target in targets if target is not None}
        for rows, leaf, label in zip(inputs, self._signature.inputs, self._labels.inputs, strict=True):
            is_odd = rows.shape[:1] not in lengths and rows.ndim and rows.shape[1:] == leaf.shape
            if is_odd and isinstance(episode, Episode) and lengths == {(len(episode),)}:
                raise UsageError(
                    f'{label} returned {counted(len(rows), "row")}, but the episode has '
                    f'{counted(len(episode), "step")}. Return one row for each step, as in '
                    'episode.transition_batch.observation, which leaves out the final observation.'
                )

    def finish(self, rows: Batch) -> Batch:
        """Applies the transform to what `read` gave, and checks the result against the signature."""
        if self._transform is None:
            self._check(rows)
            return self._nest(rows)
        label = f'transform ({function_name(self._transform)})'
        leaves = pytree.named_leaves(vars(self._nest(rows.replace())))
        lengths = {path: np.shape(leaf)[:1] for path, leaf in leaves.items()}
        if len(set(lengths.values())) > 1:
            raise UsageError(
                f'Every function must return one row a step, but their lengths differ: {lengths}.'
            )
        rows.mask = list(map(_full_mask, self._signature.heads, rows.target, rows.mask, self._labels.masks))
        rows = call(self._transform, label, self._nest(rows).for_signature(self._signature))
        if not isinstance(rows, Batch):
            raise UsageError(f'{label} must return a Batch, but it returned {rows!r:.80}.')
        after, heads = self._after, self._signature.output_structure
        rows = rows.replace(
            input=self._signature.input_structure.flatten(rows.input, f'input{after}'),
            target=heads.flatten(rows.target, f'target{after}'),
            mask=heads.broadcast(rows.mask, f'mask{after}'),
            valid=None if rows.valid is None else np.asarray(rows.valid, bool),
        )
        given = list(rows.mask)
        self._check(rows)
        for index, target in enumerate(rows.target):
            if target is None:  # Saved buffers hold an untrained head's mask as the transform gave it.
                rows.mask[index] = given[index]
        return self._nest(rows)

    def _nest(self, rows: Batch) -> Batch:
        """Gives flat rows the signature's nesting, in place."""
        inputs, heads = self._signature.input_structure, self._signature.output_structure
        rows.input = inputs.unflatten(rows.input)
        rows.target, rows.mask = heads.unflatten(rows.target), heads.unflatten(rows.mask)
        return rows

    def _check(self, rows: Batch) -> None:
        """Checks flat rows, and puts them in the signature's dtypes."""
        signature, names = self._signature, self._final_labels
        weights = [] if rows.weight is None else [rows.weight]  # One that the heads share is stored once.
        is_per_head = rows.weight is not None and pytree.is_container(rows.weight)
        if is_per_head:
            weights = signature.output_structure.broadcast(rows.weight, 'weight', default=None)
        leading = conform_rows(signature, (rows.input, rows.target, rows.mask, weights, rows.valid), names)
        if weights:
            rows.weight = signature.output_structure.unflatten(weights) if is_per_head else weights[0]
        for index, leaf in enumerate(rows.input):
            if not all_finite(leaf):
                _check_finite(leaf, names.inputs[index], 'Mend the data or the function.')
        for index, target in enumerate(rows.target):
            if target is not None and not all_finite(target):
                counts = signature.heads[index].counted(rows.mask[index], rows.valid, target.shape)
                fix = 'Mend it, or leave it out with a mask.'
                _check_finite(np.where(counts, target, 0), names.targets[index], fix)
        if rows.extras is not None:
            self._check_extras(rows.extras, leading[0])
        for watch, target, mask in zip(self.illegal_targets, rows.target, rows.mask, strict=True):
            if watch.is_watching and target is not None and mask is not None:
                watch.note(target, mask, rows.valid)

    def _check_extras(self, extras: PyTree, n_rows: int) -> None:
        if any(np.shape(leaf)[:1] != (n_rows,) for leaf in pytree.leaves(extras)):
            shapes = {path: np.shape(leaf) for path, leaf in pytree.named_leaves(extras).items()}
            label = f'extras ({self._extras.names}){self._after}'
            raise UsageError(f'{label} must have {n_rows} rows, but have the shapes {shapes}.')


def _full_mask(head: HeadSignature, target: np.ndarray | None, mask: np.ndarray | None, label: str) -> Any:
    """Returns a head's mask as a real array, so that a transform can move it with the target."""
    if target is None:
        return None
    if target.shape[1:] == head.target.shape:
        leading = target.shape[:1]
        return head.neutral_mask(leading) if mask is None else head.conform_mask(mask, label, leading)
    # The transform will give the rows the signature's shape, as by adding a time axis.
    missing = len(head.target.shape) - (target.ndim - 1)
    shape = (
        target.shape if head.mask.shape == head.target.shape else target.shape[:1] + head.mask.shape[missing:]
    )
    if mask is None:
        return np.full(shape, head.mask_mode != 'add', head.mask.dtype)
    return np.broadcast_to(mask.reshape(-1, *[1] * (len(shape) - 1)), shape) if mask.ndim == 1 else mask


def _check_finite(array: np.ndarray, label: str, fix: str) -> None:
    if not all_finite(array):
        where = tuple(np.argwhere(~np.isfinite(array))[0])
        actual = 'NaN' if np.isnan(array[where]) else 'infinity'
        raise UsageError(
            f'{label} holds {actual} in row {where[0]}, where a finite number is expected. {fix}'
        )
