"""Unusual spaces and careless environments, from playing to training."""

import functools

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.core.pictures import detecting_channels
from tests.agents.doubles import Counter

spaces = gym.spaces


class Shows(gym.Env):
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space, value=None, reward=0.0):
        self.observation_space, self.value, self.reward = space, value, reward

    def reset(self, *, seed=None, options=None):
        return self.value, {}

    def step(self, action):
        action *= 10
        return self.value, self.reward - abs(action[0] - 5), True, False, {}


@pytest.mark.parametrize(
    ('space', 'value'),
    [
        (spaces.Box(0, 255, (2,), np.uint8), [0.2, 1.0]),
        (spaces.Box(0, 255, (2,), np.uint8), [-1, 300]),
        (spaces.Box(0, 1, (1,), np.float32), [1_700_000_001.0]),
        (spaces.Box(0, 1, (1,), np.float32), [1e40]),
        (spaces.Box(0, 1, (1,), np.float16), [0.1]),
        (spaces.Dict(at=spaces.Discrete(3)), {'at': 1.5}),
    ],
)
def test_values_that_the_space_cannot_hold_are_kept(space, value):
    with pytest.warns(UserWarning, match='of its space cannot hold'):
        [episode] = et.play(lambda: Shows(space, value), et.RandomAgent())
    assert pytree.tree_map(lambda rows: rows[0].tolist(), episode.transition_batch.observation) == value


def test_values_that_fit_get_the_dtype_of_the_space():
    space = spaces.Tuple([spaces.Box(0, 9, (1,), np.uint8), spaces.Box(0, 1, (2,))])
    [episode] = et.play(lambda: Shows(space, ([3.0], [0.1, np.nan])), et.RandomAgent())
    assert [leaf.dtype for leaf in episode.transition_batch.observation] == [np.uint8, np.float32]


def test_an_environment_cannot_change_an_action():
    class Constant:
        action = np.float32([0.5])

        def act(self, situation):
            return self.action, {}

    env_fn = functools.partial(Shows, spaces.Discrete(1), 0)
    episodes = et.play(env_fn, Constant(), n_episodes=2)
    episodes += et.play(env_fn, et.ShootingAgent(n_rollouts=200, horizon=1))
    episodes += et.play_vector(gym.vector.SyncVectorEnv([env_fn]), lambda _: (np.float32([[0.5]]), {}), 1)
    assert [each.transition_batch.action.item() for each in episodes] == pytest.approx([0.5] * 4, abs=0.05)


def test_several_rewards_are_refused():
    with pytest.raises(et.UsageError, match='reward must be one number'):
        et.play(lambda: Shows(spaces.Discrete(1), 0, np.ones(2)), et.RandomAgent())


@pytest.mark.parametrize(('limit', 'length'), [(None, 5), (8, 8)])
def test_max_steps_cuts_an_evaluation_only_without_a_time_limit(limit, length):
    def make():
        return gym.Wrapper(gym.wrappers.TimeLimit(Counter(99), limit)) if limit else Counter(99)

    experiment = et.Experiment(env=make, max_steps=5)
    assert experiment.evaluate(None, 0, n_episodes=1)['length_mean'] == length


class Echo(gym.Env):
    """Pays for the action that equals its cue. Both run from -1 to 1."""

    observation_space = spaces.Dict(cue=spaces.Discrete(3, start=-1), mission=spaces.Text(9))
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(-1, 2))
        return {'cue': self.cue, 'mission': 'echo'}, {}

    def step(self, action):
        return {'cue': self.cue, 'mission': 'done here'}, float(action == self.cue), True, False, {}


class Expert:
    def act(self, situation):
        return situation.observation['cue'], {}


def test_a_clone_plays_the_environments_own_actions_and_ignores_text():
    episodes = et.play(Echo, Expert(), n_episodes=12)
    assert episodes[0].observations()['mission'].tolist() == ['echo', 'done here']
    with pytest.warns(UserWarning, match=r"will not see the text under \['mission'\]"):
        signature = et.infer_signature(episodes[0], target=et.target_action, n_values=3, start=-1)
    assert signature.input == et.space_signature(Echo.observation_space)
    model_fn = functools.partial(et.mlp, output_activation='softmax')
    network = et.KerasNetwork(signature, model_fn=model_fn, seed=0, jit_compile=False)
    trainer = et.SupervisedTrainer(
        signature, target=et.target_action, extras=et.bootstrap_extras, n_steps_per_epoch=50, seed=0
    )
    for episode in episodes:
        trainer.add_episode(episode)
    trainer.train_epoch(network)
    played = et.play(Echo, et.PolicyAgent(), network.predictor(), n_episodes=12, seed=1)
    assert {each.transition_batch.action.item() for each in played} == {-1, 0, 1}
    assert et.summarize(played)['return_min'] == 1
    with pytest.raises(et.UsageError, match='allows only -1 to 1'):
        network.predict({'cue': [2]})


@pytest.mark.parametrize('name', ['minari', 'data.tfrecord'])
@pytest.mark.parametrize('start', [-1, 2])
@pytest.mark.filterwarnings("ignore:TF-Agents' format cannot hold")
def test_files_keep_where_actions_start(tmp_path, name, start):
    [episode] = et.play(lambda: Counter(9, spaces.Discrete(3, start=start)), et.RandomAgent())
    episode.final_agent_info, actions = None, episode.transition_batch.action
    et.write_episodes([episode.with_steps(agent_info={})], tmp_path / name)
    [read] = dataset = et.open_dataset(tmp_path / name)
    assert dataset.action_space == spaces.Discrete(3, start=start)
    assert read.transition_batch.action.tolist() == actions.tolist()
    np.testing.assert_array_equal(et.target_action(read), np.eye(3)[actions - start])


def picture_network(shape, model_fn):
    signature = et.NetworkSignature(et.TensorSignature(shape, np.uint8), et.TensorSignature((2,)))
    return et.KerasNetwork(signature, model_fn=model_fn, seed=0, jit_compile=False)


CONVNET = functools.partial(et.convnet, n_layers=1, n_filters=2, hidden_sizes=())


@pytest.mark.parametrize('shape', [(4, 32, 40), (2, 32, 32, 3), (1, 12, 12)])
def test_channels_first_is_the_same_picture(shape):
    pictures = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    last = np.moveaxis(pictures, 1, 3).reshape(2, *shape[1:3], -1)
    expected = picture_network(last.shape[1:], CONVNET).predict(last)
    np.testing.assert_allclose(picture_network(shape, CONVNET).predict(pictures), expected, rtol=1e-4)


@pytest.mark.parametrize('model_fn', [CONVNET, functools.partial(et.mlp, hidden_sizes=(2,))])
def test_a_network_saved_with_its_channels_last_resumes_as_it_was(model_fn):
    pictures = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)
    saved = picture_network((3, 32, 32), detecting_channels(False)(model_fn))
    state = saved.get_state()
    del state['recipe']['moves_channels']
    resumed = picture_network((3, 32, 32), model_fn)
    resumed.set_state(state)
    np.testing.assert_array_equal(resumed.predict(pictures), saved.predict(pictures))
