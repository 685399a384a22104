import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.envs.sokoban.env import SokobanEnv


def walk(places, solved=False, **agent_info):
    """An episode on a line, whose goal is 9."""
    n_steps = len(places) - 1
    observations = {'achieved_goal': np.array(places), 'desired_goal': np.full(len(places), 9)}
    options = {
        'terminated': solved,
        'solved': solved,
        'action_space_size': n_steps,
        'info': {'level': 7, 'seed': 3},
    }
    return et.Episode.from_arrays(
        observations, np.arange(n_steps), np.full(n_steps, -5.0), agent_info=agent_info, **options
    )


def test_the_copy_ends_where_the_last_state_was_first_achieved():
    episode = walk([0, 1, 2, 3, 2], value=np.ones(4), legal_actions=np.eye(4))
    failed, copy = et.hindsight(episode, step_reward=-1, goal_reward=3)
    steps = copy.transition_batch
    assert failed is episode and episode.observations()['desired_goal'].tolist() == [9] * 5
    assert {key: value.tolist() for key, value in copy.observations().items()} == {
        'achieved_goal': [0, 1, 2],
        'desired_goal': [2, 2, 2],
    }
    assert (steps.action.tolist(), steps.reward.tolist(), copy.return_) == ([0, 1], [-1, 3], 2)
    assert copy.solved and copy.terminated and copy.info == {'level': 7, 'relabelled': True}
    assert list(steps.agent_info) == ['legal_actions']
    np.testing.assert_array_equal(steps.agent_info['legal_actions'], np.eye(4)[:2])


def test_success_and_standing_still_need_no_copy():
    solved, returned = walk([0, 9], solved=True), walk([0, 1, 0])
    assert et.hindsight(solved, keep_failed=False) == [solved]
    assert et.hindsight(returned) == [returned]
    assert et.hindsight(returned, keep_failed=False) == []


@pytest.mark.parametrize(
    ('share', 'pairs'), [(0.25, [(5, 9), (5, 4)]), (1, [(5, 9), (4, 9), (6, 9), (5, 4), (6, 4)])]
)
def test_dead_ends_fail_under_both_goals_unless_they_achieve_the_new_one(share, pairs):
    dead_end = {'achieved_goal': np.array([5, 4, 6, 3]), 'desired_goal': np.full(4, 9)}
    episode = walk([0, 1, 2, 3, 4], dead_end=dead_end, has_dead_end=np.array([1, 1, 1, 0], bool))
    _, lost = et.hindsight(episode, keep_failed=False, dead_ends=share)
    states = lost.transition_batch.observation
    assert list(zip(states['achieved_goal'], states['desired_goal'], strict=True)) == pairs
    assert lost.solved is False and lost.info == {'level': 7}


def test_relabelled_sokoban_replays_in_the_environment():
    played = et.play(SokobanEnv, et.BestFirstAgent(max_expansions=30), n_episodes=20)
    copies = [copy for each in played for copy in et.hindsight(each, 1, 2) if 'relabelled' in copy.info]
    assert len(copies) >= 10
    for copy in copies:
        env, steps = SokobanEnv(), copy.transition_batch
        env.reset(options={'level': steps.observation[0]})
        observations, _, ends, _, _ = zip(*map(env.step, steps.action), strict=True)
        np.testing.assert_array_equal(observations, steps.next_observation)
        assert list(ends) == steps.done.tolist()


def test_targets_worked_by_hand():
    episode = et.Episode.from_arrays(np.eye(3, dtype=np.uint8)[[0, 1, 2, 1]], [0, 0, 0], [0, 0, 0])
    assert et.target_steps_to_go(episode).tolist() == [[3], [2], [1]]
    assert et.target_occupancy(episode, 0.5).tolist() == [[0, 1, 0.5], [0, 0.5, 1], [0, 1, 0]]
    assert et.target_occupancy(episode, 0.5, part=2).tolist() == [[0.5], [1], [0]]


def test_mistakes_are_explained():
    board = et.Episode.from_arrays(np.zeros((2, 3, 4)), [0], [0], solved=False)
    for mistake, message in [
        (lambda: et.hindsight(board), r"no part 'achieved_goal' .*\(3, 4\)"),
        (lambda: et.hindsight(board, 1, 4), 'no part 4'),
        (lambda: et.hindsight(board, 1, [2, 3]), 'shaped like the goal'),
        (lambda: et.hindsight(board, 1, 2, dead_ends=1), 'BestFirstAgent'),
        (lambda: et.hindsight(et.Episode.from_arrays([[0], [1]], [0], [0]), 0, 0), 'solved'),
        (lambda: et.target_occupancy(et.Episode.from_arrays([[0], [2]], [0], [0])), 'from 0 to 1'),
    ]:
        with pytest.raises(et.UsageError, match=message):
            mistake()
