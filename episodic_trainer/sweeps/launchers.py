"""Where trials run: on this machine, or on a Ray cluster."""

import contextlib
import math
import os
import pathlib
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any, Protocol

from episodic_trainer.core.errors import UsageError
from episodic_trainer.parallel.cluster import connect
from episodic_trainer.runs.run_folder import RunFolder
from episodic_trainer.sweeps.processes import Command, Process, count_cores

LOST = 1000
"""In place of an exit status, when the node went away."""

_LOCK_SECONDS = 20
_PROBE_SECONDS = 120


class Job(Protocol):
    """A started trial, with the methods of `Process`. `poll` raises `OSError` if it could not start."""

    def poll(self) -> int | None: ...

    def interrupt(self) -> None: ...

    def kill(self) -> None: ...


class Launcher(Protocol):
    def slots(self) -> int:
        """Returns how many trials may run at once."""

    def start(self, command: Command) -> Job: ...


@contextlib.contextmanager
def open_launcher(
    folder: pathlib.Path, workers: int | None, ray_address: str | None, resources: dict[str, float]
) -> Iterator[Launcher]:
    if ray_address is None:
        yield LocalLauncher(workers or count_cores())
        return
    with connect(ray_address) as ray:
        launcher = RayLauncher(ray, workers, resources)
        launcher.check_nodes_see(folder)
        yield launcher


class LocalLauncher:
    def __init__(self, workers: int) -> None:
        self._workers = workers

    def slots(self) -> int:
        return self._workers

    def start(self, command: Command) -> Job:
        return _start_trial(command, max(1, count_cores() // self._workers))


def _start_trial(command: Command, n_threads: int) -> Process:
    """Gives a trial that was killed a moment ago the time to let go of its folder."""
    if command.log.exists():
        with contextlib.suppress(UsageError), RunFolder(command.log.parent).locked(_LOCK_SECONDS):
            pass
    return Process(command, n_threads)


class RayLauncher:
    """Runs each trial as a task that reserves `resources`, and starts the trial's process on its node."""

    def __init__(self, ray: Any, workers: int | None, resources: dict[str, float]) -> None:
        self._ray, self._workers, self._resources = ray, workers, {'CPU': 1} | resources
        custom = dict(self._resources)
        options = {'num_cpus': custom.pop('CPU'), 'num_gpus': custom.pop('GPU', 0), 'resources': custom}
        self._task = ray.remote(max_retries=0, **options)(_run_on_node)

    def _room(self) -> dict[str, int]:
        """Returns how many trials fit on each node that any fits on."""
        room = {
            node['NodeID']: min(int(node['Resources'].get(k, 0) / n) for k, n in self._resources.items())
            for node in self._ray.nodes()
            if node['Alive']
        }
        return {node: count for node, count in room.items() if count}

    def slots(self) -> int:
        return self._workers or max(1, sum(self._room().values()))

    def start(self, command: Command) -> Job:
        return _RayJob(self._ray, self._task.remote(command, math.ceil(self._resources['CPU'])))

    def check_nodes_see(self, folder: pathlib.Path) -> None:
        """Refuses a folder that some node does not share with this machine."""
        ray, nodes = self._ray, list(self._room())
        if not nodes:
            warnings.warn(f'No Ray node has {self._resources}. Trials wait until one joins.', stacklevel=1)
            return
        hosts = {node['NodeID']: node['NodeManagerHostname'] for node in ray.nodes()}
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        probe = ray.remote(num_cpus=0, max_retries=0)(_sees)
        with tempfile.NamedTemporaryFile(prefix='.probe-', dir=folder) as token:
            path = os.path.abspath(token.name)
            asked = {probe.options(scheduling_strategy=on_node(id, False)).remote(path): id for id in nodes}
            for answer in ray.wait(list(asked), num_returns=len(asked), timeout=_PROBE_SECONDS)[0]:
                with contextlib.suppress(ray.exceptions.RayError):  # A lost node gets no trial either.
                    if not ray.get(answer):
                        host = hosts[asked[answer]]
                        raise UsageError(
                            f'The Ray node {host} does not see {folder.absolute()}. Give an --output_dir on '
                            'a file system that every node has at the same path.'
                        )


def _sees(path: str) -> bool:
    return os.path.exists(path)


def _run_on_node(command: Command, n_threads: int) -> int:
    process = _start_trial(command, n_threads)
    while True:
        try:
            while (status := process.poll()) is None:
                time.sleep(0.1)
            return status
        except KeyboardInterrupt:  # This is how a task hears of `ray.cancel`.
            process.interrupt()


class _RayJob:
    def __init__(self, ray: Any, task: Any) -> None:
        self._ray, self._task = ray, task

    def poll(self) -> int | None:
        if not self._ray.wait([self._task], timeout=0)[0]:
            return None
        errors = self._ray.exceptions
        try:
            return self._ray.get(self._task)
        except errors.TaskCancelledError:
            return LOST
        except errors.RayTaskError as error:
            raise OSError(f'On its Ray node: {error.cause}') from error
        except errors.RayError:
            return LOST

    def interrupt(self) -> None:
        self._ray.cancel(self._task)

    def kill(self) -> None:
        self._ray.cancel(self._task, force=True)
