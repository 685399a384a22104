import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.formats.tf_agents.writer import PolicyStep, TimeStep, Trajectory, Transition

S = et.TensorSignature


def read(path, transitions, rows):
    """Each row is a step type, the next, a reward and a discount. Row i observes i, and acts i + 1."""
    kind, number = S((), 'int32'), S(())
    step = TimeStep(kind, number, number, number)
    spec = Trajectory(kind, number, number, (), kind, number, number)
    with et.TFRecordObserver(
        path, Transition(step, PolicyStep(number, (), ()), step) if transitions else spec
    ) as write:
        for i, (now, following, reward, discount) in enumerate(rows):
            after = TimeStep(following, reward, discount, 0 if now == 2 else i + 1)
            transition = Transition(TimeStep(now, 0, 0, i), PolicyStep(i + 1, (), ()), after)
            write(transition if transitions else Trajectory(now, i, i + 1, (), following, reward, discount))
    return [
        (each.observations().tolist(), each.transition_batch.reward.tolist(), each.terminated)
        for each in et.read_episodes(path)
    ]


@pytest.mark.parametrize('transitions', [False, True])
def test_a_last_record_that_holds_a_step_keeps_its_reward(tmp_path, transitions):
    goal, lone, fall = (
        [(0, 1, 0, 1), (1, 2, 2, 1), (2, 0, 3, 0)],
        [(2, 0, 4, 0)],
        [(0, 2, 5, 1), (2, 0, 0, 0)],
    )
    out_of_time, boundary = [(0, 2, 6, 1), (2, 0, 7, 1)], [(0, 2, 8, 1), (2, 0, 0, 1)]
    with pytest.warns(UserWarning, match='LAST records with a reward') as caught:
        episodes = read(tmp_path / 'a.tfrecord', transitions, goal + lone + fall + out_of_time + boundary)
    assert len(caught) == 1
    assert episodes == [
        ([0, 1, 2], [0, 2, 3], True),
        ([3], [4], True),
        ([4, 5], [5, 0], True),
        ([6, 7], [6, 7], False),
        ([8, 9], [8], False),
    ]


@pytest.mark.parametrize('transitions', [False, True])
def test_a_reward_after_termination_is_named(tmp_path, transitions):
    with pytest.warns(UserWarning, match='a reward after an episode has terminated'):
        episodes = read(tmp_path / 'a.tfrecord', transitions, [(0, 2, 5, 0), (2, 0, 5, 0)])
    np.testing.assert_equal(episodes, [([0, 1], [5], True)])
