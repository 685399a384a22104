"""A real Ray cluster on this machine's loopback, shared by the tests marked `xdist_group('ray')`.

Tests join it with `connect(ray_cluster.address)`, and so leave their process disconnected.
"""

import pytest

from episodic_trainer.parallel.cluster import LocalNode

_SMALL = {'num_gpus': 0, 'object_store_memory': 100 << 20}
_SETTINGS = {
    # A dead node refuses at once, so the long timeout only protects a live one on a busy machine.
    'health_check_initial_delay_ms': 0,
    'health_check_period_ms': 200,
    'health_check_timeout_ms': 30_000,
    'health_check_failure_threshold': 3,
    'enable_worker_prestart': False,
    'prestart_worker_first_driver': False,
}


class Cluster:
    """A head with 8 logical CPUs and the resource 'head', and the nodes that tests add."""

    def __init__(self):
        self.head = LocalNode(num_cpus=8, resources={'head': 100}, _system_config=_SETTINGS, **_SMALL)
        self.address, self.nodes = self.head.address, [self.head]

    def add_node(self, num_cpus=1, resources=None):
        """Returns a `LocalNode` that has joined. Remove it before the test ends."""
        node = LocalNode(gcs_address=self.address, num_cpus=num_cpus, resources=resources or {}, **_SMALL)
        self.nodes.append(node)
        return node

    def remove_node(self, node):
        """Kills the node and its workers abruptly. A second call does nothing."""
        node.kill()


@pytest.fixture(scope='session')
def ray_cluster():
    pytest.importorskip('ray')
    cluster = Cluster()
    yield cluster
    for node in reversed(cluster.nodes):
        node.kill()
