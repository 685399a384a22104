import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.cli import flags, inspect
from episodic_trainer.cli.parser import parse
from episodic_trainer.core import pytree
from episodic_trainer.formats.inputs import Inputs

STATE = np.arange(20, dtype=np.float32).reshape(4, 5)
OBSERVATIONS = {'state': STATE, 'arm': {'q': -STATE[:, :2], 'grip': np.arange(4)}, 'armed': STATE[:, :1]}


@pytest.fixture(scope='module', params=['minari', 'npz'])
def path(request, tmp_path_factory):
    """The same episode for a reader that gives every key, and for one that skips some."""
    path = tmp_path_factory.mktemp('inputs') / request.param
    if request.param == 'minari':
        et.write_episodes([et.Episode.from_arrays(OBSERVATIONS, [0, 1, 0], [1.0, 2, 3])], path)
        return path
    np.savez(path, **pytree.named_leaves({'obs': OBSERVATIONS}), action=[0, 1, 0], done=[0, 0, 1])
    return path.with_suffix('.npz')


@pytest.mark.parametrize(
    ('keys', 'expected', 'left_out'),
    [
        ('state', {'state': STATE}, 'arm/grip arm/q armed'),
        (['arm'], {'arm': OBSERVATIONS['arm']}, 'armed state'),
        (
            ['arm/q[-1]', 'armed'],
            {'arm': {'q': -STATE[:, 1:2]}, 'armed': STATE[:, :1]},
            'arm/grip arm/q[0:1] state',
        ),
        (['state[3:]', 'state[:2]'], {'state': STATE[:, [0, 1, 3, 4]]}, 'arm/grip arm/q armed state[2:3]'),
        (['state[::4]', 'state'], {'state': STATE}, 'arm/grip arm/q armed'),
    ],
)
def test_only_the_chosen_keys_are_kept(path, keys, expected, left_out):
    dataset = et.open_dataset(path, inputs=keys)
    [episode] = dataset
    np.testing.assert_equal(episode.observations(), expected)
    assert sorted(dataset.left_out_inputs) == left_out.split()
    if dataset.observation_space is not None:
        assert dataset.observation_space.contains(pytree.tree_map(lambda rows: rows[0, ...], expected))


@pytest.mark.parametrize(
    ('keys', 'cause'),
    [
        (['stat'], "Did you mean 'state'.* keys are .*arm/q"),
        (['observation.arm.q'], "Did you mean 'arm/q'"),
        (['state[:6]'], r'has the shape \(5,\)'),
        (['state[5]'], r'has the shape \(5,\)'),
        (['state[2:2]'], 'not be empty'),
        (['arm/grip[0]'], r'has the shape \(\)'),
        (['arm[:1]'], 'Only one array can be sliced'),
        (['state[0,1]'], 'Only one array can be sliced'),
        ([], 'inputs must be a list'),
    ],
)
def test_mistakes_are_named(path, keys, cause):
    with pytest.raises(et.UsageError, match=cause):
        list(et.read_episodes(path, inputs=keys))


@pytest.mark.parametrize('name', ['minari_hdf5_box', 'd4rl_next_obs', 'rllib_json_plain'])
def test_an_observation_that_is_no_dict_has_no_keys(samples, name):
    with pytest.raises(et.UsageError, match='this observation is no dict'):
        list(et.read_episodes(samples / name, inputs=['state']))


def test_an_environment_and_its_space_are_narrowed_alike():
    spaces = gym.spaces
    whole = {'box': spaces.Box(STATE[0], STATE[1]), 'n': spaces.MultiDiscrete([2, 3], start=[0, 5])}
    whole = spaces.Dict(whole | {'bits': spaces.MultiBinary(3), 'other': spaces.Discrete(2)})
    element = {'box': STATE[1], 'n': np.array([1, 6]), 'bits': np.array([0, 1, 1]), 'other': 0}
    env = gym.wrappers.TransformObservation(gym.make('CartPole-v1'), lambda _: element, whole)
    env = Inputs(['box[1:3]', 'n[1]', 'bits[:2]']).wrap(env)
    narrow = {'box': spaces.Box(STATE[0, 1:3], STATE[1, 1:3]), 'n': spaces.MultiDiscrete([3], start=[5])}
    assert env.observation_space == spaces.Dict(narrow | {'bits': spaces.MultiBinary([2])})
    np.testing.assert_equal(env.reset()[0], {'box': [6, 7], 'n': [6], 'bits': [0, 1]})


def test_the_flag(path, capsys):
    inspect.main(parse(['inspect', str(path), '--inputs', 'arm', 'state[:2]']))
    assert 'Inputs: arm, state[:2]\n  left out: armed, state[2:5]\n' in capsys.readouterr().out
    args = parse(['train', '--inputs', 'arm', 'state[:2]'])
    assert flags.flag_bindings(args) == ["open_dataset.inputs = ['arm', 'state[:2]']"]
