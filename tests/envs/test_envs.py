import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.envs.make import is_registered, make_env
from episodic_trainer.envs.spaces import space_signature


def test_options_reach_the_environment():
    env = make_env('Pendulum-v1', max_episode_steps=1e0, kwargs={'g': 2.0}, render_mode='rgb_array')
    env.reset(seed=0)
    assert (env.unwrapped.g, env.render_mode, env.step(np.zeros(1, np.float32))[3]) == (2, 'rgb_array', True)


@pytest.mark.filterwarnings('ignore:.*out of date')
@pytest.mark.parametrize(
    ('id', 'options', 'message'),
    [
        ('CartPol-v1', {}, "Did you mean 'CartPole-v1'"),
        ('CartPole-v9', {}, "Did you mean 'CartPole-v"),
        ('Pendulum-v0', {}, 'Pendulum-v1'),
        ('absent_module:Env-v0', {}, 'package that is missing.*absent_module'),
        ('not an id', {}, 'cannot be made'),
        ('CartPole-v1', {'kwargs': {'gravty': 1}}, 'gravty'),
        (3, {}, 'is a string'),
    ],
)
def test_mistakes_are_explained(id, options, message):
    with pytest.raises(UsageError, match=message):
        make_env(id, **options)


def test_a_missing_simulator_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, 'Box2D', None)
    with pytest.raises(UsageError, match='missing.*box2d'):
        make_env('LunarLander-v3')


def test_looking_up_an_id_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / 'named_in_a_file.py').touch()
    monkeypatch.syspath_prepend(tmp_path)
    ids = ['CartPole-v1', 'episodic_trainer/Recall-v0', 'named_in_a_file:CartPole-v1', None, []]
    assert list(map(is_registered, ids)) == [True, True, False, False, False]
    assert 'named_in_a_file' not in sys.modules


def test_signatures_of_spaces():
    space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (4, 4, 3), np.uint8),
        pair=gym.spaces.Tuple([gym.spaces.Box(0, 1, (2,), np.float64), gym.spaces.Discrete(5)]),
        dials=gym.spaces.MultiDiscrete([3, 7]),
        flags=gym.spaces.MultiBinary(6),
    )
    assert space_signature(space) == {
        'image': TensorSignature((4, 4, 3), np.uint8),
        'pair': (TensorSignature((2,), np.float32), TensorSignature((), np.int64, 5)),
        'dials': TensorSignature((2,), np.int64, 7),
        'flags': TensorSignature((6,), np.int8),
    }


@pytest.mark.parametrize(
    ('space', 'message'),
    [
        (gym.spaces.Sequence(gym.spaces.Discrete(3)), 'Sequence.*fixed-size'),
        (gym.spaces.Tuple([gym.spaces.Text(5)]), 'Text.*fixed-size'),
    ],
)
def test_other_spaces_are_refused(space, message):
    with pytest.raises(UsageError, match=message):
        space_signature(space)


def test_recall_shows_its_cue_once_and_rewards_only_the_last_answer():
    env = make_env('episodic_trainer/Recall-v0', kwargs={'delay': 3, 'n_cues': 4})
    check_env(env.unwrapped)
    cues = set()
    for seed in range(30):
        cue, answer = env.reset(seed=seed)[0].argmax(), seed % 4
        observations, rewards, ends, *_ = zip(*map(env.step, [cue, cue, cue, answer]), strict=True)
        assert not np.any(observations)
        assert (rewards, ends) == ((0, 0, 0, answer == cue), (False, False, False, True))
        cues.add(cue)
    assert cues == {0, 1, 2, 3}
