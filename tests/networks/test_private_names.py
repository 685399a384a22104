"""The private parts of Keras, TensorFlow and LiteRT that we use still exist, and are used in one place."""

import ast
import pathlib
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import episodic_trainer as et
from episodic_trainer.networks import keras_private
from episodic_trainer.support import tensorflow_private

pytestmark = pytest.mark.tensorflow_only
PACKAGE = pathlib.Path(et.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text('utf-8') for path in PACKAGE.rglob('*.py')}


def files_matching(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_walking_a_model():
    first, second, inputs = keras.layers.Dense(3), keras.layers.Dense(2), keras.Input((4,))
    hidden = first(inputs)
    outputs = second(hidden)
    model = keras.Model(inputs, outputs)
    assert keras_private.producer(outputs) is keras_private.node_of(outputs).operation is second
    assert keras_private.inputs_of(second)[0] is hidden
    assert keras_private.consumers(first) == {second}
    assert len(keras_private.own_trainable_weights(first)) == 2
    assert not keras_private.own_trainable_weights(model)
    assert keras_private.run_through(model, [inputs], lambda layer, x: (layer, x)[1]) is inputs

    outer = keras.Sequential([keras.Input((4,)), model])
    assert {outer, model, first, second} <= set(keras_private.all_layers(outer))
    assert model in keras_private.functional_of(outer).layers


def test_the_logits_that_keras_notes():
    logits = tf.constant([[-200.0, 0.0]])
    output, copy = keras.activations.softmax(logits), tf.constant([[0.0, 1.0]])
    assert keras_private.logits_behind(output) is logits
    assert keras_private.logits_behind(copy) is None
    keras_private.note_logits(copy, logits)
    assert keras.losses.categorical_crossentropy(tf.constant([[1.0, 0.0]]), copy).numpy() == [200]


def test_the_insides_of_a_metric():
    metric = keras.metrics.BinaryAccuracy(threshold=0.8)
    assert keras_private.metric_function(metric)(np.zeros((1, 1)), np.full((1, 1), 0.7)).numpy() == 1
    assert keras_private.metric_direction(metric) == 'max'
    assert keras_private.metric_direction(keras.metrics.MeanAbsoluteError()) == 'min'


def test_the_insides_of_an_optimizer():
    def schedule():
        return 0.25

    assert keras_private.config_of(keras.optimizers.SGD(schedule))['learning_rate'] is schedule
    optimizer = keras.optimizers.SGD(0.5, use_ema=True)
    assert keras_private.learning_rate_of(optimizer) == 0.5
    assert optimizer.variables[0] is optimizer.iterations
    assert keras_private.undecayed(optimizer, []) is None
    optimizer.exclude_from_weight_decay(var_names=['bias'])
    kernel, bias = (keras.Variable(1.0, name=name) for name in ('kernel', 'bias'))
    assert [each.name for each in keras_private.undecayed(optimizer, [kernel, bias])] == ['bias']
    optimizer.build([keras.Variable(np.ones(3))])
    assert [tuple(each.shape) for each in keras_private.average_variables(optimizer)] == [(3,)]


@pytest.mark.parametrize('module', ['constants', 'operations', 'saved_model_proto'])
def test_the_private_modules_of_tensorflow_have_what_we_call(module):
    users = [SOURCES[name] for name in files_matching(rf'tensorflow_private import .*\b{module}\b')]
    names = {name for text in users for name in re.findall(rf'\b{module}\.(\w+)', text)}
    assert names
    assert all(callable(getattr(getattr(tensorflow_private, module), name)) for name in names)


def test_the_unchecked_calls_of_tensorflow_and_litert():
    function = tf.function(lambda x: 2 * x, autograph=False).get_concrete_function(tf.TensorSpec((1,)))
    assert tensorflow_private.unchecked_call(function)(tf.constant([3.0]))[0].numpy() == [6]

    content = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    native = interpreter._interpreter
    native.SetTensor(interpreter.get_input_details()[0]['index'], np.float32([3]))
    native.Invoke()
    assert native.GetTensor(interpreter.get_output_details()[0]['index']) == [6]


def test_private_names_of_keras_are_used_in_one_module():
    tree = ast.parse(SOURCES['networks/keras_private.py'])
    words = [getattr(node, 'attr', None) or getattr(node, 'value', None) for node in ast.walk(tree)]
    names = {word for word in words if isinstance(word, str) and re.fullmatch(r'_[a-z][a-z_]*', word)}
    users = files_matching(rf"((?<!self)\.|')({'|'.join(names)})\b|keras\.src")
    assert {name for name in users if name.startswith('networks/')} == {'networks/keras_private.py'}


def test_no_import_by_name_hides_keras_or_tensorflow_from_import_linter():
    by_name = r"(LazyModule|ThreadedModule|import_module|import_extra)\(\s*'"
    assert files_matching(by_name + 'keras') == {'networks/keras_private.py', 'networks/lazy_keras.py'}
    assert files_matching(by_name + 'jax') == {'support/imports.py', 'support/lazy_jax.py'}
    assert files_matching(by_name + 'tensorflow') == {
        'support/lazy_tensorflow.py',
        'support/tensorflow_private.py',
    }
    assert not files_matching(r'(from|import) tensorflow\.')
