import concurrent.futures
import functools
import json
import os
import random
import signal
import time

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.support.seeds import derived_seed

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
    whole = build(tmp_path / 'whole', 4, evaluate_every=3)
    whole.run()
    folder = tmp_path / 'resumed'
    for n_epochs in (2, 3):
        assert 'eval/return_mean' in build(folder, n_epochs, evaluate_every=3).run()
    (folder / 'checkpoints/epoch-000003.ckpt').write_bytes(b'half a file')
    with (folder / 'metrics.jsonl').open('a') as file:
        file.write('{"epoch": 4, "tra')
    with pytest.warns(UserWarning, match='checkpoint before it'):
        build(folder, 4, evaluate_every=3).run()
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


def scripted(returns):
    """An evaluation that gives these returns, epoch by epoch, to a run with the default seed."""
    by_seed = {derived_seed(0, epoch, 1): value for epoch, value in enumerate(returns, 1)}
    return lambda predictor, seed: {'return_mean': by_seed[seed]}


def test_the_best_epoch_is_kept_through_resumes_and_rolled_back_with_the_rest(tmp_path):
    params = {}

    def run(n_epochs):
        def note(run, metrics):
            params[metrics['epoch']] = run.network.params

        options = {
            'evaluate_fn': scripted([1, 5, np.nan, 2, 4, 6]),
            'callbacks': [note],
            'checkpoint_share': 1,
        }
        et.Run(*parts(), collect, tmp_path, n_epochs=n_epochs, **options).run()
        return sorted(path.stem for path in tmp_path.glob('checkpoints/*'))

    assert run(4) == ['best-000002', 'epoch-000003', 'epoch-000004']
    assert run(6) == ['best-000002', 'best-000006', 'epoch-000005', 'epoch-000006']
    np.testing.assert_equal(et.load_network(tmp_path, best=True).params, params[6])
    (tmp_path / 'checkpoints/epoch-000006.ckpt').rename(tmp_path / 'checkpoints/.epoch-000006.ckpt.partial')
    assert run(5) == ['best-000002', 'epoch-000005']
    np.testing.assert_equal(et.load_network(tmp_path, best=True).params, params[2])


def test_early_stopping_counts_across_a_resume_and_the_run_stays_stopped(tmp_path):
    events = []

    class Logger(et.Callback):
        def on_start(self, run):
            events.append(f'from {len(run.history)}')

        def on_epoch(self, run, metrics):
            events.append(metrics['epoch'])

        def on_end(self, run):
            events.append(run.is_stopped)

    for n_epochs in (3, 9, 9):
        callbacks = [Logger(), et.EarlyStopping('-eval/return_mean', patience=2, min_change=0.5)]
        options = {'evaluate_fn': scripted([5, 3, 4, 2.9, 0]), 'callbacks': callbacks}
        et.Run(*parts(), collect, tmp_path, n_epochs=n_epochs, **options).run()
    assert events == ['from 0', 1, 2, 3, False, 'from 3', 4, True, 'from 4', True]


def test_a_full_disk_loses_nothing_that_was_saved(tmp_path):
    resource = pytest.importorskip('resource')
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(run, metrics):
        if run.epoch == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))

    run = build(tmp_path, 4, callbacks=[fill_disk], checkpoint_share=1, progress=False, tensorboard=False)
    try:
        with pytest.raises(et.UsageError, match=r'Cannot write .*000003.ckpt'):
            run.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(path.stem for path in tmp_path.glob('checkpoints/*epoch*')) == [
        'epoch-000001',
        'epoch-000002',
    ]
    assert build(tmp_path, 3).run()['train/loss'] == run.history[2]['train/loss']


