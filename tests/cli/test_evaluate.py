import json

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image, ImageSequence

import episodic_trainer as et
from episodic_trainer.cli import gif
from episodic_trainer.envs.sokoban.env import SokobanEnv


def frames(path):
    with Image.open(path) as image:
        return [np.array(frame.convert('RGB')) for frame in ImageSequence.Iterator(image)]


def test_the_sokoban_config_learns_and_its_gif_shows_the_game(command, tmp_path):
    tiny = [
        "make_env.kwargs={'shape': (6, 6), 'n_boxes': 1}",
        'BestFirstAgent.max_expansions=8',
        'Experiment.episodes_per_epoch=150',
        'Experiment.evaluation_episodes=0',
        'SupervisedTrainer.n_steps_per_epoch=120',
        'convnet.n_layers=2',
        'convnet.n_filters=16',
        'Adam.use_ema=False',
    ]
    command('train', 'sokoban', '--epochs', 3, '--output_dir', 'run', bind=tiny)
    untrained = json.loads((tmp_path / 'run/metrics.jsonl').read_text().splitlines()[0])
    result = json.loads(command('evaluate', 'run', '--json', '--gif', 'new/game.gif').out)
    assert result['solved_rate'] > untrained['collect/solved_rate'] + 0.15

    [episode] = et.play('episodic_trainer/Sokoban-v0', et.BestFirstAgent(), et.load_network('run'))
    env = SokobanEnv(shape=(6, 6), render_mode='rgb_array')
    env.reset(options={'level': episode.transition_batch.observation[0]})
    expected = [env.render()] + [
        env.step(action) and env.render() for action in episode.transition_batch.action
    ]
    np.testing.assert_array_equal(frames('new/game.gif'), expected)


@pytest.mark.parametrize('env', ['CartPole-v1', lambda: gym.make('CartPole-v1')], ids=['id', 'function'])
def test_any_environment_that_renders_is_filmed(env, tmp_path, monkeypatch, capfd):
    monkeypatch.delenv('XDG_RUNTIME_DIR', raising=False)  # As on a server, where pygame complains of it.
    monkeypatch.setattr(gif, 'MAX_FRAMES', 4)
    with pytest.warns(UserWarning, match='first 4 frames'):
        gif.save_gif(et.Experiment(env=env), None, tmp_path / 'pole.gif', seed=0, n_episodes=2)
    first, *_, last = frames(tmp_path / 'pole.gif')
    assert first.shape == (400, 600, 3) and (first != last).any()
    assert capfd.readouterr().err == ''


@pytest.mark.parametrize(
    ('env', 'name', 'message'),
    [
        ('episodic_trainer/Recall-v0', 'a.gif', "render mode 'rgb_array'"),
        ('episodic_trainer/Sokoban-v0', 'a.png', 'ends in .gif'),
        ('episodic_trainer/Sokoban-v0', 'file/a.gif', 'Cannot write'),
    ],
)
def test_mistakes_are_explained(env, name, message, tmp_path):
    (tmp_path / 'file').touch()
    with pytest.raises(et.UsageError, match=message):
        gif.save_gif(et.Experiment(env=env), None, tmp_path / name, seed=0, n_episodes=1)
    assert [path.name for path in tmp_path.iterdir()] == ['file']
