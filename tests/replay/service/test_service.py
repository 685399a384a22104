import collections
import concurrent.futures
import contextlib
import copy
import functools
import json
import os
import pickle
import signal
import subprocess
import sys
import time

import gin
import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.parallel.cluster import connect

pytestmark = pytest.mark.xdist_group('ray')

ROW = {'n': et.TensorSignature((), 'int64'), 'twice': et.TensorSignature((2,))}
SIGNATURE = et.NetworkSignature(et.TensorSignature((1,)), et.TensorSignature((1,)))


def rows(start, stop):
    n = np.arange(start, stop)
    return {'n': n, 'twice': np.stack([2 * n, -2 * n], 1).astype(np.float32)}


def held(buffer):
    parts = list(buffer.scan(64))
    assert all((part['twice'][:, 0] == 2 * part['n']).all() for part in parts)
    return sorted(n for part in parts for n in part['n'].tolist())


def assert_same(ours, theirs):
    pytree.tree_map(functools.partial(np.testing.assert_array_equal, strict=True), ours, theirs)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope='module')
def ray(ray_cluster):
    with connect(ray_cluster.address) as ray:
        yield ray


def local():
    return et.HierarchicalReplayBuffer(None, 50, 1, seed=3, priority_exponent=1)


@pytest.fixture(scope='module')
def _running(ray):
    """Starting an actor takes a second, so tests share these two."""
    with (
        et.ReplayService(None, 50, 1, seed=3, priority_exponent=1, name='plain') as plain,
        et.ReplayService(
            ROW, 10_000, 1, priority_exponent=1, min_size=20, samples_per_insert=2, tolerance=30
        ) as limited,
    ):
        yield plain, limited


@pytest.fixture
def service(_running):
    _running[0].set_state(local().get_state())
    return _running[0]


@pytest.fixture
def limited(_running):
    _running[1].set_state(local().get_state())
    return copy.copy(_running[1])


def test_it_does_exactly_what_a_local_buffer_does(service):
    results = []
    for buffer in (service, local()):
        buffer.add(rows(0, 5), ['rare'])
        buffer.add(rows(5, 90), ['common'])
        sample = buffer.sample_with_info(8, n_steps=3)
        buffer.update_priorities(sample.info.key, sample.data['n'] + 1.0)
        mixer = et.Mixer(et.OfflineRows(rows(-9, 0)), buffer, et.FixedRatio(3), seed=0)
        mixed = mixer.sample_with_info(16)
        mixer.update_priorities(mixed.info.key, 500)
        streamed = next(et.replay_iterator(buffer, 4, n_steps=2))
        results.append([sample, mixed, mixer.sample(16), streamed, buffer.sample(20_000)])
        assert (len(buffer), buffer.n_added, buffer.row_bytes, buffer.capacity) == (50, 90, 16, 50)
        assert buffer.bucket_sizes() == {('rare',): 5, ('common',): 45}
        assert held(buffer) == [*range(5), *range(45, 90)] and buffer.datapoint_signature == ROW
    assert_same(*results)
    assert all(leaf.flags.writeable for leaf in pytree.leaves([results[0], list(service.scan(50))]))
    assert not np.array_equal(*(pickle.loads(pickle.dumps(service)).sample(30)['n'] for _ in range(2)))


def test_it_feeds_a_dataset(service):
    service.add(rows(0, 5), ['a'])
    data = next(iter(et.replay_dataset(service, 200, prefetch=0))).data
    assert set(data['n'].numpy()) == set(range(5))