@pytest.mark.parametrize(('share', 'n_saved'), [(1, 2), (0, 3)])
def test_ctrl_c_waits_only_if_finished_epochs_are_unsaved(tmp_path, monkeypatch, share, n_saved):
    def interrupted(predictor, seed):
        if run.epoch == 2:
            signal.raise_signal(signal.SIGINT)
        return collect(predictor, seed)

    monkeypatch.setattr('episodic_trainer.runs.checkpointer._FREE_SECONDS', 0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    run = build(tmp_path, 9, interrupted, checkpoint_share=share)
    with pytest.raises(KeyboardInterrupt):
        run.run()
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert run.folder.checkpoints.read()['epoch'] == len(metrics(tmp_path)) == n_saved


def test_another_seed_on_the_same_folder_is_refused(tmp_path):
    build(tmp_path, 1).run()
    with pytest.raises(et.UsageError, match='seed 0, not 1'):
        build(tmp_path, 2, seed=1).run()


def test_statistics_count_each_workers_rows_exactly_once(tmp_path):
    def play(predictor, seed, indices):
        values = [[1, 2], [3, 4]][indices.start] if seed == derived_seed(0, 1, 0) else []
        return [et.Episode.from_arrays([[x, x]], [0], [x]) for x in values]

    for n_epochs in (2, 3):
        rewards = et.RewardNormalizer(discount=0)
        trainer = et.SupervisedTrainer(
            SIGNATURE, target=et.target_reward, prepare=rewards, n_steps_per_epoch=1
        )
        network = parts()[1]
        et.Run(trainer, network, et.InGroups(play, 2), tmp_path, n_epochs=n_epochs, workers=2).run()
        [layer] = network._graph.normalizers.values()
        assert (network.n_observed_inputs, layer.mean[0], layer.variance[0]) == (4, 2.5, 1.25)
        assert rewards.get_state()['count'] == 4


def test_asynchronous_workers_collect_during_training_with_the_network_before(tmp_path):
    def noting(predictor, seed):
        (tmp_path / f'{seed}.txt').write_text(str(evaluate(predictor, 0)['return_mean']))
        return collect(predictor, seed)

    def collected(epoch):
        return tmp_path / f'{derived_seed(0, epoch, 0)}.txt'

    def wait_for_the_next(run, metrics):
        while run.epoch < 3 and not collected(run.epoch + 1).exists():
            time.sleep(0.01)

    run = build(tmp_path / 'run', 3, noting, asynchronous=True, callbacks=[wait_for_the_next])
    assert run.run()['replay/episodes'] == 3
    assert collected(1).read_text() == collected(2).read_text()
    assert float(collected(3).read_text()) == pytest.approx(run.history[0]['eval/return_mean'])
    assert not collected(4).exists()


class Counter:
    """Has state, and serves as an agent or as a callback."""

    def __init__(self):
        self.count = np.zeros(1)

    def act(self, situation):
        self.count += 1
        return int(self.count[0] % 5 < 2), {}

    def __call__(self, run, metrics):
        self.count += 1

    def get_state(self):
        return {'count': self.count}

    def set_state(self, state):
        self.count = state['count']


def test_agents_and_callbacks_with_state_or_that_change_the_network_resume_exactly(tmp_path):
    class Other(Counter):
        pass

    def shrink(run, metrics):
        run.network.params = [random.random() * each for each in run.network.params]

    class Noting(Counter):
        def act(self, situation):
            answer = yield et.Request(situation.observation)
            return super().act(situation)[0], {'value': answer}

    def run(folder, n_epochs, *callbacks, **options):
        experiment = et.Experiment(
            env='CartPole-v1', agent=Noting(), episodes_per_epoch=1, evaluation_episodes=1
        )
        experiment.signature = et.NetworkSignature(et.TensorSignature((4,)), et.TensorSignature((1,)))
        experiment.evaluation_agent = Counter()
        experiment.build_run(
            tmp_path / folder, n_epochs=n_epochs, callbacks=[*callbacks, shrink], **options
        ).run()

    gin.parse_config('SupervisedTrainer.n_steps_per_epoch = 2\nKerasNetwork.jit_compile = False')
    gin.bind_parameter('SupervisedTrainer.target', lambda x: x.transition_batch.agent_info['value'] + 1)
    with pytest.warns(UserWarning, match='config.gin cannot hold'):
        run('whole', 2)
        run('resumed', 1, Counter())
        run('resumed', 2, other := Other(), counter := Counter())
        with pytest.raises(et.UsageError, match='agent, has state'):
            run('workers', 1, workers=1)
    assert metrics(tmp_path / 'resumed') == metrics(tmp_path / 'whole')
    assert (other.count[0], counter.count[0]) == (1, 2)


def test_state_inside_a_wrapper_with_state_is_saved_too(tmp_path):
    class Wrapper(Counter):
        def __init__(self):
            super().__init__()
            self.__wrapped__ = Counter()

        def __call__(self, run, metrics):
            self.count += 1
            self.__wrapped__.count += 10

    for n_epochs in (1, 2):
        build(tmp_path, n_epochs, callbacks=[wrapper := Wrapper()]).run()
    assert (wrapper.count[0], wrapper.__wrapped__.count[0]) == (2, 20)


def test_the_checkpoint_outweighs_a_lost_or_edited_config_and_lost_metrics(tmp_path):
    trainer, network = parts()

    def run(n_epochs, **options):
        options |= {'evaluate_fn': scripted([1, 5, 2]), 'n_epochs': n_epochs}
        return et.Run(trainer, network, collect, tmp_path, **options).run()

    run(2)
    gin.parse_config('Run.evaluate_every = 7')
    (tmp_path / 'config.gin').write_text(gin.config_str())
    with pytest.raises(et.UsageError, match='evaluate_every is 7, not absent'):
        run(3)
    gin.clear_config()
    with pytest.raises(et.UsageError, match="by 'eval/return_mean'"):
        run(3, best_metric='train/loss')
    (tmp_path / 'config.gin').unlink()
    (tmp_path / 'metrics.jsonl').write_text('{"epo')
    with pytest.warns(UserWarning, match='lost 2 of its 2 epochs'):
        assert run(3)['epoch'] == 3
    assert [path.stem for path in tmp_path.glob('checkpoints/best*')] == ['best-000002']


def test_running_again_goes_back_to_a_checkpoint_or_is_refused(tmp_path):
    failures = [1, 2]

    def failing(run, metrics):
        if failures and failures[0] == run.epoch:
            raise KeyError(failures.pop(0))

    trainer, network = parts()
    options = {'callbacks': [failing], 'checkpoint_share': 1, 'n_epochs': 3}
    run = et.Run(trainer, network, collect, tmp_path, **options)
    with pytest.raises(KeyError):
        run.run()
    with pytest.raises(et.UsageError, match='has begun before'):
        run.run()
    run = et.Run(parts()[0], network, collect, tmp_path, **options)
    with pytest.raises(KeyError):
        run.run()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert thread.submit(run.run).result()['replay/episodes'] == 3


def test_a_goal_for_a_loss_is_met_from_above(tmp_path):
    run = et.Run(None, None, None, tmp_path, goal={'valid/loss': 0.1, '-eval/steps': 20, 'epoch': 2})
    for loss, steps, epoch, is_met in [
        (0.5, 9, 2, False),
        (0.1, 30, 2, False),
        (0, 9, 1, False),
        (0.1, 9, 3, True),
    ]:
        run.history = [{'valid/loss': loss, 'eval/steps': steps, 'epoch': epoch}]
        assert run.reached_goal == is_met


@pytest.mark.skipif(not hasattr(os, 'fork'), reason='forks')
def test_a_fork_that_outlives_the_run_does_not_keep_its_lock(tmp_path):
    reader, writer = os.pipe()
    with RunFolder(tmp_path).locked():
        if not (pid := os.fork()):
            os.write(writer, b'.')
            time.sleep(600)
            os._exit(0)
        os.read(reader, 1)
    try:
        with RunFolder(tmp_path).locked(), pytest.raises(et.UsageError, match='Another process'):
            RunFolder(tmp_path).locked().__enter__()
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def test_only_an_evaluation_that_meets_the_goal_is_confirmed_on_more_episodes(tmp_path):
    returns = [[0] * 6, [9, 9, 0, 0, 0, 0], [9, 9, 9, 9, 9, 3]]
    by_seed = {derived_seed(0, epoch, 1): each for epoch, each in enumerate(returns, 1)}

    def play(predictor, seed, indices):
        return [et.Episode.from_arrays([0], [0], [by_seed[seed][index]]) for index in indices]

    options = {'evaluate_fn': et.InGroups(play, 2, n_to_confirm=6), 'goal': {'eval/return_mean': 8}}
    et.Run(*parts(), collect, tmp_path, **options).run()
    logged = [(line['eval/n_episodes'], line['eval/return_mean']) for line in metrics(tmp_path)]
    assert logged == [(2, 0), (6, 3), (6, 8)]
