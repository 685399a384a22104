"""What the trainer says about a user's input and mask functions."""

import functools
import types
import warnings

import numpy as np
import pytest

import episodic_trainer as et

S = et.TensorSignature
NETWORK = types.SimpleNamespace(train=lambda batches, n_steps: {})
LEGAL, INVERTED, EMPTY = [[1, 0, 1], [0, 1, 1]], [[0, 1, 0], [1, 0, 0]], [[0, 0, 0]] * 2


def episode(legal=LEGAL):
    info = {'legal_actions': legal}
    return et.Episode.from_arrays([3, 6, 7], [0, 1], [0, 1], agent_info=info, action_space_size=3)


def build(target=et.target_action, mask=et.mask_legal_actions, stored=None, kind=None, **options):
    signature = et.NetworkSignature(S(()), {'policy': S((3,))}, 'legal', stored, kind)
    return et.SupervisedTrainer(signature, target=target, mask={'policy': mask}, **options)


@pytest.mark.parametrize(
    ('masks', 'options', 'n_warnings'),
    [
        ([INVERTED], {}, 1),
        ([EMPTY, INVERTED, INVERTED], {'target': {'policy': et.target_action}}, 1),
        ([INVERTED], {'target': functools.partial(et.target_action, one_hot=False), 'stored': S(())}, 1),
        ([INVERTED], {'transform': functools.partial(et.windows, length=3)}, 1),
        ([LEGAL], {'transform': functools.partial(et.windows, length=3)}, 0),
        ([INVERTED, [LEGAL[0], INVERTED[1]]], {'target': {'policy': et.target_action}}, 0),  # On purpose.
        ([EMPTY], {'target': lambda _: np.full((2, 3), np.nan)}, 0),
        ([LEGAL], {'target': lambda _: np.zeros((2, 3))}, 0),
        ([LEGAL], {'target': lambda _: -np.array(INVERTED)}, 0),  # Action values.
        ([INVERTED], {'kind': et.ValueKind()}, 0),
    ],
)
def test_a_mask_that_rules_out_every_policy_target_warns_once(masks, options, n_warnings):
    trainer = build(**options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter('always')
        for _ in range(2):
            for legal in masks:
                trainer.add_episode(episode(legal))
            trainer.train_epoch(NETWORK)
    assert sum("mask['policy'] (mask_legal_actions) marks" in str(w.message) for w in caught) == n_warnings


def test_an_input_with_a_row_too_many_is_blamed_unless_the_target_agrees():
    def states(episode):
        return episode.observations()

    with pytest.raises(et.UsageError, match=r'input \(states\) returned 3 rows, but the episode has 2 steps'):
        build(input=states).add_episode(episode())
    trainer = build(lambda _: np.eye(3), None, input=states)
    trainer.add_episode(episode())
    assert len(trainer.replay_buffer) == 3


def test_a_mask_function_of_one_argument_is_told_its_form():
    with pytest.raises(TypeError, match=r"mask\['policy'\].*\(episode, target\)"):
        build(mask=lambda episode: LEGAL).add_episode(episode())


def test_a_legal_head_may_have_one_row_for_a_whole_window():
    def whole(rows):
        rows = et.windows(rows, length=2)
        return rows.replace(target=rows.target[:, 0], mask=rows.mask[:, 0])

    signature = et.NetworkSignature(S((2,)), S((3,)), 'legal')
    trainer = et.SupervisedTrainer(
        signature, target=et.target_action, mask=et.mask_legal_actions, transform=whole
    )
    trainer.add_episode(episode())
    assert trainer.sample(1).mask.tolist() == LEGAL[:1]
