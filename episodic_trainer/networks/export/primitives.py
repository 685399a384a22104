"""JAX's primitives in TensorFlow. A rule takes operands, options, and the output's shape and dtype."""

import functools
import math
import operator
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from episodic_trainer.networks.lazy_keras import Tensor
from episodic_trainer.support.lazy_tensorflow import tf

Rule = Callable[..., Any]


def _same(name: str, *options: str) -> Rule:
    """Returns the rule that calls this function of TensorFlow's, with these options after the operands."""
    return lambda *operands, **given: operator.attrgetter(name)(tf)(*operands, *(given[x] for x in options))


def _require(holds: object, what: str) -> None:
    if not holds:
        raise NotImplementedError(f"JAX's {what} has no conversion")


def _transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else tf.transpose(x, list(order))


def _moved(x: Tensor, axis: int, place: int) -> Tensor:
    order = list(range(x.shape.rank))
    order.insert(place % len(order), order.pop(axis))
    return _transposed(x, order)


def _reshape(x: Tensor, shape: Sequence[int], **_: Any) -> Tensor:
    return tf.reshape(x, [max(size, -1) for size in shape])


def _broadcast(x: Tensor, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Tensor:
    """Only adds axes. `Recording` fills them where it must."""
    x = _transposed(x, np.argsort(broadcast_dimensions).tolist()) if x.shape.rank else x
    if x.shape.rank in (0, len(shape)):
        return x
    if tf.is_symbolic_tensor(x) and x.op.type in ('Max', 'Sum'):  # So that LiteRT recognises a softmax.
        source, axes = x.op.inputs[0], np.ravel(tf.get_static_value(x.op.inputs[1])).tolist()
        if (
            sorted([*axes, *broadcast_dimensions]) == list(range(len(shape)))
            and x.shape.rank < source.shape.rank
        ):
            return (tf.reduce_max if x.op.type == 'Max' else tf.reduce_sum)(source, axes, keepdims=True)
    sizes = dict(zip(sorted(broadcast_dimensions), x.shape, strict=True))
    return tf.reshape(x, [sizes.get(axis, 1) or -1 for axis in range(len(shape))])


def _maximum(x: Tensor, y: Tensor, **_: Any) -> Tensor:
    """Spells out a ReLU, which LiteRT joins to the layer before it."""
    for bound, other in ((x, y), (y, x)):
        value = tf.get_static_value(bound) if bound.shape.rank == 0 and bound.dtype.is_floating else None
        if value in (0, -np.inf):
            return other if value else tf.nn.relu(other)
    return tf.maximum(x, y)


def _divide(x: Tensor, y: Tensor, **_: Any) -> Tensor:
    return x / y if x.dtype.is_floating else tf.sign(x) * tf.sign(y) * (tf.abs(x) // tf.abs(y))


def _power(x: Tensor, y: int, **_: Any) -> Tensor:
    product = functools.reduce(operator.mul, [x] * abs(y)) if y else tf.ones_like(x)
    return 1 / product if y < 0 else product


def _round(x: Tensor, rounding_method: str, **_: Any) -> Tensor:
    return tf.round(x) if rounding_method == 'TO_NEAREST_EVEN' else tf.sign(x) * tf.floor(tf.abs(x) + 0.5)


def _shift_right(x: Tensor, places: Tensor, **_: Any) -> Tensor:
    """Knows only the shift that reads a float's sign, which Keras's `argmax` makes."""
    _require(
        tf.is_symbolic_tensor(x) and x.op.type == 'Bitcast' and tf.get_static_value(places) == 31, 'shift'
    )
    return -tf.cast(x.op.inputs[0] < 0, x.dtype)


def _select(which: Tensor, *cases: Tensor, **_: Any) -> Tensor:
    if which.dtype == tf.bool:
        return tf.where(which, cases[1], cases[0])
    return functools.reduce(lambda x, i: tf.where(which == i, cases[i], x), range(1, len(cases)), cases[0])


def _dot(x: Tensor, y: Tensor, dimension_numbers: Any, dtype: str, **_: Any) -> Tensor:
    (x_summed, y_summed), (x_shared, y_shared) = dimension_numbers
    x, y = tf.cast(x, dtype), tf.cast(y, dtype)
    if len(x_summed) == 1 and not x_shared:  # LiteRT's converter crashes on such an einsum, as in resizing.
        if y.shape.rank == 2 <= x.shape.rank:
            return tf.matmul(_moved(x, x_summed[0], -1), _moved(y, y_summed[0], 0))
        if x.shape.rank == 2 < y.shape.rank:
            return _moved(tf.matmul(_moved(y, y_summed[0], -1), _moved(x, x_summed[0], 0)), -1, 0)
    ours, theirs = string.ascii_lowercase[: x.shape.rank], list(string.ascii_lowercase[13:][: y.shape.rank])
    for axis, other in zip((*x_summed, *x_shared), (*y_summed, *y_shared), strict=True):
        theirs[other] = ours[axis]
    kept = [
        *(ours[axis] for axis in x_shared),
        *(x for x in ours if x not in theirs),
        *(letter for letter in theirs if letter not in ours),
    ]
    return tf.einsum(f'{ours},{"".join(theirs)}->{"".join(kept)}', x, y)


def _pad(x: Tensor, value: Any, padding_config: Any, **_: Any) -> Tensor:
    for axis, (low, high, between) in enumerate(padding_config):
        if between or min(low, high) < 0:  # Each place is fetched, and the filling from just past the end.
            size, stride = x.shape[axis], between + 1
            places = np.arange(-low, (size - 1) * stride + 1 + high)
            is_kept = (places % stride == 0) & (places >= 0) & (places < size * stride)
            x = tf.pad(x, [(0, int(i == axis)) for i in range(x.shape.rank)], constant_values=value)
            x = tf.gather(x, np.where(is_kept, places // stride, size).astype(np.int32), axis=axis)
    plain = [
        (0, 0) if between or min(low, high) < 0 else (low, high) for low, high, between in padding_config
    ]
    return tf.pad(x, plain, constant_values=value) if np.any(plain) else x


def _padded(x: Tensor, value: float, spans: Any, strides: Any, padding: Any) -> tuple[Tensor, str]:
    """Returns a channels-last `x`, and the name of the padding that is left to do."""
    totals = [max(k - (n % s or s), 0) for n, k, s in zip(x.shape[1:-1], spans, strides, strict=True)]
    if np.any(padding) and list(padding) == [(total // 2, total - total // 2) for total in totals]:
        return x, 'SAME'
    return _pad(x, value, [(0, 0, 0), *((*pair, 0) for pair in padding), (0, 0, 0)]), 'VALID'


def _convolve(x: Tensor, kernel: Tensor, **options: Any) -> Tensor:
    _require(options['batch_group_count'] == 1, 'convolution over groups of rows')
    source, weights, result = options['dimension_numbers']
    x = _transposed(x, [source[0], *source[2:], source[1]])
    kernel = _transposed(kernel, [*weights[2:], weights[1], weights[0]])
    x = _pad(x, 0, [(0, 0, each - 1) for each in (1, *options['lhs_dilation'], 1)])
    strides, dilations = list(options['window_strides']), list(options['rhs_dilation'])
    spans = [(size - 1) * each + 1 for size, each in zip(kernel.shape, dilations, strict=False)]
    x, padding = _padded(x, 0, spans, strides, options['padding'])
    if options['feature_group_count'] == x.shape[-1] > 1 and len(strides) == 2:
        kernel = tf.reshape(kernel, [*kernel.shape[:2], x.shape[-1], -1])
        x = tf.nn.depthwise_conv2d(x, kernel, [1, *strides, 1], padding, dilations=dilations)
    else:
        x = tf.nn.convolution(x, kernel, strides, padding, dilations=dilations)
    return _transposed(x, np.argsort([result[0], *result[2:], result[1]]).tolist())


def _pool(
    x: Tensor, is_max: bool, window_dimensions: Any, window_strides: Any, padding: Any, **options: Any
) -> Tensor:
    ends = [each[end] for each in (window_dimensions, window_strides) for end in (0, -1)]
    _require({*ends, *options['base_dilation'], *options['window_dilation']} == {1}, 'pooling of this kind')
    spans, strides, padding = window_dimensions[1:-1], window_strides[1:-1], padding[1:-1]
    if is_max:
        x, rest = _padded(x, float(np.finfo(np.float32).min), spans, strides, padding)
        return tf.nn.max_pool(x, spans, strides, rest)
    x = _pad(x, 0, [(0, 0, 0), *((*pair, 0) for pair in padding), (0, 0, 0)])
    return tf.nn.avg_pool(x, spans, strides, 'VALID') * math.prod(spans)


def _slice(x: Tensor, start_indices: Any, limit_indices: Any, strides: Any = None, **_: Any) -> Tensor:
    _require(min(start_indices, default=0) >= 0, 'slice along the batch')
    parts = zip(start_indices, limit_indices, strides or [1] * len(start_indices), strict=True)
    return x[tuple(slice(start, None if end < 0 else end, stride) for start, end, stride in parts)]


def _dynamic_slice(x: Tensor, *starts: Any, slice_sizes: Sequence[int], **_: Any) -> Tensor:
    fixed = [tf.get_static_value(each) for each in starts]
    _require(None not in fixed, 'slice at a computed place')
    triples = zip(fixed, x.shape, slice_sizes, strict=True)
    begins = [0 if whole is None else int(np.clip(start, 0, whole - size)) for start, whole, size in triples]
    return _slice(x, begins, [*map(operator.add, begins, slice_sizes)])


def _gather(
    x: Tensor, indices: Tensor, dimension_numbers: Any, slice_sizes: Any, shape: Any, **options: Any
) -> Tensor:
    offsets, collapsed, indexed, shared, shared_by_indices = dimension_numbers
    fixed, starts = tf.get_static_value(indices), [0] * x.shape.rank
    is_slice = indices.shape.rank == 1 and fixed is not None
    columns = [] if is_slice else [column for column, axis in enumerate(indexed) if slice_sizes[axis] == 1]
    for column, axis in enumerate(indexed):
        if column not in columns:  # Along this axis it takes a slice, which must be the same for all.
            _require(fixed is not None and not np.ptp(fixed[..., column]), 'gathering of windows')
            starts[axis] = fixed[..., column].flat[0]
    indexed = [indexed[column] for column in columns]
    rest = [axis for axis in range(x.shape.rank) if axis not in (*indexed, *shared)]
    sizes = [slice_sizes[axis] if axis in rest else x.shape[axis] or -1 for axis in range(x.shape.rank)]
    x = _dynamic_slice(x, *map(tf.constant, starts), slice_sizes=sizes)
    if is_slice:
        return _reshape(x, shape)
    if fixed is not None:
        indices = tf.constant(fixed[..., columns])
    if options['mode'] == 'CLIP':
        indices = tf.clip_by_value(indices, 0, [x.shape[axis] - 1 for axis in indexed])
    order = [*shared_by_indices, *(i for i in range(indices.shape.rank - 1) if i not in shared_by_indices)]
    x, indices = _transposed(x, [*shared, *indexed, *rest]), _transposed(indices, [*order, len(order)])
    if len(indexed) == 1:
        x = tf.gather(x, tf.squeeze(indices, -1), axis=len(shared), batch_dims=len(shared))
    else:
        x = tf.gather_nd(x, indices, len(shared))
    places = [axis for axis in range(len(shape)) if axis not in offsets]
    kept = dict(zip((i for i in range(len(starts)) if i not in (*collapsed, *shared)), offsets, strict=True))
    x = _transposed(
        x, np.argsort([*(places[axis] for axis in order), *(kept[axis] for axis in rest)]).tolist()
    )
    return x if x.shape.rank == len(shape) else _reshape(x, shape)


def _iota(shape: Sequence[int], dtype: str, dimension: int, **_: Any) -> Tensor:
    _require(shape[dimension] >= 0, 'counting of rows')
    sizes = [size if axis == dimension else 1 for axis, size in enumerate(shape)]
    return tf.constant(np.arange(shape[dimension]).astype(dtype).reshape(sizes))


_SAME_NAMES = 'abs acos asin atan atan2 ceil cos cosh erf erfc exp expm1 floor is_finite log log1p pow rsqrt'
_OTHER_NAMES = {
    'add_any': 'add',
    'sub': 'subtract',
    'mul': 'multiply',
    'neg': 'negative',
    'min': 'minimum',
    'logistic': 'sigmoid',
    'eq': 'equal',
    'ne': 'not_equal',
    'lt': 'less',
    'le': 'less_equal',
    'gt': 'greater',
    'ge': 'greater_equal',
    'lt_to': 'less',
    'le_to': 'less_equal',
    'and': 'logical_and',
    'or': 'logical_or',
    'xor': 'logical_xor',
    'not': 'logical_not',
}

BROADCASTING: dict[str, Rule] = {
    **{
        name: _same(f'math.{name}')
        for name in f'{_SAME_NAMES} add sign sin sinh sqrt square tan tanh'.split()
    },
    **{name: _same(f'math.{other}') for name, other in _OTHER_NAMES.items()},
    **dict.fromkeys(('copy', 'name', 'stop_gradient'), lambda x, **_: x),
    'bitcast_convert_type': _same('bitcast', 'dtype'),
    'broadcast_in_dim': _broadcast,
    'clamp': lambda low, x, high, **_: tf.minimum(tf.maximum(x, low), high),
    'convert_element_type': _same('cast', 'dtype'),
    'div': _divide,
    'integer_pow': _power,
    'max': _maximum,
    'rem': lambda x, y, **_: tf.sign(x) * (tf.abs(x) % tf.abs(y)),
    'round': _round,
    'select_n': _select,
    'shift_right_arithmetic': _shift_right,
}
"""The rules whose operands may have size 1 along axes that they are still to be broadcast along."""

SHAPED: dict[str, Rule] = {
    **{f'reduce_{name}': _same(f'reduce_{name}', 'axes') for name in ('sum', 'prod', 'max', 'min')},
    'reduce_and': _same('reduce_all', 'axes'),
    'reduce_or': _same('reduce_any', 'axes'),
    'argmax': lambda x, axes, dtype, **_: tf.argmax(x, axes[0], dtype),
    'argmin': lambda x, axes, dtype, **_: tf.argmin(x, axes[0], dtype),
    'concatenate': lambda *parts, dimension, **_: tf.concat(parts, dimension),
    'conv_general_dilated': _convolve,
    'cumsum': lambda x, axis, reverse, **_: tf.cumsum(x, axis, reverse=reverse),
    'dot_general': _dot,
    'dynamic_slice': _dynamic_slice,
    'gather': _gather,
    'iota': _iota,
    'pad': _pad,
    'reduce_window_max': functools.partial(_pool, is_max=True),
    'reduce_window_sum': functools.partial(_pool, is_max=False),
    'reshape': lambda x, shape, dimensions, **_: _reshape(_transposed(x, dimensions or ()), shape),
    'rev': _same('reverse', 'dimensions'),
    'slice': _slice,
    'split': lambda x, sizes, axis, **_: tf.split(x, [*map(int, sizes)], axis),
    'squeeze': _reshape,
    'stack': lambda *parts, axis, **_: tf.stack(parts, axis),
    'tile': _same('tile', 'reps'),
    'transpose': _same('transpose', 'permutation'),
    'unstack': lambda x, axis, **_: tf.unstack(x, axis=axis),
}
