import collections
import copy
import functools
import random
import types
import weakref

import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et

pytestmark = pytest.mark.filterwarnings('ignore:.*generator')
DICE = np.random.default_rng(0)
POSITION = [0]


class Line(gym.Env):
    """Earns its position, so four steps to the right earn 10. `build` gives it `move`, and maybe `where`."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2)

    def __init__(self, build):
        self.build = build

    def reset(self, *, seed=None, options=None):
        self.early, self.state, self.time = None, np.zeros(2), 0
        self.build(self)
        return np.zeros(1, np.float32), {}

    def shift(self, change):
        self.state[0] += change

    def where(self):
        return self.state[0]

    def step(self, action):
        self.move(2 * action - 1)
        self.time += 1
        return np.float32([self.where()]), float(self.where()), self.time == 4, False, {}


def closure(env):
    env.move = lambda change: env.shift(change)


def default_argument(env):
    env.move = lambda change, env=env: env.shift(change)


def hidden_closure(env):
    env.table = collections.OrderedDict(a=types.SimpleNamespace(f=lambda change: env.shift(change)))
    env.move = functools.partial(env.table['a'].f)


def own_variable(env):
    position = 0

    def move(change):
        nonlocal position
        position += change

    env.where, env.move = lambda: position, move


def builtin_method(env):
    env.moves = []
    env.move, env.where = env.moves.append, functools.partial(sum, env.moves)


def weak_reference(env):
    reference = weakref.ref(env)
    env.move = lambda change: reference().shift(change)


def view(env):
    env.part = env.state[:1]
    env.move = lambda change: np.add(env.part, change, out=env.part)


def view_before_its_array(env):
    env.early = env.state[::-1]
    env.move = lambda change: np.add(env.early, change, out=env.early)


def two_views_in_an_object(env):
    memory = np.zeros((3, 4), order='F')
    env.state, env.body = memory[1, 2:], types.SimpleNamespace(column=memory[:, 2])
    env.move = lambda change: np.add(env.body.column, change, out=env.body.column)


@pytest.mark.parametrize(
    'build',
    [
        closure,
        default_argument,
        hidden_closure,
        own_variable,
        builtin_method,
        weak_reference,
        view,
        view_before_its_array,
        two_views_in_an_object,
    ],
)
def test_a_copy_of_a_copy_moves_by_itself_and_a_planner_finds_the_best_way(build):
    env = Line(build)
    env.reset()
    env.step(1)
    first = et.copy_env(env, np.random.default_rng(0))
    assert first.step(1)[1] == 2
    second = et.copy_env(first, np.random.default_rng(0))
    assert [second.step(1)[1], first.step(0)[1], env.step(0)[1]] == [3, 1, 0]
    [episode] = et.play(lambda: Line(build), et.PUCTAgent(n_simulations=63))
    assert episode.return_ == 10


def test_a_large_table_in_a_closure_is_shared():
    env, table = Line(closure), np.zeros(100_000)
    env.table = lambda: table
    assert et.copy_env(env, np.random.default_rng(0)).table() is table


def test_a_lambda_that_names_the_environment_as_a_global_follows_the_copy():
    script = {'env': Line(closure)}
    env = gym.wrappers.TransformReward(script['env'], eval('lambda _: env.time', script))
    env.reset()
    assert et.copy_env(env, np.random.default_rng(0)).step(0)[1] == 1


@pytest.mark.parametrize('render_only', [True, False])
def test_a_copy_renders_its_own_observations(render_only, monkeypatch):
    pytest.importorskip('pygame')
    monkeypatch.setenv('SDL_VIDEODRIVER', 'dummy')
    env = gym.wrappers.AddRenderObservation(gym.make('CartPole-v1', render_mode='rgb_array'), render_only)
    env.reset(seed=0)
    clone = et.copy_env(env, np.random.default_rng(0))
    imagined = [clone.step(0)[0] for _ in range(6)]
    np.testing.assert_equal(imagined[-1], [env.step(0)[0] for _ in range(6)][-1])


class InGlobal(Line):
    def move(self, change):
        POSITION[0] += change

    def where(self):
        return POSITION[0]


class InClass(Line):
    position = 0

    def move(self, change):
        InClass.position += change

    def where(self):
        return self.position


class SharesState(Line):
    move = Line.shift

    def __deepcopy__(self, memo):
        return copy.copy(self)


class ForgetsState(Line):
    move = Line.shift

    def __deepcopy__(self, memo):
        clone = copy.copy(self)
        clone.state = np.zeros(2)
        return clone


class SavesTooLittle(Line):
    move = Line.shift

    def clone_state(self):
        return self.time

    def restore_state(self, state):
        self.time = state


@pytest.mark.parametrize(
    ('kind', 'message'),
    [
        (InGlobal, 'changes POSITION'),
        (InClass, 'changes InClass.position'),
        (SharesState, 'changes SharesState.state'),
        (SavesTooLittle, r'clone_state\(\) leaves out'),
    ],
)
def test_a_copy_that_shares_state_is_refused_and_the_environment_has_not_moved(kind, message):
    env = kind(lambda env: None)
    with pytest.raises(et.UsageError, match=message):
        et.decide(et.PUCTAgent(n_simulations=8), env, *env.reset())
    assert env.where() == 0


def test_a_copy_that_loses_state_is_refused():
    with pytest.raises(et.UsageError, match=r'another ForgetsState\.state'):
        et.play(lambda: ForgetsState(lambda env: None), et.PUCTAgent(n_simulations=8))


class Noisy(Line):
    """Its `build` gives it `noise`, which is in the observation and leaves the best way as it is."""

    move = Line.shift

    def step(self, action):
        observation, *rest = super().step(action)
        return observation + np.float32(self.noise(self)), *rest


def shares_all_but_state(self, memo):
    clone = copy.copy(self)
    clone.state = self.state.copy()
    return clone


def reshuffles(self, memo):
    clone = shares_all_but_state(self, memo)
    clone.deck = random.sample(self.deck, len(self.deck))
    return clone


def restore(self, state):
    self.time, self.state[0] = state


REWINDS = {'clone_state': lambda self: (self.time, self.state[0]), 'restore_state': restore}
SHALLOW = {'__deepcopy__': shares_all_but_state}


def noisy(noise, methods):
    def build(env):
        env.noise, env.log, env.deck = noise, [], list(range(9))
        env.legacy, env.dice = np.random.RandomState(0), types.SimpleNamespace(rng=np.random.default_rng(0))

    return functools.partial(type('Noisy', (Noisy,), methods), build)


@pytest.mark.filterwarnings('error:Plans in')
@pytest.mark.parametrize(
    ('noise', 'methods'),
    [
        (lambda env: env.legacy.normal(), REWINDS),
        (lambda env: env.dice.rng.random(), SHALLOW),
        (lambda env: env.deck[0], {'__deepcopy__': reshuffles}),
        (lambda env: env.np_random.random(), {}),
    ],
)
def test_luck_is_not_taken_for_a_bad_copy_and_later_searches_are_like_the_checked_ones(noise, methods):
    env_fn, agent = noisy(noise, methods), et.ShootingAgent(n_rollouts=8)
    first, later = (et.play(env_fn, agent, n_episodes=2) for _ in range(2))
    for one, other in zip(first, later, strict=True):
        assert one.return_ == 10
        np.testing.assert_equal(one.transition_batch.agent_info, other.transition_batch.agent_info)


@pytest.mark.parametrize(
    ('noise', 'methods', 'message'),
    [
        (lambda env: env.log.append(1) or 0, SHALLOW, 'changes Noisy.log'),
        (lambda env: np.random.default_rng().random(), {}, 'gave two results'),
        (lambda env: np.random.default_rng().random(), REWINDS, 'gave two results'),
    ],
)
def test_what_may_be_harmless_gets_a_warning_each_time(noise, methods, message):
    env_fn = noisy(noise, methods)
    for _ in range(2):
        with pytest.warns(UserWarning, match=message):
            assert et.play(env_fn, et.PUCTAgent(n_simulations=63))[0].return_ == 10


def imported_late(env):
    import random

    return random.random()


@pytest.mark.parametrize('rewinds', [False, True])
@pytest.mark.parametrize(
    'draw',
    [
        lambda env: np.random.rand(),
        lambda env: random.random(),
        lambda env: DICE.random(),
        lambda env: env.own.random(),
        imported_late,
    ],
)
def test_a_search_averages_over_any_generator_and_leaves_it_alone(draw, rewinds):
    class Gamble(gym.Env):
        observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

        def step(self, action):  # The gamble is worth -0.6.
            return 0, (1.0 if draw(self) < 0.2 else -1.0) if action else 0.0, True, False, {}

    if rewinds:
        Gamble.clone_state, Gamble.restore_state = lambda self: 0, lambda self, state: None
    env = Gamble()
    env.own = random.Random(0)

    def states():
        return str([np.random.get_state(), random.getstate(), DICE.bit_generator.state, env.own.getstate()])

    def search(seed):
        return et.decide(et.PUCTAgent(n_simulations=60), env, 0, {}, seed=seed)

    before, first = states(), search(0)
    assert sum(search(seed)[0] for seed in range(20)) == 0
    np.testing.assert_equal(search(0), first)  # The checks of the first steps changed nothing.
    assert states() == before
