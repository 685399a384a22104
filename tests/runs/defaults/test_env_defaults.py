"""What `train --env` chooses, and that it learns with that."""

import json

import gin
import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.config.active import written_values
from episodic_trainer.config.bindings import Config
from episodic_trainer.sweeps.plan import Plan

spaces = gym.spaces

LOCK = """
import gymnasium as gym
import numpy as np

class Lock(gym.Env):
    '''Pays a millionth for two dials set right five times running, as chance does once in 7,776.'''

    code = [[5, 2], [4, 0], [5, 1], [4, 2], [5, 0]]

    def __init__(self):
        turn = gym.spaces.Discrete(6, start=1)
        self.observation_space = gym.spaces.Dict(turn=turn, hint=gym.spaces.Text(9))
        self.action_space = gym.spaces.MultiDiscrete([2, 3], start=[4, 0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turn = 1
        return {'turn': 1, 'hint': 'none'}, {}

    def step(self, action):
        is_right = action.tolist() == self.code[self.turn - 1]
        self.turn += is_right
        is_open = self.turn == 6
        return {'turn': self.turn, 'hint': 'none'}, 1e-6 * is_open, is_open or not is_right, False, {}
"""


@gin.configurable
class Sampled(gym.Env):
    """Shows a sample of its space for `length` steps, and pays a `reward` that changes by `growth`."""

    observations = actions = None

    def __init__(self, length=600, reward=1.0, growth=1.0):
        self.observation_space, self.action_space = self.observations, self.actions
        self.length, self.reward, self.growth = length, reward, growth

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.time, self.shown = 0, self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        self.time += 1
        return self.shown, self.reward * self.growth**self.time, self.time == self.length, False, {}


@pytest.fixture(autouse=True)
def _short_trial(monkeypatch):
    monkeypatch.setattr('episodic_trainer.runs.defaults.env_survey._N_STEPS', 600)


def chosen(*bindings):
    gin.clear_config()
    et.load_config([], bindings)
    lines = et.bind_env_defaults()
    return {key: repr(x) if hasattr(x, 'text') else x for key, x in written_values().items()}, '\n'.join(
        lines
    )


def sampled(monkeypatch, *bindings, observations=None, actions=None):
    monkeypatch.setattr(
        Sampled, 'observations', spaces.Box(0, 1, (2,)) if observations is None else observations
    )
    monkeypatch.setattr(Sampled, 'actions', spaces.Discrete(2) if actions is None else actions)
    return chosen('Experiment.env = @Sampled', *bindings)


def test_each_part_of_an_observation_gets_its_encoding(monkeypatch):
    parts = {
        'cells': spaces.Box(-1, 3, (4, 4), np.int8),
        'count': spaces.Box(0, 500, (2,), np.int64),
        'flags': spaces.MultiBinary(8),
        'name': spaces.Text(4),
        'photo': spaces.Box(0, 255, (32, 32, 1), np.uint8),
        'room': spaces.Discrete(7, start=2),
        'speed': spaces.Box(-1, 1, (3,)),
    }
    config, said = sampled(monkeypatch, observations=spaces.Dict(parts))
    assert {k: n for k, n in config['infer_signature.n_values'].items() if n} == {'cells': 5, 'room': 7}
    assert {k: n for k, n in config['infer_signature.start'].items() if n} == {'cells': -1, 'room': 2}
    assert [k for k, is_on in config['KerasNetwork.normalize_inputs'].items() if is_on] == ['count', 'speed']
    assert config['KerasNetwork.model_fn'] == '@convnet'
    assert "'photo': 32×32×1, a picture" in said


def test_continuous_actions_keep_their_bounds_and_get_some_where_there_are_none(monkeypatch):
    box = spaces.Box(np.float32([100, 0, -np.inf]), np.float32([300, np.inf, np.inf]))
    config, said = sampled(monkeypatch, actions=box)
    assert (config['ActionValues.low'], config['ActionValues.high']) == ([100, 0, -3], [300, 3, 3])
    assert 'no bounds' in said


def test_values_follow_the_rewards_scale(monkeypatch):
    small, large = (sampled(monkeypatch, f'Sampled.reward = {each}')[0] for each in (1e-5, -1e7))
    assert large['qualities/ActionValues.std'] == pytest.approx(1e12 * small['qualities/ActionValues.std'])


@pytest.mark.parametrize(
    ('length', 'limit', 'discount'),
    [(5, 1000, 0.95), (200, 1000, 0.99), (1500, 3000, 0.9967), (0, 1000, 0.99)],
)
def test_the_time_limit_and_the_discount_follow_the_episodes(monkeypatch, length, limit, discount):
    config, _ = sampled(monkeypatch, f'Sampled.length = {length}')
    assert (config['Experiment.max_steps'], config['discount']) == (limit, discount)


@pytest.mark.parametrize(('reward', 'growth', 'limit'), [(-1, 2, -16), (-1, 1.2, None), (1, 2, None)])
def test_only_costs_that_explode_end_episodes(monkeypatch, reward, growth, limit):
    config, _ = sampled(
        monkeypatch, 'Sampled.length = 12', f'Sampled.reward = {reward}', f'Sampled.growth = {growth}'
    )
    assert config.get('end_runaways.worst_reward') == limit


