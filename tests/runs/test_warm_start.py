"""A new network takes what matches from an old one, and nothing else."""

import functools
import pathlib
import shutil

import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core.pictures import detecting_channels

RELEASED = pathlib.Path(__file__).parents[1] / 'released/files_f7bad19/runs'
ROWS = np.random.default_rng(0).normal(5, 3, size=(16, 3)).astype('f')


def build(heads, inputs='x', seed=0, model_fn=et.mlp, options=None, **model_options):
    """Everything is 3 wide unless `heads` says otherwise, so that shapes tell no layers apart."""
    sizes = heads if isinstance(heads, dict) else dict.fromkeys(heads, 3)
    signature = et.NetworkSignature(
        {name: et.TensorSignature((3,)) for name in inputs},
        {name: et.TensorSignature((size,)) for name, size in sizes.items()},
    )
    if model_fn is et.mlp:
        model_fn = functools.partial(et.mlp, **{'hidden_sizes': (3, 3), 'activation': 'tanh'} | model_options)
    return et.KerasNetwork(signature, model_fn=model_fn, seed=seed, jit_compile=False, **options or {})


def towers(signature):
    inputs = et.make_inputs(signature.input)
    features = [keras.layers.Dense(3)(each) for each in inputs.values()]
    shared = keras.Sequential([keras.layers.Dense(3), keras.layers.Dense(3)])(
        keras.layers.Concatenate()(features)
    )
    hidden = {head: keras.layers.Dense(3)(shared) for head in signature.output}
    heads, masks = et.make_output_heads(hidden, signature)
    return keras.Model((inputs, masks), heads)


class Subclassed(keras.Model):
    def __init__(self, signature):
        super().__init__()
        self.ends = {head: keras.layers.Dense(3) for head in signature.output}
        self.torso = keras.layers.Dense(3)

    def call(self, inputs):
        return {head: end(self.torso(inputs['x'])) for head, end in self.ends.items()}


def assert_same(first, second, heads):
    ours, theirs = first.predict({'x': ROWS}), second.predict({'x': ROWS})
    for head in heads:
        np.testing.assert_allclose(ours[head], theirs[head], 1e-4, 1e-4)


@pytest.mark.parametrize(
    ('model_fn', 'old', 'now', 'new'),
    [
        (et.mlp, 'b', 'abc', ['heads/a', 'heads/c']),
        (et.mlp, 'abc', {'b': 5, 'c': 3}, ['heads/b']),
        (towers, 'bc', 'ac', ['hidden/a/dense_1', 'heads/a']),
        (Subclassed, 'bc', 'ac', ['ends/a']),
    ],
)
def test_other_heads_shift_nothing(model_fn, old, now, new, tmp_path):
    source, network = build(old, model_fn=model_fn), build(now, seed=1, model_fn=model_fn)
    source.save(tmp_path / 'old.ckpt')
    assert list(et.warm_start(network, tmp_path / 'old.ckpt').new) == new
    assert_same(network, source, [head for head in now if head in old and f'heads/{head}' not in new])


def test_a_head_of_another_name_takes_only_the_hidden_layers():
    assert et.warm_start(build('b'), build('a')).taken == ['hidden/dense_1', 'hidden/dense_2']


def test_other_inputs_shift_nothing():
    assert et.warm_start(build('a', 'wx'), build('a', 'xy')).new == {
        'hidden/dense_1': 'it reads other inputs'
    }
    source, network = build('a', 'xy', model_fn=towers), build('a', 'wx', 1, towers)
    assert list(et.warm_start(network, source).new) == ['hidden/dense_1', 'hidden/dense_3']
    towers_of_x = [
        next(
            each
            for each in model.layers
            if isinstance(each, keras.layers.Dense) and each.input is model.input[0]['x']
        )
        for model in (source.model, network.model)
    ]
    np.testing.assert_array_equal(*(each.kernel.numpy() for each in towers_of_x))


