import functools
import json

import gin
import numpy as np
import pytest

import episodic_trainer as et

SIGNATURE = et.NetworkSignature(et.TensorSignature((2,)), {'value': et.TensorSignature((1,))})


def collect(predictor, seed):
    observations = np.random.default_rng(seed).normal(size=(9, 2))
    rewards = observations[:-1, 0] + 0.1 * predictor.predict(observations[:-1])['value'][:, 0]
    return [et.Episode.from_arrays(observations, np.zeros(8), rewards)]


def evaluate(predictor, seed):
    return {'return_mean': predictor.predict([[1, 0]])['value'][0, 0]}


def parts(target=et.target_reward, seed=0):
    model_fn = functools.partial(et.mlp, hidden_sizes=(8,), dropout=0.2)
    return (
        et.SupervisedTrainer(
            SIGNATURE, target=target, n_steps_per_epoch=20, replay_buffer_capacity=20, seed=seed
        ),
        et.KerasNetwork(SIGNATURE, model_fn=model_fn, normalize_inputs=True, jit_compile=False, seed=seed),
    )


def build(folder, n_epochs, collect_fn=collect, **options):
    return et.Run(*parts(), collect_fn, folder, evaluate_fn=evaluate, n_epochs=n_epochs, **options)


def metrics(folder):
    lines = map(json.loads, (folder / 'metrics.jsonl').read_text().splitlines())
    return [{name: value for name, value in line.items() if not name.startswith('time/')} for line in lines]


def test_a_resumed_run_equals_an_unbroken_one_even_past_a_damaged_checkpoint(tmp_path):
    whole = build(tmp_path / 'whole', 4)
    whole.run()
    folder = tmp_path / 'resumed'
    build(folder, 3, checkpoint_share=1).run()
    (folder / 'checkpoints/epoch-000003.ckpt').write_bytes(b'half a file')
    with (folder / 'metrics.jsonl').open('a') as file:
        file.write('{"epoch": 4, "tra')
    with pytest.warns(UserWarning, match='checkpoint before it'):
        build(folder, 4).run()
    assert metrics(folder) == metrics(tmp_path / 'whole')
    assert [line['epoch'] for line in metrics(folder)] == [1, 2, 3, 4]
    assert {'train/loss', 'train/value/loss', 'eval/return_mean', 'replay/rows'} <= set(metrics(folder)[0])
    np.testing.assert_equal(
        et.load_network(folder).get_state()['optimizer'], whole.network.get_state()['optimizer']
    )
    np.testing.assert_equal(et.load_network(folder).params, whole.network.params)
    assert sorted(path.name for path in folder.glob('checkpoints/epoch*')) == [
        'epoch-000003.ckpt',
        'epoch-000004.ckpt',
    ]


def test_a_nan_loss_stops_the_run_and_leaves_the_last_good_checkpoint(tmp_path):
    def exploding(predictor, seed):
        [episode] = collect(predictor, seed)
        return [episode.with_steps(reward=np.full(8, 1e30)) if run.epoch == 2 else episode]

    run = build(tmp_path, 5, exploding, checkpoint_share=1)
    with pytest.raises(et.DivergenceError, match=r"(?s)epoch 3.*head 'value'.*epoch-000002.ckpt"):
        run.run()
    assert len(metrics(tmp_path)) == 2
    assert evaluate(et.load_network(tmp_path), 0)['return_mean'] == pytest.approx(
        metrics(tmp_path)[-1]['eval/return_mean'], abs=1e-5
    )


def test_several_networks_learn_from_the_same_episodes(tmp_path):
    pairs = {'reward': parts(), 'done': parts(et.target_done, seed=1)}
    trainers, networks = ({name: pair[i] for name, pair in pairs.items()} for i in range(2))
    last = et.Run(
        trainers, networks, lambda predictors, seed: collect(predictors['done'], seed), tmp_path, n_epochs=2
    ).run()
    assert last['replay/reward/rows'] == last['replay/done/rows'] == 16
    assert last['train/reward/value/loss'] != last['train/done/value/loss']
    np.testing.assert_equal(et.load_network(tmp_path, 'done').params, networks['done'].params)
    with pytest.raises(et.UsageError, match="'reward', 'done'"):
        et.load_network(tmp_path)


def test_a_goal_ends_the_run_and_unread_bindings_are_named(tmp_path, capsys):
    gin.parse_config(
        'convnet.n_layers = 1\ntypo/mlp.layer_norm = True\nmlp.activation = "tanh"\nmlp.dropout = 0.5'
    )
    run = build(tmp_path, 9, goal={'replay/episodes': 2})
    with pytest.warns(UserWarning, match=r'no effect: convnet.n_layers, typo/mlp.layer_norm, mlp.dropout\.'):
        run.run()
    assert (run.epoch, run.reached_goal) == (2, True)
    assert capsys.readouterr().out.startswith('epoch 1/9  return ')
    assert "mlp.activation = 'tanh'" in (tmp_path / 'config.gin').read_text()

    gin.bind_parameter('mlp.activation', 'relu')
    with pytest.raises(et.UsageError, match="mlp.activation is 'relu', not 'tanh'"):
        build(tmp_path, 9).run()
    assert len(metrics(tmp_path)) == 2


def test_a_second_run_on_a_busy_folder_is_refused(tmp_path):
    with pytest.raises(et.UsageError, match='Another process'):
        build(tmp_path, 1, lambda *_: build(tmp_path, 1).run()).run()
