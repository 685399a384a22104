"""From stored rows to training steps."""

import functools

import keras
import numpy as np
import pytest

import episodic_trainer as et

S = et.TensorSignature
SCALAR = et.NetworkSignature(S((1,)), S((1,)))
LINEAR = functools.partial(et.mlp, hidden_sizes=(), output_zero_init=True)


def frozen(signature=SCALAR, **options):
    """Returns a network that outputs zero and stays so."""
    options = {'model_fn': LINEAR, 'optimizer': keras.optimizers.SGD(0.0), 'jit_compile': False} | options
    return et.KerasNetwork(signature, **options)


class PlainNetwork:
    """A user's own network, with nothing but `train`."""

    def __init__(self):
        self.batches = []

    def train(self, data_stream, n_steps):
        self.batches += list(data_stream())
        return {'steps': n_steps}


def test_chunks_give_the_weights_of_the_same_batches_taken_one_by_one(numbered):
    trainers = [
        et.SupervisedTrainer(SCALAR, target=et.target_reward, batch_size=5, n_steps_per_epoch=301, seed=3)
        for _ in range(2)
    ]
    fast, slow = (et.KerasNetwork(SCALAR, seed=0, jit_compile=jit) for jit in (None, False))
    recorder = PlainNetwork()
    for epoch in range(2):
        for trainer, network in zip(trainers, (fast, recorder), strict=True):
            trainer.add_episode(numbered(epoch / 7, 3))
            trainer.train_epoch(network)
        trainers[0].sample()  # Looking must not disturb training.
    slow.train(lambda: recorder.batches, 602)
    assert (len(recorder.batches), fast.n_compilations) == (602, 1)
    assert not np.array_equal(recorder.batches[0].input, recorder.batches[151].input)
    for ours, reference in zip(fast.params, slow.params, strict=True):
        np.testing.assert_allclose(ours, reference, atol=2e-3)


def test_a_head_without_a_target_is_left_alone(numbered):
    signature = et.NetworkSignature(S((1,)), {'a': S((1,)), 'b': S((1,))})
    trainer = et.SupervisedTrainer(signature, target={'a': et.target_reward, 'b': None}, n_steps_per_epoch=5)
    network = et.KerasNetwork(
        signature, model_fn=functools.partial(et.mlp, hidden_sizes=()), weight_decay=0.5
    )
    trainer.add_episode(numbered())
    before = network.predict([[1]])
    assert set(trainer.train_epoch(network)) == {'loss', 'a/loss'}
    after = network.predict([[1]])
    assert (after['a'] != before['a'], after['b'] == before['b']) == (True, True)


