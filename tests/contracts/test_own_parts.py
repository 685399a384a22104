"""A user's own network and buffer train, are saved and resume."""

import functools
import types

import keras
import numpy as np
import pytest

import episodic_trainer as et
from tests.contracts.own_buffer import ListStore, RankedStore
from tests.contracts.own_network import LinearNetwork

SIGNATURE = et.NetworkSignature(et.TensorSignature((2,)), et.TensorSignature((1,)))


def episode(seed, length=5):
    """Each reward is 3 * the first feature - 2 * the second + 1."""
    observations = np.random.default_rng(seed).normal(size=(length, 2))
    return et.Episode.from_arrays(observations, [0] * length, observations @ [3, -2] + 1, solved=True)


def parts(store=None, **options):
    defaults = {'target': et.target_reward, 'batch_size': 8, 'n_steps_per_epoch': 10, 'seed': 0}
    store = ListStore(20) if store is None else store
    return et.SupervisedTrainer(SIGNATURE, replay_buffer=store, **defaults | options), LinearNetwork(
        SIGNATURE
    )


def test_they_learn_in_a_trainer_and_carry_on_after_a_restore(tmp_path):
    trainer, network = parts()
    for seed in range(5):
        trainer.add_episode(episode(seed))
    trainer.train_epoch(network)
    trainer.save(tmp_path)
    restored, twin = parts(seed=1)[0], network.clone()
    restored.restore(tmp_path)
    assert restored.statistics() == {'episodes': 5, 'rows': 20, 'evicted': 5}
    for _ in range(8):
        assert restored.train_epoch(twin) == trainer.train_epoch(network)
    np.testing.assert_allclose(np.concatenate(twin.params, axis=None), [3, -2, 1], atol=1e-3)


def test_a_run_plays_with_them_validates_and_resumes_exactly(tmp_path):
    def run(folder, n_epochs):
        trainer, network = parts(validation_fraction=0.3)
        metrics = et.Run(
            trainer,
            network,
            lambda predictor, seed: [episode([seed, index]) for index in range(4)],
            tmp_path / folder,
            evaluate_fn=lambda predictor, seed: {'answer': predictor.predict([[1, 2]]).item()},
            n_epochs=n_epochs,
            progress=False,
            tensorboard=False,
        ).run()
        return {name: value for name, value in metrics.items() if not name.startswith('time/')}

    run('resumed', 2)
    resumed = run('resumed', 6)
    assert resumed == run('whole', 6)
    assert resumed['eval/answer'] == pytest.approx(3 - 2 * 2 + 1, abs=1e-3) and resumed['valid/loss'] < 1e-6


def test_the_network_serves_as_a_target_network():
    trainer, network = parts(
        extras=functools.partial(et.bootstrap_extras, discount=0.5),
        batch_transform=et.BootstrapTargets(period=10),
        n_steps_per_epoch=200,
    )
    trainer.add_episode(et.Episode.from_arrays(np.zeros((4, 2)), [0] * 3, [1.0] * 3, terminated=False))
    trainer.train_epoch(network)
    assert network.predict([[0, 0]]).item() == pytest.approx(1 / (1 - 0.5), abs=1e-3)


def test_the_store_mixes_with_demonstrations_and_feeds_other_learners():
    trainer, _ = parts(demonstrations=et.sqil([episode(0)]))
    trainer.add_episode(episode(1))
    _, rows = next(et.replay_iterator(trainer.source, 100))
    is_demonstration = np.isin(rows['input'], episode(0).transition_batch.observation.astype('f')).all(1)
    assert is_demonstration.sum() == 50
    np.testing.assert_array_equal(rows['target'][:, 0], is_demonstration)


def test_a_store_with_the_optional_parts_gets_priorities_and_shows_its_rows():
    store = RankedStore(10)
    trainer, _ = parts(store, priority_fn=np.sqrt, max_chunk_steps=1, n_steps_per_epoch=5)
    zero = functools.partial(et.mlp, hidden_sizes=(), output_zero_init=True)
    network = et.KerasNetwork(
        SIGNATURE,
        model_fn=zero,
        optimizer=keras.optimizers.SGD(0.0),
        normalize_inputs=True,
        jit_compile=False,
    )
    trainer.add_episode(episode(0))
    trainer.train_epoch(network)
    np.testing.assert_allclose(store.priorities[:5], abs(episode(0).transition_batch.reward), rtol=1e-5)
    assert network.n_observed_inputs == 5


def test_a_missing_part_is_named_with_what_needs_it():
    with pytest.raises(et.UsageError, match='hierarchy needs bucket_sizes, hierarchy_depth, which ListStore'):
        parts(replay_buffer_sampling_hierarchy=['solved'])
    with pytest.raises(et.UsageError, match='lacks add_all, capacity, draw_rows'):
        parts([])
    trainer, network = parts(validation_fraction=0.5, batch_transform=et.BootstrapTargets())
    for seed in range(10):
        trainer.add_episode(episode(seed))
    only_trains = types.SimpleNamespace(train=network.train)
    with pytest.raises(et.UsageError, match='train_epoch needs train, which object lacks'):
        trainer.train_epoch(object())
    with pytest.raises(et.UsageError, match='Validation needs evaluate'):
        trainer.validate(only_trains)
    with pytest.raises(et.UsageError, match='BootstrapTargets needs clone, n_steps, params'):
        trainer.train_epoch(only_trains)
    network.n_observed_inputs, network.observe_inputs = 0, print
    with pytest.raises(et.UsageError, match='Normalising inputs needs snapshot, which ListStore lacks'):
        trainer.train_epoch(network)
