import json
import pathlib
import warnings

import gymnasium
import numpy as np
import pytest

from episodic_trainer.core.episodes import Episode
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.formats.summary import summarize_dataset


def episode(seed, length=3, **changes):
    rng = np.random.default_rng(seed)
    arrays = {
        'observations': rng.normal(size=(length + 1, 2)),
        'actions': np.arange(length),
        'rewards': rng.normal(size=length),
    }
    return Episode.from_arrays(**{**arrays, **changes})


def summary_of(*episodes, **facts):
    summary = summarize_dataset(Dataset(pathlib.Path('data'), 'Test', lambda: iter(episodes), **facts))
    return json.loads(json.dumps(summary, allow_nan=False))


def test_counts_ranges_and_histograms():
    summary = summary_of(
        episode(0, 1, rewards=[0.5], solved=True),
        episode(1, 2, rewards=[1, 0.25], terminated=False),
        episode(2, 21, rewards=[3.5] + [0] * 20),
    )
    counts = [summary[f'n_{name}'] for name in ('episodes', 'steps', 'terminated', 'truncated', 'solved')]
    assert counts == [3, 24, 2, 1, 1]
    assert summary['signature']['action'] == {'shape': [], 'dtype': 'int64', 'min': 0, 'max': 20}
    assert summary['action_counts']['1'] == 2
    assert (summary['return']['mean'], summary['return']['median']) == (1.75, 1.25)
    assert [row['count'] for row in summary['return']['histogram']] == [2, 0, 1]
    assert summary['length']['histogram'][::6] == [
        {'low': 1, 'high': 3, 'count': 2},
        {'low': 19, 'high': 21, 'count': 1},
    ]
    assert summary['suspicious'] == []


@pytest.mark.parametrize(
    ('odd', 'kind', 'words'),
    [
        (episode(1, rewards=[0, np.nan, 1]), 'not_finite', 'reward holds NaN'),
        (episode(1, observations=[[0, 1], [1, 2], [2, 3], [np.inf, 4]]), 'not_finite', 'observation holds'),
        (episode(0), 'duplicate_episode', 'copy'),
        (episode(1, observations=np.eye(3)[:, :2]), 'missing_final_observation', 'final observation'),
        (episode(1, observations=np.eye(4)), 'changing_signature', 'from float64[2] to float64[4]'),
        (episode(1, actions=[0.0, 1, 2]), 'changing_signature', 'from int64[] to float64[]'),
        (episode(1, agent_info={'value': np.ones(3)}), 'changing_signature', 'agent_info/value'),
        (episode(1).with_steps(next_observation=np.ones((3, 2))), 'next_observation_mismatch', 'next'),
        (episode(1, observations=episode(0).observations()[::-1]), 'reset_as_step', 'reset'),
        (episode(1, actions=[0, 3, 1]), 'action_outside_space', 'spans 0 to 2: one is 3'),
    ],
)
def test_an_odd_episode_is_pointed_out(odd, kind, words):
    (finding,) = summary_of(episode(0), odd, action_space=gymnasium.spaces.Discrete(3))['suspicious']
    assert (finding['kind'], finding['episodes']) == (kind, [1])
    assert words in finding['message']


def test_constants_are_pointed_out():
    summary = summary_of(episode(0, observations=[[t, 7.0] for t in range(4)], rewards=[1, 1, 1]))
    messages = [finding['message'] for finding in summary['suspicious']]
    assert messages == ['observation never changes at index 1.', 'reward is 1 at every step.']


def test_returns_that_are_never_finite_still_give_strict_json():
    assert summary_of(episode(0, rewards=[np.nan] * 3))['return']['mean'] is None


def test_reader_warnings_are_collected():
    def read():
        warnings.warn('The file is cut off.', stacklevel=1)
        yield episode(0)

    findings = summarize_dataset(Dataset(pathlib.Path('data'), 'Test', read, n_episodes=2))['suspicious']
    assert [finding['kind'] for finding in findings] == ['episode_count', 'reader_warning']
