import warnings

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.runs.directions import Directions
from episodic_trainer.support.archive import read_archive, write_archive

LOWER = """loss logloss mae MSE rmse mean_absolute_error MeanSquaredError crossentropy cross_entropy
    kl_divergence sparse_categorical_crossentropy error error_rate regret regret_mean reward_error
    squared_hinge log_cosh"""
HIGHER = 'accuracy top_k_categorical_accuracy auc AUC f1_score recall_at_5 return_min solved_rate win_rate'


@pytest.mark.parametrize(('names', 'direction'), [(LOWER, 'min'), (HIGHER, 'max')], ids=['min', 'max'])
def test_usual_names_leave_no_doubt_whatever_their_head_is_called(names, direction):
    for name in names.split():
        for metric in (f'eval/{name}', f'valid/reward/{name}', f'train/cost/{name}'):
            assert (metric, Directions().of(metric), Directions().is_sure(metric)) == (
                metric,
                direction,
                True,
            )


@pytest.mark.parametrize(
    'name', ['gap', 'entropy', 'error_reduction', 'neg_mse', 'return_std', 'length_mean']
)
def test_a_doubtful_name_is_pointed_out_until_it_is_stated(name):
    with pytest.warns(UserWarning, match='no known direction.*Run.directions'):
        Directions().warn_if_unsure(f'eval/{name}')
    assert Directions({name: 'min'}).is_sure(f'eval/{name}')
    assert not Directions({name[1:]: 'min'}).is_sure(f'eval/{name}')


class Script:
    """A trainer and a network in one, which logs given values and whose state is its epoch."""

    def __init__(self, name, values, declared=()):
        self.name, self.values, self.declared, self.epoch = name, values, dict(declared), 0

    def train_epoch(self, network):
        self.epoch += 1
        return {self.name: self.values[self.epoch - 1]}

    def validate(self, network):
        return {}

    def statistics(self):
        return {}

    def metric_directions(self):
        return self.declared

    def get_state(self):
        return {'epoch': self.epoch}

    def set_state(self, state):
        self.epoch = state['epoch']


def train(folder, name, values, declared=(), **options):
    script = Script(name, values, declared)
    options = {'n_epochs': len(values), 'best_metric': f'train/{name}', 'checkpoint_share': 1} | options
    run = et.Run(script, script, None, folder, progress=False, tensorboard=False, **options)
    run.run()
    return run


def best_epoch(run):
    return run.folder.checkpoints.read(('networks',), best=True)['']['epoch']


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('mae', {}),
        ('gap', {'directions': {'train/gap': 'min'}}),
        ('accuracy', {'directions': {'accuracy': 'min'}, 'declared': {'accuracy': 'max'}}),
        ('gap', {'best_metric': '-train/gap'}),
        ('gap', {'declared': {'gap': 'min'}}),
    ],
)
def test_the_best_epoch_the_goal_early_stopping_and_the_report_agree(tmp_path, name, options):
    values, metric = [5, 2, 3, 4, 1], f'train/{name}'
    with warnings.catch_warnings(action='error'):
        stopped = train(
            tmp_path / 'a', name, values, callbacks=[et.EarlyStopping(metric, patience=2)], **options
        )
        reached = train(tmp_path / 'b', name, values, goal={metric: 2.5}, **options)
    assert (stopped.epoch, best_epoch(stopped), reached.epoch, reached.reached_goal) == (4, 2, 2, True)
    stopped.folder.config.write_text(f"Run.best_metric = '{metric}'")
    assert et.report_facts(tmp_path / 'a')['result']['best'] == {'epoch': 2, 'value': 2}


def test_a_goal_from_both_sides_is_a_range(tmp_path):
    assert train(tmp_path, 'mae', [9, 1, 3, 0], goal={'train/mae': 2, '-train/mae': 4}).epoch == 3


def test_a_run_of_version_0_1_that_kept_its_worst_epoch_chooses_again(tmp_path):
    values = [9, 4, 2, 3, 2.5, 1]
    assert best_epoch(train(tmp_path, 'mae', values[:4], directions={'mae': 'max'})) == 1
    (tmp_path / 'directions.json').unlink()
    for path in tmp_path.glob('checkpoints/epoch*'):
        state = read_archive(path, 'checkpoint')
        write_archive(path, 'checkpoint', state | {'best': {'metric': 'train/mae', 'score': 9}})
    with pytest.warns(UserWarning, match=r'chosen again.*\[1, 3, 4\]'):
        assert best_epoch(train(tmp_path, 'mae', values[:5])) == 3
    with warnings.catch_warnings(action='error'):
        assert best_epoch(train(tmp_path, 'mae', values)) == 6


def test_a_direction_can_be_stated_at_a_resume_and_is_remembered(tmp_path):
    values = [3, 1, 2, 5]
    with pytest.warns(UserWarning, match='assumed that higher is better'):
        train(tmp_path, 'gap', values[:2])
    with pytest.warns(UserWarning, match='chosen again'):
        assert best_epoch(train(tmp_path, 'gap', values[:2], directions={'gap': 'min'})) == 2
    with warnings.catch_warnings(action='error'):
        assert best_epoch(train(tmp_path, 'gap', values)) == 2


def test_a_keras_metric_keeps_its_direction_under_any_name(tmp_path):
    import keras

    inputs = np.random.default_rng(0).normal(size=(50, 2))
    episode = et.Episode.from_arrays(inputs, np.zeros(50, int), 3 * inputs[:, 0])
    signature = et.infer_signature(episode, target=et.target_reward)
    trainer = et.SupervisedTrainer(signature, target=et.target_reward, n_steps_per_epoch=10, seed=0)
    trainer.add_episode(episode)
    metric = keras.metrics.MeanAbsoluteError(name='gap')
    network = et.KerasNetwork(signature, metrics=metric, jit_compile=False, seed=0)
    run = et.Run(trainer, network, None, tmp_path, n_epochs=3, best_metric='train/gap')
    run.run()
    assert run.history[0]['train/gap'] > run.history[2]['train/gap']
    assert run.folder.checkpoints.files('best')[0].stem == 'best-000003'


@pytest.mark.parametrize(
    ('directions', 'message'),
    [('min', 'must be a dict'), ({'x': 'lower'}, "one of 'min', 'max'"), ({'x': 'max'}, 'Drop one')],
)
def test_bad_directions_are_refused(tmp_path, directions, message):
    with pytest.raises(et.UsageError, match=message):
        et.Run(None, None, None, tmp_path, best_metric='-x', directions=directions)


def test_a_checkpoint_of_a_newer_format_is_refused_and_kept(tmp_path, monkeypatch):
    newest = train(tmp_path, 'mae', [3, 2]).folder.checkpoints.files()[0]
    state = read_archive(newest, 'checkpoint')
    with monkeypatch.context() as patch:
        patch.setattr('episodic_trainer.support.archive.VERSION', 2)
        write_archive(newest, 'checkpoint', state)
    content = newest.read_bytes()
    with pytest.raises(et.DataError, match='Upgrade'):
        train(tmp_path, 'mae', [3, 2, 1])
    assert newest.read_bytes() == content


def test_a_wrong_best_epoch_goes_even_if_it_is_later_than_the_right_one(tmp_path):
    assert best_epoch(train(tmp_path, 'gap', [1, 5], directions={'gap': 'max'})) == 2
    with pytest.warns(UserWarning, match='chosen again'):
        assert best_epoch(train(tmp_path, 'gap', [1, 5], directions={'gap': 'min'})) == 1
