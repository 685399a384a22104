import contextlib
import http.server
import ipaddress
import json
import os
import pathlib
import pkgutil
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest

import episodic_trainer as et
from episodic_trainer.parallel import ray_private
from episodic_trainer.parallel.cluster import LocalNode, connect

ray = pytest.importorskip('ray')
pytestmark = pytest.mark.xdist_group('ray')

OWNER = """
import json, os, signal, sys
from episodic_trainer.parallel.cluster import connect

def look():
    import episodic_trainer
    return os.environ['HOME'], episodic_trainer.__file__

sys.path.remove('')
os.chdir(os.environ['HOME'])  # Ray would hand the workers our folder.
caught, before = [], dict(os.environ)
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, frame: caught.append(number))
with connect('local') as ray:
    os.killpg(0, signal.SIGINT)
    os.killpg(0, signal.SIGTERM)
    home, package = ray.get(ray.remote(look).remote())
    print(json.dumps([caught, dict(os.environ) == before, home, package]), flush=True)
    input()
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def assert_private(processes):
    hosts, commands = set(), []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            commands.append(' '.join(process.cmdline()))
            for each in process.net_connections():
                hosts |= {end.ip.removeprefix('::ffff:') for end in (each.laddr, each.raddr) if end}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts
    assert any('raylet' in command for command in commands)
    assert not any('dashboard/dashboard.py' in command for command in commands)  # The one that calls out.


def test_a_local_cluster_is_private_and_quiet_leaves_its_owner_alone_and_dies_with_it(tmp_path):
    checkout, home = tmp_path / 'checkout', tmp_path / 'home'
    shutil.copytree(pathlib.Path(et.__file__).parent, checkout / 'episodic_trainer')
    home.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith('RAY_')}
    with subprocess.Popen(
        [sys.executable, '-c', OWNER],
        cwd=checkout,
        env=environment | {'HOME': str(home)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as owner:
        try:
            line = owner.stdout.readline()
            assert line, owner.stderr.read().decode()
            processes = family(owner.pid)
            assert_private(processes)
        finally:
            owner.kill()
        assert owner.communicate() == (b'', b'')
    package = str(checkout / 'episodic_trainer' / '__init__.py')
    assert json.loads(line) == [[signal.SIGINT, signal.SIGTERM], True, str(home), package]
    eventually(lambda: all(map(is_gone, processes)))


def test_the_last_of_overlapping_uses_ends_a_cluster_that_a_finished_thread_started():
    others, handler = set(family(os.getpid())), signal.getsignal(signal.SIGTERM)
    first = contextlib.ExitStack()
    thread = threading.Thread(target=first.enter_context, args=(connect(None),))
    thread.start()
    thread.join()
    with connect('local'):
        first.close()
        assert ray.get(ray.put(7)) == 7 and [node['Alive'] for node in ray.nodes()] == [True]
        started = [each for each in family(os.getpid()) if each not in others]
    assert started and not ray.is_initialized() and signal.getsignal(signal.SIGTERM) == handler
    eventually(lambda: all(map(is_gone, started)))


def test_a_joined_cluster_is_private_notices_a_lost_node_and_outlives_the_connection(ray_cluster):
    node = ray_cluster.add_node(resources={'doomed': 1})
    with connect(ray_cluster.address):
        worker = ray.get(ray.remote(lambda: os.getpid()).options(resources={'doomed': 1}).remote())
        processes = family(node.pid)
        assert worker in [each.pid for each in processes]
        assert_private([*processes, *family(ray_cluster.head.pid)])
        ray_cluster.remove_node(node)
        eventually(lambda: 'doomed' not in ray.cluster_resources() and all(map(is_gone, processes)))
    assert not ray.is_initialized()
    with connect(ray_cluster.address):
        assert 'head' in ray.cluster_resources()


def test_a_connection_that_the_user_made_is_used_and_left_open(ray_cluster, monkeypatch):
    monkeypatch.setattr(ray._private.ray_constants, 'ENABLE_RAY_CLUSTER', False)
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(ray_cluster.address)
    try:
        with connect('local'):
            assert 'head' in ray.cluster_resources()
        assert ray.is_initialized()
    finally:
        ray.shutdown()
        signal.signal(signal.SIGTERM, handler)


def test_an_address_where_nothing_answers_is_refused():
    with socket.socket() as reserved:
        reserved.bind(('127.0.0.1', 0))
        address = f'127.0.0.1:{reserved.getsockname()[1]}'
        with pytest.raises(et.UsageError, match=f"No Ray cluster answers at '{address}'"), connect(address):
            pass
    assert not ray.is_initialized()


def test_an_address_where_a_web_server_answers_is_refused():
    with http.server.HTTPServer(('127.0.0.1', 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(et.UsageError, match='something else'), connect(f'127.0.0.1:{server.server_port}'):
            pass


@pytest.mark.parametrize('address', ['', 'locl', '127.0.0.1:port', '127.0.0.1:99999', 6379])
def test_what_is_not_an_address_is_refused(address):
    with pytest.raises(et.UsageError, match="Ray address.*'local'"), connect(address):
        pass


def test_the_private_names_that_we_use_exist():
    for module, names in {
        'authentication.authentication_token_setup': ['ensure_token_if_auth_enabled'],
        'node': [
            'Node.start_api_server',
            'Node.destroy_external_storage',
            'Node.gcs_address',
            'Node.node_id',
        ],
        'parameter': ['RayParams'],
        'services': ['get_ray_address_from_environment'],
        'ray_constants': [
            'RAY_DISABLE_FAILURE_SIGNAL_HANDLER',
            'NUM_REDIS_GET_RETRIES',
            'ENABLE_RAY_CLUSTER',
        ],
    }.items():
        for name in names:
            assert pkgutil.resolve_name(f'ray._private.{module}:{name}') is not None
    assert ray_private.job_config(ray, ['here'])._py_driver_sys_path == ['here']


def test_a_node_that_cannot_start_says_why():
    with pytest.raises(et.UsageError, match='(?s)Ray did not start.*no_such_option'):
        LocalNode(no_such_option=1)