def test_it_predicts_as_the_old_predictor_and_keeps_the_scaling(tmp_path):
    def scaled(seed, **activations):
        options = {'normalize_inputs': True, 'optimizer': keras.optimizers.Adam(0.1, use_ema=True)}
        return build('abc', seed=seed, options=options, output_activation=activations)

    source = scaled(0, a=et.Standardized(100, 10), b=et.Standardized([1, 2, 3], [4, 5, 6]))
    source.observe_inputs({'x': ROWS})
    source.train(lambda: [({'x': ROWS}, dict.fromkeys('abc', ROWS))] * 3, 3)
    shared = et.Standardized(-7, 2)
    network = scaled(1, a=shared, c=shared)
    et.warm_start(network, source, freeze='dense_1')
    network.observe_inputs({'x': ROWS + 50})
    network.save(tmp_path / 'new.ckpt')
    resumed = scaled(2, a=shared, c=shared)
    resumed.set_state(network.get_state())
    resumed.observe_inputs({'x': ROWS + 50})
    expected = source.predictor()
    for each in (network, network.predictor(), resumed, et.load_network(tmp_path / 'new.ckpt')):
        assert_same(each, expected, 'abc')
    assert len(resumed.model.trainable_weights) == len(source.model.trainable_weights) - 2


def test_an_adapted_normalization_comes_along():
    def model_fn(signature, data):
        inputs, layer = et.make_inputs(signature.input), keras.layers.Normalization()
        layer.adapt(data)
        heads, masks = et.make_output_heads(layer(inputs['x']), signature)
        return keras.Model((inputs, masks), heads)

    source, network = (build('a', model_fn=functools.partial(model_fn, data=x)) for x in (ROWS, 9 * ROWS))
    et.warm_start(network, source)
    assert_same(network, source, 'a')


def test_mistakes_change_nothing():
    network = build('a')
    before = network.params
    for source, freeze, message in [
        (build('a', seed=1), 'torso', 'matches no layer.*hidden/dense_1, hidden/dense_2, heads/a'),
        (build('a', seed=1), '*', 'nothing to train'),
        (build('a', hidden_sizes=(4, 4)), (), r'No layer of the source matches.*\(3, 4\) in the source'),
        (build('a', options={'normalize_inputs': True}), (), 'normalize_inputs on'),
    ]:
        with pytest.raises(et.UsageError, match=message):
            et.warm_start(network, source, freeze=freeze)
    assert all(map(np.array_equal, network.params, before))


def test_several_networks_of_the_release():
    et.load_config([str(RELEASED / 'world_model/config.gin')])
    old = {name: et.load_network(RELEASED / 'world_model', name) for name in ('agent', 'model')}
    new = {name: et.Experiment().build_network(each.signature, name) for name, each in old.items()}
    started = et.warm_start(new, RELEASED / 'world_model', freeze='model/hidden')
    assert not started.new
    assert started.frozen
    assert all(name.startswith('model/hidden/') for name in started.frozen)
    for name, each in old.items():
        rows = [np.ones((2, *leaf.shape), leaf.dtype) for leaf in each.signature.inputs]
        inputs = each.signature.input_structure.unflatten(rows)
        ours, theirs = new[name].predict(inputs), each.predictor().predict(inputs)
        for head in theirs:
            np.testing.assert_allclose(ours[head], theirs[head], atol=1e-5)


def test_the_command_keeps_the_scaling_and_resumes_without_the_source(command, tmp_path):
    for name, offset, n_actions in ('old', 0, 3), ('new', 40, 2):
        lines = [f'{i // 5},{offset + i},{i % 7},{i % n_actions},{offset + 1}' for i in range(40)]
        (tmp_path / f'{name}.csv').write_text('\n'.join(['episode,obs_0,obs_1,action,reward', *lines]))
    quick = [
        '--gin_param',
        'SupervisedTrainer.n_steps_per_epoch=3',
        '--gin_param',
        'KerasNetwork.jit_compile=False',
    ]
    model = ['mlp.hidden_sizes=(8, 8)', "KerasNetwork.optimizer='adam'"]
    command('train', '--data', 'old.csv', '--epochs', '1', *quick, bind=model)
    tune = ['train', '--data', 'new.csv', '--init_from', 'runs/old', '--freeze', 'hidden', *quick]
    printed = str(command(*tune, '--epochs', '1'))
    assert 'New: nothing' in printed
    assert 'Frozen: hidden/dense_1, hidden/dense_2' in printed
    old, config = et.load_network('runs/old'), (tmp_path / 'runs/new/config.gin').read_text()
    assert f"Experiment.init_from = '{tmp_path / 'runs/old'}'" in config.replace('\\\n    ', '')
    [mean] = [line for line in (tmp_path / 'runs/old/config.gin').read_text().splitlines() if '.mean' in line]
    assert mean in config
    shutil.rmtree(tmp_path / 'runs/old')
    assert 'Resuming runs/new' in str(command(*tune, '--epochs', '2'))
    new = et.load_network('runs/new')
    assert new.n_steps == 6
    is_kept = list(map(np.array_equal, new.params, old.params))
    assert is_kept == [True] * (len(is_kept) - 4) + [False] * 4