def test_validation_is_the_exact_loss_of_the_held_out_rows(numbered):
    trainer = et.SupervisedTrainer(
        SCALAR, target=et.target_reward, mask=et.mask_solved, validation_fraction=0.5
    )
    network = frozen()
    assert trainer.validate(network) == {}
    for number in range(20):
        trainer.add_episode(numbered(1000 * number, 700, solved=number % 3 == 0))
    [rows] = trainer.validation_buffer.scan(10**6)
    steps = rows['input'][rows['input'] // 1000 % 3 == 0].astype(float)
    assert trainer.validate(network)['loss'] == pytest.approx(np.mean((10 * steps) ** 2), rel=1e-4)


def test_limited_validation_is_spread_over_the_held_out_rows(numbered):
    class Listing:
        def evaluate(self, batches):
            return {'rows': np.concatenate([batch.input.ravel() for batch in batches])}

    trainer = et.SupervisedTrainer(SCALAR, validation_fraction=0.99, max_validation_rows=10)
    for number in range(5):
        trainer.add_episode(numbered(1000 * number, 100))
    assert trainer.validate(Listing())['rows'].tolist() == [1000 * n + t for n in range(5) for t in (0, 50)]


def test_normalisation_counts_each_row_once_even_across_a_restore(numbered, tmp_path):
    def build():
        trainer = et.SupervisedTrainer(SCALAR, n_steps_per_epoch=3)
        return trainer, frozen(normalize_inputs=True, input_clip=2)

    trainer, network = build()
    trainer.add_episode(numbered(1, 2))
    for _ in range(2):
        trainer.train_epoch(network)
    for each in (trainer, network):
        each.save(tmp_path)
    trainer, network = build()
    for each in (trainer, network):
        each.restore(tmp_path)
    trainer.add_episode(numbered(3, 2))
    latecomer = frozen(normalize_inputs=True, input_clip=2)
    for each in (network, latecomer):
        trainer.train_epoch(each)
        assert each.n_observed_inputs == 4
        each.params = [np.ones((1, 1)) if p.shape == (1, 1) else p for p in each.params]
        for model in (each, each.predictor()):
            np.testing.assert_allclose(
                model.predict([[2.5], [4], [99]])[:, 0], [0, 1.5 / 1.25**0.5, 2], atol=1e-6
            )


def test_normalisation_counts_neither_padding_nor_burn_in(numbered):
    trainer = et.SupervisedTrainer(
        SCALAR, transform=functools.partial(et.windows, length=4, burn_in=1), n_steps_per_epoch=1
    )
    trainer.add_episode(numbered(0, 9))
    network = frozen(normalize_inputs=True)
    assert trainer.train_epoch(network) == {'loss': 1}
    assert network.n_observed_inputs == 9


@pytest.mark.parametrize('mask', [None, et.mask_one])
def test_the_loss_counts_neither_padding_nor_burn_in(numbered, mask):
    transform = functools.partial(et.windows, length=4, burn_in=2)
    trainer = et.SupervisedTrainer(SCALAR, target=et.target_reward, mask=mask, transform=transform)
    trainer.add_episode(numbered(1, 9))
    [rows] = trainer.replay_buffer.scan(100)
    each_step_once = np.mean((10.0 * np.arange(1, 10)) ** 2)
    assert frozen().train(lambda: [et.Batch(**rows)], 1)['loss'] == pytest.approx(each_step_once)


def test_each_epoch_draws_rows_of_its_own(numbered):
    trainer = et.SupervisedTrainer(SCALAR, batch_size=100, n_steps_per_epoch=1, seed=0)
    trainer.add_episode(numbered(0, 1000))
    recorder = PlainNetwork()
    for _ in range(30):
        trainer.train_epoch(recorder)
    seen = np.unique([batch.input for batch in recorder.batches])
    assert len(seen) == pytest.approx(1000 * (1 - 0.999**3000), abs=25)


def test_priorities_become_the_rows_own_losses(numbered):
    trainer = et.SupervisedTrainer(
        SCALAR,
        target=et.target_reward,
        weight=lambda episode: np.full(len(episode), 0.5),
        priority_exponent=1,
        importance_exponent=et.LinearSchedule(0, 1, 10),
        priority_fn=np.sqrt,
        n_steps_per_epoch=20,
        seed=0,
    )
    trainer.add_episode(numbered(1, 4))
    trainer.train_epoch(frozen())
    batch = trainer.sample(10_000)
    steps = batch.input[:, 0]
    np.testing.assert_allclose(batch.info.priority, 10 * steps)
    np.testing.assert_allclose(np.bincount(steps.astype(int))[1:] / 10_000, [0.1, 0.2, 0.3, 0.4], atol=0.02)
    np.testing.assert_allclose(batch.weight, 0.5 / steps, rtol=1e-6)
    with pytest.raises(et.UsageError, match='per-row loss'):
        trainer.train_epoch(PlainNetwork())


def test_draws_are_capped_by_the_rows_added(numbered):
    trainer = et.SupervisedTrainer(SCALAR, batch_size=4, n_steps_per_epoch=6, max_draws_per_row=2)
    network, steps = frozen(), []
    for length in (5, 0, 1, 40):
        if length:
            trainer.add_episode(numbered(length=length))
        trainer.train_epoch(network)
        steps.append(network.n_steps)
    assert (steps, network.n_compilations) == ([2, 2, 3, 9], 1)


def test_sqil_rewrites_both_kinds_of_reward_and_never_evicts_demonstrations(numbered):
    trainer = et.SupervisedTrainer(
        SCALAR,
        target=et.target_reward,
        demonstrations=et.sqil([numbered(100, 9)]),
        replay_buffer_capacity=3,
        seed=0,
    )
    trainer.add_episode(numbered(1, 9))
    batch = trainer.sample(200)
    np.testing.assert_array_equal(batch.target, batch.input >= 100)
    assert (batch.target.mean(), set(batch.input[:, 0])) == (0.5, {7, 8, 9, *range(100, 109)})


def test_a_restored_trainer_with_every_kind_of_state_carries_on_exactly(numbered, tmp_path):
    def build(seed):
        trainer = et.SupervisedTrainer(
            SCALAR,
            target=et.target_return,
            prepare=et.RewardNormalizer(),
            extras=functools.partial(et.bootstrap_extras, discount=0.5),
            batch_transform=et.BootstrapTargets(polyak=0.02),
            demonstrations=et.Demonstrations([numbered(0.5)]),
            priority_exponent=0.7,
            replay_buffer_capacity=6,
            batch_size=3,
            n_steps_per_epoch=7,
            seed=seed,
        )
        return trainer, et.KerasNetwork(SCALAR, seed=seed, jit_compile=False)

    def epoch(trainer, network, start):
        trainer.add_episode(numbered(start))
        return trainer.train_epoch(network)

    original, restored = build(0), build(1)
    epoch(*original, 0)
    for saved, fresh in zip(original, restored, strict=True):
        saved.save(tmp_path)
        fresh.restore(tmp_path)
    assert [epoch(*restored, n) for n in (1, 2)] == [epoch(*original, n) for n in (1, 2)]


def test_a_network_of_another_signature_is_refused(numbered):
    trainer = et.SupervisedTrainer(SCALAR)
    with pytest.raises(et.UsageError, match='empty'):
        trainer.train_epoch(frozen())
    with pytest.raises(et.UsageError, match="'add' mask, not"):
        trainer.train_epoch(frozen(et.NetworkSignature(S((1,)), S((1,)), 'add')))