def test_a_name_changes_nothing():
    spec = gym.spec('Acrobot-v1')
    gym.register('NotNamedSo-v0', spec.entry_point, max_episode_steps=spec.max_episode_steps)
    try:
        known, other = (chosen(f'Experiment.env = {id!r}')[0] for id in (spec.id, 'NotNamedSo-v0'))
    finally:
        del gym.registry['NotNamedSo-v0']
    assert repr(known | {'Experiment.env': None}) == repr(other | {'Experiment.env': None})
    assert 'Experiment.max_steps' not in known


def test_a_game_is_played_against_itself_with_one_discount():
    config, said = chosen('Experiment.env = @in_a_row_env')
    assert (config['Experiment.agent'], config['discount']) == ('@GumbelAgent()', 1)
    assert config['GumbelAgent.discount'] == config['target_lambda_return.discount'] == '%discount'
    assert config['GumbelAgent.winning_reward'] == 1
    assert 'self-play' in said


class Corner(gym.Env):
    """A walk to one of the `prizes`, among random marks that do not matter. It may `slip`."""

    observation_space, action_space = spaces.Box(0, 1, (4, 4, 2)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.marks, self.place = self.np_random.integers(2, size=(4, 4)), (3, 3)
        return self.observe(), {}

    def observe(self):
        return np.dstack([self.marks, np.outer(*np.eye(4)[[*self.place]])]).astype(np.float32)

    def step(self, action):
        if self.slip and self.np_random.random() < self.slip:
            action = self.np_random.integers(4)
        move = [(0, 1), (1, 0), (0, -1), (-1, 0)][action]
        self.place = tuple(min(max(x + change, 0), 3) for x, change in zip(self.place, move, strict=True))
        reward = self.prizes.get(self.place, 0.0)
        return self.observe(), reward, bool(reward), False, {}


gin.external_configurable(Corner)


@pytest.mark.parametrize(
    ('slip', 'prizes', 'agent', 'reason'),
    [
        (0, {(0, 0): 1.0}, '@BestFirstAgent()', 'to 1.'),
        (0, {(0, 3): 5.0, (3, 0): 3.0}, '@GumbelAgent()', 'raised the return'),
        (0, {(0, 3): 5.0, (3, 1): 1.0}, '@ExploringAgent()', 'no better than random'),
        (0.3, {(0, 0): 1.0}, '@ExploringAgent()', 'too random'),
    ],
)
def test_new_puzzles_are_planned_as_their_goals_and_steps_allow(monkeypatch, slip, prizes, agent, reason):
    monkeypatch.setattr(Corner, 'slip', slip, raising=False)
    monkeypatch.setattr(Corner, 'prizes', prizes, raising=False)
    config, said = chosen('Experiment.env = @Corner', 'Experiment.max_steps = 20')
    assert (config['Experiment.agent'], config['convnet.pooling']) == (agent, True)
    assert reason in said


def test_what_the_config_sets_stays_and_leaves_no_binding_idle(monkeypatch):
    own = 'Adam.learning_rate = 0.1', 'mlp.hidden_sizes = (3,)', 'Experiment.episodes_per_epoch = 2'
    config, _ = sampled(monkeypatch, *own, 'discount = 0.5')
    assert (config['Adam.learning_rate'], config['mlp.hidden_sizes'], config['discount']) == (0.1, (3,), 0.5)
    assert not [key for key in config if 'Decay' in key or key == 'Run.collect_steps']
    assert sampled(monkeypatch, 'SupervisedTrainer.target = @target_reward')[1] == ''


def test_an_agent_alone_keeps_the_trainers_default_target(monkeypatch):
    config, said = sampled(monkeypatch, 'Experiment.agent = @RandomAgent()')
    assert (said, sorted(config)) == ('', ['Experiment.agent', 'Experiment.env'])


def test_a_given_discount_or_optimizer_keeps_its_partners():
    own = 'GumbelAgent.discount = 0.9', 'KerasNetwork.optimizer = @AdamW()'
    config, _ = chosen('Experiment.env = @in_a_row_env', *own)
    assert (config['discount'], config['AdamW.use_ema']) == (0.9, True)
    assert not [key for key in config if key.startswith(('Adam.', 'CosineDecay.'))]


def test_a_sweep_keeps_the_discount_for_the_recipe():
    base = Config(values={'Experiment.env': 'CartPole-v1', 'discount': 0.5, 'idle': 1})
    assert Plan(base, None).config({}).values == {'Experiment.env': 'CartPole-v1', 'discount': 0.5}


def test_what_cannot_be_learned_is_refused(monkeypatch):
    with pytest.raises(et.UsageError, match='NaN or infinite reward'):
        sampled(monkeypatch, 'Sampled.reward = 1e999')
    with pytest.raises(et.UsageError, match='actions are nested'):
        sampled(monkeypatch, actions=spaces.Tuple([spaces.Discrete(2)] * 2))


def test_a_rare_and_tiny_reward_is_learned_across_a_resume(command, tmp_path):
    (tmp_path / 'lock.py').write_text(LOCK)
    quick = [
        'Run.collect_steps = 300',
        'SupervisedTrainer.n_steps_per_epoch = 240',
        'mlp.hidden_sizes = (32,)',
    ]
    quick += ['Experiment.evaluation_episodes = 1', 'SupervisedTrainer.batch_size = 32']

    def train(epochs):
        return command('train', '--env', 'lock.py', '--epochs', epochs, bind=quick).out

    assert 'the first reward will set' in train(15)
    assert 'Resuming runs/lock\n' in train(16)
    assert json.loads(command('evaluate', 'runs/lock', '--json').out)['return_mean'] == pytest.approx(1e-6)
    assert et.diagnose('runs/lock')['findings'] == []
