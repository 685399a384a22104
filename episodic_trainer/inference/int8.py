"""A LiteRT program whose large hidden layers multiply in 8 bits, and the check that it still agrees.

Each filter's weights get a scale of their own. The runtime scales a layer's input anew for each row, so
nothing is calibrated, no value is ever clipped, and a row's outputs do not depend on the rest of its batch.
"""

import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from episodic_trainer.core.errors import UsageError, counted
from episodic_trainer.core.head_kinds import BernoulliKind, CategoricalKind
from episodic_trainer.core.signatures import HeadSignature, NetworkSignature
from episodic_trainer.inference.litert_files import add_buffer, pack, schema, table, unpack
from episodic_trainer.inference.runtimes import LiteRTProgram, Program

_LEAST_PRODUCTS = 1 << 16  # For each row. In a smaller layer, rounding its input costs more than is saved.
_LEAST_ROWS = 4
_MEAN_MOVED, _MOST_MOVED, _MOST_OF_SPREAD = 0.02, 0.25, 0.05
_ILLEGAL = 1e8  # Only a masked output is larger.


class TooSmallForInt8(UsageError):
    """A model would only get slower."""


def checked_int8(signature: NetworkSignature, exact: Program, feed: list[np.ndarray]) -> LiteRTProgram:
    """Returns a program in int8, provided that it agrees with the exact one on a feed of real rows."""
    if not isinstance(exact, LiteRTProgram):
        raise UsageError(f'int8 needs LiteRT, but this predictor runs on {exact.name!r}.')
    program, size = LiteRTProgram(_quantized(exact.content)), len(feed[0])
    if size < _LEAST_ROWS:
        raise UsageError(f'int8 is checked on at least {_LEAST_ROWS} real rows, but it was given {size}.')
    for head, *outputs in zip(signature.heads, _run(exact, feed), _run(program, feed), strict=True):
        if difference := disagreement(head, *outputs):
            raise UsageError(f'On {counted(size, "real row")}, int8 disagrees with float32: {difference}.')
    return program


def int8_if_faster(signature: NetworkSignature, exact: Any, feed: list[np.ndarray]) -> LiteRTProgram:
    """Is `checked_int8` for a direct request, which a model that is too small meets as it is."""
    try:
        return checked_int8(signature, exact, feed)
    except TooSmallForInt8 as error:
        warnings.warn(f'{error} It stays in float32.', stacklevel=4)
        return exact


def _run(program: Program, feed: list[np.ndarray]) -> list[np.ndarray]:
    session = program.start()
    pieces = [session.run([x[start : start + 64] for x in feed]) for start in range(0, len(feed[0]), 64)]
    return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]


def disagreement(head: HeadSignature, exact: np.ndarray, rough: np.ndarray) -> str:
    """Says how a head's outputs in int8 are too far from the exact ones; '' if they are not."""
    is_usual = np.abs(exact) < _ILLEGAL if head.mask_mode != 'loss' else np.isfinite(exact)
    if not np.isfinite(rough[is_usual]).all() or (np.abs(rough[~is_usual]) < _ILLEGAL).any():
        return f'{head} is not finite, or not masked, in other places'
    values: Any = np.ma.array(exact, float, mask=~is_usual)
    errors = np.ma.array(rough, float, mask=~is_usual) - values
    if isinstance(head.kind, CategoricalKind | BernoulliKind):
        moved = abs(errors).sum(-1) / 2 if isinstance(head.kind, CategoricalKind) else abs(errors)
        if moved.mean() > _MEAN_MOVED or moved.max() > _MOST_MOVED:
            return (
                f'in {head}, {moved.mean():.1%} of the probability moves on average and up to '
                f'{moved.max():.1%}, where {_MEAN_MOVED:.0%} and {_MOST_MOVED:.0%} are allowed'
            )
        return ''
    bounds = getattr(head.kind, 'bounds', None)
    width = bounds[1] - bounds[0] if bounds and math.isfinite(bounds[1] - bounds[0]) else 0
    least = 0.05 * width + 1e-5 * abs(values).mean(0) + 1e-12  # A head may be all but constant.
    shares = {'over the rows': (_size(errors, 0) / np.ma.maximum(values.std(0), least)).max()}
    if values.ndim > 1 and values.shape[-1] > 1:  # Action values choose by their differences.
        gaps, own = (_size(each - each.mean(-1, keepdims=True), None) for each in (errors, values))
        shares['within a row'] = gaps / max(own, least.max())
    for where, share in shares.items():
        if share > _MOST_OF_SPREAD:
            return (
                f'{head} is off by {share:.1%} of its spread {where}, where {_MOST_OF_SPREAD:.0%} is allowed'
            )
    return ''


