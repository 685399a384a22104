"""Noticing a 'legal' mask that rules out every target, as an inverted one does."""

import warnings

import numpy as np

from episodic_trainer.core.head_kinds import CategoricalKind
from episodic_trainer.core.signatures import HeadSignature


class IllegalTargets:
    """Watches a head until one of its rows has a target on a legal move, or one that is not probabilities.

    Single rows prove nothing, because records may hold illegal moves that were played on purpose.

    Attributes:
        is_watching: Whether `note` still needs to see the head's rows.
    """

    def __init__(self, head: HeadSignature, label: str, has_mask: bool) -> None:
        self._head, self._label, self._has_illegal_rows = head, label, False
        self.is_watching = (
            has_mask
            and head.mask_mode == 'legal'
            and isinstance(head.kind, CategoricalKind | None)
            and head.output.shape[-1:] > (1,)
            and (head.has_labels or head.target.shape == head.output.shape)
        )

    def note(self, target: np.ndarray, legal: np.ndarray, valid: np.ndarray | None = None) -> None:
        """Looks at checked rows. Padding, and rows without a legal move or a target, say nothing."""
        if not np.count_nonzero(legal):
            return
        if self._head.has_labels:
            target = target.reshape(*legal.shape[:-1], 1) == np.arange(legal.shape[-1])
        counts = legal.any(-1) & target.any(-1) & self._head.counted(None, valid, legal.shape[:-1])
        target, legal = target[counts], legal[counts]
        are_probabilities = ((target >= 0) & (target <= 1)).all() and np.allclose(
            target.sum(-1), 1, atol=0.01
        )
        self.is_watching = bool(are_probabilities and not target[legal].any())
        self._has_illegal_rows |= len(target) > 0

    def warn(self) -> None:
        """Warns, once, if all the targets so far lie on illegal moves."""
        if self.is_watching and self._has_illegal_rows:
            self.is_watching = False
            warnings.warn(
                f'{self._label} marks every move that the targets choose as illegal, so this head learns '
                "nothing from them, even if its loss is 0. Is the mask inverted? A 'legal' mask is 1 or True "
                'for the legal moves.',
                stacklevel=3,
            )
