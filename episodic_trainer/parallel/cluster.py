"""Connecting to Ray: to someone's cluster, or to one of our own that only this machine can reach."""

import atexit
import contextlib
import logging
import os
import pathlib
import signal
import socket
import sys
import tempfile
import threading
import urllib.parse
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from episodic_trainer.core.errors import UsageError
from episodic_trainer.parallel import ray_private
from episodic_trainer.parallel.child import Child, ChildLost
from episodic_trainer.support.imports import import_extra

_PACKAGE = pathlib.Path(__file__).resolve().parents[1]
_IS_INSTALLED = _PACKAGE.parent.name in ('site-packages', 'dist-packages')
_LOOPBACK = ('127.0.0.1', 'localhost', '::1')
_PRIVATE = {'RAY_USAGE_STATS_ENABLED': '0', 'RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER': '0', 'NO_GCE_CHECK': 'true'}
_CLIENT_PORT = 10001
_ANSWER_SECONDS = 5
_HTTP2_GREETING = b'PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n'
_HTTP2_SETTINGS = b'\x04'  # The type of the frame with which a server must reply.
_ADVICE = "Give the HOST:PORT that `ray start --head` printed, or 'local' to start a cluster on this machine."


def import_ray() -> ModuleType:
    """Returns the `ray` module, or says how to install it."""
    with contextlib.nullcontext() if 'ray' in sys.modules else _environment_kept():
        return import_extra('ray', 'ray', 'Working on a Ray cluster')


class LocalNode:
    """A Ray node that listens on loopback only, calls nobody, and dies with this process.

    A process of its own holds it. So its settings stay out of our environment, it outlives the thread that
    started it, and Ctrl-C does not reach it while we still need it to stop cleanly.

    Args:
        **options: Of Ray's `RayParams`. With `gcs_address` it joins that cluster; otherwise it heads one.

    Attributes:
        address: The cluster's.
        node_id: This node's, in hexadecimal.
        pid: Of the process that all the node's processes descend from.
    """

    def __init__(self, **options: Any) -> None:
        import_ray()
        options = {'include_log_monitor': _shows_worker_output(), **options}
        with tempfile.TemporaryFile() as log:
            self._child = Child(f'{ray_private.__name__}:NodeHolder', stderr=log, env=os.environ | _PRIVATE)
            self.pid = self._child.pid
            try:
                self.address, self.node_id = self._child.call(options)
            except ChildLost:
                log.seek(0)
                reason = '\n'.join(log.read().decode(errors='replace').splitlines()[-3:])
                raise UsageError(f'Ray did not start on this machine. It said:\n{reason}') from None
            except BaseException:
                self._child.kill()
                raise

    def kill(self) -> None:
        """Ends the node and its workers, without notice to the rest of the cluster."""
        self._child.close()


_lock = threading.RLock()
_opened = contextlib.ExitStack()  # Undoes what `connect` did.
_n_users = 0


@contextlib.contextmanager
def connect(address: str | None) -> Iterator[ModuleType]:
    """Keeps this process connected to a Ray cluster, and yields the `ray` module.

    Uses may nest or overlap. The last to end closes what they opened, and nothing else.

    Args:
        address: 'local' or `None` starts a cluster, which dies with this process. 'HOST:PORT', 'ray://HOST'
            or 'auto' joins one. A process that is already connected keeps its connection instead.
    """
    global _n_users
    if not isinstance(address, str | None):
        raise UsageError(f'A Ray address must be text, but it is {address!r:.80}. {_ADVICE}')
    ray = import_ray()
    with _lock:
        if not ray.is_initialized():
            _opened.close()  # Someone may have called ray.shutdown() under us.
            _opened.enter_context(_connection(ray, address))
            atexit.register(_opened.close)  # A use may never end, and Ray cannot stop once modules are gone.
        _n_users += 1
    try:
        yield ray
    finally:
        with _lock:
            _n_users -= 1
            if not _n_users:
                _opened.close()


@contextlib.contextmanager
def _connection(ray: ModuleType, address: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if address is None or address == 'local':
            node = LocalNode()
            stack.callback(node.kill)
            address = node.address
        stack.callback(_leave, ray)
        _join(ray, address)
        yield


def _join(ray: ModuleType, address: str) -> None:
    if address == 'auto':
        try:
            address = ray_private.running_cluster(ray)
        except ConnectionError:
            raise UsageError(f"The Ray address 'auto' found no cluster on this machine. {_ADVICE}") from None
    host, port = _answering_at(address)
    is_near = host in _LOOPBACK
    path = [str(_PACKAGE.parent)] if is_near and not _IS_INSTALLED else []
    try:
        with ray_private.joining_settings(ray, is_near), _environment_kept(), _handlers_kept():
            ray.init(
                address,
                job_config=ray_private.job_config(ray, path),
                runtime_env=None if _IS_INSTALLED or is_near else {'py_modules': [str(_PACKAGE)]},
                logging_level=logging.ERROR,
                log_to_driver=_shows_worker_output(),
            )
    except (ConnectionError, RuntimeError, ValueError) as error:
        reason = f'{error} {error.__cause__ or ""}'.strip()
        raise UsageError(
            f"Cannot join the Ray cluster at '{address}': {reason}\nThis machine must run one of its nodes "
            '(`ray start --address`), with the same versions of Ray and Python, and have its token if any.'
        ) from error
    if is_near and '://' not in address and (host := ray.util.get_node_ip_address()) not in _LOOPBACK:
        # The cluster is open to other machines, which need our code and an address of use to them.
        _leave(ray)
        _join(ray, f'[{host}]:{port}' if ':' in host else f'{host}:{port}')


def _leave(ray: ModuleType) -> None:
    with _handlers_kept():
        ray.shutdown()


def _answering_at(address: str) -> tuple[str, int]:
    """Returns the host and port if a gRPC server answers there. Ray itself would keep trying for minutes."""
    try:
        url = urllib.parse.urlsplit(address if '://' in address else f'//{address}')
        host, port = url.hostname, url.port or (_CLIENT_PORT if url.scheme else None)
    except ValueError:
        host = port = None
    if not host or not port:
        raise UsageError(f'{address!r:.80} is not a Ray address. {_ADVICE}')
    try:
        with socket.create_connection((host, port), _ANSWER_SECONDS) as connection:
            if not url.scheme and os.environ.get('RAY_USE_TLS', '0').lower() not in ('1', 'true'):
                connection.sendall(_HTTP2_GREETING)
                if connection.recv(4, socket.MSG_WAITALL)[3:] != _HTTP2_SETTINGS:
                    raise OSError("something else listens there, perhaps Ray's dashboard")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"No Ray cluster answers at '{address}' ({error}). {_ADVICE}") from None
    return host, port


def _shows_worker_output() -> bool:
    return os.environ.get('RAY_LOG_TO_DRIVER', '').lower() in ('1', 'true')


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


def _handlers_kept() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    if threading.current_thread() is threading.main_thread():  # No other thread can set them.
        for number in (signal.SIGINT, signal.SIGTERM):
            if (handler := signal.getsignal(number)) is not None:
                stack.callback(signal.signal, number, handler)
    return stack
