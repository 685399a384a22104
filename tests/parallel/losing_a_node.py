"""The program of test_two_nodes.py: workers, a sweep and a replay service lose one node together."""

import concurrent.futures
import contextlib
import os
import pathlib
import sys
import warnings

import gin
import numpy as np
import pytest

import episodic_trainer as et
from benchmarks import namespaces
from episodic_trainer.parallel.cluster import connect
from episodic_trainer.parallel.pool import WorkerPool
from tests.sweeps.helpers import starts, wait_for_epochs, wait_until, write_toy_sweep

MODULE = """
import os, socket, time, gin

@gin.configurable
def play(shared, n, factor=1):
    os.getenv('LEVEL')
    if n >= 0:
        (shared / f'busy-{socket.gethostname()}').touch()
        while (shared / 'hold').exists():
            time.sleep(0.02)
    else:
        (shared / f'ready-{socket.gethostname()}').touch()
        while len(list(shared.glob('ready-*'))) < 2:
            time.sleep(0.02)
    return factor * n, os.environ['KERAS_BACKEND']
"""
QUICK = {
    # A dead node refuses at once, so the long timeout only protects a live one on a busy machine.
    'health_check_initial_delay_ms': 0,
    'health_check_period_ms': 200,
    'health_check_timeout_ms': 30_000,
    'health_check_failure_threshold': 3,
    'enable_worker_prestart': False,
    'prestart_worker_first_driver': False,
}


def sweep(config, folder):
    options = {'ray_address': address, 'ray_resources': {'seat': 1}, 'progress': False}
    return et.Sweep.from_config(config, output_dir=folder, **options).run()


cluster = namespaces.Cluster(2, QUICK)
cluster.start_far(2)
home, shared, address = (
    pathlib.Path.home(),
    cluster.shared,
    cluster.address.replace(namespaces.NEAR, '127.0.0.1'),
)
os.environ.update(LEVEL='hard', KERAS_BACKEND='jax')
(home / 'work').mkdir()
(home / 'work/mine.py').write_text(MODULE)
sys.path.append(str(home / 'work'))
gin.parse_config('import mine\nmine.play.factor = 3')
(shared / 'hold').touch()
os.chdir(shared)
threads = concurrent.futures.ThreadPoolExecutor()

with connect(address), contextlib.ExitStack() as stack:
    caught = stack.enter_context(warnings.catch_warnings(record=True))
    grid = "Sweep.grid = {'toy.height': [1, 2]}"
    with pytest.raises(et.UsageError, match='node far does not see .*toy_module.py. Keep your modules'):
        sweep(write_toy_sweep(home / 'project', grid), shared / 'refused')
    config = write_toy_sweep(shared / 'project', grid)
    with pytest.raises(et.UsageError, match='node far does not see .*refused. Give an --output_dir'):
        sweep(config, home / 'refused')
    sweeping = threads.submit(sweep, config, shared / 'out')
    wait_for_epochs(shared / 'out', 2)  # Now each node has one CPU left.

    with contextlib.chdir(home / 'work'):
        pool = stack.enter_context(WorkerPool(2, address))
    submit = pool.prepare(sys.modules['mine'].play, 'collect_fn', shared)
    assert [result() for result in [submit(-1), submit(-2)]] == [(-3, 'jax'), (-6, 'jax')]
    results = [submit(n) for n in range(5)]
    wait_until((shared / 'busy-far').exists)

    service = stack.enter_context(et.ReplayService(min_size=2000, actor_options={'resources': {'far': 1}}))
    assert service.address == cluster.address
    assert service.check(np.arange(100_000)) == 100_000  # To add them, it would compile for many seconds.
    waiting = threads.submit(service.sample, 1)
    wait_until(lambda: service.statistics()['waiting_to_sample'])

    cluster.kill_far()
    (shared / 'hold').unlink()

    assert [result() for result in results] == [(3 * n, 'jax') for n in range(5)]
    for call in (waiting.result, service.statistics):
        with pytest.raises(et.ServiceGoneError, match='its node'):
            call()
    assert [(each.bindings, each.mean) for each in sweeping.result().settings] == [
        ({'toy.height': '2'}, 6),
        ({'toy.height': '1'}, 3),
    ]
    assert sorted(map(len, starts(shared / 'out').values())) == [1, 2]

messages = [str(each.message) for each in caught]
assert any('variable LEVEL, which is different on the Ray node far' in each for each in messages), messages
assert any('A worker died' in each for each in messages), messages
