"""A Ray cluster of two machines, made of Linux namespaces, for `two_nodes.py` and a test.

The machines are joined by one virtual cable and have no other route. The far one has its own processes, host
name and environment variables. It sees neither this checkout's code nor the near one's home and working
folder. Only the folder `shared` is on both.
"""

import json
import os
import pathlib
import runpy
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[1]
NEAR, FAR = '192.0.2.1', '192.0.2.2'

_OWN_PROCESSES = ['--pid', '--fork', '--kill-child', '--mount-proc', '--uts']  # All die with the first.
_ISOLATED = ['unshare', '--map-root-user', '--net', *_OWN_PROCESSES]
_CABLE = 'ip link add name near type veth peer name far'
_QUIET = {
    'RAY_USAGE_STATS_ENABLED': '0',
    'RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER': '0',  # Otherwise Ray looks for the address that faces the internet.
    'NO_GCE_CHECK': 'true',
    'ORT_DISABLE_TELEMETRY': '1',
    'OPENBLAS_NUM_THREADS': '1',
}
_SMALL = {'num_gpus': 0, 'object_store_memory': 100 << 20}
_PATH = f'{os.environ["PATH"]}:/usr/sbin:/sbin'


def obstacle() -> str:
    """Says why this machine cannot make the cluster; '' if it can."""
    try:
        command = [*_ISOLATED, 'sh', '-c', f'{_CABLE} && nsenter --version']
        tried = subprocess.run(command, env={'PATH': _PATH}, capture_output=True, text=True)
    except OSError as error:
        return f'It needs Linux with unshare, nsenter and ip: {error}'
    return f'Namespaces cannot be made here: {tried.stderr.strip()}' if tried.returncode else ''


def run_near(script: str | pathlib.Path, *arguments: str, **options: Any) -> subprocess.CompletedProcess[Any]:
    """Runs a script, which is to make a `Cluster`, on a new near machine. No process or file outlives it."""
    with tempfile.TemporaryDirectory(dir='/tmp') as scratch:  # The paths of Ray's sockets must be short.
        home = pathlib.Path(scratch, 'home')
        home.mkdir()
        home.with_name('shared').mkdir()
        own = {'PATH': _PATH, 'PYTHONPATH': str(ROOT), 'HOME': str(home), 'RAY_TMPDIR': str(home)}
        kept = {name: value for name, value in os.environ.items() if not name.startswith('RAY_')}
        command = [*_ISOLATED, sys.executable, os.path.abspath(script), *arguments]
        return subprocess.run(
            command, cwd=home, env=kept | _QUIET | own | {'ON_NEAR_MACHINE': '1'}, **options
        )


def is_near() -> bool:
    """Says whether this is the script that `run_near` started."""
    return os.getpid() == 1 and 'ON_NEAR_MACHINE' in os.environ


def _shell(commands: str, *prefix: str) -> None:
    subprocess.run([*prefix, 'sh', '-ec', commands], check=True)


class Cluster:
    """The head, on the near machine, with the resource 'near'. Make it in a script that `run_near` started.

    Each node also has one 'seat', so two tasks that take one run on different machines.

    Args:
        n_cpus: The head's.
        settings: Ray's `_system_config`.
    """

    def __init__(self, n_cpus: int, settings: dict[str, Any]) -> None:
        from episodic_trainer.parallel.cluster import LocalNode

        assert is_near(), 'This would change the network of a real machine.'
        self.shared = pathlib.Path.home().with_name('shared')
        os.environ['RAY_AUTH_TOKEN'] = secrets.token_hex(32)
        # It stands for the far machine's kernel, which goes on refusing connections when Ray has died there.
        command = ['unshare', '--net', 'sh', '-c', 'echo; exec sleep inf']
        kernel = subprocess.Popen(command, stdout=subprocess.PIPE)
        kernel.stdout.readline()
        self._on_far = ['nsenter', f'--net=/proc/{kernel.pid}/ns/net']
        _shell(f'{_CABLE} netns {kernel.pid}; ip address add {NEAR}/30 dev near')
        _shell('ip link set lo up; ip link set near up')
        _shell(f'ip address add {FAR}/30 dev far; ip link set lo up', *self._on_far)
        self.plug_cable()
        options = {'num_cpus': n_cpus, 'resources': {'near': 100, 'seat': 1}, '_system_config': settings}
        self.address = LocalNode(node_ip_address=NEAR, **options, **_SMALL).address

    def start_far(self, n_cpus: int) -> None:
        """Starts a node with the resource 'far', on an empty disk."""
        options = {'gcs_address': self.address, 'num_cpus': n_cpus, 'resources': {'far': 100, 'seat': 1}}
        own = {name: os.environ[name] for name in ('PATH', 'HOME', 'RAY_TMPDIR', 'RAY_AUTH_TOKEN')}
        first = ['sh', '-c', '"$@"; exit', 'sh']  # If it were Ray's parent, Ray would see the end coming.
        program = [*first, sys.executable, '-P', __file__, json.dumps(options)]
        self._far = subprocess.Popen(
            [*self._on_far, 'unshare', *_OWN_PROCESSES, *program],
            cwd='/',
            env=own | _QUIET,
            stdout=subprocess.PIPE,
        )
        assert self._far.stdout.readline(), 'The far node did not start.'

    def plug_cable(self) -> None:
        _shell('ip link set far up', *self._on_far)

    def cut_cable(self) -> None:
        """From now on nothing gets through, not even a refusal."""
        _shell('ip link set far down', *self._on_far)

    def kill_far(self) -> None:
        """Kills every process of the far machine at once."""
        if self._far.returncode is None:
            self._far.kill()
            self._far.communicate()


def _be_far_machine(options: dict[str, Any]) -> None:
    holder = runpy.run_path(str(ROOT / 'episodic_trainer/parallel/ray_private.py'))['NodeHolder']()
    code = [ROOT / name for name in ('episodic_trainer', 'configs', 'benchmarks', 'tests')]
    for folder in [pathlib.Path.home(), '/dev/shm', *code]:
        subprocess.run(['mount', '-t', 'tmpfs', 'hidden', folder], check=True)
    socket.sethostname('far')
    holder.handle({'node_ip_address': FAR, 'include_log_monitor': False, **options, **_SMALL})
    print('started', flush=True)
    signal.pause()


if __name__ == '__main__':
    _be_far_machine(json.loads(sys.argv[1]))
