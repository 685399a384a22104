"""From episodes to stored rows."""

import collections
import functools
import pickle
import types

import gin
import numpy as np
import pytest

import episodic_trainer as et

S = et.TensorSignature
SIGNATURE = et.NetworkSignature(S((1,)), {'value': S((1,)), 'policy': S((3,))}, {'policy': 'legal'})
TARGET = {'policy': et.target_action, 'value': et.target_reward}


def stored(buffer):
    return sorted(x for rows in buffer.scan(1000) for x in rows['input'].ravel().tolist())


def test_each_field_of_a_row_comes_from_the_same_step(numbered):
    trainer = et.SupervisedTrainer(
        SIGNATURE,
        target=TARGET,
        mask={'policy': et.mask_action_taken},
        weight=lambda episode: episode.transition_batch.reward + 1,
        extras={'next': et.target_next_observation},
        seed=0,
    )
    trainer.add_episode(numbered(0, 6))
    batch = trainer.sample(50)
    step = batch.input[:, 0].astype(int)
    assert set(step) == set(range(6))
    np.testing.assert_equal(batch.target, {'value': 10 * batch.input, 'policy': np.eye(3)[step % 3]})
    np.testing.assert_equal(batch.mask, {'value': np.ones((50, 1)), 'policy': np.eye(3)[step % 3]})
    np.testing.assert_equal((batch.weight, batch.extras), (10 * step + 1, {'next': batch.input + 1}))


def test_neutral_masks_take_no_memory_and_images_stay_bytes():
    signature = et.NetworkSignature(S((4, 4), np.uint8), (S((1,)), S((1,))), ['loss', 'add'])
    trainer = et.SupervisedTrainer(signature)
    trainer.add_episode(et.Episode.from_arrays(np.ones((3, 4, 4), np.uint8), [0, 0], [0, 0], solved=True))
    batch = trainer.sample(1)
    assert (trainer.replay_buffer.row_bytes, batch.input.dtype) == (16 + 4 + 4, np.uint8)
    np.testing.assert_equal((batch.target, batch.mask), (([[1]], [[1]]), ([[1]], [[0]])))


def test_a_function_runs_once_an_episode_on_a_users_own_episode_type():
    calls = []

    def numbers(episode):
        calls.append(episode)
        return [[value] for value in episode.values]

    trainer = et.SupervisedTrainer(
        et.NetworkSignature(S((1,)), [S((1,)), S((1,))]),
        input=numbers,
        target=(numbers, numbers),
        replay_buffer_sampling_hierarchy='kind',
    )
    trainer.add_episode(types.SimpleNamespace(values=[3, 4], kind='mine'))
    assert (stored(trainer.replay_buffer), len(calls)) == ([3, 4], 1)


def broken(change):
    def bad_target(episode):
        return change(et.target_action(episode)) if episode.info else et.target_action(episode)

    return bad_target


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda rows: rows[:, :1], r'shape \(4, 1\).*\(4, 3\)'),
        (lambda rows: rows[:3], r'shape \(3, 3\).*\(4, 3\)'),
        (lambda rows: rows * np.nan, 'NaN in row 0'),
        (lambda rows: {'logits': rows}, 'array of numbers'),
        (lambda rows: None, 'returned None'),
    ],
)
def test_a_bad_target_is_named_and_changes_nothing(numbered, change, message):
    normalizer = et.RewardNormalizer()
    trainer = et.SupervisedTrainer(
        SIGNATURE, target=TARGET | {'policy': broken(change)}, prepare=normalizer, replay_buffer_capacity=4
    )
    trainer.add_episode(numbered(0))
    before = pickle.dumps(trainer.get_state())
    with pytest.raises(et.UsageError, match=r"target\['policy'\] \(bad_target\).*" + message):
        trainer.add_episode(numbered(50, info={'bad': True}))
    assert pickle.dumps(trainer.get_state()) == before


