"""Naming environments, through the bindings that a name stands for."""

import pathlib
import pickle
import sys

import gin
import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.config.active import active_config, bind
from episodic_trainer.envs.names import find_env, short_name
from episodic_trainer.parallel.user_code import UserCode

WALK = """
import gymnasium as gym

class Walk(gym.Env):
    def __init__(self, size={size}):
        self.observation_space, self.action_space = gym.spaces.Discrete(size), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {{}}

    def step(self, action):
        return 1, float(action), False, False, {{}}
"""
REGISTER = "gym.register('Walk-v0', Walk, max_episode_steps=7, kwargs={'size': 9})\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working directory and home, whose modules and ids are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv('HOME', str(tmp_path))
    monkeypatch.setattr(sys, 'path', list(sys.path))
    yield tmp_path
    forget(tmp_path)


def forget(folder):
    for name, module in list(sys.modules.items()):
        if str(folder) in str(getattr(module, '__dict__', {}).get('__spec__')):
            del sys.modules[name]
    gym.registry.pop('Walk-v0', None)


def write(path, text):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(path).write_text(text)


def make(name):
    env = find_env(name)
    bind(env.bindings | env.view)
    return et.Experiment().make_env()


@pytest.mark.parametrize(
    ('path', 'more', 'name', 'size'),
    [
        ('walk.py', '', 'walk.py', 3),
        ('walk.py', 'def layout(): return []\nclass Long(Walk): pass', 'walk.py', 3),
        ('walk.py', 'def make(): return Walk(5)', 'walk.py:make', 5),
        ('walk.py', 'def make(): return Walk(5)', 'walk:make', 5),
        ('walk.py', REGISTER, 'walk:Walk-v0', 9),
        ('walk.py', REGISTER, 'walk.py', 9),
        ('lib/walk.py', '', 'lib.walk:Walk', 3),
        ('lib/walk.py', 'import sizes\ndef make(): return Walk(sizes.N)', 'lib/walk.py:make', 11),
        ('pack/walk.py', 'from . import N\ndef make(): return Walk(N)', 'pack/walk.py:make', 13),
        ('random.py', '', 'random.py:Walk', 3),
        (f'Zoë\'s "new" {"long " * 20}/my walk-2.py', '', f'~/Zoë\'s "new" {"long " * 20}/my walk-2.py', 3),
    ],
)
def test_the_saved_config_makes_the_users_environment_from_another_folder(
    folder, monkeypatch, path, more, name, size
):
    write(path, WALK.format(size=3) + more)
    write('lib/sizes.py', 'N = 11')
    write('pack/__init__.py', 'N = 13')
    known = list(sys.path)
    assert make(name).observation_space.n == size
    write('elsewhere/config.gin', str(active_config()))

    gin.clear_config()
    forget(folder)
    sys.path[:] = known
    monkeypatch.chdir('elsewhere')
    et.load_config(['config.gin'])
    assert et.Experiment().make_env().observation_space.n == size
    assert sys.modules['random'].__name__ == 'random' and hasattr(sys.modules['random'], 'shuffle')


def test_files_of_one_name_stay_apart():
    for size in (4, 6):
        write(f'{size}/walk.py', WALK.format(size=size))
    assert [make(f'{size}/walk.py').observation_space.n for size in (4, 6, 4)] == [4, 6, 4]


def test_a_worker_needs_no_file(folder, monkeypatch):
    write('lib/my walk.py', WALK.format(size=4))
    make('lib/my walk.py')
    code = pickle.loads(pickle.dumps(UserCode()))
    forget(folder)
    pathlib.Path('lib/my walk.py').unlink()
    with pytest.raises(et.UsageError, match='If it has moved'):
        et.Experiment().make_env()
    code.sources, code.env_specs = {'my_walk': code.sources['my_walk']}, []
    monkeypatch.setattr(sys, 'meta_path', list(sys.meta_path))
    code.install()
    assert et.Experiment().make_env().observation_space.n == 4