def test_mistakes_arrive_as_plain_usage_errors_and_add_nothing(service):
    with pytest.raises(et.UsageError, match='^Cannot sample: the replay buffer is empty') as caught:
        service.sample(1)
    assert type(caught.value) is et.UsageError
    good = (rows(0, 3), ['a'])
    for bad, message in [
        (({'n': np.arange(3)}, ['a']), 'lacks the key'),
        ((rows(0, 3), []), 'list of 1 keys'),
    ]:
        with pytest.raises(et.UsageError, match=message):
            service.add_all([good, bad])
    with pytest.raises(et.UsageError, match='pairs'):
        service.add_all(rows(0, 3))
    with pytest.raises(et.UsageError, match='batch_size'):
        service.sample(0)
    assert service.n_added == 0


def test_calls_that_time_out_or_are_refused_say_why_and_change_nothing(limited):
    limited.timeout = 0.05
    limited.add(rows(0, 19), ['a'])
    with pytest.raises(
        et.LimiterTimeoutError, match='sample 4 rows within 0.05 s.*has 19 rows.*min_size is 20'
    ):
        limited.sample(4)
    limited.add(rows(19, 30), ['a'])
    before, rng = limited.get_state(), np.random.default_rng(0)
    with pytest.raises(TimeoutError, match='30 rows were added and 0 sampled.*10 more must be sampled'):
        limited.add(rows(30, 40), ['a'])
    with pytest.raises(et.UsageError, match='5 more must be added'):
        limited.draw(6, 10, rng)
    limited.timeout = float('inf')
    with pytest.raises(et.UsageError, match='never admit 31 rows'):
        limited.add(rows(30, 61), ['a'])
    with pytest.raises(et.UsageError, match='lacks the key'):
        limited.add({'n': np.arange(10)}, ['a'])
    assert_same(limited.get_state(), before)
    assert rng.random() == np.random.default_rng(0).random()
    assert len(limited.sample(50)['n']) == 50


@pytest.mark.parametrize('force', [False, True], ids=['cancelled', 'killed'])
def test_a_waiting_add_that_is_stopped_never_lands(ray, limited, force):
    limited.add(rows(0, 30), ['a'])
    task = ray.remote(lambda service, rows: service.add(rows, ['a'])).remote(limited, rows(900, 910))
    eventually(lambda: limited.statistics()['waiting_to_add'] == 1)
    ray.cancel(task, force=force)
    with pytest.raises(ray.exceptions.RayError):
        ray.get(task)
    if not force:
        eventually(lambda: limited.statistics()['waiting_to_add'] == 0)
    limited.sample(50)
    limited.add(rows(30, 40), ['a'])
    assert held(limited) == list(range(40))


def test_batched_calls_give_what_single_ones_do_and_are_seen_by_their_caller(service):
    results = []
    for buffer, block in ((service, service.batched()), (local(), contextlib.nullcontext())):
        reused, key, seen = rows(0, 3), ['a'], []
        with block:
            for n in range(0, 900, 3):
                for name, column in rows(n, n + 3).items():
                    reused[name][:] = column
                key[0] = n % 4
                buffer.add(reused, key)
                if n % 150 == 60:
                    seen.append([len(buffer), buffer.n_added, buffer.sample_with_info(4)])
            buffer.add_all([(rows(900, 903), np.array([7])), (rows(903, 904), [np.int8(7)])])
            buffer.add(rows(904, 200_000), ['large'])
            buffer.add({'n': [5], 'twice': [[10, -10]]}, [(1, 'x')])
        results.append([seen, buffer.sample_with_info(99), held(buffer)])
    assert_same(*results)


def test_a_batched_mistake_is_refused_in_its_own_call_and_the_rest_arrives(service):
    other, good = copy.copy(service), (rows(0, 3), ['a'])
    with pytest.raises(ZeroDivisionError), service.batched():
        for bad, message in [
            (({'n': np.arange(3)}, ['a']), 'lacks the key'),
            ((rows(0, 3) | {'n': [0.5, 1, 2]}, ['a']), 'cannot store'),
            ((rows(0, 3), []), 'list of 1 keys'),
            ((rows(0, 3), 'a'), 'list of 1 keys'),
            ((rows(0, 3), [np.nan]), r'buckets\[0\] is NaN'),
        ]:
            service.add(*good)
            with pytest.raises(et.UsageError, match=message):
                service.add_all([good, bad])
        service.add(*good)
        assert pickle.loads(pickle.dumps(service)).n_added == 18
        with service.batched():
            service.add(*good)
        assert other.n_added == 21
        service.add(*good)
        eventually(lambda: other.n_added == 24)  # No further call is needed.
        service.add(*good)
        raise ZeroDivisionError
    assert other.n_added == 27


