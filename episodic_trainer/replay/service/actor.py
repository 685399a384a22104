"""Starting, finding and calling the Ray actor of a replay service."""

import contextlib
import functools
import secrets
import time
import warnings
from types import ModuleType
from typing import Any

from episodic_trainer.core.errors import UsageError, suggestion
from episodic_trainer.parallel.cluster import connect, import_ray
from episodic_trainer.replay.service.limiter import LimiterTimeoutError
from episodic_trainer.replay.service.server import HeldBack, ReplayServer
from episodic_trainer.support.held_signals import held_signals

_NAMESPACE = 'episodic_trainer.replay'
_START_SECONDS = 120
_POLL_SECONDS = 0.5
_LEAST_SILENCE_SECONDS = 20  # A process that is only busy can be silent for seconds.
_REPORT_SECONDS, _LONGEST_CALL_SECONDS = 60, 3600  # For a call, beyond any wait for the limiter.
_LINE_LENGTH = 128  # Threads for each side's waiting callers. Any more wait in Ray's queue for a thread.
_OUR_OPTIONS = ('name', 'namespace', 'get_if_exists', 'max_concurrency', 'max_restarts', 'max_task_retries')

_started: set['RemoteServer'] = set()  # Ray ends an actor whose first handle is dropped, despite our copies.


class ServiceGoneError(UsageError, ConnectionError):
    """A replay service has been closed, has died, or does not answer."""


