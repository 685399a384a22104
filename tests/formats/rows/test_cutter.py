import itertools

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

from episodic_trainer.core import pytree
from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.io import limits
from episodic_trainer.formats.rows import interleaved
from episodic_trainer.formats.rows.cutter import Alignment, Cutter

ENDINGS = [(True, False), (False, True), (True, True)]


def read(rows, borders=(), **alignment):
    rows = {role: value if isinstance(value, dict) else np.array(value) for role, value in rows.items()}
    count = len(rows['action'])
    rows['row'] = np.arange(count)
    cutter = Cutter(Alignment(**alignment), lambda row: f'row {row}')
    return list(cutter.episodes(split(rows, borders)))


def split(rows, borders):
    edges = [0, *sorted(borders), len(rows['row'])]
    return [pytree.take(rows, slice(*span)) for span in itertools.pairwise(edges)]


def plain(episode):
    steps = episode.transition_batch
    return episode.observations().tolist(), steps.action.tolist(), steps.reward.tolist(), episode.terminated


@hypothesis.settings(max_examples=400)
@hypothesis.given(
    plan=st.lists(st.tuples(st.integers(1, 5), st.sampled_from(ENDINGS)), min_size=1, max_size=5),
    is_finished=st.booleans(),
    marker=st.sampled_from([None, 'episode', 'start', 'step']),
    final=st.sampled_from(
        ['absent', 'next', 'blank', 'blank_after_flag', 'closing_row', (1, 0), (0, 1), (1, 1)]
    ),
    borders=st.lists(st.integers(0, 30), max_size=12),
)
def test_rows_written_by_a_slow_loop_give_back_their_episodes(plan, is_finished, marker, final, borders):
    action_offset, reward_offset = final if isinstance(final, tuple) else (0, 0)
    has_extra_row = final not in ('absent', 'next')
    table, expected = [], []
    for index, (length, ending) in enumerate(plan):
        ending = ending if is_finished or index < len(plan) - 1 else (False, False)
        observations = [100 * index + t for t in range(length + 1)]
        actions, rewards = [1000 + o for o in observations[:-1]], [o + 0.5 for o in observations[:-1]]
        expected.append((observations[: length + (final != 'absent')], actions, rewards, ending[0]))
        flagged = length if has_extra_row and final != 'blank_after_flag' else length - 1
        for t in range(length + has_extra_row):
            table.append(
                {
                    'observation': observations[t],
                    'action': dict(enumerate(actions)).get(t - action_offset, 0),
                    'reward': dict(enumerate(rewards)).get(t - reward_offset, 0.0),
                    'terminated': ending[0] and t == flagged,
                    'truncated': ending[1] and t == flagged,
                    'next_observation': observations[t] + 1,
                    'episode': index,
                    'start': t == 0,
                    'step': t,
                    'is_extra': t == length,
                }
            )
    roles = ['observation', 'action', 'reward', 'terminated', 'truncated', marker]
    roles += ['next_observation'] * (final == 'next')
    rows = {role: [row[role] for row in table] for role in roles if role}
    if final in ('blank', 'blank_after_flag'):
        extra = np.array([row['is_extra'] for row in table])
        rows['blank'] = {'action': extra, 'reward': extra}
    episodes = read(
        rows,
        [min(border, len(table)) for border in borders],
        action_offset=action_offset,
        reward_offset=reward_offset,
        closing_row=final == 'closing_row',
    )
    assert list(map(plain, episodes)) == expected
    assert [episode.truncated for episode in episodes] == [not each[3] for each in expected]


@hypothesis.given(
    st.lists(st.booleans(), min_size=1, max_size=30), st.integers(1, 6), st.lists(st.integers(0, 30))
)
def test_a_time_limit_counts_from_the_start_of_each_episode(flags, limit, borders):
    expected = [[]]
    for row, flag in enumerate(flags):
        expected[-1].append(row)
        if flag or len(expected[-1]) == limit:
            expected.append([])
    numbers = range(len(flags))
    rows = {'observation': numbers, 'action': numbers, 'terminated': flags}
    episodes = read(rows, [min(border, len(flags)) for border in borders], max_episode_steps=limit)
    assert [plain(episode)[0] for episode in episodes] == [each for each in expected if each]


