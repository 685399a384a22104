import functools
import html
import json
import math

import gymnasium as gym
import keras
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.networks.readings import gradient_norm, head_traits
from episodic_trainer.runs.vitals import measures

PRIOR = np.array([0.8, 0.2], np.float32)


class Fixed:
    """A learner that never changes, and gives `function(observations)`."""

    def __init__(self, signature, function):
        self.signature, self._function = signature, function

    def predict(self, inputs, masks=None):
        return self._function(np.asarray(inputs))

    def train(self, data_stream, n_steps):
        return {'loss': 1.0 + sum(1 for _ in data_stream())}

    def evaluate(self, batches):
        return {'loss': 1.0 + sum(1 for _ in batches)}

    def predictor(self):
        return self

    def get_state(self):
        return {}

    def set_state(self, state):
        pass


def run(folder, collect_fn, function, target, kinds=None, **options):
    """Returns the metrics of one epoch, and the kinds of its findings."""
    signature = et.infer_signature(next(iter(collect_fn(None, 0))), target=target)
    signature = et.NetworkSignature(signature.input, signature.output, kinds=kinds)
    trainer = et.SupervisedTrainer(signature, target=target, n_steps_per_epoch=1, seed=0, **options)
    network = Fixed(signature, function)
    metrics = et.Run(
        trainer, network, collect_fn, folder, n_epochs=1, progress=False, tensorboard=False
    ).run()
    return metrics, [each['kind'] for each in et.diagnose(folder)['findings']]


def playing(env, agent=None, **options):
    return lambda predictor, seed: et.play(env, agent or et.RandomAgent(), predictor, seed=seed, **options)


def first_feature(observations):
    return {'value': observations.reshape(len(observations), -1)[:, :1].astype(np.float32)}


def signs(_, seed):
    """Observations are ±1, rewards are twice that, and a quarter of the actions are 1."""
    observations = np.random.default_rng(seed).choice([-1.0, 1.0], (40, 16, 1)).astype(np.float32)
    return [
        et.Episode.from_arrays(each, [0, 0, 0, 1] * 4, 2 * each[:, 0], action_space_size=2)
        for each in observations
    ]


def target_prior(episode):
    return np.tile(PRIOR, (len(episode), 1))


def test_a_run_logs_entropies_and_explained_variance(tmp_path):
    def function(x):
        return {'value': 3 * x, 'policy': np.tile(PRIOR, (len(x), 1))}

    target = {'value': et.target_reward, 'policy': target_prior}
    metrics, kinds = run(tmp_path, signs, function, target, validation_fraction=0.5)
    assert metrics['train/policy/entropy'] == pytest.approx(-0.8 * math.log(0.8) - 0.2 * math.log(0.2))
    assert metrics['collect/action_entropy'] == pytest.approx(-0.75 * math.log(0.75) - 0.25 * math.log(0.25))
    for group in ('train', 'valid'):  # The error is 1 everywhere, and the variance about 4.
        assert metrics[f'{group}/value/explained_variance'] == pytest.approx(0.75, abs=0.02)
    assert (metrics['collect/reward_min'], metrics['collect/reward_max'], kinds) == (-2, 2, [])


@pytest.mark.parametrize(
    ('function', 'kinds', 'expected'),
    [
        (lambda x: {'value': 2 * x, 'policy': np.hstack([x, x]) / 3}, None, ['policy_not_distribution']),
        (lambda x: {'value': 2 * x, 'policy': np.hstack([x, x]) / 3}, {'policy': et.ValueKind()}, []),
        (
            lambda x: {'value': x, 'policy': 0 * x + PRIOR},
            {'value': et.ValueKind((-1.5, 1.5))},
            ['head_range'],
        ),
        (lambda x: {'value': x, 'policy': 0 * x + PRIOR}, {'value': et.ValueKind((-2, 2))}, []),
        (lambda x: {'value': 0 * x, 'policy': 0 * x + PRIOR}, None, ['constant_outputs']),
    ],
)
def test_heads_are_compared_with_their_targets(tmp_path, function, kinds, expected):
    assert (
        run(tmp_path, signs, function, {'value': et.target_reward, 'policy': target_prior}, kinds)[1]
        == expected
    )


def test_a_network_that_cannot_predict_still_trains(tmp_path):
    metrics, kinds = run(tmp_path, signs, lambda x: 1 / 0, {'value': et.target_reward})
    assert (metrics['train/loss'], kinds) == (2, [])


def test_explained_variance_leaves_out_what_is_masked():
    targets, counted = np.array([[1, np.nan], [3, 50], [9, 70]]), np.array([[1, 0], [1, 0], [0, 1]], bool)
    predictions = np.array([[1.5, 0], [2.5, 0], [0, 70]])
    assert measures.explained_variance(targets, predictions, counted) == 1 - 0.5 / 2
    assert measures.explained_variance(np.ones((3, 2)), predictions, counted) is None


@pytest.mark.parametrize(
    ('target', 'expected'),
    [
        (functools.partial(et.target_return, discount=0.9), []),
        (lambda episode: et.target_return(episode, 0.99), ['unequal_discounts']),
        (functools.partial(et.target_lambda_return, discount=0.9, lambda_=0.5), []),
        (functools.partial(et.target_n_step_return, n=3, discount=0.5), ['unequal_discounts']),
        (et.target_value, []),
    ],
)
def test_the_discount_of_a_search_is_compared_with_that_of_the_value(tmp_path, target, expected):
    def collect(predictor, seed):
        agent = et.ShootingAgent(n_rollouts=2, horizon=1, discount=0.9)
        return et.play('CartPole-v1', agent, predictor, seed=seed, max_steps=4)

    def function(x):
        return first_feature(x) | {'other': x[:, :1]}

    other = functools.partial(et.target_return, discount=0.3)
    assert run(tmp_path, collect, function, {'value': target, 'other': other})[1] == expected


