"""A pool of workers, which replaces those that die or are stuck, and has their work done again."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import queue
import threading
import time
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
_POLL_SECONDS = 1.0
_REPORT_SECONDS = 60
_LEAST_TIMEOUT_SECONDS = 600
_FIRST_TIMEOUT_SECONDS = 3600  # Before any call has finished.


@dataclasses.dataclass(order=True)
class _Job:
    number: int
    parts: dict[str, bytes]
    name: str
    arguments: tuple[Any, ...]
    reply: concurrent.futures.Future[bytes] = dataclasses.field(default_factory=concurrent.futures.Future)
    deaths: list[str] = dataclasses.field(default_factory=list)
    n_blamed: int = 0
    n_timeouts: int = 0


@dataclasses.dataclass
class _Attempt:
    """A job in a worker's hands."""

    job: _Job
    link: 'Child | _Actor'
    start: float = dataclasses.field(default_factory=time.monotonic)
    is_reported: bool = False
    timed_out_after: float | None = None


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
        timeout: The seconds after which a job's worker is taken to be stuck. See `Run`'s `worker_timeout`.

    Attributes:
        reads: The gin bindings that finished jobs have read.
    """

    def __init__(self, n_workers: int, ray_address: str | None = None, timeout: float | None = None) -> None:
        self._timeout = timeout
        self._attempts: dict[int, _Attempt] = {}  # By the job's number.
        self._longest: dict[str, float] = {}  # Of the finished jobs of each name, in seconds.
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
        waiting_since = time.monotonic()
        while not (done := concurrent.futures.wait(outcomes, _POLL_SECONDS, first).done):
            for attempt in list(self._attempts.values()):
                self._watch(attempt)
            if self._ready:
                waiting_since = time.monotonic()
            elif time.monotonic() - waiting_since > _PATIENCE_SECONDS:
                warnings.warn('Waiting for a worker to start. On Ray, each needs a free CPU.', stacklevel=1)
                waiting_since = time.monotonic()
        reply: Reply = pickle.loads(done.pop().result())
        for how in job.deaths:
            warnings.warn(f'A worker died ({how}), and its work was redone.', stacklevel=1)
        for message in reply.warnings:
            warnings.warn(message, stacklevel=1)
        if reply.error is not None:
            raise reply.error
        self.reads |= reply.reads
        return reply.result

    def _watch(self, attempt: _Attempt) -> None:
        """Reports a job that is taking unusually long, and ends its worker at the time limit."""
        job, seconds = attempt.job, time.monotonic() - attempt.start
        longest = self._longest.get(job.name)
        limit = self._timeout
        if limit is None:
            limit = _FIRST_TIMEOUT_SECONDS if longest is None else max(_LEAST_TIMEOUT_SECONDS, 30 * longest)
            limit *= 4**job.n_timeouts  # The job may only be slow.
        if not attempt.is_reported and seconds > min(limit / 2, max(_REPORT_SECONDS, 5 * (longest or 0))):
            attempt.is_reported = True
            warnings.warn(
                f'A worker is taking long over one call of {job.name}, and may be stuck. A new worker will '
                f'make the call again after {limit:,.0f} s. Run.worker_timeout sets that limit.',
                stacklevel=1,
            )
        if seconds > limit:
            attempt.timed_out_after = limit
            attempt.link.kill()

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
            attempt = self._attempts[job.number] = _Attempt(job, link)
            was_idle = True
            try:
                if job.deaths:  # This worker may have been lost with the last one's node.
                    link.call(b'')
                was_idle = born < job.number
                reply = link.call(pickle.dumps((changed, job.name, job.arguments)))
            except ChildLost as error:
                del self._attempts[job.number]
                self._retry(attempt, str(error), was_idle)
                return
            del self._attempts[job.number]
            seconds = time.monotonic() - attempt.start
            self._longest[job.name] = max(seconds, self._longest.get(job.name, 0.0))
            job.reply.set_result(reply)

    def _retry(self, attempt: _Attempt, how: str, was_idle: bool) -> None:
        """Queues a job whose worker was lost, unless it has cost too many."""
        job = attempt.job
        if attempt.timed_out_after is None:
            job.deaths.append(how)
            job.n_blamed += not was_idle  # An older worker may have died before it was given this job.
        else:
            job.deaths.append(f'stopped after {attempt.timed_out_after:,.0f} s without an answer')
            job.n_timeouts += 1
        if job.n_timeouts == _MAX_DEATHS:
            raise WorkerError(
                f'{job.n_timeouts} workers were stuck in the same call of {job.name} ({job.deaths[-1]}). Run '
                'it without workers to see where, or raise Run.worker_timeout if it is only slow.'
            )
        if job.n_blamed == _MAX_DEATHS:
            raise WorkerError(
                f'{len(job.deaths)} workers died in the same call of {job.name} ({how}). It may crash or run '
                'out of memory: run it without workers to see.'
            )
        self._jobs.put(job)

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
