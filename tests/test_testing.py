import gymnasium as gym
import numpy as np
import pytest

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.head_kinds import CandidateKind, CategoricalKind
from episodic_trainer.core.signatures import NetworkSignature, TensorSignature
from episodic_trainer.testing import fake_batch, fake_episode

SIGNATURE = NetworkSignature(
    input={'image': TensorSignature((3, 3), np.uint8), 'kind': TensorSignature((), np.int32, 3)},
    output={
        'value': TensorSignature((1,)),
        'policy': TensorSignature((5,)),
        'label': TensorSignature((4,)),
        'gaussian': TensorSignature((2, 3)),
        'residual': TensorSignature((2,)),
        'scalar': TensorSignature(()),
    },
    mask_mode={'policy': 'legal', 'label': 'legal', 'residual': 'add'},
    target={'label': TensorSignature((), np.int32), 'gaussian': TensorSignature((3,))},
)


@pytest.mark.parametrize('id', ['CartPole-v1', 'Pendulum-v1', 'Blackjack-v1'])
def test_an_episode_lies_in_the_spaces_of_its_environment(id):
    env, episode = gym.make(id), fake_episode(id, length=7)
    assert (len(episode), episode.terminated, episode.solved in (True, False)) == (7, True, True)
    observations = episode.observations()
    rows = list(zip(*observations, strict=True) if isinstance(observations, tuple) else observations)
    assert [row in env.observation_space for row in rows] == [True] * 8
    assert all(action in env.action_space for action in episode.transition_batch.action)
    np.testing.assert_equal(fake_episode(env, length=7).transition_batch, episode.transition_batch)
    assert fake_episode(env, length=7, seed=1).return_ != episode.return_


def test_an_episode_from_a_signature_keeps_to_its_legal_moves():
    episode = fake_episode(SIGNATURE, length=50, terminated=False, solved=True)
    steps = episode.transition_batch
    assert len(SIGNATURE.flatten_inputs(steps.observation)[0]) == 50
    legal, histogram = steps.agent_info['legal_actions'], steps.agent_info['action_histogram']
    assert legal[np.arange(50), steps.action].all()
    assert not legal.all()
    np.testing.assert_allclose([histogram.sum(1), (histogram * legal).sum(1)], 1, atol=1e-6)
    assert (episode.truncated, episode.solved, episode.action_space_size) == (True, True, 5)
    assert episode.final_agent_info['value'].shape == ()


def test_a_recurrent_gaussian_signature_gives_states_and_continuous_actions():
    state = TensorSignature((6,))
    signature = NetworkSignature(
        {'observation': TensorSignature((4,)), 'state': state},
        {'policy': TensorSignature((2, 3)), 'state': state},
        target={'policy': TensorSignature((3,))},
    )
    steps = fake_episode(signature).transition_batch
    shapes = steps.observation.shape, steps.agent_info['state'].shape, steps.action.shape
    assert shapes == ((10, 4), (10, 6), (10, 3))


@pytest.mark.parametrize(
    ('kind', 'output', 'target', 'action'),
    [(CandidateKind(), (5, 3), (3,), ((10, 3), 'f')), (CategoricalKind(), (2,), (), ((10,), 'i'))],
)
def test_the_kind_of_the_head_says_whether_actions_are_continuous(kind, output, target, action):
    output, target = TensorSignature(output), TensorSignature(target)
    signature = NetworkSignature(TensorSignature((4,)), output, target=target, kinds=kind)
    actions = fake_episode(signature).transition_batch.action
    assert (actions.shape, actions.dtype.kind) == action


@pytest.mark.parametrize('size', [1, 200])
def test_a_batch_fits_its_signature_and_its_targets_suit_its_masks(size):
    batch = fake_batch(SIGNATURE, size)
    assert len(SIGNATURE.flatten_inputs(batch.input)[0]) == size
    for head in SIGNATURE.heads:
        assert TensorSignature.of_rows(batch.target[head.path]) == head.target
        assert TensorSignature.of_rows(batch.mask[head.path]) == head.mask
    policy = batch.target['policy']
    np.testing.assert_allclose([policy.sum(1), (policy * batch.mask['policy']).sum(1)], 1, atol=1e-6)
    assert batch.mask['label'][np.arange(size), batch.target['label']].all()
    assert batch.mask['value'][0] == 1
    assert size == 1 or not (batch.mask['policy'].all() or batch.mask['value'].all())
    np.testing.assert_equal(vars(fake_batch(SIGNATURE, size)), vars(batch))


def test_a_batch_from_an_environment_has_a_value_and_a_policy():
    batch = fake_batch('CartPole-v1', 3)
    shapes = batch.input.shape, batch.target['value'].shape, batch.mask['policy'].shape
    assert shapes == ((3, 4), (3, 1), (3, 2))
    with pytest.raises(UsageError, match='source must be'):
        fake_batch(TensorSignature((4,)), 3)