@pytest.mark.parametrize(
    ('observations', 'message'),
    [
        ({'a': [1, 2]}, r"input lacks the key 'b'.*input_observation"),
        ({'a': [1, 2], 'b': [1, 2], 'c': [1, 2]}, r"extra key 'c'.*input_observation"),
        ({'a': [1, 2], 'b': [1, 0.7]}, r"input\['b'\] \(input_observation\) holds 0.7.*uint8"),
        ({'a': [1, 2], 'b': [1, 300]}, r"input\['b'\] \(input_observation\) holds 300.*uint8"),
        ({'a': [1, np.nan], 'b': [1, 2]}, r"input\['a'\] \(input_observation\) holds NaN in row 1"),
        ({'a': [1, 1e300], 'b': [1, 2]}, r"input\['a'\] \(input_observation\) holds 1e\+300"),
    ],
)
def test_a_bad_input_is_named(observations, message):
    trainer = et.SupervisedTrainer(et.NetworkSignature({'a': S(()), 'b': S((), np.uint8)}, S((1,))))
    with pytest.raises(et.UsageError, match=message):
        trainer.add_episode(et.Episode.from_arrays(observations, [0, 0], [0, 0], solved=True))
    assert not len(trainer.replay_buffer)


def test_an_unrecorded_final_observation_is_refused_as_a_target_unless_masked():
    episode = et.Episode.from_arrays([[1], [2]], [0, 0], [0, 0], terminated=False)
    build = functools.partial(
        et.SupervisedTrainer, et.NetworkSignature(S((1,)), S((1,))), target=et.target_next_observation
    )
    with pytest.raises(et.UsageError, match='NaN in row 1'):
        build().add_episode(episode)
    trainer = build(mask=et.mask_has_next_observation, seed=0)
    trainer.add_episode(episode)
    batch = trainer.sample(20)
    assert set(batch.target[batch.mask > 0]) == {2}


def test_levels_are_attributes_info_keys_or_functions(numbered):
    trainer = et.SupervisedTrainer(
        SIGNATURE, target=TARGET, replay_buffer_sampling_hierarchy=['solved', 'level', len]
    )
    trainer.add_episode(numbered(length=2, solved=np.True_, info={'level': 'a'}))
    trainer.add_episode(numbered(length=5, solved=False, info={'level': 'b'}))
    assert trainer.replay_buffer.bucket_sizes() == {(True, 'a', 2): 2, (False, 'b', 5): 5}
    with pytest.raises(et.UsageError, match="Did you mean 'levle'"):
        trainer.add_episode(numbered(info={'levle': 'a'}))
    with pytest.raises(et.UsageError, match='solved'):
        trainer.add_episode(numbered(solved=None, info={'level': 'a'}))


def test_the_validation_split_is_by_whole_episodes_whatever_the_seed_or_order(numbered):
    splits = []
    for seed, order in ((None, 1), (7, -1)):
        trainer = et.SupervisedTrainer(SIGNATURE, target=TARGET, validation_fraction=0.25, seed=seed)
        for number in range(200)[::order]:
            trainer.add_episode(numbered(10 * number))
        splits.append(stored(trainer.validation_buffer))
        assert not set(splits[-1]) & set(stored(trainer.replay_buffer))
    held_out = collections.Counter(step // 10 for step in splits[0])
    assert (splits[0], set(held_out.values())) == (splits[1], {4})
    assert 35 < len(held_out) < 65


def test_prepare_may_make_several_episodes_or_none(numbered):
    trainer = et.SupervisedTrainer(
        SIGNATURE, target=TARGET, prepare=lambda e: [e, numbered(50, 1)] if e.solved else []
    )
    trainer.add_episode(numbered(0, 1))
    trainer.add_episode(numbered(9, 1, solved=False))
    assert stored(trainer.replay_buffer) == [0, 50]


def test_windows_pad_their_masks_with_or_without_a_time_axis_in_the_signature(numbered):
    for shape in ((1,), (3, 1)):
        trainer = et.SupervisedTrainer(
            et.NetworkSignature(S(shape), S(shape)),
            target=et.target_reward,
            transform=functools.partial(et.windows, length=3),
        )
        trainer.add_episode(numbered(1, 7))
        [rows] = trainer.replay_buffer.scan(9)
        assert rows['input'][..., 0].tolist() == [[1, 2, 3], [4, 5, 6], [7, 0, 0]]
        assert rows['mask'][..., 0].tolist() == [[1, 1, 1], [1, 1, 1], [1, 0, 0]]


def test_a_compressed_episode_travels_small_and_arrives_whole():
    frames = np.repeat(np.arange(51, dtype=np.uint8), 64 * 64).reshape(51, 64, 64)
    episode = et.Episode.from_arrays(frames, np.zeros(50), np.ones(50), solved=True)
    sent = pickle.dumps(et.CompressedEpisode(episode))
    assert len(sent) < frames.nbytes / 10
    np.testing.assert_equal(pickle.loads(sent).decompress().transition_batch, episode.transition_batch)
    trainer = et.SupervisedTrainer(et.infer_signature(episode), replay_buffer_compression='lz4')
    trainer.add_episode(pickle.loads(sent))
    np.testing.assert_array_equal(next(trainer.replay_buffer.scan(50))['input'], frames[:50])


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'target': {'value': et.target_reward}}, "lacks the key 'policy'"),
        ({'target': TARGET, 'mask': {'polcy': et.mask_one}}, "Did you mean 'policy'"),
        ({'target': 'target_return'}, 'write @name'),
        ({'batch_size': 0}, 'batch_size'),
        ({'batch_transform': et.BootstrapTargets}, r'@Class\(\)'),
        ({'demonstrations': et.sqil([])}, 'demonstration set is empty'),
        ({'demonstrations': et.Demonstrations([], et.FixedRatio(2))}, 'multiple of 3'),
        (
            {
                'target': TARGET,
                'transform': functools.partial(et.windows, length=9),
                'replay_buffer_capacity': 8,
            },
            'window of 9',
        ),
    ],
)
def test_wrong_combinations_are_refused_before_training(numbered, options, message):
    with pytest.raises(et.UsageError, match=message):
        et.SupervisedTrainer(SIGNATURE, **options).add_episode(numbered())


