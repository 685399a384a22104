"""Where trials run: on this machine, or on a Ray cluster."""

import contextlib
import dataclasses
import math
import pathlib
import secrets
import socket
import tempfile
import time
import warnings
import zlib
from collections.abc import Iterator
from typing import Any, TypeAlias

from episodic_trainer.core.errors import UsageError
from episodic_trainer.parallel import variables
from episodic_trainer.parallel.child import Child
from episodic_trainer.parallel.cluster import connect, import_ray
from episodic_trainer.runs.folder.run_folder import RunFolder
from episodic_trainer.sweeps.processes import Command, count_cores

LOST = 1000
"""In place of an exit status, when the node went away."""

_LOCK_SECONDS = 20
_NODE_LOCK_SECONDS = 300  # A network file system keeps a lost machine's locks for a while.
_PROBE_SECONDS = 120
_NODE_CHECK_SECONDS = 5
_CLAIM = '.claim'  # In a trial's folder: the mark of its latest start on Ray, and that node's id.

Launcher: TypeAlias = 'LocalLauncher | RayLauncher'
Job: TypeAlias = 'Child | RayJob'


@contextlib.contextmanager
def open_launcher(
    folder: pathlib.Path,
    modules: list[str],
    workers: int | None,
    ray_address: str | None,
    resources: dict[str, float],
) -> Iterator[Launcher]:
    if ray_address is None:
        yield LocalLauncher(workers or count_cores())
        return
    with connect(ray_address) as ray:
        launcher = RayLauncher(ray, workers, resources)
        launcher.check_nodes_see(folder, modules)
        yield launcher


@dataclasses.dataclass
class LocalLauncher:
    workers: int

    def slots(self) -> int:
        """Returns how many trials may run at once."""
        return self.workers

    def start(self, command: Command) -> Job:
        return _start_trial(command, max(1, count_cores() // self.workers), _LOCK_SECONDS)


def _start_trial(command: Command, n_threads: int, patience: float) -> Child:
    """Gives a trial that was killed a moment ago the time to let go of its folder."""
    if command.log.exists():
        with contextlib.suppress(UsageError), RunFolder(command.log.parent).locked(patience):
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
        mark = secrets.token_hex(8)
        task = self._task.remote(command, math.ceil(self._resources['CPU']), mark)
        return RayJob(self._ray, task, command.log.with_name(_CLAIM), mark)

    def check_nodes_see(self, folder: pathlib.Path, modules: list[str]) -> None:
        """Refuses a folder that some node does not share, and modules of the user's that differ there."""
        ray, nodes = self._ray, list(self._room())
        if not nodes:
            warnings.warn(f'No Ray node has {self._resources}. Trials wait until one joins.', stacklevel=1)
            return
        sources = _read_sources(modules)
        checksums = {file: zlib.crc32(source) for file, source in sources.items()}
        on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        probe = ray.remote(num_cpus=0, max_retries=0)(_probe)
        with tempfile.NamedTemporaryFile(prefix='.probe-', dir=folder) as token:
            ours = pathlib.Path(token.name).absolute(), checksums, variables.read_by(sources.values())
            asked = [probe.options(scheduling_strategy=on_node(id, False)).remote(*ours) for id in nodes]
            for answer in ray.wait(asked, num_returns=len(asked), timeout=_PROBE_SECONDS)[0]:
                with contextlib.suppress(ray.exceptions.RayError):  # A lost node gets no trial either.
                    refusal, messages = ray.get(answer)
                    if refusal:
                        raise UsageError(refusal)
                    for message in messages:
                        warnings.warn(message, stacklevel=1)


def _read_sources(modules: list[str]) -> dict[str, bytes]:
    sources = {}
    for module in map(pathlib.Path, modules):
        for file in module.rglob('*.py') if module.is_dir() else [module]:
            with contextlib.suppress(OSError):
                sources[str(file)] = file.read_bytes()
    return sources


def _not_shared(folder: pathlib.Path) -> str:
    return (
        f'The Ray node {socket.gethostname()} does not see {folder}. Give an --output_dir on a file system '
        'that every node has at the same path.'
    )


def _probe(token: pathlib.Path, checksums: dict[str, int], read: dict[str, int]) -> tuple[str, list[str]]:
    """Returns why trials cannot run on this node, if so, and any warnings."""
    if not token.exists():
        return _not_shared(token.parent), []
    sources = _read_sources(list(checksums))
    for file, checksum in checksums.items():
        if file not in sources or zlib.crc32(sources[file]) != checksum:
            fault = 'has another version of' if file in sources else 'does not see'
            return (
                f'The Ray node {socket.gethostname()} {fault} {file}. Keep your modules on a file system '
                'that every node has at the same path, or copy them to that path on each.'
            ), []
    return '', variables.differences(read)


def _run_on_node(command: Command, n_threads: int, mark: str) -> int:
    """Gives way to a later start of the same trial: Ray does not end a task on a node that is cut off."""
    if not command.log.parent.is_dir():  # The node has joined since the check.
        raise UsageError(_not_shared(command.log.parent))
    claim = command.log.with_name(_CLAIM)
    claim.write_text(f'{mark} {import_ray().get_runtime_context().get_node_id()}')
    process = _start_trial(command, n_threads, _NODE_LOCK_SECONDS)
    while True:
        try:
            while (status := process.poll()) is None:
                time.sleep(0.1)
                with contextlib.suppress(OSError):
                    if not claim.read_text().startswith(mark):
                        process.kill()
            return status
        except KeyboardInterrupt:  # This is how a task hears of `ray.cancel`.
            process.interrupt()


@dataclasses.dataclass
class RayJob:
    """A trial's task, with the methods of `Child`. `poll` raises `OSError` if the trial could not start."""

    ray: Any
    task: Any
    claim: pathlib.Path
    mark: str
    checked: float = dataclasses.field(default_factory=time.monotonic)

    def _has_lost_node(self) -> bool:
        """Ray goes on waiting for a task on a node that is cut off, even once it counts the node as dead."""
        if time.monotonic() - self.checked < _NODE_CHECK_SECONDS:
            return False
        self.checked = time.monotonic()
        lost = [f'{self.mark} {node["NodeID"]}' for node in self.ray.nodes() if not node['Alive']]
        with contextlib.suppress(OSError):
            return self.claim.read_text() in lost
        return False

    def poll(self) -> int | None:
        if not self.ray.wait([self.task], timeout=0)[0]:
            return LOST if self._has_lost_node() else None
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