@pytest.mark.parametrize(
    ('old', 'new', 'binding'),
    [
        (['left', 'right', 'up'], ['right', 'up'], "action_words = ['left', 'right', 'up']"),
        ([-1, 0, 1], [0, 1], 'target_action.start = -1'),
    ],
)
def test_actions_keep_their_numbers_when_the_new_data_lacks_one(command, tmp_path, old, new, binding):
    quick = ['SupervisedTrainer.n_steps_per_epoch=1', 'KerasNetwork.jit_compile=False', 'Run.n_epochs=1']
    for name, actions, flags in ('old', old, []), ('new', new, ['--init_from', 'runs/old']):
        lines = [f'{i // 5},{i % 7},{actions[i % len(actions)]},1' for i in range(20)]
        (tmp_path / f'{name}.csv').write_text('\n'.join(['episode,obs_0,action,reward', *lines]))
        printed = command('train', '--data', f'{name}.csv', *flags, bind=quick)
    assert 'New: nothing' in printed.out
    assert binding in (tmp_path / 'runs/new/config.gin').read_text()


def after(*make_layers):
    def model_fn(signature):
        inputs = et.make_inputs(signature.input)
        hidden = functools.reduce(lambda x, make: make()(x), make_layers, inputs['x'])
        heads, masks = et.make_output_heads(keras.layers.Flatten()(hidden), signature)
        return keras.Model((inputs, masks), heads)

    return model_fn


@pytest.mark.filterwarnings('error:The network has the source')
def test_encodings_without_weights_come_along_and_are_exported(tmp_path):
    def encoding(mean, vocabulary):
        return after(
            lambda: keras.layers.Normalization(mean=mean, variance=1.0),
            lambda: keras.layers.Discretization([mean - 6, mean - 4]),
            lambda: keras.layers.IntegerLookup(vocabulary=vocabulary),
            lambda: keras.layers.Embedding(4, 2),
        )

    source = build('a', model_fn=encoding(5.0, [0, 1, 2]))
    network = build('a', seed=1, model_fn=encoding(3.0, [2, 0, 1]))
    assert len(et.warm_start(network, source, freeze='hidden').scaled) == 3
    network.save(tmp_path / 'new.ckpt')
    network.export(tmp_path / 'new.keras')
    for each in (network, et.load_network(tmp_path / 'new.ckpt'), et.load_predictor(tmp_path / 'new.keras')):
        assert_same(each, source, 'a')


def test_another_activation_is_noticed():
    with pytest.warns(UserWarning, match="not its outputs: head 'a' is off"):
        et.warm_start(build('a', activation='relu'), build('a'))


def test_a_source_that_leaves_channels_in_place_is_followed():
    signature = et.NetworkSignature(et.TensorSignature((2, 8, 8)), et.TensorSignature((1,)))
    model_fn = functools.partial(et.mlp, hidden_sizes=(3,))
    with detecting_channels(False):
        model = model_fn(signature)
    source, network = (et.KerasNetwork(signature, model_fn=each, seed=0) for each in (model, model_fn))
    rows = np.random.default_rng(0).normal(size=(2, 2, 8, 8))
    before = network.predict(rows)
    with pytest.raises(et.UsageError, match='matches no layer'):
        et.warm_start(network, source, freeze='torso')
    np.testing.assert_array_equal(network.predict(rows), before)
    et.warm_start(network, source)
    resumed = et.KerasNetwork(signature, model_fn=model_fn)
    resumed.set_state(network.get_state())
    for each in (network, resumed):
        np.testing.assert_allclose(each.predict(rows), source.predict(rows), 1e-5)