def test_infer_signature():
    observations = {'image': np.zeros((3, 5, 5), np.uint8), 'pair': (np.zeros((3, 2)), np.zeros(3, int))}
    episode = et.Episode.from_arrays(observations, np.zeros((2, 4)), [0, 0])
    signature = et.infer_signature(
        episode,
        target={'value': et.target_return, 'policy': et.target_action},
        mask_mode={'value': 'add'},
        output={'policy': et.Gaussian()},
        n_values={'pair': (None, 7)},
    )
    assert signature == et.NetworkSignature(
        {'image': S((5, 5), np.uint8), 'pair': (S((2,)), S((), int, 7))},
        {'value': S((1,)), 'policy': S((2, 4))},
        {'value': 'add'},
        {'policy': S((4,))},
    )


def test_ordered_dicts_pair_by_key_after_a_restore(numbered, tmp_path):
    target = collections.OrderedDict(value=et.target_reward, solved=et.target_solved)
    saved, restored = (
        et.SupervisedTrainer(et.infer_signature(numbered(), target=target), target=target) for _ in range(2)
    )
    saved.add_episode(numbered(5, 1))
    saved.save(tmp_path)
    restored.restore(tmp_path)
    assert restored.sample(1).target == {'value': 50, 'solved': 1}


def test_a_trainer_keeps_the_gin_scope_that_it_was_made_in(numbered):
    gin.parse_config('mine/target_return.discount = 0')
    with gin.config_scope('mine'):
        trainer = et.SupervisedTrainer(et.NetworkSignature(S((1,)), S((1,))), target=et.target_return)
    trainer.add_episode(numbered())
    batch = trainer.sample(20)
    np.testing.assert_array_equal(batch.target, 10 * batch.input)


def test_rows_that_cannot_join_the_demonstrations_are_refused_as_they_arrive(numbered):
    demonstrations = et.Demonstrations([numbered(info={'a': 1})])
    trainer = et.SupervisedTrainer(
        SIGNATURE,
        target=TARGET,
        demonstrations=demonstrations,
        extras=lambda e: dict.fromkeys(e.info, np.zeros(4)),
    )
    with pytest.raises(et.UsageError, match=r"extra key 'b'.*demonstration"):
        trainer.add_episode(numbered(info={'b': 1}))


def test_episodes_that_prepare_makes_are_stored_together_or_not_at_all(numbered):
    trainer = et.SupervisedTrainer(
        SIGNATURE,
        target=TARGET,
        prepare=lambda e: [e, numbered(9)],
        extras=lambda e: np.zeros((4, 1 + (e.return_ > 99))),
    )
    with pytest.raises(et.UsageError, match='first episode'):
        trainer.add_episode(numbered())
    assert not len(trainer.replay_buffer)
