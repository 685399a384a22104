import numpy as np
import pytest

from episodic_trainer.formats.read import read_episodes

pytestmark = pytest.mark.filterwarnings('error')


def returns(tmp_path, name, columns, **options):
    columns = {'obs': [1, 2, 3], 'action': [0, 1, 0], 'done': [0, 0, 1], **columns}
    if name.endswith('.npz'):
        np.savez(tmp_path / name, **columns)
    else:
        rows = [columns, *zip(*columns.values(), strict=True)]
        (tmp_path / name).write_text(''.join(','.join(map(str, row)) + '\n' for row in rows))
    return [episode.return_ for episode in read_episodes(tmp_path / name, **options)]


@pytest.mark.parametrize('name', ['a.csv', 'a.npz'])
@pytest.mark.parametrize(
    ('columns', 'options', 'message', 'expected'),
    [
        ({'reward': [1, 2, 4]}, {'closing_row': True}, 'the reward 4 is left out.*reward_offset=1', 3),
        ({'reward': [1, 2, 4]}, {'action_offset': 1}, 'the reward 4 is left out', 3),
        ({'reward': [1, 2, 4]}, {'reward_offset': 1}, 'the reward 1 is left out', 6),
        ({'reward': [1, 2, 0], 'final_reward': [0, 0, 4]}, {}, "'final_reward' is not 0 in rows where", 3),
        ({'reward': [1, 2, 0], 'reward_2': ['', '', '$4']}, {}, "'reward_2' is no part of the rewards", 3),
    ],
)
def test_no_reward_is_dropped_in_silence(tmp_path, name, columns, options, message, expected):
    with pytest.warns(match=message):
        assert returns(tmp_path, name, columns, **options) == [expected]


def test_parts_and_sums_of_the_reward_raise_no_alarm(tmp_path):
    columns = {'reward': [1, 2, 0], 'reward_speed': [1, 1, 0], 'total_reward': [1, 3, 3]}
    assert returns(tmp_path, 'a.csv', columns, closing_row=True) == [3]
