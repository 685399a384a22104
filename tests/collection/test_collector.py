import concurrent.futures
import os
import random
import time

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.collection.collector import Collector
from episodic_trainer.parallel.pool import WorkerPool


@pytest.fixture(scope='module')
def pool():
    with WorkerPool(3) as pool:
        yield pool


def short_or_long(log):
    """Episodes of 1 or 9 steps, which take as long as they are. It draws from the global generators."""

    def collect(predictor, seed):
        length = random.choice([1, 9])
        time.sleep(length / 2000)
        with open(log, 'a') as file:
            file.write(f'{seed}\n')
        return [
            et.Episode.from_arrays(
                np.random.rand(length + 1), [0] * length, [0] * length, info={'seed': seed}
            )
        ]

    return collect


def test_a_budget_of_steps_gives_the_same_episodes_on_any_workers_and_wastes_none(pool, tmp_path):
    def three_epochs(pool, log):
        collector = Collector(short_or_long(log), 'collect_fn', n_steps=200)
        return [list(collector.collect(None, seed, pool)) for seed in range(3)]

    alone, shared = three_epochs(None, tmp_path / 'alone'), three_epochs(pool, tmp_path / 'shared')
    for ours, theirs in zip(alone, shared, strict=True):
        np.testing.assert_equal(*([each.transition_batch.observation for each in x] for x in (ours, theirs)))
        assert 200 <= sum(map(len, ours)) < 400
    kept = [episode.info['seed'] for epoch in shared for episode in epoch]
    assert sorted(kept) == sorted(map(int, (tmp_path / 'shared').read_text().split()))
    assert len(set(kept)) == len(kept)


def test_small_budgets_do_not_favour_short_episodes():
    def collect(predictor, seed):
        return [range(np.random.default_rng(seed).choice([1, 9]))]

    collector = Collector(collect, 'collect_fn', n_steps=10)
    lengths = [len(episode) for seed in range(600) for episode in collector.collect(None, seed, None)]
    assert np.mean(lengths) == pytest.approx(5, abs=3 * 4 / len(lengths) ** 0.5)


def test_episodes_that_grow_tenfold_do_not_multiply_a_large_budget_by_ten():
    collector = Collector(lambda length, seed: [range(length)], 'collect_fn', n_steps=2000)
    steps = [sum(map(len, collector.collect(length, 0, None))) for length in (10, 100, 100, 10)]
    assert steps == [2000, 5000, 2000, 2000]


def test_other_workers_carry_on_past_a_slow_group(pool, tmp_path):
    def play(predictor, seed, indices):
        while indices.start == 0 and len(os.listdir(tmp_path)) < 9:  # It ends only after all the others.
            time.sleep(0.01)
        (tmp_path / str(indices.start)).touch()
        return list(indices)

    assert list(Collector(et.InGroups(play, 19, 2), 'collect_fn').collect(None, 0, pool)) == list(range(19))


def test_groups_are_stretches_of_the_same_episodes(pool):
    def play(predictor, seed, indices):
        options = {'seed': seed, 'first_episode': indices.start, 'n_episodes': len(indices)}
        return et.play_match(et.in_a_row_env, et.RandomAgent(), et.RandomAgent(), **options)

    whole = et.play_match(et.in_a_row_env, et.RandomAgent(), et.RandomAgent(), seed=4, n_episodes=8)
    grouped = list(Collector(et.InGroups(play, 8, 3), 'collect_fn').collect(None, 4, pool))
    np.testing.assert_equal(
        *([(x.transition_batch.action, x.info) for x in each] for each in (whole, grouped))
    )


def test_a_budget_of_episodes_is_met_by_whole_calls():
    assert len(list(Collector(lambda *_: 'abc', 'collect_fn', n_episodes=20).collect(None, 0, None))) == 21


def test_what_cannot_work_is_pointed_out():
    for groups in (iter([]), iter([['ab']])):
        with pytest.raises(et.UsageError, match='budget cannot be met'):
            list(Collector(lambda *_, x=groups: next(x, []), 'collect_fn', n_steps=5).collect(None, 0, None))
    with pytest.raises(et.UsageError, match='not both'):
        Collector(list, 'collect_fn', 1, 1)
    with pytest.warns(UserWarning, match='only 1 of the 4 workers. Set collect_episodes'):
        Collector(list, 'collect_fn').check_workers(4)

    class Counting(et.RunningMoments):
        def __call__(self, *_): ...

    with pytest.raises(et.UsageError, match='has state'):
        Collector(et.InGroups(Counting().__call__, 1), 'collect_fn').check_stateless()


@pytest.mark.xdist_group('ray')
def test_losing_a_node_in_mid_collection_neither_loses_nor_doubles_an_episode(ray_cluster, tmp_path):
    node = ray_cluster.add_node(num_cpus=2)
    doomed = node.node_id

    def play(predictor, seed, indices):
        import ray

        is_doomed = ray.get_runtime_context().get_node_id() == doomed
        if is_doomed and (tmp_path / 'one done').exists():
            (tmp_path / 'stuck').write_text(str(indices.start))
            time.sleep(600)
        if is_doomed:
            (tmp_path / 'one done').touch()
        while not is_doomed and not (tmp_path / 'lost').exists():
            time.sleep(0.01)
        options = {'seed': seed, 'first_episode': indices.start, 'n_episodes': len(indices)}
        return et.iter_episodes('CartPole-v1', et.RandomAgent(), **options)

    with WorkerPool(2, ray_cluster.address) as pool, pytest.warns(UserWarning, match='A worker died'):
        collection = Collector(et.InGroups(play, 20, 2), 'collect_fn').collect(None, 7, pool)
        with concurrent.futures.ThreadPoolExecutor(1) as background:
            episodes = background.submit(list, collection)
            for _ in range(6000):
                if (tmp_path / 'stuck').exists() or episodes.done():
                    break
                time.sleep(0.01)
            ray_cluster.remove_node(node)
            (tmp_path / 'lost').touch()
    assert (tmp_path / 'stuck').exists()
    expected = et.play('CartPole-v1', et.RandomAgent(), seed=7, n_episodes=20)
    np.testing.assert_equal(
        *([x.transition_batch.observation for x in each] for each in (episodes.result(), expected))
    )
