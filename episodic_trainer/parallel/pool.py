"""A pool of workers, which replaces those that die and has their work done again."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import queue
import threading
import warnings
from collections.abc import Callable
from typing import Any

from episodic_trainer.config.gin_internals import Reads
from episodic_trainer.parallel.child import Child, ChildLost, thread_limits
from episodic_trainer.parallel.cluster import connect
from episodic_trainer.parallel.transfer import dump_bindings, dumps
from episodic_trainer.parallel.user_code import UserCode
from episodic_trainer.parallel.worker import Reply, Worker, WorkerError

_MAX_DEATHS = 3
_PATIENCE_SECONDS = 30


@dataclasses.dataclass(order=True)
class _Job:
    number: int
    parts: dict[str, bytes]
    name: str
    arguments: tuple[Any, ...]
    reply: concurrent.futures.Future[bytes] = dataclasses.field(default_factory=concurrent.futures.Future)
    deaths: list[str] = dataclasses.field(default_factory=list)
    n_blamed: int = 0


class _Actor:
    """A worker on Ray, with the methods of `Child`. It waits for as long as the cluster has no CPU free."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._actor = ray.remote(Worker).options(num_cpus=1, scheduling_strategy='SPREAD').remote()

    def call(self, message: bytes) -> bytes:
        try:
            return self._ray.get(self._actor.handle.remote(message))
        except self._ray.exceptions.RayError as error:
            raise ChildLost(' '.join(str(error).split())[-300:]) from None

    def kill(self) -> None:
        self._ray.kill(self._actor)


class WorkerPool(contextlib.AbstractContextManager['WorkerPool']):
    """Workers, each driven by a thread that takes the oldest job waiting.

        with WorkerPool(4) as pool:
            submit = pool.prepare(function, 'collect_fn', shared)
            results = [submit(n) for n in range(9)]     # Each runs function(shared, n).
            print([result() for result in results])

    Args:
        n_workers: How many. On Ray, 0 takes one for each of the cluster's CPUs.
        ray_address: The Ray cluster to run them on; `None` for processes on this machine.

    Attributes:
        reads: The gin bindings that finished jobs have read.
    """

    def __init__(self, n_workers: int, ray_address: str | None = None) -> None:
        self.reads: Reads = set()
        self._code = dumps(UserCode(), 'your modules')
        self._jobs: queue.PriorityQueue[_Job] = queue.PriorityQueue()
        self._clock = itertools.count()  # It orders jobs, and the starts of workers among them.
        self._links: dict[int, Child | _Actor] = {}  # One thread calls each, and any may kill it.
        self._ready: set[int] = set()
        self._lock, self._is_closed = threading.Lock(), False
        self._failure: concurrent.futures.Future[bytes] = concurrent.futures.Future()
        self._connection = contextlib.ExitStack()
        self._ray = None if ray_address is None else self._connection.enter_context(connect(ray_address))
        if self._ray and not n_workers:
            n_workers = max(1, int(self._ray.cluster_resources().get('CPU', 0)))
        self.n_workers = n_workers
        self._threads = [
            threading.Thread(target=self._drive, args=(i,), daemon=True) for i in range(n_workers)
        ]
        for thread in self._threads:
            thread.start()

    def prepare(
        self, function: Callable[..., Any], name: str, shared: Any
    ) -> Callable[..., Callable[[], Any]]:
        """Takes `function`, its first argument and the gin bindings as they are now.

        Returns a function that submits a job with the other arguments, and returns one that waits for it.
        """
        parts = {
            'code': self._code,
            'bindings': dump_bindings(),
            name: dumps(function, name),
            'shared': dumps(shared, 'the predictor'),
        }

        def submit(*arguments: Any) -> Callable[[], Any]:
            self._jobs.put(job := _Job(next(self._clock), parts, name, arguments))
            return functools.partial(self._result, job)

        return submit

    def _result(self, job: _Job) -> Any:
        outcomes, first = [job.reply, self._failure], concurrent.futures.FIRST_COMPLETED
        while not (done := concurrent.futures.wait(outcomes, _PATIENCE_SECONDS, first).done):
            if not self._ready:
                warnings.warn('Waiting for a worker to start. On Ray, each needs a free CPU.', stacklevel=1)
        reply: Reply = pickle.loads(done.pop().result())
        for how in job.deaths:
            warnings.warn(f'A worker died ({how}), and its work was redone.', stacklevel=1)
        for message in reply.warnings:
            warnings.warn(message, stacklevel=1)
        if reply.error is not None:
            raise reply.error
        self.reads |= reply.reads
        return reply.result

    def _drive(self, place: int) -> None:
        """Keeps one worker alive and busy."""
        try:
            while link := self._start(place):
                self._ready.add(place)
                self._feed(link)
                self._ready.discard(place)
                link.kill()
        except Exception as error:
            self._fail(error)

    def _launch(self) -> Child | _Actor:
        if self._ray:
            return _Actor(self._ray)
        return Child(f'{Worker.__module__}:Worker', env=thread_limits(1) | os.environ)

    def _start(self, place: int) -> Child | _Actor | None:
        for _ in range(_MAX_DEATHS):
            with self._lock:
                if self._is_closed:
                    return None
                link = self._links[place] = self._launch()
            try:
                link.call(b'')
                return link
            except ChildLost as error:
                how = str(error)
        raise WorkerError(
            f'Workers die as they start ({how}). Each machine needs the same Python and episodic_trainer.'
        )

    def _feed(self, link: Child | _Actor) -> None:
        """Hands jobs to a worker until it dies, or the pool closes."""
        born = next(self._clock)
        sent: dict[str, bytes] = {}
        while (job := self._jobs.get()).number >= 0:
            changed = {key: part for key, part in job.parts.items() if sent.get(key) != part}
            sent |= changed
            try:
                job.reply.set_result(link.call(pickle.dumps((changed, job.name, job.arguments))))
            except ChildLost as error:
                job.deaths.append(str(error))
                job.n_blamed += born > job.number  # An older worker may have died while it was idle.
                if job.n_blamed == _MAX_DEATHS:
                    raise WorkerError(
                        f'{len(job.deaths)} workers died in the same call of {job.name} ({error}). It may '
                        'crash or run out of memory: run it without workers to see.'
                    ) from None
                self._jobs.put(job)
                return

    def _fail(self, error: Exception) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._failure.set_exception(error)

    def __exit__(self, *_: Any) -> None:
        with self._connection:
            with self._lock:
                self._is_closed = True
            self._fail(WorkerError('The workers have been stopped.'))
            for index in range(self.n_workers):
                self._jobs.put(_Job(-1 - index, {}, '', ()))
            for link in self._links.values():
                link.kill()
            for thread in self._threads:
                thread.join(_PATIENCE_SECONDS)