def test_the_limiter_holds_batched_rows_back_and_then_their_writer(limited):
    learner, limited.timeout = copy.copy(limited), 0.05
    with pytest.raises(et.LimiterTimeoutError, match='last 5 rows .* were not added'), limited.batched():
        for n in range(0, 50, 5):  # The limiter admits 35 rows, and 15 may be on their way.
            limited.add(rows(n, n + 5), ['a'])
        with pytest.raises(et.LimiterTimeoutError, match='more must be sampled.*15 rows .* still waiting'):
            limited.add(rows(900, 905), ['a'])
        assert learner.n_added == 35
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # It shares the writer's handle.
            thread.submit(limited.sample, 20).result()
        eventually(lambda: learner.n_added == 45)
        learner.sample(10)
        eventually(lambda: learner.n_added == 50)
        with pytest.raises(et.UsageError, match='never admit 31 rows'):
            limited.add(rows(900, 931), ['a'])
        limited.add(rows(900, 905), ['a'])
    learner.sample(50)
    assert held(learner) == list(range(50))


def test_collectors_on_two_nodes_and_two_learners_keep_the_ratio_and_lose_nothing(
    ray, ray_cluster, limited, tmp_path
):
    def collect(service, name, episodes):
        with service.batched() if name else contextlib.nullcontext():
            for episode in episodes:
                service.add(episode, [name])
        return ray.get_runtime_context().get_node_id()

    def learn(service):
        for _ in range(70):
            info, data = service.sample_with_info(16)
            assert (data['twice'][:, 0] == 2 * data['n']).all()
            service.update_priorities(info.key, 0.001 * (data['n'] % 7 + 1))

    node = ray_cluster.add_node(num_cpus=1, resources={'far': 1})
    try:
        tasks = [
            ray.remote(collect)
            .options(resources={place: 1})
            .remote(limited, number, [rows(n, n + 10) for n in range(400 * number, 400 * (number + 1), 10)])
            for number, place in enumerate(['head', 'head', 'far'])
        ]
        learner = ray.remote(learn).options(resources={'head': 1}).remote(limited)
        for step in range(78):
            limited.sample(16)
            if step % 6 == 0:
                limited.save(tmp_path / 'saved')
                plain = et.HierarchicalReplayBuffer(ROW, 10_000, 1)
                plain.restore(tmp_path / 'saved')
                sizes = plain.bucket_sizes()  # Each collector has got a whole number of episodes in.
                assert held(plain) == [
                    400 * k + n for (k,), size in sorted(sizes.items()) for n in range(size)
                ]
                assert plain.n_added == len(plain) and not any(size % 10 for size in sizes.values())
            counts = limited.statistics()
            assert -30 - 16 <= counts['sampled'] - 2 * (counts['added'] - 20) <= 30
        assert len(set(ray.get(tasks))) == 2 and ray.get(learner) is None
    finally:
        ray_cluster.remove_node(node)
    assert held(limited) == list(range(1200)) and limited.statistics()['sampled'] == 148 * 16
    info, data = limited.sample_with_info(16, n_steps=1)
    assert ((info.priority == 1) | np.isclose(info.priority, 0.001 * (data['n'] % 7 + 1))).all()


