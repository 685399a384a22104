"""Comparing a network's outputs with their targets, on a few rows."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from episodic_trainer.core import pytree
from episodic_trainer.core.batches import Batch
from episodic_trainer.core.head_kinds import (
    ActionValueKind,
    BernoulliKind,
    CategoricalKind,
    NormalKind,
    ValueKind,
)
from episodic_trainer.core.protocols import Predicts
from episodic_trainer.core.signatures import STATE, HeadSignature
from episodic_trainer.networks.objective.forward_pass import are_windows
from episodic_trainer.networks.readings import HeadTraits
from episodic_trainer.runs.vitals import measures
from episodic_trainer.runs.vitals.record import NotDistribution, Unreachable

_SLACK = 0.02  # How far a target may lie beyond a bound, as a share of the range.
_TOO_MANY = 0.05  # The share of targets beyond that which matters.


@dataclasses.dataclass
class HeadRows:
    """A head's `[N, ...]` outputs, with the targets and the masks of those rows."""

    head: HeadSignature
    traits: HeadTraits
    outputs: np.ndarray
    given: np.ndarray
    mask: np.ndarray | None
    valid: np.ndarray | None

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """The targets, with labels made one-hot."""
        if not self.head.has_labels or isinstance(self.head.kind, NormalKind):
            return self.given
        labels = self.given.reshape(*self.outputs.shape[:-1], 1)
        return (labels == np.arange(self.outputs.shape[-1])).astype(float)

    @functools.cached_property
    def counted(self) -> np.ndarray:
        """Which elements of `targets` are trained on."""
        return self.head.counted(self.mask, self.valid, self.targets.shape)

    @property
    def legal(self) -> np.ndarray | None:
        """Where the mask lets the output be more than nothing, if it changes outputs."""
        if self.mask is None or self.head.mask_mode == 'loss':
            return None
        return self.mask if self.head.mask_mode == 'legal' else self.mask > -1e4

    @property
    def _is_comparable(self) -> bool:
        """Whether the outputs are predictions of `targets`, element by element."""
        kind = self.head.kind
        is_plain = kind is None or isinstance(kind, ValueKind | BernoulliKind | CategoricalKind)
        is_alike = self.targets.shape == self.outputs.shape
        if self.head.has_labels and not isinstance(kind, CategoricalKind):
            return False
        return self.traits.fits_targets and is_plain and is_alike and bool(self.counted.any())

    def explained_variance(self) -> float | None:
        if isinstance(self.head.kind, ActionValueKind):
            values = self.head.kind.value_of(self.outputs, self.given[:, 1:])
            return measures.explained_variance(self.given[:, 0], values, self.counted[:, 0])
        if isinstance(self.head.kind, NormalKind) and self.outputs[:, 0].shape == self.targets.shape:
            return measures.explained_variance(self.targets, self.outputs[:, 0], self.counted)
        if not self._is_comparable:
            return None
        legal = self.legal if isinstance(self.head.kind, CategoricalKind) else None
        return measures.explained_variance(self.targets, self.outputs, self.counted, legal)

    def entropy(self) -> float | None:
        """Returns the mean entropy of one choice or one element, if the outputs are distributions."""
        real = slice(None) if self.valid is None else self.valid
        outputs, kind = self.outputs[real].astype(float), self.head.kind
        if not outputs.size or outputs.ndim < 2:
            return None
        if isinstance(kind, NormalKind):
            return float(measures.normal_entropy(outputs[:, 1]).mean())
        if isinstance(kind, BernoulliKind):
            outputs = np.stack([outputs, 1 - outputs], -1)
        elif isinstance(kind, ValueKind) and (self.head.stated or not self.traits.fits_targets):
            if not self._has_distributions_as_targets():
                return None
            outputs = measures.softmax(outputs)
        return float(measures.entropy(outputs).mean()) if measures.are_distributions(outputs) else None

    def _has_distributions_as_targets(self) -> bool:
        if self.targets.shape != self.outputs.shape or self.targets.ndim < 2:
            return False
        rows = self.targets[self.counted.any(-1)]
        return bool(rows.size) and measures.are_distributions(rows)

    def not_distribution(self, network: str) -> NotDistribution | None:
        """Describes a head 'policy' that is fitted to distributions, without being one or their logits."""
        is_declared = isinstance(self.head.kind, CategoricalKind) or type(self.head.stated) is ValueKind
        if self.head.path != 'policy' or is_declared or not self.traits.fits_targets:
            return None
        outputs = self.outputs if self.legal is None else np.where(self.legal, self.outputs, 0)
        if not self._has_distributions_as_targets() or not np.isfinite(outputs).all():
            return None
        if self.traits.activation not in ('linear', 'sigmoid') and measures.are_distributions(outputs):
            return None
        sums = outputs.sum(-1)
        return NotDistribution(network, self.traits.activation, float(sums.min()), float(sums.max()))

    def unreachable(self, network: str) -> Unreachable | None:
        """Describes the targets that lie well beyond the head's bounds, if there are many."""
        # Cross-entropy learns from a policy's counts or weighted choices as well as from its probabilities.
        if not self._is_comparable or (
            self.head.path == 'policy' and isinstance(self.head.kind, CategoricalKind)
        ):
            return None
        targets, (low, high) = self.targets[self.counted].astype(float), self.traits.bounds
        sizes, is_unknown = np.abs(self.outputs), self.head.kind is None and not self.traits.activation
        if is_unknown and sizes.max() <= 1 and np.median(sizes) > 0.99:  # A user's own last layer, saturated.
            low, high = -1.0, 1.0
        slack = _SLACK * (high - low if math.isfinite(high - low) else np.abs(targets).max())
        share = float(np.mean((targets < low - slack) | (targets > high + slack)))
        if share < _TOO_MANY:
            return None
        bounds = [each if math.isfinite(each) else None for each in (low, high)]
        extremes = float(targets.min()), float(targets.max())
        return Unreachable(
            network, self.head.path, self.traits.activation, bounds[0], bounds[1], *extremes, share
        )

    def is_constant(self) -> bool | None:
        """Says whether all rows have one output. `None` if their targets or their masks leave that open."""
        targets = self.targets[self.counted]
        if not targets.size or targets.min() == targets.max():
            return None
        if self.legal is not None and (self.legal != self.legal[0]).any():
            return None
        return bool((np.ptp(self.outputs, axis=0) <= 1e-6 * np.abs(self.outputs).max(0)).all())


