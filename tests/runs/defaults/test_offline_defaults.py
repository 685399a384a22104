import pathlib

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.config.active import active_config
from episodic_trainer.runs.defaults.data_defaults import bind_data_defaults


def chosen(tmp_path, episodes, *bindings):
    et.write_episodes(episodes, tmp_path / 'data')
    et.load_config(['offline'], [f'Experiment.data = {str(tmp_path / "data")!r}', *bindings])
    bind_data_defaults(et.Experiment())
    return active_config().plain_values()


def episode(rewards, terminated=True, actions=None):
    actions = np.arange(len(rewards)) % 2 if actions is None else actions
    return et.Episode.from_arrays(np.zeros((len(rewards) + 1, 1)), actions, rewards, terminated=terminated)


def seen(places):
    return {'place': np.eye(3, dtype=np.float32)[places], 'sign': np.array(['go'] * len(places))}


def step(place, action, reward, following=None):
    info = {'legal_actions': [[True, True, place == 0]]}
    options = {'terminated': following is None, 'action_space_size': 3, 'agent_info': info}
    return et.Episode.from_arrays(seen([place, following or 0]), [action], [1e-6 * reward], **options)


def test_it_joins_steps_of_different_episodes_and_does_not_trust_luck(command):
    """From place 0 the best way leads through 1 and 2 to a reward of 10, and is the least travelled."""
    way = [step(0, 1, 0, 1), step(1, 0, 0, 2), step(2, 1, 10)]
    gambles = [step(0, 2, reward) for reward in (30, -10, -10)]
    others = [step(0, 0, 4), step(1, 1, 1), step(2, 0, -10)]
    et.write_episodes(way + gambles + 2 * others, 'data')
    small = 'mlp.hidden_sizes=(16,)', 'critic/mlp.hidden_sizes=(16,)', 'critic/mlp.layer_norm=False'
    quick = 'SupervisedTrainer.n_steps_per_epoch=250', 'InverseTimeDecay.initial_learning_rate=0.01'
    bind = *small, *quick, 'KerasNetwork.jit_compile=False'
    assert not command(
        'train', 'offline', '--data', 'data', '--epochs', 2, '--output_dir', 'run', bind=bind
    ).err
    assert gin.query_parameter('Run.best_metric') == 'epoch'
    mean = gin.query_parameter('ActionValues.mean')
    network, places = et.load_network('run', best=True), {'place': np.eye(3, dtype=np.float32)}
    outputs = network.predict(places)
    assert network.n_steps == 500
    assert (outputs['policy'][[0, 1, 2], [1, 0, 1]] > 0.8).all()
    np.testing.assert_allclose(outputs['value'], 9e-6, 0.15)
    assert network.predict(places, {'policy': [[1, 0, 1]] * 3})['policy'][0, 1] == 0
    command('export', 'run', '--output', 'policy.tflite')
    assert et.load_policy('policy.tflite').act({'place': places['place'][1], 'sign': 'go'}) == 0

    assert 'by the config offline' in command('train', '--data', 'data', '--init_from', 'run', status=2).err
    gin.clear_config()
    values = chosen(pathlib.Path('new'), way, "Experiment.init_from = 'run'")
    assert values['mlp.hidden_sizes'] == values['critic/mlp.hidden_sizes'] == (16,)
    assert not values['critic/mlp.layer_norm'] and values['ActionValues.mean'] == mean


@pytest.mark.parametrize(
    ('episodes', 'problem'),
    [
        ([episode([0, 0]), episode([0])], 'no rewards'),
        ([episode([1, 1], False), episode([1], False)], 'reward 1 at every step'),
        ([episode([-1, -1]), episode([-1, -1])], 'no episode terminates sooner'),
    ],
)
def test_rewards_that_teach_nothing_are_refused(tmp_path, episodes, problem):
    with pytest.raises(et.UsageError, match=f'{problem}.*train --data'):
        chosen(tmp_path, episodes)


def test_single_steps_that_lead_nowhere_are_refused(tmp_path):
    steps = {'observations': np.eye(3), 'actions': [0, 1, 0], 'rewards': [1.0, 2.0, 3.0]}
    np.savez(tmp_path / 'cut.npz', **steps, terminals=[False] * 3, timeouts=[True] * 3)
    et.load_config(['offline'], [f'Experiment.data = {str(tmp_path / "cut.npz")!r}'])
    with pytest.raises(et.UsageError, match='cut off after one step'):
        bind_data_defaults(et.Experiment())


def test_equal_rewards_teach_if_episodes_end_sooner_or_later(tmp_path):
    values = chosen(tmp_path, [episode([1]), episode([1, 1], False)], 'Experiment.env = "CartPole-v1"')
    assert 'Run.best_metric' not in values


def test_the_values_of_cut_off_episodes_count_what_would_follow(tmp_path):
    values = chosen(
        tmp_path, [episode([1001], False), episode([999], False)], 'implicit_q_extras.discount=0.9'
    )
    assert (values['ActionValues.mean'], values['ActionValues.std']) == pytest.approx((10_000, 1))


def test_a_long_wait_for_rewards_lengthens_the_horizon(tmp_path):
    values = chosen(tmp_path, [episode([0] * 500 + [1]), episode([0] * 20, False)])
    assert (values['implicit_q_extras.n'], values['implicit_q_extras.discount'] ** 3) == (
        3,
        pytest.approx(0.99),
    )


def test_each_element_of_a_nested_action_gets_its_own_levels(tmp_path):
    actions = {'turn': np.array([3, 0]), 'force': np.array([[0.5, 20.0], [0.75, 21.5]])}
    values = chosen(tmp_path, [one := episode([1, 2], actions=actions)], 'Adam.learning_rate = 0.1')
    assert et.target_return_and_action(one)[0, 1:].tolist() == [0.5, 20, 3]
    assert values['ActionValues.sizes'] == [33, 33, 4]
    assert (values['ActionValues.low'], values['ActionValues.high']) == ([0.5, 17.75, 0], [1.125, 21.5, 3])
    assert values['Adam.use_ema'] and 'InverseTimeDecay.decay_rate' not in values
