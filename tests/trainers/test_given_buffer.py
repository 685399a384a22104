import numpy as np
import pytest

import episodic_trainer as et

SIGNATURE = et.NetworkSignature(et.TensorSignature((1,)), et.TensorSignature((1,)))


def test_a_given_buffer_gets_the_rows_and_brings_its_capacity_and_priorities(numbered):
    buffer = et.HierarchicalReplayBuffer(None, 6, 1, priority_exponent=1)
    options = {'target': et.target_reward, 'replay_buffer_sampling_hierarchy': ['solved'], 'seed': 0}
    given = et.SupervisedTrainer(SIGNATURE, replay_buffer=buffer, **options)
    own = et.SupervisedTrainer(SIGNATURE, replay_buffer_capacity=6, priority_exponent=1, **options)
    for trainer in (given, own):
        trainer.add_episode(numbered(0, 2))
        trainer.add_episode(numbered(10, 5, solved=False))
    assert given.replay_buffer is buffer and buffer.bucket_sizes() == {(True,): 2, (False,): 4}
    assert given.statistics() == own.statistics()
    ours, theirs = given.sample(200), own.sample(200)
    assert set(ours.input.ravel()) == {0, 1, 11, 12, 13, 14}
    np.testing.assert_array_equal(ours.info.key, theirs.info.key)


@pytest.mark.parametrize(
    ('option', 'value'),
    [
        ('replay_buffer_capacity', 7),
        ('replay_buffer_eviction', 'oldest'),
        ('replay_buffer_directory', 'rows'),
        ('replay_buffer_memory_limit', 1),
        ('replay_buffer_compression', 'lz4'),
        ('priority_exponent', 0.5),
    ],
)
def test_options_for_the_trainers_own_buffer_conflict_with_a_given_one(option, value):
    with pytest.raises(et.UsageError, match=f'{option}=.* to the UniformReplayBuffer instead'):
        et.SupervisedTrainer(SIGNATURE, replay_buffer=et.UniformReplayBuffer(None, 6), **{option: value})


def test_options_that_agree_with_the_given_buffer_pass():
    buffer = et.UniformReplayBuffer(None, 6, priority_exponent=0.5)
    trainer = et.SupervisedTrainer(
        SIGNATURE, replay_buffer=buffer, replay_buffer_capacity=6, priority_exponent=0.5
    )
    assert trainer.replay_buffer is buffer


def test_a_buffer_of_another_depth_or_no_buffer_at_all_is_refused():
    with pytest.raises(et.UsageError, match='hierarchy_depth of 2.*names 0 levels'):
        et.SupervisedTrainer(SIGNATURE, replay_buffer=et.HierarchicalReplayBuffer(None, 6, 2))
    with pytest.raises(et.UsageError, match='must be a replay buffer'):
        et.SupervisedTrainer(SIGNATURE, replay_buffer=et.ReplayService)