class RemoteServer:
    """A link to one `ReplayServer`. It pickles as the actor's name and id, and finds it again when used."""

    def __init__(self, name: str, address: str | None, actor_id: str = '') -> None:
        self.name, self.address, self._actor_id = name, address, actor_id
        self._actor: Any = None
        self._session: Any = None  # The connection that `_actor` belongs to.
        self._held = contextlib.ExitStack()
        self._is_closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteServer, (self.name, self.address, self._actor_id)

    @classmethod
    def start(
        cls, name: str | None, address: str | None, options: dict[str, Any], *arguments: Any
    ) -> 'RemoteServer':
        """Starts `ReplayServer(*arguments)` with Ray's actor `options`, by default on this node."""
        if taken := [option for option in _OUR_OPTIONS if option in options]:
            raise UsageError(
                f'actor_options cannot set {taken[0]}: a service manages its own name and calls, and is '
                'never restarted, because it would come back empty.'
            )
        link = cls(f'unnamed-{secrets.token_hex(8)}' if name is None else _checked_name(name), address)
        with contextlib.ExitStack() as undo:
            undo.callback(link.close)
            ray = link._held.enter_context(connect(address))
            here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                ray.get_runtime_context().get_node_id(), soft=True
            )
            if 'scheduling_strategy' not in options:  # Ray sends an actor that reserves nothing to any node.
                options = {'scheduling_strategy': here, 'memory': 1} | options
            options = {'num_cpus': 0, 'enable_task_events': False} | options
            options |= {'name': link.name, 'namespace': _NAMESPACE}
            try:
                actor = _actor_class(ray).options(max_restarts=0, **options).remote(*arguments)
            except (TypeError, ValueError) as error:
                if link.name in _names(ray):
                    raise UsageError(
                        f"A replay service named '{name}' is running already. Use it with "
                        f"ReplayService.attach('{name}'), or choose another name."
                    ) from None
                raise UsageError(f'Ray refused the actor_options: {error}') from None
            link._adopt(ray, actor)
            _started.add(link)
            link._await_start(ray)
            undo.pop_all()
        return link

    def _await_start(self, ray: ModuleType) -> None:
        try:
            answer = ray.get(self._actor.call.remote('settings', ()), timeout=_START_SECONDS)
        except ray.exceptions.GetTimeoutError:
            raise UsageError(
                f'The replay service did not start in {_START_SECONDS} s. Check that a node has what '
                f'actor_options asks for. Free now: {ray.available_resources()}.'
            ) from None
        except ray.exceptions.RayError as error:
            raise UsageError(
                'The replay service did not start. Check that its node can import episodic_trainer, and '
                f'any named tuple in the signature. Ray said: {str(error).strip().splitlines()[-1]}'
            ) from error
        if isinstance(answer, UsageError):
            raise answer

    @classmethod
    def find(cls, name: str, address: str | None) -> 'RemoteServer':
        """Links to the running service of that name."""
        link = cls(_checked_name(name), address)
        if address in (None, 'local') and not import_ray().is_initialized():
            raise UsageError(f"To find the replay service '{name}', give the address of its Ray cluster.")
        with contextlib.ExitStack() as undo:
            undo.callback(link.close)
            ray = link._held.enter_context(connect(address))
            try:
                link._adopt(ray, ray.get_actor(name, _NAMESPACE))
            except ValueError:
                raise UsageError(
                    f"This Ray cluster has no replay service named '{name}'.{suggestion(name, _names(ray))} "
                    f"Start it first, with ReplayService(..., name='{name}')."
                ) from None
            undo.pop_all()
        return link

    def _adopt(self, ray: ModuleType, actor: Any) -> None:
        self._actor, self._actor_id, self._session = actor, actor._actor_id.hex(), _session(ray)
        if '://' not in (self.address or ''):
            self.address = ray.get_runtime_context().gcs_address

    def _connected(self) -> contextlib.AbstractContextManager[ModuleType]:
        """Keeps the connection open for a block, even if another thread closes this link meanwhile."""
        if self._is_closed:
            raise self._gone('this handle was closed')
        if not import_ray().is_initialized():
            try:
                self._held.enter_context(connect(self.address))
            except UsageError as error:
                raise self._gone(f'its cluster at {self.address} cannot be reached') from error
        return connect(self.address)

    def _current_actor(self, ray: ModuleType) -> Any:
        if self._session != _session(ray):
            try:
                actor = ray.get_actor(self.name, _NAMESPACE)
            except ValueError:
                raise self._gone('this Ray cluster has no such actor') from None
            if actor._actor_id.hex() != self._actor_id:
                raise self._gone('another service has taken its name')
            self._adopt(ray, actor)
        return self._actor

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        """Runs a method of the server, waiting for up to `timeout` seconds if the limiter holds it back."""
        with self._connected() as ray:
            actor, deadline = self._current_actor(ray), time.monotonic() + timeout
            answer = self._get(ray, actor.call.remote(method, arguments), timeout)
            while isinstance(answer, HeldBack):
                ticket, seconds = secrets.randbits(63), deadline - time.monotonic()
                wait = actor.wait.options(concurrency_group=answer.side)
                try:
                    self._get(ray, wait.remote(answer, ticket, seconds), timeout)
                except LimiterTimeoutError as error:
                    rows = f' {answer.n_rows:,} rows' if answer.n_rows else ''
                    raise LimiterTimeoutError(
                        f'The replay service could not {answer.side}{rows} within {timeout:g} s. {error}'
                    ) from None
                except (KeyboardInterrupt, SystemExit):
                    actor.call.remote('leave', (ticket,))
                    raise
                answer = self._get(ray, actor.call.remote(method, arguments, ticket), timeout)
            return answer

    def fetch(self, reference: Any, timeout: float) -> Any:
        """Returns what the server has put in Ray's object store."""
        with self._connected() as ray:
            return self._get(ray, reference, timeout)

    def _get(self, ray: ModuleType, reference: Any, timeout: float) -> Any:
        try:
            try:
                answer = ray.get(reference, timeout=_POLL_SECONDS)
            except ray.exceptions.GetTimeoutError:
                self._watch(ray, reference, timeout)
                answer = ray.get(reference)
        except (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError) as error:
            raise self._gone('it was closed, or its process, its node or its maker has died') from error
        if isinstance(answer, UsageError):
            raise answer
        return answer

    def _watch(self, ray: ModuleType, reference: Any, timeout: float) -> None:
        """Returns once a slow call is answered. Pings tell a busy service from a frozen one."""
        limit = max(timeout, _LEAST_SILENCE_SECONDS)
        start = heard = time.monotonic()
        ping, is_reported = self._ping(), False
        while not ray.wait([reference], timeout=_POLL_SECONDS)[0]:
            held_signals.deliver()  # Nothing has changed on this side yet.
            now = time.monotonic()
            if ray.wait([ping], timeout=0)[0]:
                ping, heard = self._ping(), now
            if now - heard > limit or now - start > timeout + _LONGEST_CALL_SECONDS:
                raise ServiceGoneError(
                    f"The replay service '{self.name}' has not answered for {now - start:,.0f} s: it is "
                    'frozen, swapping or cut off. If it recovers, it may still carry out this call. Check '
                    'its node, or raise timeout.'
                )
            is_suspect = now - heard > _LEAST_SILENCE_SECONDS / 2 or now - start > timeout + _REPORT_SECONDS
            if is_suspect and not is_reported:
                is_reported = True
                warnings.warn(
                    f"The replay service '{self.name}' is slow to answer, and may be stuck.", stacklevel=1
                )

    def _ping(self) -> Any:
        return self._actor.ping.options(concurrency_group='ping').remote()

    def _gone(self, cause: str) -> ServiceGoneError:
        return ServiceGoneError(
            f"The replay service '{self.name}' is gone: {cause}. To carry on, start a new one, restore a "
            'checkpoint into it, and hand it to the collectors and learners.'
        )

    def close(self) -> None:
        """Lets go of the cluster. The link that started the actor ends it too."""
        self._is_closed = True
        with self._held:
            if self in _started:
                _started.remove(self)
                ray = import_ray()
                if ray.is_initialized() and self._session == _session(ray):
                    ray.kill(self._actor)


@functools.cache
def _actor_class(ray: ModuleType) -> Any:
    return ray.remote(concurrency_groups={'add': _LINE_LENGTH, 'sample': _LINE_LENGTH, 'ping': 1})(
        ReplayServer
    )


def _session(ray: ModuleType) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _names(ray: ModuleType) -> list[str]:
    actors = ray.util.list_named_actors(all_namespaces=True)
    return [each['name'] for each in actors if each['namespace'] == _NAMESPACE]


def _checked_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise UsageError(f"A replay service's name must be text that is not empty, but it is {name!r:.80}.")
    return name
