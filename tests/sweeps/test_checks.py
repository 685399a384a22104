import pathlib

import gin
import pytest

import episodic_trainer as et
from episodic_trainer.config.bindings import Config
from episodic_trainer.sweeps import checks, rehearsal
from episodic_trainer.sweeps.grid import Grid
from episodic_trainer.sweeps.plan import Plan
from tests.sweeps.helpers import TINY

pytestmark = pytest.mark.filterwarnings('ignore:Nothing has read')


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pathlib.Path('tiny.gin').write_text(TINY)


MISTAKES = {
    "Sweep.grid = {'mlp.hiden_sizes': [(1,)]}": "Did you mean 'hidden_sizes'.*\n  In Sweep.grid",
    "Sweep.grid = {'KerasNetwork.model_fn': [@mlp, @convnett]}": "Did you mean 'convnet'",
    "Sweep.grid = {'mlp.dropout': [0.1, %rate]}": 'uses %rate, but never sets it',
    "Sweep.grid = {'dropout': [0.1]}": 'uses no macro %dropout',
    "Sweep.grid = {'mlp.dropout': [0], 'episodic_trainer.mlp.dropout': [1]}": 'varies mlp.dropout twice',
    "Sweep.grid = {'Experiment.seed': [1, 2]}": 'Seeds go in Sweep.seeds',
    "Sweep.grid = {'mlp.dropout': 0.1}": 'must give a list',
    "Sweep.grid = {'mlp.dropout': []}": 'must give a list',
    "Sweep.grid = {'mlp dropout': [1]}": 'A key is in quotes',
    "Sweep.grid = {('a.b', 'a.c'): [(1, 2), (3,)]}": 'a tuple of 2 values',
    "Sweep.grid = {['a.b', 'a.c']: [(1, 2)]}": 'round brackets',
    "Sweep.grid = {'mlp.dropout': {'low': 0.0, 'high': 0.5}}": 'set Sweep.search',
    "Sweep.grid = {'mlp.dropout': {'low': 0, 'high': 1, 'log': True}}": 'above 0 if log',
    'Sweep.grid = [1]': 'must be a dict',
    'Sweep.gird = {}': "Did you mean 'grid'",
    'Sweep.seeds = [1, 1]': 'different seeds',
    'Sweep.seeds = 1e9': 'the limit is 10,000',
    "Sweep.search = 'TPE'": 'must be one of',
    "Sweep.maximize = 'False'": 'True or False',
    'Sweep.window = 3': 'no effect on the last value',
    "Sweep.base = 'cartpol'": "Did you mean 'cartpole'",
    "include 'sweep.gin'": 'includes itself',
}


@pytest.mark.parametrize('line', MISTAKES)
def test_a_mistake_is_named_before_anything_is_written(line):
    pathlib.Path('sweep.gin').write_text(f"Sweep.base = 'tiny.gin'\n{line}\n")
    with pytest.raises(et.UsageError, match=MISTAKES[line]):
        et.Sweep.from_config('sweep.gin', output_dir='out').run()
    assert not pathlib.Path('out').exists()


def test_what_gin_cannot_write_is_refused_rather_than_left_out():
    for value in (float('inf'), lambda: 0, object()):
        with pytest.raises(et.UsageError, match='which a gin file cannot hold'):
            et.Sweep('tiny.gin', {'mlp.activation': [value]})
    gin.bind_parameter('mlp.activation', lambda x: x)
    with pytest.raises(et.UsageError, match='cannot be given mlp.activation'):
        et.Sweep('tiny.gin')


def rehearse(grid, metric='eval/return_mean', extra=''):
    """Rehearses in this process, where TensorFlow is loaded only once."""
    plan = Plan(Config.parse(TINY + extra), Grid.parse(grid))
    scopes = checks.known_scopes(plan, ['tiny.gin'], [])
    check = checks.Rehearsal(plan, list(plan.grid.points()), metric, scopes)
    check.review(rehearsal.rehearse(*check.request()))
    return check


@pytest.mark.parametrize(
    ('grid', 'message'),
    [
        ({'explore/PolicyAgent.epsilon': [7, 0.1]}, 'epsilon=7 cannot run: epsilon must be a number from 0'),
        ({'explor/PolicyAgent.epsilon': [0.1]}, "scope 'explor' of .* Did you mean 'explore'"),
        ({'convnet.n_layers': [1]}, 'varies convnet.n_layers, which no setting reads'),
    ],
    ids=['value', 'scope', 'unread'],
)
def test_a_rehearsal_finds_what_names_alone_do_not_show(grid, message):
    with pytest.raises(et.UsageError, match=message):
        rehearse(grid)


def test_a_rehearsal_finds_a_misspelt_metric():
    with pytest.raises(et.UsageError, match="Did you mean 'eval/return_mean'"):
        rehearse({}, metric='eval/return_maen')


@pytest.mark.filterwarnings('error:.*(short try|reads these)')
def test_a_binding_that_only_one_setting_reads_passes():
    grid = {'KerasNetwork.optimizer': ['adam', '@SGD()'], 'SGD.momentum': [0.5], 'steps': [1000]}
    extra = 'SupervisedTrainer.n_steps_per_epoch = %steps\nSupervisedTrainer.validation_fraction = 0.01'
    check = rehearse(grid, metric='valid/loss', extra=f"{extra}\nKerasNetwork.metrics = 'mae'")
    assert check.directions['valid/qualities/mae'] == 'min'
    assert gin.query_parameter('SupervisedTrainer.n_steps_per_epoch') == 2


def test_a_setting_that_diverges_is_left_to_its_trials():
    with pytest.warns(UserWarning, match='A short try of learning_rate=1e.30 failed: Training stopped'):
        rehearse({'SGD.learning_rate': [1e30]}, extra='KerasNetwork.optimizer = @SGD()')


def test_a_rehearsal_out_of_time_says_what_it_left_out():
    plan = Plan(Config.parse(TINY), Grid.parse({'mlp.dropout': [0, 0.1]}))
    with pytest.warns(UserWarning, match='the values of 0 of 2 settings'):
        checks.Rehearsal(plan, list(plan.grid.points()), 'epoch', ['explore']).run(seconds=1e-9)


def test_a_value_listed_twice_is_run_once():
    with pytest.warns(UserWarning, match='lists 1000.0 twice'):
        grid = Grid.parse({'a.b': [1000, 1e3, True, 1]})
        grid = grid.respelt(grid.keys, grid.values)
    assert repr(grid.values) == '[1000, True, 1]'


@pytest.mark.parametrize('name', ['sweeps/sparse_reward', 'sweeps/tpe'])
def test_a_shipped_sweep_names_only_what_exists(name):
    sweep = et.Sweep.from_config(name)
    plan = checks.resolve(sweep._configs, [], sweep._grid)
    assert plan.grid.size == {'sweeps/sparse_reward': 4, 'sweeps/tpe': 8}[name]
    assert 'Experiment.env' in plan.base.values
