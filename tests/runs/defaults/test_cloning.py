"""What the defaults of `train --data` and `train robot` learn, and what a binding leaves of them."""

import gin
import gymnasium as gym
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.config.active import written_values
from episodic_trainer.runs.defaults.data_defaults import bind_data_defaults

pytestmark = pytest.mark.filterwarnings('ignore:.*no final observation')

QUICK = ('SupervisedTrainer.batch_size=32', 'Run.tensorboard=False')


def save(path, episodes):
    et.write_episodes(
        [et.Episode.from_arrays(x, y, np.arange(len(y) if np.ndim(y) else 3)) for x, y in episodes], path
    )
    return path


def defaults(data, *bindings):
    gin.clear_config()
    et.load_config((), [f'Experiment.data = {str(data)!r}', *bindings])
    bind_data_defaults(et.Experiment())
    return {key: repr(value) for key, value in written_values().items()}


@pytest.fixture(scope='module')
def vectors(tmp_path_factory):
    """The demonstrators go to either side, by as much as they observe."""
    sizes = np.random.default_rng(0).uniform(1, 2, (4, 50, 1))
    return save(tmp_path_factory.mktemp('data') / 'ways', [(x, x * (-1) ** i) for i, x in enumerate(sizes)])


def test_the_default_takes_one_way_and_not_the_mean(command, vectors):
    bind = (
        *QUICK,
        'mlp.hidden_sizes=(16,)',
        'SupervisedTrainer.n_steps_per_epoch=600',
        'Adam.learning_rate=0.01',
    )
    assert not command('train', '--data', vectors, '--epochs', 1, '--output_dir', 'run', bind=bind).err
    sizes = np.float32([[1.1], [1.5], [1.9]])
    np.testing.assert_allclose(np.abs(et.load_network('run').predict(sizes)['policy']), sizes, atol=0.2)


@pytest.mark.parametrize(
    ('binding', 'gone', 'new'),
    [
        ('KerasNetwork.model_fn = @mlp', (), ()),
        ('SupervisedTrainer.input = @target_reward', (), ()),
        ('KerasNetwork.optimizer = @AdamW()', ['Adam'], ['AdamW']),
        ("KerasNetwork.loss = 'mae'", ['policy/GaussianMixture'], ['policy/Standardized']),
        (
            "SupervisedTrainer.target = {'policy': @target_action}",
            ['value/Standardized', 'target_return'],
            (),
        ),
    ],
)
def test_binding_one_setting_keeps_the_other_defaults(vectors, binding, gone, new):
    usual, changed = defaults(vectors), defaults(vectors, binding)
    before, after = ({key.partition('.')[0] for key in each} for each in (usual, changed))
    assert (before - after, after - before) == (set(gone), set(new))
    for key in ('mlp.hidden_sizes', 'KerasNetwork.normalize_inputs', 'SupervisedTrainer.batch_size'):
        assert changed[key] == usual[key]


def test_a_config_with_its_own_heads_gets_no_model(vectors):
    own = "SupervisedTrainer.target = {'policy': @target_action}", "mlp.output_activation = 'tanh'"
    assert 'mlp.hidden_sizes' not in defaults(vectors, *own)


