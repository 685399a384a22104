"""Where trials run: on this machine, or on a Ray cluster."""

import contextlib
import dataclasses
import math
import os
import pathlib
import tempfile
import time
import warnings
from collections.abc import Iterator
from typing import Any, TypeAlias

from episodic_trainer.core.errors import UsageError
from episodic_trainer.parallel.child import Child
from episodic_trainer.parallel.cluster import connect
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.sweeps.processes import Command, count_cores

LOST = 1000
"""In place of an exit status, when the node went away."""

_LOCK_SECONDS = 20
_PROBE_SECONDS = 120

Launcher: TypeAlias = 'LocalLauncher | RayLauncher'
Job: TypeAlias = 'Child | RayJob'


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


@dataclasses.dataclass
class LocalLauncher:
    workers: int

    def slots(self) -> int:
        """Returns how many trials may run at once."""
        return self.workers

    def start(self, command: Command) -> Job:
        return _start_trial(command, max(1, count_cores() // self.workers))


def _start_trial(command: Command, n_threads: int) -> Child:
    """Gives a trial that was killed a moment ago the time to let go of its folder."""
    if command.log.exists():
        with contextlib.suppress(UsageError), RunFolder(command.log.parent).locked(_LOCK_SECONDS):
            pass
    return command.start(n_threads)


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
        return RayJob(self._ray, self._task.remote(command, math.ceil(self._resources['CPU'])))

    def check_nodes_see(self, folder: pathlib.Path) -> None:
        """Refuses a folder that some node does not share with this machine."""
        ray, nodes = self._ray, list(self._room())
        if not nodes:
            warnings.warn(f'No Ray node has {self._resources}. Trials wait until one joins.', stacklevel=1)
            return
        hosts = {node['NodeID']: node['NodeManagerHostname'] for node in ray.nodes()}
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        probe = ray.remote(num_cpus=0, max_retries=0)(lambda path: os.path.exists(path))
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


def _run_on_node(command: Command, n_threads: int) -> int:
    process = _start_trial(command, n_threads)
    while True:
        try:
            while (status := process.poll()) is None:
                time.sleep(0.1)
            return status
        except KeyboardInterrupt:  # This is how a task hears of `ray.cancel`.
            process.interrupt()


@dataclasses.dataclass
class RayJob:
    """A trial's task, with the methods of `Child`. `poll` raises `OSError` if the trial could not start."""

    ray: Any
    task: Any

    def poll(self) -> int | None:
        if not self.ray.wait([self.task], timeout=0)[0]:
            return None
        errors = self.ray.exceptions
        try:
            return self.ray.get(self.task)
        except errors.RayError as error:
            if isinstance(error, errors.RayTaskError) and not isinstance(error, errors.TaskCancelledError):
                raise OSError(f'On its Ray node: {error.cause}') from error
            return LOST

    def interrupt(self) -> None:
        self.ray.cancel(self.task)

    def kill(self) -> None:
        self.ray.cancel(self.task, force=True)