def head_rows(network: Predicts, traits: list[HeadTraits], batch: Batch) -> list[HeadRows]:
    """Runs a network on rows or windows, and returns what each head with a target made of their steps."""
    signature = network.signature
    structure, inputs = signature.output_structure, signature.input_structure.flatten(batch.input)
    leading = signature.leading_axes(inputs, batch.valid)
    targets = structure.broadcast(batch.target, 'target')
    masks = [
        None if mask is None else head.conform_mask(mask, 'mask', leading)
        for head, mask in zip(
            signature.heads, structure.broadcast(batch.mask, 'mask', default=None), strict=True
        )
    ]
    acting = [
        None if head.mask_mode == 'loss' else mask for head, mask in zip(signature.heads, masks, strict=True)
    ]
    valid = batch.valid
    if are_windows(signature, inputs):
        outputs = _along_windows(network, inputs, acting, leading[1])
        outputs, targets, masks, valid = pytree.tree_map(_folded, (outputs, targets, masks, valid))
    else:
        outputs = _predict(network, inputs, acting)
    parts = zip(signature.heads, traits, outputs, targets, masks, strict=True)
    return [HeadRows(*each, valid) for each in parts if each[3] is not None]


def _predict(network: Predicts, inputs: list[np.ndarray], masks: list[Any]) -> list[np.ndarray]:
    heads = network.signature.output_structure
    given = heads.unflatten(masks) if pytree.leaves(masks) else None
    outputs = network.predict(network.signature.input_structure.unflatten(inputs), given)
    return [*map(np.asarray, heads.flatten(outputs))]


def _along_windows(
    network: Predicts, inputs: list[np.ndarray], masks: list[Any], length: int
) -> list[np.ndarray]:
    """Returns `[B, L, ...]` outputs. A recurrent state is carried from step to step."""
    signature, inputs, steps = network.signature, list(inputs), []
    for time in range(length):
        pairs = zip(inputs, signature.inputs, strict=True)
        now = [rows[:, time] if rows.ndim == len(leaf.shape) + 2 else rows for rows, leaf in pairs]
        steps.append(_predict(network, now, pytree.take(masks, (slice(None), time))))
        if signature.is_recurrent:
            state = steps[-1][signature.output_structure.paths.index(STATE)]
            inputs[signature.input_structure.paths.index(STATE)] = state
    return [np.stack(each, 1) for each in zip(*steps, strict=True)]


def _folded(windows: np.ndarray) -> np.ndarray:
    return windows.reshape(-1, *windows.shape[2:])
