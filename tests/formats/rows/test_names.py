import numpy as np
import pytest

from episodic_trainer.formats.read import open_dataset, read_episodes
from episodic_trainer.formats.rows.columns import resolve

pytestmark = pytest.mark.filterwarnings('error')


def table(tmp_path, now, later):
    header = f'episode,{now.format("x")},{later.format("y")},{now.format("y")},{later.format("x")}'
    (tmp_path / 'a.csv').write_text(f'{header},action,reward\n0,1,4,2,3,0,0\n0,3,6,4,5,1,1\n')
    return tmp_path / 'a.csv'


@pytest.mark.parametrize(
    ('now', 'later'),
    [
        *(
            ('state_{}', later)
            for later in (
                *('next_state_{}', 'state_next_{}', 'state_{}_next', 'state_{}Next', 'nextstate_{}'),
                *("state_{}'", "state'_{}", 'state_{}_prime', 'state_{}_new', 'new_state_{}', 'state2_{}'),
                *('state_{}_t+1', 'state_{}(t + 1)', 'state_{}_tp1', 'state_{}_after', 'next_obs_{}'),
            )
        ),
        ('obs_{}_t', 'obs_{}_t+1'),
        ('Obs {} [t]', 'Obs {} [t+1]'),
        ('state_{}_before', 'state_{}_after'),
    ],
)
def test_the_next_state_is_no_part_of_the_observation(tmp_path, now, later):
    (episode,) = read_episodes(table(tmp_path, now, later))
    assert episode.observations().tolist() == [[1, 2], [3, 4], [5, 6]]
    assert episode.transition_batch.agent_info == {}


@pytest.mark.parametrize('observation', ['joint_*', ['joint_x', 'joint_y']])
def test_nor_does_a_pattern_take_it(tmp_path, observation):
    path = table(tmp_path, 'joint_{}', 'joint_{}_next')
    (episode,) = read_episodes(path, columns={'observation': observation})
    assert episode.observations().tolist() == [[1, 2], [3, 4], [5, 6]]
    (episode,) = read_episodes(path, columns={'observation': observation, 'next_observation': None})
    assert episode.observations().tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    'names', ['s,a,r,s2', "s,a,r,s'", 'obs,act,rew,obs2', 'state,action,reward,new_state']
)
def test_transitions_as_textbooks_name_them(tmp_path, names):
    (tmp_path / 'a.csv').write_text(f'{names},done\n1,0,0.5,2,0\n2,1,1.5,3,1\n')
    arrays = dict(zip(names.split(','), [[1, 2], [0, 1], [0.5, 1.5], [2, 3]], strict=True))
    np.savez(tmp_path / 'b.npz', done=[0, 1], **arrays)
    for name in ('a.csv', 'b.npz'):
        (episode,) = read_episodes(tmp_path / name)
        assert (episode.observations().tolist(), episode.return_) == ([1, 2, 3], 2)


def test_a_part_of_the_next_state_is_kept_out_unless_it_is_asked_for(tmp_path):
    (tmp_path / 'a.csv').write_text('obs_height,obs_piece,obs_next_piece,action,reward,done\n1,2,3,0,0,1\n')
    dataset = open_dataset(tmp_path)
    with pytest.warns(match="'obs_next_piece' is taken for a part of the next observation"):
        assert [each.observations().tolist() for each in dataset] == [[[1, 2]]]
    assert dataset.columns['agent_info'] == ['obs_next_piece']
    (episode,) = read_episodes(tmp_path, columns={'observation': ['obs_piece', 'obs_next_piece']})
    assert episode.observations().tolist() == [[2, 3]]


def test_the_probability_of_an_action_is_no_part_of_it():
    layout = resolve(['obs', 'action_x', 'action_log_prob', 'action_y', 'reward'], None, is_table=True)
    assert layout['action',] == ['action_x', 'action_y']
    assert layout['agent_info', 'action_log_prob'] == 'action_log_prob'
