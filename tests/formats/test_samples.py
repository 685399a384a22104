"""Every reader against files from the format's own writer, whole and damaged."""

import faulthandler
import json
import pathlib
import random
import tracemalloc
import warnings

import numpy as np
import pytest

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError
from episodic_trainer.formats.read import read_episodes
from episodic_trainer.formats.write import write_episodes

NAMES = sorted(path.parent.name for path in pathlib.Path(__file__).parent.glob('samples/*/truth.json'))
INTERLEAVED = ('rllib_json_compressed', 'rllib_parquet_compressed')
"""Two environments ran side by side, and scaled the policy's raw actions, which the files hold."""


def assert_matches(actual, truth, is_jpeg=False):
    if isinstance(truth, dict) and 'image_sum' in truth:
        assert (actual.dtype, list(actual.shape)) == (np.uint8, truth['shape'])
        assert actual.sum() == pytest.approx(truth['image_sum'], rel=0.015 if is_jpeg else 0)
    elif isinstance(truth, dict):
        assert actual.keys() == truth.keys()
        for key in truth:
            assert_matches(actual[key], truth[key], is_jpeg)
    else:
        assert np.shape(actual) == np.shape(truth)
        np.testing.assert_allclose(actual, truth, rtol=1e-6, atol=1e-6)


def test_all_samples_are_there():
    assert len(NAMES) == 22


@pytest.mark.parametrize('name', NAMES)
def test_sample_matches_its_truth(samples, name):
    truths = json.loads((samples / name / 'truth.json').read_text())['episodes']
    with warnings.catch_warnings():
        warnings.simplefilter('error' if name.startswith(('minari', 'rllib')) else 'ignore')
        episodes = list(read_episodes(samples / name))
    if name in INTERLEAVED:
        episodes.sort(key=lambda episode: episode.transition_batch.observation[0, 0])
        truths.sort(key=lambda truth: truth['first_observation'][0])
    assert [len(episode) for episode in episodes] == [truth['length'] for truth in truths]
    is_jpeg = name.startswith('minari')
    for episode, truth in zip(episodes, truths, strict=True):
        steps = episode.transition_batch
        assert (episode.terminated, episode.truncated) == (truth['terminated'], not truth['terminated'])
        assert episode.return_ == pytest.approx(truth['return'], abs=1e-5)
        assert_matches(steps.reward, truth['rewards'])
        actions = 2 * np.clip(steps.action, -1, 1) if name in INTERLEAVED else steps.action
        for step, action in enumerate(truth['actions']):
            assert_matches(pytree.take(actions, step), action)
        assert_matches(pytree.take(steps.observation, 0), truth['first_observation'], is_jpeg)
        assert episode.has_final_observation == (truth['final_observation'] is not None)
        if episode.has_final_observation:
            assert_matches(pytree.take(steps.next_observation, -1), truth['final_observation'], is_jpeg)


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('name', NAMES)
def test_any_file_of_a_sample_can_be_named(samples, name):
    first = min(path for path in (samples / name / 'data').rglob('*') if path.is_file())
    assert len(next(read_episodes(first))) > 0
    everything = read_episodes(str(samples / name / 'data' / '**'))
    assert [e.return_ for e in everything] == [e.return_ for e in read_episodes(samples / name)]


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('name', NAMES)
def test_sample_converts_to_minari_without_loss(samples, name, tmp_path, assert_same_steps):
    episodes = list(read_episodes(samples / name))
    write_episodes(episodes, tmp_path / 'copy')
    assert_same_steps(list(read_episodes(tmp_path / 'copy')), episodes)


def mutate(content, rng):
    mutant = bytearray(content)
    start = rng.randrange(len(content))
    match rng.choice(['cut', 'drop', 'fill', 'flip', 'flip', 'flip']):
        case 'cut':
            del mutant[start:]
        case 'drop':
            del mutant[start : start + rng.randint(1, 64)]
        case 'fill':
            mutant[start : start + 8] = rng.choice([b'\xff', b'\x00', b'9', b'[']) * 8
        case 'flip':
            for _ in range(rng.choice([1, 4, 32])):
                mutant[rng.randrange(len(mutant))] ^= 1 << rng.randrange(8)
    return mutant


@pytest.mark.filterwarnings('ignore')
@pytest.mark.parametrize('name', NAMES)
def test_damage_gives_a_message_that_names_the_file(copy_sample, name):
    folder = copy_sample(name)
    files = sorted(path for path in folder.rglob('*') if path.is_file())
    list(read_episodes(folder))  # Imports are slow under tracemalloc.
    rng, n_refused = random.Random(name), 0
    faulthandler.dump_traceback_later(120, exit=True)  # Nothing else can stop a loop in a C library.
    tracemalloc.start()
    try:
        for _ in range(20):
            file = rng.choice(files)
            content = file.read_bytes()
            file.write_bytes(mutate(content, rng))
            try:
                list(read_episodes(folder))
            except DataError as error:
                assert str(folder) in str(error)
                n_refused += 1
            file.write_bytes(content)
        assert tracemalloc.get_traced_memory()[1] < 200 << 20
    finally:
        tracemalloc.stop()
        faulthandler.cancel_dump_traceback_later()
    assert n_refused
