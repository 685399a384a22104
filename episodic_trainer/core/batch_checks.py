"""The check of a batch against a signature, for rows that are stored and for rows that are trained on."""

from typing import Any, NamedTuple

from episodic_trainer.core.signatures import NetworkSignature, conform_weight


class LeafLabels(NamedTuple):
    """What messages call each leaf of a batch, in the signature's order."""

    inputs: list[str]
    targets: list[str]
    masks: list[str]
    weights: list[str]


class Rows(NamedTuple):
    """A batch as lists in the signature's order, of arrays or of tensors. Absent ones are `None`."""

    inputs: list[Any]
    targets: list[Any]
    masks: list[Any]
    weights: list[Any]
    valid: Any
    extras: Any = None  # Only for a `loss_fn`.

    @property
    def size(self) -> int:
        return len(self.inputs[0])


def conform_rows(signature: NetworkSignature, rows: tuple[Any, ...], labels: LeafLabels) -> tuple[int, ...]:
    """Checks the shapes of `Rows`, or of a tuple of its fields, and gives them their dtypes in place.

    Returns:
        Their leading axes: `(B,)`, or `(B, L)` for windows of steps.
    """
    inputs, targets, masks, weights, valid = rows[:5]
    leading = signature.leading_axes(inputs, valid)
    for index, leaf in enumerate(signature.inputs):
        axes = leading if valid is None else signature.input_axes(index, leading)
        inputs[index] = leaf.conform(inputs[index], labels.inputs[index], axes)
    for index, head in enumerate(signature.heads):
        if targets[index] is not None:
            targets[index] = head.target.conform(targets[index], labels.targets[index], leading)
        if masks[index] is not None:
            masks[index] = head.conform_mask(masks[index], labels.masks[index], leading)
    for index, weight in enumerate(weights):
        if weight is not None:
            weights[index] = conform_weight(weight, labels.weights[index], leading, valid)
    return leading