def test_a_robot_follows_its_task_and_its_history_from_an_export(command):
    """The way is in the task, and the speed shows only in two observations."""
    rng, episodes = np.random.default_rng(0), []
    for number in range(40):
        task, way = [('Go up', 1), ('Go down', -1)][number % 2]
        places = rng.uniform(-5, 5) + way * (1 + number // 2 % 2 * 3) * np.arange(-2.0, 4)[:, None]
        episodes.append(({'at': places[:-1], 'task': np.array([task] * 5)}, places[1:]))
    small = (
        'FlowMatching.width=32',
        'FlowMatching.n_blocks=1',
        'FlowMatching.n_steps=2',
        'Adam.ema_momentum=0.95',
    )
    bind = (
        *QUICK,
        *small,
        'target_chunk.length=2',
        'SupervisedTrainer.n_steps_per_epoch=1000',
        'Adam.learning_rate=0.005',
    )
    data = save('data', episodes)
    assert not command('train', 'robot', '--data', data, '--epochs', 1, '--output_dir', 'run', bind=bind).err
    command('export', 'run', '--format', 'litert', '--output', 'robot.tflite')
    policy = et.load_policy('robot.tflite', temperature=0)
    for task, step in ('go up', 1), ('go up', 4), ('go down', -1), ('go down', -4):
        policy.reset()
        actions = np.ravel([policy.act({'at': [step * (t - 2.0)], 'task': task}) for t in range(4)])
        assert np.sign(actions[1] + 2 * step) == np.sign(step)
        assert actions[2] == pytest.approx(step, abs=1)
        assert actions[3] / step > actions[2] / step
    error = command('train', '--data', data, '--init_from', 'run', status=2).err
    assert 'was trained by the config robot' in error
    assert (
        'in place of offline'
        in command('train', 'offline', '--data', data, '--init_from', 'run', status=2).err
    )


def test_a_robot_takes_cameras_of_any_layout_and_nested_actions(tmp_path):
    rng = np.random.default_rng(0)
    cameras = {
        'top': rng.integers(0, 256, (3, 96, 130, 3)).astype(float),
        'wrist': np.ones((3, 1, 32, 32), np.uint8),
    }
    actions = {'arm': rng.normal(size=(3, 2)), 'tool': np.array([0, 2, 1])}
    data = save(tmp_path / 'data', [(cameras, actions)])
    et.load_config(
        ['robot'],
        [f'Experiment.data = {str(data)!r}', 'FlowMatching.n_steps = 1', 'FlowMatching.n_blocks = 1'],
    )
    network = et.Experiment().build_network()
    assert {key: str(x) for key, x in network.signature.input['observation'].items()} == {
        'top': 'uint8[48, 65, 6]',
        'wrist': 'uint8[32, 32, 2]',
    }
    action = et.Policy(network).act({key: rows[0] for key, rows in cameras.items()})
    assert action['arm'].shape == (2,) and action['tool'] in (0, 1, 2)


def test_a_pretrained_encoder_refuses_floats_up_to_255(tmp_path):
    data = save(tmp_path / 'data', [(np.full((3, 32, 32, 3), 200.0), np.zeros(3))])
    with pytest.raises(et.UsageError, match='float64 from 200 to 200, but Keypoints.backbone takes uint8'):
        defaults(data, 'Keypoints.backbone = @pretrained_resnet')


def test_a_constant_action_is_learned_in_the_units_of_the_finest_other(tmp_path):
    actions = np.array([[-0.001, 7, -3], [0.001, 7, 3]])
    data = save(tmp_path / 'data', [(np.zeros(2), actions)])
    assert defaults(data)['policy/GaussianMixture.std'] == '[0.001, 0.001, 3.0]'


def test_inputs_narrow_an_environment_with_keys_and_leave_a_bare_one_alone():
    def with_keys():
        env = gym.make('Pendulum-v1')
        space = gym.spaces.Dict(state=env.observation_space, spare=env.observation_space)
        return gym.wrappers.TransformObservation(env, lambda x: {'state': x, 'spare': -x}, space)

    whole = gym.make('Pendulum-v1').reset(seed=0)[0]
    et.load_config((), ["open_dataset.inputs = ['state[1:]']"])
    np.testing.assert_equal(et.Experiment(env=with_keys).make_env().reset(seed=0)[0], {'state': whole[1:]})
    et.load_config((), ["open_dataset.inputs = ['state']"])
    np.testing.assert_equal(et.Experiment(env='Pendulum-v1').make_env().reset(seed=0)[0], whole)


@gin.configurable
def target_side(episode):
    return np.eye(2)[(episode.transition_batch.action > 0).astype(int)]


def test_further_heads_get_activations_that_suit_their_targets(tmp_path):
    rows = ['episode,obs,action,reward,litres', '0,1,0.5,1,100', '0,2,-0.5,1,', '1,3,0.5,0,500']
    (tmp_path / 'steps.csv').write_text('\n'.join(rows))
    chosen = defaults(
        tmp_path / 'steps.csv',
        "SupervisedTrainer.target = {'policy': @target_action, 'litres': @target_agent_info, "
        "'side': @target_side, 'won': @target_solved, 'idle': None}",
        "target_agent_info.key = 'litres'",
        'Experiment.solved_threshold = 1',
    )
    assert chosen['mlp.output_activation'] == (
        "{'policy': @policy/GaussianMixture(), 'litres': @litres/Standardized(), 'side': 'softmax', "
        "'won': 'sigmoid'}"
    )
    assert (chosen['litres/Standardized.mean'], chosen['litres/Standardized.std']) == ('[300.0]', '[200.0]')
