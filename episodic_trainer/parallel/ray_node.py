"""The program that holds one Ray node on loopback, for `cluster.LocalNode`.

It takes its owner's process id and the node's `RayParams` as JSON, prints the node's address and id, and ends
the node when its standard input yields or its owner is gone.
"""

import contextlib
import json
import os
import sys
import threading
from typing import Any
from unittest import mock


def start(options: dict[str, Any]) -> Any:
    """Starts a head node, or with `gcs_address` a further one."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    is_head = 'gcs_address' not in options
    ensure_token_if_auth_enabled(create_token_if_missing=is_head)
    parameters = RayParams(
        node_ip_address='127.0.0.1',
        resources={'TPU': 0, **options.pop('resources', {})},  # Ray asks a metadata server about TPUs.
        include_dashboard=False,
        no_monitor=True,
        min_worker_port=0,
        max_worker_port=0,
        **options,
    )
    # The API server looks up cloud metadata and sends a report even with the dashboard and usage statistics
    # off, and nothing here needs it. If Ray renames the method, the patch fails and no node starts.
    with mock.patch.object(Node, 'start_api_server'):
        return Node(parameters, head=is_head, shutdown_at_exit=False)


def kill_descendants() -> None:
    """Ends the node's servers and workers at once."""
    import psutil  # Ray brings its own.

    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def main() -> None:
    """Holds the node for as long as its owner wants it."""
    owner, options = int(sys.argv[1]), json.loads(sys.argv[2])
    orders, answers = os.dup(0), os.dup(1)  # Ray's processes must not inherit these pipes.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    node = start(options)
    try:
        os.write(answers, f'{node.gcs_address} {node.node_id}\n'.encode())
        listener = threading.Thread(target=os.read, args=(orders, 1), daemon=True)
        listener.start()
        while listener.is_alive() and os.getppid() == owner:  # A fork of the owner may keep the pipe open.
            listener.join(0.2)
    finally:
        kill_descendants()
        node.destroy_external_storage()


if __name__ == '__main__':
    main()