def test_checkpoints_hold_the_limiter_and_open_in_either_kind_of_buffer(limited, tmp_path):
    limited.timeout = 0
    limited.add(rows(0, 30), ['a'])
    limited.sample(7)
    limited.save(tmp_path)
    expected = limited.sample_with_info(43)
    limited.restore(tmp_path)
    assert_same(limited.sample_with_info(43), expected)
    with pytest.raises(et.LimiterTimeoutError, match='50 sampled'):
        limited.sample(1)

    plain = local()
    plain.restore(tmp_path)
    assert_same(plain.sample_with_info(43), expected)
    plain.add(rows(30, 45), ['b'])
    plain.save(tmp_path)
    limited.restore(tmp_path)
    assert limited.statistics()['sampled'] == 2 * (45 - 20)  # On target, so that both sides can go on.
    assert_same(limited.sample(30), plain.sample(30))

    with pytest.raises(et.UsageError, match='levels'):
        limited.set_state(et.UniformReplayBuffer(ROW, 5).get_state())
    assert held(limited) == list(range(45)) and limited.statistics()['sampled'] == 80


def test_other_programs_reach_it_by_pickle_and_by_name(service):
    program = (
        'import pickle, sys, episodic_trainer as et\n'
        'handle, rows = pickle.load(sys.stdin.buffer)\n'
        'with handle:\n'
        '    handle.add(rows, ["pickled"])\n'
        'with et.ReplayService.attach("plain", sys.argv[1]) as named:\n'
        '    named.add(rows, ["named"])\n'
    )
    subprocess.run(
        [sys.executable, '-c', program, service.address],
        input=pickle.dumps((service, rows(0, 3))),
        check=True,
    )
    assert service.bucket_sizes() == {('pickled',): 3, ('named',): 3}
    with pytest.raises(et.UsageError, match="no replay service named 'plane'. Did you mean 'plain'"):
        et.ReplayService.attach('plane')
    with pytest.raises(et.UsageError, match="'plain' is running already"):
        et.ReplayService(name='plain')
    with pytest.raises(et.UsageError, match='Ray refused the actor_options'):
        et.ReplayService(actor_options={'num_cpu': 1})


def test_a_dead_service_says_so_even_when_another_has_taken_its_name(ray):
    with et.ReplayService(name='mortal', min_size=5) as first:
        first.add(rows(0, 3))
        pickled = pickle.dumps(first)
        waiting = ray.remote(lambda service: service.sample(1)).remote(first)
        eventually(lambda: first.statistics()['waiting_to_sample'] == 1)
        actor = ray.get_actor('mortal', 'episodic_trainer.replay')
        with pytest.raises(et.ServiceGoneError, match='last 2 rows .* may not have'), first.batched():
            first.add(rows(3, 4))
            os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
            first.add(rows(4, 6))
        for call in (lambda: ray.get(waiting), lambda: len(first), lambda: first.add(rows(0, 1))):
            with pytest.raises(et.ServiceGoneError, match="'mortal' is gone.*restore a checkpoint"):
                call()
    with et.ReplayService(name='mortal') as second:
        with pytest.raises(et.ServiceGoneError, match='another service has taken its name'):
            len(pickle.loads(pickled))
        other = et.ReplayService.attach('mortal')
    with other, pytest.raises(et.ServiceGoneError):
        eventually(lambda: len(other))
    with pytest.raises(et.ServiceGoneError, match='closed'):
        len(second)


def test_a_frozen_service_is_reported_then_timed_out_and_a_busy_one_is_waited_for(ray, monkeypatch):
    monkeypatch.setattr('episodic_trainer.replay.service.actor._LEAST_SILENCE_SECONDS', 3)
    with et.ReplayService(name='frozen', timeout=0) as service:
        service.add(rows(0, 3))
        actor = ray.get_actor('frozen', 'episodic_trainer.replay')
        pid = ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))
        actor.__ray_call__.remote(lambda _: time.sleep(4.5))
        assert len(service) == 3
        os.kill(pid, signal.SIGSTOP)
        try:
            with (
                pytest.warns(UserWarning, match="'frozen' is slow to answer"),
                pytest.raises(et.ServiceGoneError, match="'frozen' has not answered"),
            ):
                len(service)
        finally:
            os.kill(pid, signal.SIGCONT)
        assert len(service) == 3


