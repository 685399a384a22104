"""Checks that a run, a sweep and the replay service cope with losing one of two Ray nodes.

Usage: python benchmarks/two_nodes.py [run] [sweep] [service]

The far node (see `namespaces.py`) is lost in the middle of its work, in two ways: its processes are killed,
or its cable is cut. Ray has its default timeouts, so noticing a cut takes a minute. Any difference from an
undisturbed run is an error.
"""

import concurrent.futures
import contextlib
import hashlib
import pathlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import gin
import namespaces
import numpy as np

import episodic_trainer as et
from episodic_trainer.core import pytree
from episodic_trainer.parallel.cluster import connect
from episodic_trainer.runs.folder.run_folder import RunFolder

MODULE = """
import itertools, os, pathlib, socket, time
import gin
from gymnasium.envs.classic_control import CartPoleEnv

resets = itertools.count()

class Windy(CartPoleEnv):
    def reset(self, **options):
        shared = pathlib.Path({shared!r})
        if socket.gethostname() == 'far':
            (shared / 'far played').touch()
        while os.getpid() != 1 and not (shared / 'far played').exists():  # Or the near node may do it all.
            time.sleep(0.05)
        if socket.gethostname() == 'far' and next(resets) == 20 and (shared / 'trap').exists():
            (shared / 'trapped').touch()
            time.sleep(3600)  # The node is lost with this episode unfinished.
        return super().reset(**options)

@gin.configurable
def make(gravity=9.8):
    env = Windy()
    env.gravity = gravity
    return env
"""
CONFIG = """
import MODULE
MODULE.make.gravity = 14.0
Experiment.env = @MODULE.make
Experiment.max_steps = 100
Experiment.agent = @explore/PolicyAgent()
explore/PolicyAgent.epsilon = 0.3
Experiment.episodes_per_epoch = 8
Experiment.evaluation_episodes = 2
SupervisedTrainer.target = {'qualities': @target_action_return}
SupervisedTrainer.mask = @mask_action_taken
SupervisedTrainer.n_steps_per_epoch = 50
SupervisedTrainer.priority_exponent = 0.6
KerasNetwork.normalize_inputs = True
mlp.hidden_sizes = (32, 32)
mlp.dropout = 0.1
Run.n_epochs = 12
Run.checkpoint_share = 1
Run.progress = False
"""
FAULTS = {'killed': namespaces.Cluster.kill_far, 'cut off': namespaces.Cluster.cut_cable}