def _size(array: Any, axis: int | None) -> Any:
    return np.ma.sqrt((array**2).mean(axis))


def _quantized(content: bytes) -> bytes:
    model = unpack(content)
    graph = model.subgraphs[0]
    chosen = list(_large_hidden_layers(model))
    others = {index for each in graph.operators if each not in chosen for index in each.inputs.tolist()}
    if not (chosen := [each for each in chosen if each.inputs[1] not in others]):
        raise TooSmallForInt8(
            f'No hidden layer of this model takes {_LEAST_PRODUCTS:,} multiplications a row, so int8 would '
            'not be faster.'
        )
    for operator in chosen:
        code = model.operatorCodes[operator.opcodeIndex]
        is_dense = code.builtinCode == schema.BuiltinOperator.FULLY_CONNECTED
        code.version = max(code.version, 12 if is_dense else 5)  # Those that have a scale for each filter.
        if is_dense:
            operator.builtinOptions.asymmetricQuantizeInputs = True
    for tensor in {graph.tensors[each.inputs[1]]: None for each in chosen}:
        weights = model.buffers[tensor.buffer].data.view(np.float32).reshape(tensor.shape[0], -1)
        scales = np.maximum(np.abs(weights).max(1) / 127, np.float32(1e-20))
        zeros = np.zeros(len(scales), np.int64)
        tensor.type = schema.TensorType.INT8
        tensor.quantization = table('QuantizationParameters', scale=scales, zeroPoint=zeros)
        before, tensor.buffer = (
            tensor.buffer,
            add_buffer(model, np.rint(weights / scales[:, None]).astype(np.int8)),
        )
        if not any(other.buffer == before for each in model.subgraphs for other in each.tensors):
            model.buffers[before].data = None
    return pack(model)


def _large_hidden_layers(model: Any) -> Iterator[Any]:
    """Yields the convolutions and dense layers that are worth it, and that lie between two others.

    A layer that reads inputs, embeddings or a state may see features of very different sizes, which one scale
    would wipe out. One that makes a head may need all its digits.
    """
    graph, kinds = model.subgraphs[0], schema.BuiltinOperator
    codes = {each: model.operatorCodes[each.opcodeIndex].builtinCode for each in graph.operators}
    layers = [each for each, code in codes.items() if code in (kinds.CONV_2D, kinds.FULLY_CONNECTED)]
    passing = [each for each, code in codes.items() if each not in layers and code != kinds.SHAPE]
    raw = _reached(graph.inputs, [(each.inputs, each.outputs) for each in passing])
    final = _reached(graph.outputs, [(each.outputs, each.inputs) for each in reversed(passing)])
    for layer in layers:
        source, weights, result = (graph.tensors[index] for index in (*layer.inputs[:2], layer.outputs[0]))
        is_plain = (
            weights.type == schema.TensorType.FLOAT32
            and model.buffers[weights.buffer].data is not None
            and (codes[layer] != kinds.CONV_2D or source.shape[-1] == weights.shape[-1])  # Not in groups.
        )
        is_large = math.prod(map(int, [*weights.shape, *result.shape[1:-1]])) >= _LEAST_PRODUCTS
        if is_plain and is_large and layer.inputs[0] not in raw and layer.outputs[0] not in final:
            yield layer


def _reached(starts: np.ndarray, edges: Iterable[tuple[np.ndarray, np.ndarray]]) -> set[int]:
    reached = set(starts.tolist())
    for sources, targets in edges:
        if reached.intersection(sources.tolist()):
            reached.update(targets.tolist())
    return reached - {-1}  # That stands for an input that is left out.