@hypothesis.given(st.lists(st.integers(0, 11), min_size=1, max_size=40), st.lists(st.integers(0, 40)))
def test_regrouping_brings_each_episode_together_in_its_order(ids, borders):
    rows = {
        'row': np.arange(len(ids)),
        'episode': np.array(list(map(str, ids)), object),
        'step': np.arange(len(ids)),
    }
    blocks = split(rows, [min(border, len(ids)) for border in borders])
    last = interleaved.last_rows(blocks)
    assert (last is None) == (len(list(itertools.groupby(ids))) == len(set(ids)))
    regrouped = pytree.concatenate(list(interleaved.regroup(blocks, blocks, 'file')))
    assert regrouped['row'].tolist() == sorted(range(len(ids)), key=ids.__getitem__ if last else None)


@pytest.mark.parametrize('borders', [(), (1,), (2,), (1, 2, 3)])
def test_next_observations_reveal_time_limits_that_no_flag_marks(borders):
    rows = {'observation': [0.0, 1, 10, 11], 'next_observation': [1.0, 2, 11, 12], 'action': [5, 6, 7, 8]}
    with pytest.warns(match='row 2: the observation is not the next observation'):
        episodes = read({**rows, 'terminated': [False, False, False, True]}, borders)
    assert [(plain(e)[0], e.terminated) for e in episodes] == [([0, 1, 2], False), ([10, 11, 12], True)]


def test_an_end_flag_terminates_unless_the_episode_is_truncated():
    rows = {'observation': [0, 1], 'action': [0, 1], 'end': [True, True], 'truncated': [True, False]}
    assert [episode.terminated for episode in read(rows)] == [False, True]


def test_agent_info_moves_with_the_action_and_the_discount_with_the_reward():
    rows = {'observation': [0, 1, 2], 'action': [0, 1, 2], 'reward': [0, 1, 2], 'discount': [0.1, 0.2, 0.3]}
    (episode,) = read({**rows, 'agent_info': {'value': np.array([7, 8, 9])}}, reward_offset=1)
    assert episode.transition_batch.agent_info['value'].tolist() == [7, 8]
    assert episode.transition_batch.discount.tolist() == [0.2, 0.3]


@pytest.mark.parametrize(
    ('rows', 'message'),
    [
        (
            {'episode': [0, 0, 0], 'terminated': [True, False, False]},
            'row 0: a flag ends .* goes on in row 1',
        ),
        ({'episode': [0, 0, 0], 'terminated': [False, True, False]}, 'closing_row=True'),
        ({'episode': [0, 0, 0], 'step': [0, 1, 1]}, 'row 2: step 1 of this episode is also in row 1'),
        ({'step': [5, 7, 6]}, 'row 2: the step goes back'),
        ({'blank': {'action': np.array([False, True, False])}}, 'row 1: there is no action'),
        ({'blank': {'action': np.array([True, False, False])}}, 'action_offset=1'),
    ],
)
def test_rows_that_contradict_each_other_are_refused(rows, message):
    with pytest.raises(DataError, match=message):
        read({'observation': [0, 1, 2], 'action': [0, 1, 2], **rows})


def test_a_missing_step_and_a_lone_observation_are_reported():
    with pytest.warns(match='row 2: step 3 follows step 1'):
        read({'observation': [0, 1, 2], 'action': [0, 1, 2], 'step': [0, 1, 3]})
    with pytest.warns(match='row 2: an episode with one observation and no step'):
        assert (
            len(read({'observation': [0, 1, 2], 'action': [0, 1, 2], 'episode': [0, 0, 1]}, closing_row=True))
            == 1
        )


def test_an_endless_episode_is_refused(monkeypatch):
    monkeypatch.setattr(limits, 'MAX_DECOMPRESSED_BYTES', 1000)
    with pytest.raises(DataError, match='row 0: the episode that starts here would take'):
        read({'observation': range(100), 'action': range(100)}, range(100))


@pytest.mark.parametrize('options', [{'action_offset': -1}, {'reward_offset': '1'}, {'max_episode_steps': 0}])
def test_bad_options_are_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Alignment(**options)