def episode(start, length=8):
    observations = np.arange(start, start + length + 1.0)[:, None] / 100
    return et.Episode.from_arrays(observations, np.zeros(length), observations[:-1, 0], solved=start % 3 == 0)


class Recorder:
    """A network that only notes the inputs that it is shown and trained on."""

    def __init__(self):
        self.observed, self.n_trained = collections.Counter(), 0

    @property
    def n_observed_inputs(self):
        return self.observed.total()

    def observe_inputs(self, inputs):
        self.observed.update(np.rint(100 * inputs[:, 0]).astype(int).tolist())

    def train(self, data_stream, n_steps):
        self.n_trained += sum(batch.size for batch in data_stream())
        return {}


def test_a_trainer_waits_for_a_collector_outlasts_a_small_tolerance_and_observes_each_row_once(ray):
    def collect(service, signature, episodes):
        trainer = et.SupervisedTrainer(signature, target=et.target_reward, replay_buffer=service)
        for each in episodes:
            trainer.add_episode(each)

    gin.parse_config("""
        SupervisedTrainer.replay_buffer = @ReplayService()
        ReplayService.min_size = 16
        ReplayService.samples_per_insert = 2
        ReplayService.tolerance = 12
    """)
    trainer = et.SupervisedTrainer(SIGNATURE, target=et.target_reward, batch_size=32, n_steps_per_epoch=5)
    with trainer.replay_buffer as service:
        network, episodes = Recorder(), [episode(start) for start in range(0, 336, 8)]
        collector = ray.remote(collect).remote(service, SIGNATURE, episodes)
        for _ in range(4):
            trainer.train_epoch(network)
        ray.get(collector)
        assert network.n_trained == service.statistics()['sampled'] == 2 * (336 - 16)
        service.timeout = 0
        with pytest.raises(et.LimiterTimeoutError, match='collectors are running'):
            trainer.train_epoch(network)
        assert network.observed == collections.Counter(range(336))
        assert trainer.statistics() == {'episodes': 0, 'rows': 336, 'evicted': 0}


def test_a_trainer_on_it_runs_and_resumes_exactly_as_one_with_its_own_buffer(ray, tmp_path):
    def collect(predictor, seed):
        return [episode(seed % 100 + n) for n in range(3)]

    def run(folder, n_epochs, **options):
        trainer = et.SupervisedTrainer(
            SIGNATURE,
            target=et.target_reward,
            n_steps_per_epoch=16,
            replay_buffer_sampling_hierarchy=['solved'],
            demonstrations=et.Demonstrations([episode(999)]),
            seed=3,
            **options,
        )
        model_fn = functools.partial(et.mlp, hidden_sizes=(4,))
        network = et.KerasNetwork(
            SIGNATURE, model_fn=model_fn, normalize_inputs=True, jit_compile=False, seed=0
        )
        network.predictor = lambda: None  # Converting takes most of such a run, and nothing here asks it.
        et.Run(trainer, network, collect, tmp_path / folder, n_epochs=n_epochs, progress=False).run()
        lines = map(json.loads, (tmp_path / folder / 'metrics.jsonl').read_text().splitlines())
        return network.params, [
            {k: v for k, v in line.items() if not k.startswith('time/')} for line in lines
        ]

    params, metrics = run('own', 4, replay_buffer_capacity=50, priority_exponent=1)
    for n_epochs in (2, 4):
        with et.ReplayService(None, 50, 1, priority_exponent=1) as service:
            served_params, served_metrics = run('served', n_epochs, replay_buffer=service)
    assert served_metrics == metrics and metrics[-1]['replay/evicted'] == 46
    assert_same(served_params, params)
