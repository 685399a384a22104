"""A trainer saves, rolls back and obeys its hooks, however they are wrapped."""

import collections
import functools
import pathlib
import types

import numpy as np
import pytest

import episodic_trainer as et
from tests.trainers.counters import EPISODE, SIGNATURE, Counter, trainer_with_every_kind_of_hook, used_trainer

SAVED_BY_VERSION_1 = {'bare': 103, 'chained': 203, 'nested': 303, 'twice': 403, 'weight': 703}


def decorated(function):
    return functools.wraps(function, updated=())(lambda *arguments: function(*arguments))


wrapped = pytest.mark.parametrize(
    'wrap',
    [
        lambda hook: hook,
        lambda hook: hook.method,
        functools.partial,
        decorated,
        lambda hook: et.chain(et.chain(hook)),
        lambda hook: functools.partial(et.chain(decorated(hook.method))),
    ],
    ids=['bare', 'method', 'partial', 'decorated', 'nested chain', 'all'],
)


def counts(hooks):
    return {name: hook.count for name, hook in hooks.items()}


@wrapped
def test_state_is_saved_and_a_refused_episode_leaves_no_trace_in_it(wrap, tmp_path):
    old, new = Counter(), Counter()
    first, second = (et.SupervisedTrainer(SIGNATURE, prepare=wrap(hook)) for hook in (old, new))
    for _ in range(3):
        first.add_episode(EPISODE)
    with pytest.raises(et.UsageError, match='NaN'):
        first.add_episode(EPISODE.with_steps(observation=np.full((3, 1), np.nan)))
    first.save(tmp_path)
    second.restore(tmp_path)
    assert (old.count, new.count) == (3, 3)


@wrapped
def test_a_batch_transform_is_called_as_often_as_it_asks(wrap):
    hook = Counter()
    hook.max_chunk_steps = 10
    trainer = et.SupervisedTrainer(SIGNATURE, batch_transform=wrap(hook), n_steps_per_epoch=200, batch_size=1)
    trainer.add_episode(EPISODE)
    metrics = trainer.train_epoch(types.SimpleNamespace(train=lambda stream, _: {'n': len(list(stream()))}))
    assert (hook.count, metrics) == (20, {'n': 200})


def test_every_hook_is_saved_once(tmp_path):
    saved = used_trainer()
    saved.save(tmp_path)
    trainer, hooks = trainer_with_every_kind_of_hook(0)
    trainer.restore(tmp_path)
    assert counts(hooks) == SAVED_BY_VERSION_1 | {'method': 500, 'chained method': 603, 'level': 803}
    assert len(saved.get_state()['hooks']['holders']) == len(hooks)


def test_version_1_restores_the_hooks_that_it_saved_and_leaves_the_rest():
    trainer, hooks = trainer_with_every_kind_of_hook(1)
    trainer.restore(pathlib.Path(__file__).parent / 'fixtures' / 'version_1.ckpt')
    assert counts(hooks) == SAVED_BY_VERSION_1 | {'method': 5, 'chained method': 6, 'level': 8}
    assert trainer.statistics() == used_trainer().statistics()
    np.testing.assert_array_equal(trainer.sample(50).target, used_trainer().sample(50).target)


def test_the_state_of_other_hooks_or_a_later_version_is_refused_and_changes_nothing():
    state = used_trainer().get_state()
    hook = Counter()
    trainer = et.SupervisedTrainer(
        SIGNATURE, prepare=hook.method, replay_buffer_sampling_hierarchy=['solved']
    )
    with pytest.raises(et.UsageError, match='had 8 functions with state, but this one has 1'):
        trainer.set_state(state)
    with pytest.raises(et.UsageError, match='format version 4'):
        trainer.set_state(state | {'version': 4})
    assert (hook.count, len(trainer.replay_buffer)) == (0, 0)


def test_an_object_may_give_its_method_to_a_trainer_that_it_saves():
    class Owner(Counter):
        def __init__(self):
            super().__init__()
            self.trainer = et.SupervisedTrainer(SIGNATURE, prepare=self.method)

        def get_state(self):
            return super().get_state() | {'trainer': self.trainer.get_state()}

        def set_state(self, state):
            super().set_state(state)
            self.trainer.set_state(state['trainer'])

    old, new = Owner(), Owner()
    old.trainer.add_episode(EPISODE)
    new.set_state(old.get_state())
    assert (new.count, len(new.trainer.replay_buffer)) == (1, 3)


def test_a_chain_prepares_each_episode_that_hindsight_makes():
    goals = {'achieved_goal': np.arange(4.0)[:, None], 'desired_goal': np.full((4, 1), 9.0)}
    episode = et.Episode.from_arrays(goals, [0, 1, 0], [0.0, 0.0, 0.0], solved=False)
    trainer = et.SupervisedTrainer(
        et.infer_signature(episode),
        target=et.target_reward,
        prepare=et.chain(et.hindsight, functools.partial(et.floor_rewards, minimum=0.5)),
    )
    trainer.add_episode(episode)
    [rows] = trainer.replay_buffer.scan(100)
    assert rows['input']['desired_goal'].ravel().tolist() == [9, 9, 9, 3, 3, 3]
    assert rows['target'].ravel().tolist() == [0.5, 0.5, 0.5, 0.5, 0.5, 1]


def test_a_chain_of_target_functions_hands_on_a_whole_list_of_episodes():
    target = et.chain(lambda episode: [episode] * 5, lambda copies: np.full((3, 1), len(copies)))
    trainer = et.SupervisedTrainer(SIGNATURE, target=target)
    trainer.add_episode(et.Episode.from_arrays(np.zeros((3, 1)), [0] * 3, [0] * 3))
    assert trainer.sample(2).target.tolist() == [[5], [5]]


def test_rows_saved_with_a_transforms_mask_for_an_untrained_head_take_more_episodes():
    leaf = et.TensorSignature((1,))
    trainer = et.SupervisedTrainer(
        et.NetworkSignature(leaf, {'trained': leaf, 'idle': leaf}),
        target={'trained': et.target_reward, 'idle': None},
        transform=lambda rows: rows.replace(mask=rows.mask | {'idle': np.ones(rows.size, bool)}),
    )
    column = np.ones((2, 1), np.float32)
    masks = {'trained': column, 'idle': np.ones(2, bool)}  # As version 0.1 stored them.
    trainer.replay_buffer.add(vars(et.Batch(column, {'trained': column, 'idle': None}, masks)))
    trainer.set_state(trainer.get_state())
    trainer.add_episode(et.Episode.from_arrays(np.zeros((3, 1)), [0] * 3, [0] * 3))
    assert len(trainer.replay_buffer) == 5


def test_steps_need_only_the_fields_that_are_read():
    steps = collections.namedtuple('Steps', 'observation')(np.arange(3.0)[:, None])
    episode = et.Episode(steps, return_=1, solved=True)
    trainer = et.SupervisedTrainer(SIGNATURE)
    trainer.add_episode(episode)
    [rows] = trainer.replay_buffer.scan(100)
    assert (len(episode), episode.terminated, et.Episode(steps).return_) == (3, False, None)
    assert (rows['input'].ravel().tolist(), rows['target'].ravel().tolist()) == ([0, 1, 2], [1, 1, 1])
