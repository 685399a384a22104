"""All that we use of Ray's private parts. None has a public equivalent, and setup.py bounds the version."""

import contextlib
from collections.abc import Iterator
from typing import Any


class NodeHolder:
    """Holds one Ray node on loopback, as the server in a `Child`. `ray.init` would start the API server."""

    _node: Any = None

    def handle(self, options: dict[str, Any]) -> tuple[str, str]:
        """Starts the node with these `RayParams`, and returns its cluster's address and its id."""
        from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        class QuietNode(Node):
            def start_api_server(self, **_: Any) -> None:
                """It looks up cloud metadata and reports, even with the dashboard and statistics off."""

        if 'start_api_server' not in vars(Node):
            raise RuntimeError('This version of Ray cannot be kept from calling out. Install an older one.')
        is_head = 'gcs_address' not in options
        ensure_token_if_auth_enabled(create_token_if_missing=is_head)
        parameters = RayParams(
            node_ip_address=options.pop('node_ip_address', '127.0.0.1'),
            resources={'TPU': 0, **options.pop('resources', {})},  # Ray asks a metadata server about TPUs.
            include_dashboard=False,
            no_monitor=True,
            min_worker_port=0,
            max_worker_port=0,
            **options,
        )
        self._node = QuietNode(parameters, head=is_head, shutdown_at_exit=False)
        return self._node.gcs_address, self._node.node_id

    def close(self) -> None:
        """Ends the node's servers and workers at once, also those in process groups of their own."""
        import psutil  # Ray brings its own.

        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if self._node is not None:
            self._node.destroy_external_storage()


def running_cluster(ray: Any) -> str:
    """Returns the address that 'auto' stands for, or raises `ConnectionError`."""
    return ray._private.services.get_ray_address_from_environment('auto', None)


def job_config(ray: Any, path: list[str]) -> Any:
    """Returns a `JobConfig` whose workers also look for modules in the folders of `path`."""
    return ray.job_config.JobConfig(_py_driver_sys_path=path)


@contextlib.contextmanager
def joining_settings(ray: Any, is_loopback: bool) -> Iterator[None]:
    """Changes for one `ray.init` what Ray otherwise reads from the environment when it is imported."""
    constants = ray._private.ray_constants
    settings = {
        'RAY_DISABLE_FAILURE_SIGNAL_HANDLER': True,  # It takes SIGTERM over where Python cannot see it.
        'NUM_REDIS_GET_RETRIES': 2,  # Something answers, so there is no server to wait for.
        # Otherwise Ray swaps a loopback address for the one that faces the internet.
        'ENABLE_RAY_CLUSTER': constants.ENABLE_RAY_CLUSTER and not is_loopback,
    }
    before = {name: getattr(constants, name) for name in settings}
    vars(constants).update(settings)
    try:
        yield
    finally:
        vars(constants).update(before)
