import contextlib
import io

import numpy as np
import PIL.Image
import pytest

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.core.signatures import TensorSignature
from episodic_trainer.formats.read import read_episodes
from episodic_trainer.formats.tfrecord import example_episodes, record_files
from tests.formats.tfrecord_examples import write_examples

pytestmark = pytest.mark.filterwarnings('error')


@pytest.fixture
def read(tmp_path):
    return lambda examples, **options: list(
        read_episodes(write_examples(tmp_path / 'a', examples), **options)
    )


def rows(count, width):
    return np.arange(count * width, dtype=float).reshape(count, width)


def simple(length, extra=1, **more):
    return {
        'observation': rows(length + extra, 3),
        'action': np.arange(length),
        'reward': np.arange(length) + 0.5,
        **more,
    }


def png(value):
    file = io.BytesIO()
    PIL.Image.fromarray(np.full((2, 4, 3), value, np.uint8)).save(file, 'png')
    return file.getvalue()


@pytest.mark.parametrize('delimiter', ['/', ':', '.', '__', '>'])
def test_keys_nest_and_find_their_roles(read, delimiter):
    def features(length):
        named = {
            'observations/arm/joints': rows(length + 1, 2),
            'observations/camera_1': [png(t) for t in range(length + 1)],
            'observations/camera_3': [png(9)] * (length + 1),
            'actions': rows(length, 2),
            'rewards': -np.arange(length, dtype=float),
            'done': np.arange(length) == 2,
            'agent_info/value': np.arange(length) * 2.0,
            'level': [length],
            'task': [b'reach'],
        }
        return {key.replace('/', delimiter): value for key, value in named.items()}

    first, second = read([features(3), features(2)], delimiter='>' if delimiter == '>' else None)
    observations, steps = first.observations(), first.transition_batch
    assert observations['arm']['joints'].tolist() == rows(4, 2).tolist()
    assert observations['camera_1'].shape == observations['camera_3'].shape == (4, 2, 4, 3)
    assert observations['camera_1'][:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    assert (steps.action.tolist(), steps.reward.tolist()) == (rows(3, 2).tolist(), [0, -1, -2])
    assert steps.agent_info['value'].tolist() == [0, 2, 4]
    assert (first.info, first.terminated, second.truncated) == ({'level': 3, 'task': 'reach'}, True, True)


def test_twelve_values_for_three_steps_are_settled_by_another_episode_or_by_shapes(read):
    assert read([simple(3), simple(3), simple(5)])[0].observations().shape == (4, 3)
    with pytest.raises(DataError, match=r"3 observations of 4 values, or 4 of 3.*shapes=\{'observation'"):
        read([simple(3), simple(3)])
    assert read([simple(3)], shapes={'observation': (3,)})[0].has_final_observation
    (episode,) = read([simple(3)], shapes={'observation': (2, 2)})
    assert (episode.observations().shape, episode.has_final_observation) == ((3, 2, 2), False)


@pytest.mark.parametrize(
    ('options', 'actions', 'rewards'),
    [
        ({}, [0, 1, 2, 3], [0.5, 1.5, 2.5, 3.5]),
        ({'closing_row': True}, [0, 1, 2], [0.5, 1.5, 2.5]),
        ({'reward_offset': 1}, [0, 1, 2], [1.5, 2.5, 3.5]),
        ({'action_offset': 1, 'reward_offset': 1}, [1, 2, 3], [1.5, 2.5, 3.5]),
    ],
)
def test_offsets_pair_each_observation_with_what_follows_it(read, options, actions, rewards):
    with pytest.warns(match='the reward .* is left out') if options else contextlib.nullcontext():
        (episode,) = read([simple(4, extra=0)], **options)
    assert episode.observations().tolist() == rows(4, 3).tolist()
    assert (episode.transition_batch.action.tolist(), episode.transition_batch.reward.tolist()) == (
        actions,
        rewards,
    )


def test_other_names_are_mapped_and_raw_bytes_take_a_signature(read):
    raw = [np.int16([t, -t]).tobytes() for t in range(3)]
    examples = [{'sensor': raw, 'move': [7, 8], 'score': [1.0, 2.0], 'terminated': [1]}]
    columns = {'observation': 'sensor', 'action': 'move', 'reward': 'score'}
    with pytest.raises(DataError, match='nothing is named as the observation'):
        read(examples)
    with pytest.raises(DataError, match="'sensor' holds text or raw bytes"):
        read(examples, columns=columns)
    (episode,) = read(examples, columns=columns, shapes={'sensor': TensorSignature((2,), np.int16)})
    assert episode.observations().tolist() == [[0, 0], [1, -1], [2, -2]]
    assert (episode.return_, episode.terminated) == (3, True)


@pytest.mark.parametrize(
    ('odd', 'message'),
    [
        ({'observation': rows(5, 2)}, "'observation' has 10 values beside 4 rewards"),
        ({'action': [1]}, "'action' has 1 values"),
        ({'surplus': [1]}, "'surplus' is in this episode or in the first"),
        ({'reward': np.zeros(0)}, "'reward' is empty"),
    ],
)
def test_an_episode_that_does_not_fit_is_named(read, odd, message):
    with pytest.raises(DataError, match=f'a, episode 2: {message}'):
        read([simple(2), simple(5), simple(4, **odd)])


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'shapes': {'observaton': (3,)}}, "Did you mean 'observation'"),
        ({'shapes': (3,)}, 'shapes must be a dict'),
        ({'delimiter': ''}, 'delimiter must be'),
        ({'action_offset': 2}, 'action_offset must be'),
    ],
)
def test_bad_options_are_explained(read, options, message):
    with pytest.raises(UsageError, match=message):
        read([simple(2)], **options)


def test_a_killed_recording_yields_its_whole_episodes(tmp_path):
    path = write_examples(tmp_path / 'a', [simple(2), simple(5), simple(4)])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.warns(UserWarning, match='cut off after 2 records'):
        assert list(map(len, read_episodes(path))) == [2, 5]


def test_a_tensorboard_log_is_not_claimed(tmp_path):
    (tmp_path / 'events').write_bytes(record_files.frame([b'\x09' + bytes(8) + b'\x1a\x0dbrain.Event:2']))
    assert not example_episodes.detect(tmp_path / 'events')
