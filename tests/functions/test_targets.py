"""Inputs, targets and masks that are read straight from an episode."""

import collections
import functools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from episodic_trainer.core import pytree
from episodic_trainer.core.episodes import Episode
from episodic_trainer.core.errors import UsageError
from episodic_trainer.functions import inputs, masks, returns, rewrites, targets, transitions

OBSERVATIONS = np.array([[0, 1], [2, 3], [4, 5]], np.uint8)


def make(actions=(2, 0), observations=OBSERVATIONS, **fields):
    """A read-only episode, so that any function that writes to it fails."""
    info = {
        'value': [0.5, 0.25],
        'qualities': [[1, 2, 3], [4, 5, 6]],
        'action_histogram': [[1, 0, 3], [0, 0, 0]],
        'legal_actions': [[2, 0, 1], [1, 1, 0]],
        'state': [[7, 8], [9, 10]],
    }
    fields = {'agent_info': info, 'action_space_size': 3, 'solved': True} | fields
    episode = Episode.from_arrays(observations, np.array(actions), [1.0, 2.0], **fields)
    for array in pytree.leaves(episode.transition_batch):
        array.flags.writeable = False
    return episode


def assert_floats(actual, expected):
    np.testing.assert_array_equal(actual, np.array(expected, np.float32), strict=True)


@pytest.mark.parametrize(
    ('function', 'expected'),
    [
        (inputs.input_action, [[0, 0, 1], [1, 0, 0]]),
        (functools.partial(inputs.input_action, n_actions=4), [[0, 0, 1, 0], [1, 0, 0, 0]]),
        (functools.partial(inputs.input_state, size=2), [[7, 8], [9, 10]]),
        (functools.partial(inputs.input_state, size=1, stored=False), [[0], [0]]),
        (targets.target_solved, [[1], [1]]),
        (targets.target_value, [[0.5], [0.25]]),
        (targets.target_qualities, [[1, 2, 3], [4, 5, 6]]),
        (targets.target_action, [[0, 0, 1], [1, 0, 0]]),
        (targets.target_action_histogram, [[0.25, 0, 0.75], [0, 0, 0]]),
        (targets.target_next_observation, [[2, 3], [4, 5]]),
        (targets.target_reward, [[1], [2]]),
        (targets.target_done, [[0], [1]]),
        (functools.partial(targets.target_agent_info, key='value'), [[0.5], [0.25]]),
        (returns.target_return, [[3], [2]]),
        (returns.target_n_step_return, [[1.25], [2]]),
    ],
)
def test_inputs_and_targets(function, expected):
    assert_floats(function(make()), expected)


@pytest.mark.parametrize(
    ('function', 'expected'),
    [
        (masks.mask_one, [[1, 1, 1], [1, 1, 1]]),
        (masks.mask_nonzero, [[0, 1, 1], [1, 0, 0]]),
        (masks.mask_action_taken, [[0, 0, 1], [1, 0, 0]]),
        (masks.mask_legal_actions, [[1, 0, 1], [1, 1, 0]]),
        (masks.mask_solved, [[1, 1, 1], [1, 1, 1]]),
        (masks.mask_has_next_observation, [[1, 1, 1], [1, 1, 1]]),
    ],
)
def test_masks(function, expected):
    assert_floats(function(make(), np.array([[0, -1, 0.1], [3, 0, 0]])), expected)


def test_inputs_keep_their_dtype_and_nesting():
    episode = make(observations={'image': OBSERVATIONS})
    np.testing.assert_array_equal(inputs.input_observation(episode)['image'], OBSERVATIONS[:2], strict=True)
    assert inputs.input_agent_info(episode, 'value').tolist() == [0.5, 0.25]


def test_an_unsolved_truncated_episode():
    episode = make(solved=False, terminated=False)
    assert_floats(targets.target_solved(episode), [[0], [0]])
    assert_floats(targets.target_done(episode), [[0], [0]])
    assert_floats(masks.mask_solved(episode, np.ones(2)), [0, 0])


def test_a_missing_final_observation_is_nan_and_masked():
    episode = make(observations={'image': OBSERVATIONS[:2]})
    target = targets.target_next_observation(episode)['image']
    assert_floats(target, [[2, 3], [np.nan, np.nan]])
    assert_floats(masks.mask_has_next_observation(episode, target), [[1, 1], [0, 0]])