def wait_until(condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, 'Nothing happened for ten minutes.'
        time.sleep(0.05)


def write_project(folder: pathlib.Path, cluster: namespaces.Cluster) -> str:
    """Returns the config's path. The module is named after the folder."""
    folder.mkdir()
    (folder / f'{folder.name}.py').write_text(MODULE.format(shared=str(cluster.shared)))
    (folder / 'windy.gin').write_text(CONFIG.replace('MODULE', folder.name))
    return str(folder / 'windy.gin')


@contextlib.contextmanager
def far_node(cluster: namespaces.Cluster, ray: Any) -> Iterator[None]:
    (cluster.shared / 'far played').unlink(missing_ok=True)
    cluster.start_far(1)
    yield
    cluster.kill_far()
    cluster.plug_cable()
    wait_until(lambda: 'far' not in ray.cluster_resources())


@contextlib.contextmanager
def losing(cluster: namespaces.Cluster, fault: str) -> Iterator[None]:
    """Inside it, the far node meets its fault once it is in the middle of an episode."""
    trap, trapped = cluster.shared / 'trap', cluster.shared / 'trapped'

    def spring() -> None:
        wait_until(lambda: trapped.exists() or not trap.exists())
        trapped.unlink()  # It fails if the far node never had that much work.
        FAULTS[fault](cluster)

    trap.touch()
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        sprung = thread.submit(spring)
        try:
            yield
        finally:
            trap.unlink()
    sprung.result()


def outcome(folder: pathlib.Path) -> str:
    """Describes a run's last weights and all its metrics but the times."""
    weights = pytree.leaves(et.load_network(folder).params)
    lines = RunFolder(folder).read_metrics()
    metrics = [
        {name: value for name, value in line.items() if not name.startswith('time/')} for line in lines
    ]
    digests = [
        hashlib.sha256(content).hexdigest()[:12]
        for content in (b''.join(each.tobytes() for each in weights), repr(metrics).encode())
    ]
    return f'{sum(each.size for each in weights):,} weights {digests[0]}, {len(lines)} epochs {digests[1]}'


def compare(title: str, outcomes: dict[str, str]) -> None:
    print(title, *(f'  {name:20}{each}' for name, each in outcomes.items()), sep='\n', flush=True)
    assert len(set(outcomes.values())) == 1, 'They differ.'


def check_run(cluster: namespaces.Cluster, ray: Any) -> None:
    config = pathlib.Path(write_project(pathlib.Path.home() / 'hidden', cluster))

    def train(name: str, *bindings: str) -> str:
        gin.clear_config()
        with contextlib.chdir(config.parent):
            et.load_config([config.name], bindings)
            et.Experiment().build_run(name).run()
        return outcome(config.parent / name)

    on_ray = f'Run.ray_address = {cluster.address!r}', 'Run.workers = 2'
    outcomes = {'no workers': train('alone')}
    with far_node(cluster, ray):
        outcomes['two nodes'] = train('whole', *on_ray)
    for fault in FAULTS:
        with far_node(cluster, ray), losing(cluster, fault):
            outcomes[f'far node {fault}'] = train(fault, *on_ray)
    gin.clear_config()
    compare('A run whose code and folder are on the near machine only', outcomes)


def check_sweep(cluster: namespaces.Cluster, ray: Any) -> None:
    config = write_project(cluster.shared / 'common', cluster)

    def sweep(folder: pathlib.Path) -> str:
        options = {'seeds': 1, 'check_seconds': 0, 'progress': False, 'ray_address': cluster.address}
        results = et.Sweep(config, {'common.make.gravity': [5.0, 14.0]}, folder, **options).run()
        trials = [setting.trials[0] for setting in results.settings]
        return '; '.join(f'{each.status}, score {each.score}, {outcome(each.folder)}' for each in trials)

    with far_node(cluster, ray):
        print(f'A sweep without a shared folder\n  {refusal(lambda: sweep(pathlib.Path.home() / "sweep"))}')
        outcomes = {'two nodes': sweep(cluster.shared / 'whole')}
    for fault in FAULTS:
        with far_node(cluster, ray), losing(cluster, fault):
            outcomes[f'far node {fault}'] = sweep(cluster.shared / fault)
    compare('A sweep of two trials in a shared folder', outcomes)


def refusal(call: Callable[[], Any]) -> str:
    start = time.monotonic()
    try:
        call()
    except et.UsageError as error:
        return f'{type(error).__name__} after {time.monotonic() - start:.0f} s: {error}'
    raise AssertionError('There was no error.')


def write(service: et.ReplayService) -> None:
    """Counts for ever, in rows so wide that a few calls go through Ray's object store."""
    with service.batched():
        for start in range(0, 10**9, 100):
            service.add(np.arange(start, start + 100).repeat(50).reshape(100, 50))


def check_service(cluster: namespaces.Cluster, ray: Any) -> None:
    def learn(service: et.ReplayService) -> None:
        while True:
            service.sample(1000)

    on_far, limits = {'resources': {'far': 1}}, {'samples_per_insert': 1, 'tolerance': 2000, 'timeout': 30}
    for fault, happen in FAULTS.items():
        with (
            far_node(cluster, ray),
            et.ReplayService(**limits) as near,
            et.ReplayService(**limits, actor_options=on_far) as far,
            concurrent.futures.ThreadPoolExecutor() as threads,
        ):
            writer = ray.remote(num_cpus=0, max_retries=0, **on_far)(write).remote(near)
            calls = {
                'Its writer is lost, and a learner gets': threads.submit(refusal, lambda: learn(near)),
                'It is lost, and a learner gets': threads.submit(refusal, lambda: learn(far)),
                'It is lost, and a writer gets': threads.submit(refusal, lambda: write(far)),
            }
            wait_until(lambda: min(near.n_added, far.n_added) > 20_000)
            happen(cluster)
            print(f'A replay service, when the far node is {fault}')
            for title, call in calls.items():
                print(f'  {title} {call.result()}', flush=True)
            rows = np.concatenate(list(near.scan(10**6)))
            assert (np.sort(rows, axis=0) == np.arange(near.n_added)[:, None]).all() and not len(rows) % 100
            print(f"  The lost writer's first {len(rows):,} rows are there, each once.")
            with contextlib.suppress(ray.exceptions.RayError):
                ray.get(writer, timeout=5)  # Ray may never hear of a task that was cut off.


CHECKS = {'run': check_run, 'sweep': check_sweep, 'service': check_service}


def main(names: list[str]) -> None:
    if unknown := set(names) - CHECKS.keys():
        sys.exit(f'There is no check {unknown.pop()!r}. Choose from {", ".join(CHECKS)}.')
    if not namespaces.is_near():
        sys.exit(namespaces.obstacle() or namespaces.run_near(__file__, *names).returncode)
    cluster = namespaces.Cluster(1, {})
    with connect(cluster.address) as ray:
        for name in names or CHECKS:
            CHECKS[name](cluster, ray)


if __name__ == '__main__':
    main(sys.argv[1:])