def test_bootstrapped_targets_have_the_discount_of_their_extras():
    [episode] = et.play('CartPole-v1', et.RandomAgent())
    target = {'value': et.target_return}
    for n in (1, 3):
        extras = functools.partial(et.bootstrap_extras, n=n, discount=0.8)
        signature = et.infer_signature(episode, target=target)
        trainer = et.SupervisedTrainer(
            signature, target=target, extras=extras, batch_transform=et.BootstrapTargets()
        )
        assert trainer.probe.discount('value', episode) == ('bootstrap_extras', 0.8)
        extras = functools.partial(et.q_learning_extras, n=n, discount=0.7)
        trainer = et.SupervisedTrainer(
            signature, target=target, extras=extras, batch_transform=et.QLearning()
        )
        assert trainer.probe.discount('qualities', episode) == ('q_learning_extras', 0.7)


CONNECT = functools.partial(et.in_a_row_env, rows=3, columns=3, length=3, gravity=True)


@pytest.mark.parametrize(
    ('env', 'move', 'n_episodes', 'is_impossible'),
    [
        ('CartPole-v1', et.negate, 8, False),
        ('Acrobot-v1', et.negate, 8, True),
        ('Acrobot-v1', lambda x: x * np.float32([1, -1, 1, -1, -1, -1]), 8, False),
        ('MountainCar-v0', et.negate, 8, True),
        (CONNECT, functools.partial(et.flip, axis=1), 32, False),
        (CONNECT, functools.partial(et.flip, axis=0), 32, True),
    ],
)
def test_a_symmetry_is_checked_against_what_was_played(tmp_path, env, move, n_episodes, is_impossible):
    collect = playing(env, n_episodes=n_episodes, max_steps=8)
    transform = functools.partial(et.add_symmetries, symmetries=[et.Symmetry(move)])
    _, kinds = run(tmp_path, collect, first_feature, {'value': et.target_return}, transform=transform)
    assert ('impossible_symmetry' in kinds) == is_impossible


def test_the_gradient_norm_is_the_mean_over_steps_before_clipping():
    signature = et.NetworkSignature(et.TensorSignature((2,)), et.TensorSignature((1,)))
    model_fn = functools.partial(et.mlp, hidden_sizes=(), output_zero_init=True)
    optimizer = keras.optimizers.SGD(0.0, global_clipnorm=1e-3)
    network = et.KerasNetwork(signature, model_fn=model_fn, optimizer=optimizer, jit_compile=False)
    batches = [([[2, 2]], [[1]]), ([[4, 8]], [[-1]])]  # The gradient is −2 · target · (input, 1).
    assert network.train(lambda: batches, 2) == {'loss': 1}
    assert gradient_norm(network) == pytest.approx((2 * 3 + 2 * 9) / 2)


def test_the_bounds_of_activations_are_found():
    bounds = {'relu': (0, math.inf), 'tanh': (-1, 1), 'relu6': (0, 6), 'linear': (-math.inf, math.inf)}
    signature = et.NetworkSignature(et.TensorSignature((2,)), dict.fromkeys(bounds, et.TensorSignature((1,))))
    model_fn = functools.partial(et.mlp, hidden_sizes=(), output_activation={name: name for name in bounds})
    network = et.KerasNetwork(signature, model_fn=model_fn)
    assert {each.activation: each.bounds for each in head_traits(network, network.signature)} == bounds


class Doors(gym.Env):
    """One step, in which only the second door pays."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {}


def test_a_search_is_compared_with_its_network(command, tmp_path):
    gym.register('VitalsDoors-v0', Doors)
    (tmp_path / 'doors.gin').write_text(
        """
        Experiment.env = 'VitalsDoors-v0'
        Experiment.agent = @ShootingAgent()
        Experiment.evaluation_episodes = 0
        SupervisedTrainer.target = {'policy': @target_action_histogram}
        SupervisedTrainer.n_steps_per_epoch = 1
        mlp.hidden_sizes = ()
        mlp.output_activation = 'softmax'
        mlp.output_zero_init = True
        KerasNetwork.jit_compile = False
        KerasNetwork.optimizer = @SGD()
        SGD.learning_rate = 0.0
        Run.n_epochs = 1
    """.replace('        ', '')
    )
    command('train', 'doors.gin', '--output_dir', 'run')
    latest = et.report_facts('run')['latest']
    assert latest['collect/search_kl'] == pytest.approx(math.log(2))  # From a coin to certainty.
    assert latest['collect/search_changes'] == 0.5
    assert et.diagnose('run')['search']['n_episodes'] == 8
    search = json.loads(command('diagnose', 'run', '--play', 60, '--json').out)['search']
    assert (search['verdict'], search['with_search'], search['n_episodes']) == ('helps', 1, 60)
    assert search['low'] < 0.5 < search['high']
    assert html.escape(search['evidence']) in et.write_report('run').read_text()
    gym.registry.pop('VitalsDoors-v0')
