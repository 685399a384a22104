"""From what a user gives as a head's loss or metric, to the term that measures it."""

import functools
from typing import Any

from episodic_trainer.core.errors import UsageError, function_name
from episodic_trainer.core.signatures import HeadSignature
from episodic_trainer.networks import keras_private
from episodic_trainer.networks.heads.activations import HeadActivation, Sigmoid, Softmax, as_distribution
from episodic_trainer.networks.lazy_keras import Tensor, keras, look_up, own_layers
from episodic_trainer.networks.objective.loss_forms import declared_form, guessed_form, options_of
from episodic_trainer.networks.objective.stateful_metric import StatefulMetric
from episodic_trainer.networks.objective.terms import BatchTerm, OverlapTerm, SeparableTerm, Term, shape_of

_TINY = 1e-30


def make_loss(loss: Any, head: HeadSignature, activation: HeadActivation) -> Term:
    """Returns the term for `None`, a Keras loss or its name, or a function `(target, output)`."""
    if loss is None:
        return Term('loss', activation.loss, head, activation)
    loss = look_up(keras.losses, loss, f'The loss of {head}', 'a Keras name or a function')
    if options_of(loss).get('label_smoothing') and head.mask_mode == 'legal':
        raise UsageError(
            f'Label smoothing would train {head} towards illegal moves. Smooth its target instead.'
        )
    return _term_of('loss', loss, head, activation)


def make_metric(
    metric: Any, head: HeadSignature, activation: HeadActivation, taken: list[str]
) -> Term | StatefulMetric:
    """Takes 'accuracy', a Keras metric or its name, or a function `(target, output)`.

    `taken` are the names that the head's loss and earlier metrics have. Two lambdas, for one, share theirs.
    """
    is_accuracy = metric in ('accuracy', 'acc')
    found = is_accuracy or look_up(keras.metrics, metric, f'A metric of {head}', 'a Keras name or a function')
    name = metric if isinstance(metric, str) else getattr(found, 'name', None) or function_name(found)
    name += f'_{len(taken)}' if name in taken else ''
    direction = 'max' if is_accuracy else keras_private.metric_direction(found)
    if _is_plain_mean(found):
        found = keras_private.metric_function(found)
    term: Term | StatefulMetric
    if is_accuracy:
        term = Term(name, functools.partial(_accuracy, activation), head, activation)
    elif isinstance(found, keras.metrics.Metric):
        term = StatefulMetric(name, found, head, activation)
    else:
        term = _term_of(name, found, head, activation)
    is_loss = isinstance(found, keras.losses.Loss) or declared_form(found) is not None
    term.direction = direction or ('min' if is_loss else None)
    return term


def _is_plain_mean(metric: Any) -> bool:
    wrapper = keras.metrics.MeanMetricWrapper
    return all(getattr(type(metric), x, None) is getattr(wrapper, x) for x in ('update_state', 'result'))


def _accuracy(activation: HeadActivation, target: Tensor, logits: Tensor) -> Tensor:
    ops = keras.ops
    output = activation.activate(logits)
    if isinstance(activation, Sigmoid) or len(output.shape) < 2 or output.shape[-1] == 1:
        return ops.cast((output > 0.5) == (target > 0.5), 'float32')
    target = as_distribution(target, output)
    at_choice = ops.sum(target * ops.one_hot(ops.argmax(output, -1), output.shape[-1]), -1)
    return ops.cast(at_choice >= ops.max(target, -1), 'float32')


def _term_of(name: str, loss: Any, head: HeadSignature, activation: HeadActivation) -> Term:
    """Adapts a function of `(target, output)` to logits, undoing any mean over the last axis."""
    ops = keras.ops
    is_reduced_here = (
        isinstance(loss, keras.losses.Loss) and type(loss).__call__ is keras.losses.Loss.__call__
    )
    function = loss.call if is_reduced_here else loss
    from_logits = options_of(loss).get('from_logits', False)
    illegal_output = _TINY if isinstance(activation, Softmax | Sigmoid) else None

    def output_of(logits: Tensor) -> Tensor:
        """Gives illegal elements an output that adds no loss, in place of -1e9 or a 0 under a log."""
        output = logits if from_logits else activation.activate(logits)
        if head.mask_mode != 'legal' or from_logits or illegal_output is None:
            return output
        harmless = ops.where(logits < own_layers.ILLEGAL / 2, illegal_output, output)
        if keras_private.logits_behind(output) is not None:
            keras_private.note_logits(harmless, logits)
        return harmless

    def whole(target: Tensor, logits: Tensor) -> Tensor:
        return ops.cast(function(target, output_of(logits)), 'float32')

    def by_element(target: Tensor, logits: Tensor) -> Tensor:
        if from_logits or isinstance(activation, Sigmoid):  # Keras then finds the logits behind the sigmoid.
            values = whole(target[..., None], logits[..., None])
        else:
            values = ops.cast(function(target[..., None], output_of(logits)[..., None]), 'float32')
        return values[..., 0] if len(values.shape) > len(target.shape) else values

    declared = declared_form(loss)
    form = declared or guessed_form(whole, by_element, head, activation)
    if illegal_output is None and not form.reads_scores:
        illegal_output = 0.0
    of = (head, activation)
    is_like_output = head.target.shape == head.output.shape
    if declared and form.is_elementwise and is_like_output:
        term = Term(name, by_element, *of)
        term.summed_rank = max(len(head.target.shape), 1)
    elif form.is_overlap and is_like_output:
        term = OverlapTerm(name, function, output_of, *of)
    elif len(shape := shape_of(name, whole, *of)) > len(head.target.shape):
        term = Term(name, whole, *of)
    elif form.is_elementwise and is_like_output and head.target.shape[-1:] != (1,):
        term = SeparableTerm(name, whole, by_element, *of)
    else:
        term = Term(name, whole, *of) if shape else BatchTerm(name, whole, *of)
    term.reads_labels = form.reads_labels
    term.reduction = loss.reduction if is_reduced_here else None
    return term