@pytest.mark.parametrize(
    ('name', 'shape'),
    [
        ('breakthrough(rows=6, columns=5)', (6, 5, 4)),
        ('tic_tac_toe', (3, 3, 3)),
        ('open_spiel:catch', (10, 5, 1)),
        ('nim', (40,)),
        ('games.py:spiel', (10, 5, 1)),
        ('tictactoe_v3', (3, 3, 2)),
        ('pettingzoo.classic.connect_four_v3', (6, 7, 2)),
        ('pettingzoo:classic/connect_four_v3', (6, 7, 2)),
        ('games.py:zoo', (3, 3, 2)),
    ],
)
def test_games_arrive_as_boards(name, shape):
    write(
        'games.py',
        'import pettingzoo, pyspiel\n'
        "def spiel(): return pyspiel.load_game('catch')\n"
        "def zoo(): return pettingzoo.make('aec', 'classic/tictactoe-v3')\n",
    )
    observation, info = make(name).reset(seed=0)
    assert observation.shape == shape and info['action_mask'].any()


@pytest.mark.parametrize(
    'name', ['tic_tac_toe', 'connect_four', 'go(board_size=5)', 'gomoku', 'mnk', 'ultimate_tic_tac_toe']
)
def test_each_player_sees_their_own_stones_in_one_plane(name):
    env, rng, planes = make(name), np.random.default_rng(0), {0: set(), 1: set()}
    _, info = env.reset(seed=0)
    for _ in range(5):
        mover, state = info['player'], env.state
        *_, info = env.step(rng.choice(np.flatnonzero(info['action_mask'][:-1])))
        change = (env._tensor(env.state, mover) - env._tensor(state, mover))[..., :3].sum((0, 1))
        planes[mover] |= set(np.flatnonzero(change == 1).tolist())
    assert planes[0] == planes[1] and len(planes[0]) == 1


@pytest.mark.parametrize(
    ('name', 'message'),
    [
        ('cartpol', "mean 'CartPole-v1'"),
        ('CartPole', "needs its version. Did you mean 'CartPole-v1'"),
        ('Taxi-v3', "mean 'Taxi-v4'"),
        ('conect_four', "mean 'connect_four'"),
        ('tictactoe_v2', 'tic.?tac.?toe'),
        ('walk', "mean 'walk.py'"),
        ('wlak.py:make', "no file wlak.py. Did you mean 'walk.py'"),
        ('wlak:make', "no module 'wlak'"),
        ('walk:Walk-v1', 'registers no environment'),
        ('walk.py', 'several that may: Walk, make_env'),
        ('walk.py:make_evn', "mean 'make_env'"),
        ('walk.py:sized', r"python_env.kwargs=\{'size'"),
        ('walk.py:number', 'returned 3'),
        ('walk.py:ready', 'makes a new one each time'),
        ('walk.py:many', 'vector environment'),
        ('needy.py', "package that is missing: No module named 'not_installed'"),
        ('goofspiel', 'do not take turns'),
        ('breakthrough(row=6)', 'cannot load'),
    ],
)
def test_wrong_names_are_explained(name, message):
    more = 'def make_env(): pass\ndef sized(size): pass\ndef number(): return 3\nready = Walk()\n'
    write('walk.py', WALK.format(size=3) + more + "def many(): return gym.make_vec('CartPole-v1')")
    write('needy.py', 'import not_installed')
    with pytest.raises(et.UsageError, match=message):
        make(name)


@pytest.mark.parametrize(
    ('name', 'module', 'extra'),
    [('tic_tac_toe', 'pyspiel', 'open_spiel'), ('chess_v6', 'pettingzoo', 'pettingzoo')],
)
def test_a_game_whose_package_is_missing_names_the_extra(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(et.UsageError, match=rf'pip install .*\[{extra}\]'):
        find_env(name)


def test_an_id_cannot_name_a_file_or_a_function():
    write('planted.py', 'open("imported", "w")')
    for id in ('planted.py', './planted.py:make'):
        with pytest.raises((et.UsageError, TypeError)):
            et.make_env(id)
    assert not pathlib.Path('imported').exists()


def test_folder_names():
    names = [
        'ALE/Pong-v5',
        '../a b/my_env.py:make',
        'open_spiel:go(board_size=5)',
        'pettingzoo.classic.go_v5',
    ]
    assert [*map(short_name, names)] == ['ALE-Pong-v5', 'my_env-make', 'go-board_size-5', 'go_v5']