@given(st.lists(st.integers(0, 4), min_size=1), st.sampled_from(['u1', 'i8', 'f4']), st.booleans())
def test_discrete_actions_of_any_dtype_and_either_shape(labels, dtype, column):
    actions = np.array(labels, dtype).reshape((-1, 1) if column else -1)
    episode = Episode.from_arrays(labels, actions, labels, action_space_size=5)
    expected = [[index == label for index in range(5)] for label in labels]
    assert_floats(inputs.input_action(episode), expected)
    assert_floats(targets.target_action(episode), expected)
    target = targets.target_action(episode, one_hot=False)
    assert (target.tolist(), target.dtype) == (labels, np.int32)
    assert_floats(masks.mask_action_taken(episode, target), expected)


def test_continuous_actions_pass_through():
    episode = make([[0.5, -1], [2, 3]], action_space_size=None)
    assert inputs.input_action(episode) is episode.transition_batch.action
    assert_floats(targets.target_action(episode), [[0.5, -1], [2, 3]])
    assert_floats(targets.target_action(make([0.5, -1], action_space_size=None)), [[0.5], [-1]])


def test_a_per_action_target_gives_the_number_of_actions():
    mask = masks.mask_action_taken(make(action_space_size=None), np.zeros((2, 4)))
    assert_floats(mask, [[0, 0, 1, 0], [1, 0, 0, 0]])


def test_an_episode_needs_only_what_is_read():
    episode = SimpleNamespace(transition_batch=SimpleNamespace(observation={'x': OBSERVATIONS}), solved=True)
    assert inputs.input_observation(episode)['x'] is OBSERVATIONS
    assert_floats(masks.mask_solved(episode, targets.target_solved(episode)), [[1]] * 3)
    assert_floats(targets.target_next_observation(episode)['x'], [[2, 3], [4, 5], [np.nan] * 2])
    with pytest.raises(UsageError, match='no transition_batch.reward'):
        returns.target_return(episode)


def test_a_transition_type_without_discount_or_agent_info():
    steps = collections.namedtuple('Steps', 'observation action reward done next_observation agent_info')
    episode = SimpleNamespace(transition_batch=steps([0, 1], [1, 0], [1, 2], [False, True], [1, 2], None))
    assert_floats(returns.target_return(episode, 0.5), [[2], [2]])
    assert_floats(inputs.input_action(episode, 2), [[0, 1], [1, 0]])
    assert transitions.n_step_transitions(episode).next_observation.tolist() == [1, 2]
    assert rewrites.replace_rewards(episode, 5).transition_batch.reward.tolist() == [5, 5]
    with pytest.raises(UsageError, match=r'its keys are \[\]'):
        targets.target_value(episode)


@pytest.mark.parametrize(
    ('function', 'fields', 'message'),
    [
        (targets.target_solved, {'solved': None}, 'solved=True'),
        (functools.partial(masks.mask_solved, target=[0, 0]), {'solved': None}, 'solved=True'),
        (inputs.input_action, {'actions': [0, 3]}, 'Step 1 has the action 3.*0 to 2'),
        (inputs.input_action, {'actions': [-1, 0]}, 'Step 0 has the action -1'),
        (targets.target_action, {'actions': [0, 0.5]}, 'None for continuous'),
        (functools.partial(targets.target_action, one_hot=False), {'actions': [0, 3]}, 'the action 3'),
        (targets.target_action, {'action_space_size': None}, 'n_actions'),
        (targets.target_action, {'actions': [[0, 1], [1, 0]]}, r'shape \(2, 2\)'),
        (functools.partial(inputs.input_state, size=2), {'agent_info': {}}, 'stored=False'),
        (functools.partial(inputs.input_state, size=3), {}, r'size=3 needs \(2, 3\)'),
        (functools.partial(targets.target_agent_info, key='valu'), {}, "'qualities'.*Did you mean 'value'"),
        (targets.target_action_histogram, {'agent_info': {'action_histogram': [[-1], [1]]}}, 'visit counts'),
    ],
)
def test_mistakes_are_explained(function, fields, message):
    with pytest.raises(UsageError, match=message):
        function(make(**fields))
